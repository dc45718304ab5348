"""Reductions over a whole gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Product(NamedTuple):
    """An array as an earlier one times a float32 scalar, or as itself if that is ``None``."""

    source: jax.Array
    factor: jax.Array | None = None

    def values(self) -> jax.Array:
        """Multiplies out, in float32 or wider. XLA fuses that into a reduction."""
        wide = self.source if self.source.dtype == jnp.float64 else self.source.astype(jnp.float32)
        return wide if self.factor is None else wide * self.factor.astype(wide.dtype)


def sum_of_squares(x: jax.Array) -> jax.Array:
    """Returns the float32 sum of ``x**2``. Sums over one array share one pass."""
    return jnp.sum(jnp.square(x.astype(jnp.float32)))


def all_finite(arrays: Sequence[Product]) -> jax.Array:
    """Returns whether the arrays hold neither NaN nor an infinity."""
    if not all(x.source.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) for x in arrays):
        return _each_value(arrays)
    constants = lax.stop_gradient(arrays)  # JAX cannot differentiate through a custom_vmap.
    return lax.platform_dependent(constants, cpu=_by_squares, default=_each_value)


def _each_value(arrays: Sequence[Product]) -> jax.Array:
    values = (x.source if x.factor is None else x.values() for x in arrays)
    return jnp.array([jnp.isfinite(x).all() for x in values], bool).all()


@jax.custom_batching.custom_vmap
def _by_squares(arrays: Sequence[Product]) -> jax.Array:
    """A CPU would write a boolean for each value, but it sums floats as it reads them."""
    squares = sum((sum_of_squares(x.values()) for x in arrays), jnp.float32(0))
    return lax.cond(jnp.isfinite(squares), lambda _: jnp.array(True), _despite_overflow, arrays)


@_by_squares.def_vmap
def _(size: int, batched: list[Any], arrays: Sequence[Product]) -> tuple[Any, bool]:
    # A mapped cond runs both branches, and JAX cannot map one whose operands are explicitly split.
    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
    return jax.vmap(_despite_overflow, axes)(arrays), True


def _despite_overflow(arrays: Sequence[Product]) -> jax.Array:
    # Not x * 0, since XLA would write out the zeros for arrays of one shape to share.
    return sum((jnp.sum(x - x) for x in map(Product.values, arrays)), jnp.float32(0)) == 0
