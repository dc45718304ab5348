"""Rounds float32 to a 16-bit type without bias. ``csrc/stochastic.h`` does the same in C++."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from quantopt.ops.codec.dither import GOLDEN, WEYL
from quantopt.ops.codec.grids import from_bits, to_bits
from quantopt.ops.codec.intrinsics import bits_of_result, upper_halves

HALF_TYPES = (jnp.bfloat16, jnp.float16)
# Each stride gives a sequence of random bits of its own, since one value can meet three roundings:
# that of a 16-bit update, an optimizer's own of its weight, and that of a later transformation.
UPDATE_STRIDE, OPTIMIZER_STRIDE, LATER_STRIDE = 0x3C6EF373, 0xA54FF53B, 0xBB67AE85


class Key(NamedTuple):
    """What the random bits of one rounding are hashed from. They need no PRNG key.

    Attributes:
        stride: Which rounding this is.
        count: The step count, as uint32.
        seed: A uint32 of the leaf's own.
        salt: For each value, its float32 gradient, or else its exact update. So the bits still
            change when the count does not, as when the state is made anew for every step.
        index: Each value's uint32 place in its leaf, or ``None`` if these are all of its values.
    """

    stride: int
    count: jax.Array  # type: ignore[assignment]
    seed: jax.Array | np.uint32 | None
    salt: jax.Array
    index: jax.Array | None = None  # type: ignore[assignment]


def flat_index(shape: tuple[int, ...]) -> jax.Array:
    """Returns each element's place in row-major order, modulo 2**32."""
    index = jnp.zeros((), jnp.uint32)
    for axis, length in enumerate(shape):
        index = index * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return index


def random_bits(bits: int, key: Key) -> jax.Array:
    """Returns int32 values below ``2**bits``, which are independent from step to step.

    A low-discrepancy sequence in the count would be biased. It would start anew whenever the salt
    changed, and where the gradient is a function of the weight, that is just after each move.
    """
    index = flat_index(key.salt.shape) if key.index is None else key.index
    phase = _fold((key.count + np.uint32(1)) * np.uint32(key.stride)) * GOLDEN
    place = (index if key.seed is None else index + key.seed) * WEYL
    salt = to_bits(lax.stop_gradient(key.salt)).astype(jnp.uint32) >> np.uint32(16)
    return (((_fold(place + phase) ^ salt) * GOLDEN) >> np.uint32(32 - bits)).astype(jnp.int32)


def _fold(x: jax.Array) -> jax.Array:
    return x ^ (x >> np.uint32(15))


def dropped_bits(dtype: DTypeLike) -> int:
    """Returns how many of float32's last bits a 16-bit type lacks."""
    return 23 - jnp.finfo(dtype).nmant


def lift_of(size: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns what moves float16's subnormals into its first normal binade, of the same spacing."""
    zero = jnp.zeros_like(size)
    return jnp.where(size < 2.0**-14, np.float32(2.0**-14), zero) if dtype == jnp.float16 else zero


def round_to(x: jax.Array, dtype: DTypeLike, key: Key) -> jax.Array:
    """Returns, still as float32, one of the two nearest values of ``dtype``, with mean ``x``."""
    dropped, size = dropped_bits(dtype), jnp.abs(x)
    lift = lift_of(size, dtype)
    rounded = from_bits((to_bits(size + lift) + random_bits(dropped, key)) & -(1 << dropped)) - lift
    error = jnp.where(size < np.inf, rounded - size, jnp.zeros_like(x))
    # The sum is exact, and its derivative is that of x, as a cast's is.
    return x + lax.stop_gradient(jnp.where(to_bits(x) < 0, -error, error))


def cast(x: jax.Array, dtype: DTypeLike, key: Key) -> jax.Array:
    """Returns what :func:`round_to` does, in ``dtype``. ``x`` must come from arithmetic."""
    if dtype != jnp.bfloat16 or key.index is None:  # Only whole arrays are ever differentiated.
        return round_to(x, dtype, key).astype(dtype)
    # The random bits carry into the magnitude whatever the sign, and leave an infinity as it is.
    return upper_halves(bits_of_result(x) + random_bits(16, key))
