"""The one table of facts about values, such as "this is that array times a factor".

Optax passes only arrays from one transformation to the next. This table is keyed by an array's
``id``. An array that is computed from another has no facts, so a fact never goes stale.
A fact must not refer to its own array, or that array would never be freed.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

_Fact = TypeVar("_Fact")
_BY_IDENTITY: dict[int, dict[type, Any]] = {}


def add(array: object, fact: object) -> None:
    """Records ``fact`` for as long as ``array`` lives. It replaces an earlier one of its class."""
    if id(array) not in _BY_IDENTITY:
        weakref.finalize(array, _BY_IDENTITY.pop, id(array))
    _BY_IDENTITY.setdefault(id(array), {})[type(fact)] = fact


def get(array: object, kind: type[_Fact]) -> _Fact | None:
    """Returns the fact of this class about ``array``, if there is one."""
    return _BY_IDENTITY.get(id(array), {}).get(kind)
