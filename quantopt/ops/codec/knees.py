"""Where a block's grid turns from even steps to logarithmic ones. All are biased exponents."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.codec.kinds import MomentKind


def usual(
    kind: MomentKind, bits: int, low: jax.Array, mean: jax.Array, high: jax.Array
) -> jax.Array:
    """Picks a knee from the least, mean and greatest exponent of a block's nonzero values."""
    # Even steps suit values of like size, and take a third of the instructions on a CPU.
    linear = high + 2
    if kind is MomentKind.VALUE:
        wide = jnp.minimum((mean + high + 1) >> 1, mean + 3)
        return jnp.where(high - mean <= (3 if bits == 8 else 4), linear, wide)
    if kind is MomentKind.SIGN:
        if bits == 8:
            return jnp.where(high - mean <= 5, mean - 2, mean - 4)
        # Steps of more than an octave would round a momentum up on average.
        return jnp.where(high - mean <= 4, linear, high - 4)
    if kind is MomentKind.RATIO:  # With the usual betas it stays below 8.
        return jnp.where(high <= 129, linear, np.int32(126 if bits == 8 else 128))
    # With few codes, a block's quietest values are given up. That only shortens their steps.
    if bits == 8:
        return jnp.maximum(low, mean - 16) + 1
    # Past a spike the first code lies octaves above the knee. It must not lift the quiet values.
    quiet = jnp.maximum(low, mean - 4)
    return quiet - jnp.maximum((((high - quiet) * 3) >> 5) - 2, 0)


class Exponents(NamedTuple):
    """The least, mean and greatest exponent of a block's nonzero values, and their variance."""

    low: jax.Array
    mean: jax.Array
    high: jax.Array
    variance: jax.Array


def for_decades(
    knee: jax.Array, exponents: Exponents, was_low: jax.Array | None, narrow: bool
) -> jax.Array:
    """Lowers the knee to the quiet values of a block that is spread over decades.

    That doubles the loud values' error, so a few outliers at either end are not enough: the peak
    must lie far above the mean exponent, and the variance must be far above normal values' 3. In a
    narrow leaf less will do, since one quiet column may be a whole layer. One coarse rounding would
    erase what the quiet values had built up, so it takes less to stay, where the knee ``was_low``,
    than to start.
    """
    low, mean, high, variance = exponents
    wide = variance >= 7 if narrow else (high - mean >= 7) & (variance >= 11)
    if was_low is not None:
        wide |= was_low & (variance >= (5 if narrow else 8))
    if narrow:
        return jnp.where(wide, jnp.clip(low + 3, mean - 12, mean - 2), knee)
    return jnp.where(wide, mean - 2 - jnp.minimum(variance >> 3, 6), knee)
