"""Makes ``optax.inject_hyperparams`` explain itself when ``codec`` is a function.

It takes every callable for a schedule, and calls it with a step count before the optimizer sees
it. The user would get only Python's complaint about a missing argument. It binds arguments through
the optimizer's signature first, so that is where the function can be wrapped.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class _Signature(inspect.Signature):
    def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = super().bind(*args, **kwargs)
        codec = bound.arguments.get("codec")
        if callable(codec):

            def guarded(*given: Any, **extra: Any) -> Any:
                if len(given) != 2:
                    raise TypeError(
                        "codec is a function of (path, param), but optax.inject_hyperparams took "
                        "it for a schedule. Pass static_args='codec' to inject_hyperparams."
                    )
                return codec(*given)

            bound.arguments["codec"] = guarded
        return bound


def optimizer(function: F) -> F:
    """Marks a public function that takes ``codec``."""
    plain = inspect.signature(function)
    function.__signature__ = _Signature(  # type: ignore[attr-defined]
        list(plain.parameters.values()), return_annotation=plain.return_annotation
    )
    return function
