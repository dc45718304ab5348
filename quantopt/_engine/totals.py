"""Reductions over a gradient, which may be known before the gradient itself is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt._engine.notes import Notes
from quantopt.ops import reductions


class Totals(NamedTuple):
    """A gradient's sum of squares, and whether it is all finite."""

    squares: jax.Array
    finite: jax.Array

    @classmethod
    def of(cls, grad: jax.Array) -> Totals:
        """Reduces a gradient, or a part of one."""
        return cls(reductions.sum_of_squares(grad), jnp.isfinite(grad).all())

    def joined(self) -> Totals:
        """Returns the totals of a whole, from arrays of those of its parts."""
        return Totals(self.squares.sum(), self.finite.all())


KNOWN: Notes[Totals] = Notes()
"""What ``step_in_backward`` has found out about each gradient in a pass of its own."""


def sum_of_squares(grad: jax.Array, scale: ArrayLike = 1.0) -> jax.Array:
    """Returns the float32 sum of ``(grad * scale)**2``."""
    known = KNOWN.get(grad)
    return (known.squares if known else reductions.sum_of_squares(grad)) * scale * scale


def all_finite(grads: Sequence[jax.Array]) -> jax.Array:
    """Returns whether the gradients hold neither NaN nor an infinity."""
    known = [found.finite for grad in grads if (found := KNOWN.get(grad))]
    rest = reductions.all_finite([grad for grad in grads if not KNOWN.get(grad)])
    return jnp.stack([rest, *known]).all() if known else rest
