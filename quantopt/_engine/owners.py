"""Finds the optimizer behind each part of a state, which the state itself does not record."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

_IS_ASKED = contextvars.ContextVar("is_asked", default=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Signed:
    """An array and its owner. As a part of the tree's structure, the owner survives any copy."""

    array: jax.Array
    owner: Any = dataclasses.field(metadata={"static": True})


def signed(array: jax.Array, owner: Any) -> Any:
    """Returns a new state's ``format``. It names its owner only when this module asks."""
    return _Signed(array, owner) if _IS_ASKED.get() else array


def init_with_owners(
    init: Callable[[optax.Params], optax.OptState], params: optax.Params
) -> tuple[optax.OptState, list[Any]]:
    """Returns ``init(params)``, and the ``FusedOptimizer`` of each of our states in it."""

    def is_signed(node: Any) -> bool:
        return isinstance(node, _Signed)

    asked = _IS_ASKED.set(True)
    try:
        with jax.disable_jit():  # A jitted init would be answered from the cache.
            state = init(params)
    finally:
        _IS_ASKED.reset(asked)
    owners = [node.owner for node in jax.tree.leaves(state, is_leaf=is_signed) if is_signed(node)]
    return jax.tree.map(lambda x: x.array if is_signed(x) else x, state, is_leaf=is_signed), owners


def abstract_init(
    tx: optax.GradientTransformation, params: optax.Params
) -> tuple[optax.OptState, list[Any]]:
    """Like :func:`init_with_owners`, but returns the state's shapes and allocates nothing."""
    return init_with_owners(functools.partial(jax.eval_shape, lambda p: tx.init(p)), params)
