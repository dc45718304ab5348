"""Reductions over a whole gradient."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def sum_of_squares(x: jax.Array) -> jax.Array:
    """Returns the float32 sum of ``x**2``. Sums over one array share one pass."""
    return jnp.sum(jnp.square(x.astype(jnp.float32)))


def all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns whether the arrays hold neither NaN nor an infinity."""

    def each_value() -> jax.Array:
        return jnp.array([jnp.isfinite(x).all() for x in arrays], bool).all()

    def by_sums() -> jax.Array:
        """A CPU would write a boolean for each value, but it sums floats as it reads them."""
        squares = sum(map(sum_of_squares, arrays), jnp.float32(0))
        return lax.cond(jnp.isfinite(squares), lambda: jnp.array(True), despite_overflow)

    def despite_overflow() -> jax.Array:
        # Not x * 0, since XLA would write out the zeros for arrays of one shape to share.
        wide = (x.astype(jnp.float32) for x in arrays)
        return sum((jnp.sum(x - x) for x in wide), jnp.float32(0)) == 0

    if not all(x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for x in arrays):
        return each_value()
    return lax.platform_dependent(cpu=by_sums, default=each_value)
