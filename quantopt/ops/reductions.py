"""Reductions over a whole gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def sum_of_squares(x: jax.Array) -> jax.Array:
    """Returns the float32 sum of ``x**2``. Sums over one array share one pass."""
    return jnp.sum(jnp.square(x.astype(jnp.float32)))


def all_finite(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns whether the arrays hold neither NaN nor an infinity."""
    if not all(x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for x in arrays):
        return _each_value(arrays)
    constants = lax.stop_gradient(arrays)  # JAX cannot differentiate through a custom_vmap.
    return lax.platform_dependent(constants, cpu=_by_squares, default=_each_value)


def _each_value(arrays: Sequence[jax.Array]) -> jax.Array:
    return jnp.array([jnp.isfinite(x).all() for x in arrays], bool).all()


@jax.custom_batching.custom_vmap
def _by_squares(arrays: Sequence[jax.Array]) -> jax.Array:
    """A CPU would write a boolean for each value, but it sums floats as it reads them."""
    squares = sum(map(sum_of_squares, arrays), jnp.float32(0))
    return lax.cond(jnp.isfinite(squares), lambda _: jnp.array(True), _despite_overflow, arrays)


@_by_squares.def_vmap
def _(size: int, batched: list[Sequence[bool]], arrays: Sequence[jax.Array]) -> tuple[Any, bool]:
    # A mapped cond runs both branches, and JAX cannot map one whose operands are explicitly split.
    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
    return jax.vmap(_despite_overflow, axes)(arrays), True


def _despite_overflow(arrays: Sequence[jax.Array]) -> jax.Array:
    # Not x * 0, since XLA would write out the zeros for arrays of one shape to share.
    wide = (x.astype(jnp.float32) for x in arrays)
    return sum((jnp.sum(x - x) for x in wide), jnp.float32(0)) == 0
