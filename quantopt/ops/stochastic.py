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
# The strides of three independent sequences of draws, since one value can meet all three roundings:
# that of a 16-bit update, an optimizer's own of its weight, and that of a later link in the chain.
UPDATE_STRIDE, OPTIMIZER_STRIDE, LINK_STRIDE = 0x3C6EF373, 0xA54FF53B, 0xBB67AE85


def flat_index(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's place in row-major order, modulo 2**32."""
    index = jnp.zeros((), jnp.uint32)
    for axis, length in enumerate(shape):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def noise(
    bits: int,
    count: jax.Array,
    index: jax.Array,
    stride: int = LINK_STRIDE,
    seed: jax.Array | np.uint32 | None = None,
) -> jax.Array:
    """Returns int32 draws below ``2**bits``.

    Each element's draws are a Weyl sequence in the uint32 ``count``, from a start hashed from its
    ``index`` and its leaf's ``seed``. That needs no key, and repeated steps average out sooner
    than with white noise.
    """
    mixed = (index if seed is None else index + seed) * WEYL
    draw = (mixed ^ (mixed >> np.uint32(15))) * GOLDEN + count * np.uint32(stride)
    return (draw >> np.uint32(32 - bits)).astype(jnp.int32)


def dropped_bits(dtype: DTypeLike) -> int:
    """Returns how many of float32's last bits a 16-bit type lacks."""
    return 23 - jnp.finfo(dtype).nmant


def lift_of(size: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns what moves float16's subnormals into its first normal binade, of the same spacing."""
    zero = jnp.zeros_like(size)
    return jnp.where(size < 2.0**-14, np.float32(2.0**-14), zero) if dtype == jnp.float16 else zero


def round_to(
    x: jax.Array,
    dtype: DTypeLike,
    count: jax.Array,
    index: jax.Array | None = None,
    stride: int = LINK_STRIDE,
    seed: jax.Array | np.uint32 | None = None,
) -> jax.Array:
    """Returns, still as float32, one of the two nearest values of ``dtype``, with mean ``x``."""
    dropped, size = dropped_bits(dtype), jnp.abs(x)
    draws = noise(dropped, count, flat_index(x.shape) if index is None else index, stride, seed)
    lift = lift_of(size, dtype)
    rounded = from_bits((to_bits(size + lift) + draws) & -(1 << dropped)) - lift
    error = jnp.where(size < np.inf, rounded - size, jnp.zeros_like(x))
    # The sum is exact, and its derivative is that of x, as a cast's is.
    return x + lax.stop_gradient(jnp.where(to_bits(x) < 0, -error, error))
