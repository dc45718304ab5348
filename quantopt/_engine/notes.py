"""What one transformation tells a later one about an array.

Optax passes only arrays from one transformation to the next. A note is found by the array's
identity, so it is lost as soon as anything computes a new array, and never describes a wrong one.
"""

from __future__ import annotations

import weakref
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

_Note = TypeVar("_Note")


class Notes(Generic[_Note]):
    """Maps arrays to notes, each for as long as its array lives."""

    def __init__(self) -> None:
        self._by_identity: dict[int, _Note] = {}

    def add(self, array: object, note: _Note) -> None:
        """Attaches ``note`` to ``array``."""
        self._by_identity[id(array)] = note
        weakref.finalize(array, self._by_identity.pop, id(array), None)

    def get(self, array: object) -> _Note | None:
        """Returns the note on ``array``, if it has one."""
        return self._by_identity.get(id(array))


class Scaled(NamedTuple):
    """A gradient as the product of an earlier one and a float32 scalar, or of it alone."""

    source: jax.Array
    factor: jax.Array | None


_SCALED: Notes[Scaled] = Notes()


def scale(grad: jax.Array, factor: jax.Array) -> jax.Array:
    """Returns ``grad * factor``. A kernel that is given it multiplies as it reads instead."""
    source, earlier = as_scaled(grad)
    factor = factor if earlier is None else earlier * factor
    wide = jnp.float64 if grad.dtype == jnp.float64 else jnp.float32
    product = (source.astype(wide) * factor.astype(wide)).astype(grad.dtype)
    if isinstance(product, jax.core.Tracer):  # Outside jit, it has been written to memory anyway.
        _SCALED.add(product, Scaled(source, factor.astype(jnp.float32)))
    return product


def as_scaled(grad: jax.Array) -> Scaled:
    """Undoes :func:`scale`."""
    return _SCALED.get(grad) or Scaled(grad, None)
