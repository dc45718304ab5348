"""A 24-bit weight, as its nearest 16-bit value and a byte. ``csrc/master.h`` is the same in C++.

The byte counts 256ths of the last place, away from zero. So joining is a sum of bit patterns.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from quantopt.ops.codec.grids import from_bits, to_bits
from quantopt.ops.stochastic import Key, dropped_bits, lift_of, random_bits


@jax.custom_jvp
def _in_place_of(x: jax.Array, near: jax.Array) -> jax.Array:
    """Returns ``near`` where ``x`` is finite. Its derivative is that of ``x``, as a cast's is."""
    return jnp.where(jnp.abs(x) < np.inf, near, x)


_in_place_of.defjvp(lambda primals, tangents: (_in_place_of(*primals), tangents[0]))


def join(param: jax.Array, correction: jax.Array) -> jax.Array:
    """Returns the weight as float32."""
    x = param.astype(jnp.float32)
    size, extra = jnp.abs(x), correction.astype(jnp.int32) << (dropped_bits(param.dtype) - 8)
    # The user may have set a weight to zero, and left its correction.
    lift = lift_of(from_bits(jnp.maximum(to_bits(size) + extra, 0)), param.dtype)
    exact = from_bits(jnp.maximum(to_bits(size + lift) + extra, 0)) - lift
    return _in_place_of(x, jnp.where(to_bits(x) < 0, -exact, exact))


def split(x: jax.Array, dtype: DTypeLike, key: Key) -> tuple[jax.Array, jax.Array]:
    """Rounds to 24 bits without bias. Returns the 16-bit value as float32, and its correction."""
    dropped, size = dropped_bits(dtype), jnp.abs(x)
    lift, finite = lift_of(size, dtype), size < np.inf
    bits = to_bits(size + lift) + random_bits(dropped - 8, key)
    nearest = (bits + (1 << (dropped - 1))) & -(1 << dropped)
    rounded, correction = from_bits(nearest) - lift, (bits - nearest) >> (dropped - 8)
    param = _in_place_of(x, jnp.where(to_bits(x) < 0, -rounded, rounded))
    return param, jnp.where(finite, correction, np.int32(0)).astype(jnp.int8)
