"""Makes ``optax.inject_hyperparams`` explain itself when ``codec`` is a function.

It takes every callable for a schedule, and calls it with a step count before the optimizer sees
it. The user would get only Python's complaint about a missing argument. It binds arguments through
the optimizer's signature first, so that is where the function can be wrapped. This file can go
once Optax lets a function declare which of its arguments are static.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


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


def explain_codec_functions(build: Callable[..., Any], signature: inspect.Signature) -> None:
    """Gives ``build`` this signature, which also guards its ``codec``."""
    build.__signature__ = _Signature(  # type: ignore[attr-defined]
        list(signature.parameters.values()), return_annotation=signature.return_annotation
    )
