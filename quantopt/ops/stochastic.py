"""Rounds float32 to a 16-bit type without bias. ``csrc/stochastic.h`` does the same in C++."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from quantopt.ops.codec.dither import GOLDEN, WEYL
from quantopt.ops.codec.grids import from_bits, to_bits

HALF_TYPES = (jnp.bfloat16, jnp.float16)
PARAMETER_SALT = np.uint32(0xBB67AE85)
UPDATE_SALT = np.uint32(0x3C6EF373)


def flat_index(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's place in row-major order, modulo 2**32."""
    index = jnp.zeros((), jnp.uint32)
    for axis, length in enumerate(shape):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def round_to(
    x: jax.Array,
    dtype: DTypeLike,
    count: jax.Array,
    index: jax.Array | None = None,
    salt: np.uint32 = PARAMETER_SALT,
    seed: jax.Array | np.uint32 | None = None,
) -> jax.Array:
    """Returns, still as float32, one of the two nearest values of ``dtype``, with mean ``x``.

    Each element's draws are a Weyl sequence in the uint32 ``count``, from a start hashed from its
    ``index`` and its leaf's ``seed``. That needs no key, and repeated steps average out sooner
    than with white noise.
    """
    index = flat_index(x.shape) if index is None else index
    mixed = (index if seed is None else index + seed) * WEYL
    draw = (mixed ^ (mixed >> np.uint32(15))) * GOLDEN + count * salt
    dropped = 23 - jnp.finfo(dtype).nmant
    size = jnp.abs(x)
    lift = jnp.zeros_like(x)
    if dtype == jnp.float16:  # Its subnormals are spaced as its first normal binade is.
        lift = jnp.where(size < 2.0**-14, np.float32(2.0**-14), lift)
    noise = (draw >> np.uint32(32 - dropped)).astype(jnp.int32)
    rounded = from_bits((to_bits(size + lift) + noise) & -(1 << dropped)) - lift
    error = jnp.where(size < np.inf, rounded - size, jnp.zeros_like(x))
    # The sum is exact, and its derivative is that of x, as a cast's is.
    return x + lax.stop_gradient(jnp.where(to_bits(x) < 0, -error, error))
