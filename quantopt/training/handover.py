"""Makes ``param + update`` give the parameter that a kernel has already stepped.

Trainers call ``optax.apply_updates`` themselves, so that addition is the only place to hand it
over. The update stays a true traced array, which can be logged, scaled or returned from ``jit``.
Only its class changes, to a subclass with another ``+``. This file can go once Optax lets a
transformation return parameters.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from quantopt._engine.notes import Notes


class _Stepped(NamedTuple):
    old: jax.Array
    new: jax.Array


_STEPPED: Notes[_Stepped] = Notes()


def attach(update: jax.Array, old: jax.Array, new: jax.Array) -> None:
    """Declares that ``old + update`` is ``new``."""
    if isinstance(update, jax.core.Tracer):
        _STEPPED.add(update, _Stepped(old, new))
        update.__class__ = _with_handover(type(update))


@functools.cache
def _with_handover(tracer: Any) -> type:
    def adding(plain: Any) -> Any:
        def add(update: jax.Array, other: Any) -> jax.Array:
            stepped = _STEPPED.get(update)
            if stepped is None or other is not stepped.old:
                return plain(update, other)
            return stepped.new.astype(jnp.result_type(other, update))

        return add

    # Python asks the right operand first when its class is a subclass of the left one's.
    methods = {"__add__": adding(tracer.__add__), "__radd__": adding(tracer.__radd__)}
    return type(tracer)(tracer.__name__, (tracer,), {"__slots__": (), **methods})
