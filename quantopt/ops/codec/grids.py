"""Encodes and decodes whole blocks. ``csrc/codecs.h`` computes the same in C++.

A float's bit pattern is nearly its logarithm, so ``bits(|x| + knee)`` is linear in ``x`` below
the knee and logarithmic above it. Each block has a *grid*, a knee and a step, and a code counts
steps from the knee. Decoding is the same for every moment; a :class:`MomentKind` only says how the
encoder picks the grid. Everything here must lower to Triton as well as to XLA.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.codec.kinds import MomentKind

HUGE = np.float32(2.0**126)
"""Magnitudes from here up count as infinite, which leaves room to add a knee."""

GRID_OF_ZEROS = np.uint32(1 << 24 | 1)
"""A valid metadata word. Only state that has never been stepped has a word of zero."""

_MANTISSA = 23
_STEP_SHIFT = 4  # Metadata holds step / 16, in 24 bits.
_MAX_STEP = 0xFFFFFF << _STEP_SHIFT
_MAX_KNEE = 250


class Grid(NamedTuple):
    """A block's knee, as a biased exponent, and its step, in units of the last place."""

    knee: jax.Array
    step: jax.Array

    @classmethod
    def unpack(cls, meta: jax.Array) -> Grid:
        """Reads metadata words."""
        step = (meta & np.uint32(0xFFFFFF)).astype(jnp.int32) << _STEP_SHIFT
        return cls((meta >> np.uint32(24)).astype(jnp.int32), step)

    def pack(self) -> jax.Array:
        """Returns metadata words."""
        return lax.bitcast_convert_type((self.knee << 24) | (self.step >> _STEP_SHIFT), jnp.uint32)


def to_bits(x: jax.Array) -> jax.Array:
    """Returns the bit patterns of float32 values."""
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(x: jax.Array) -> jax.Array:
    """Returns the float32 values with these bit patterns."""
    return lax.bitcast_convert_type(x, jnp.float32)


def decode(codes: jax.Array, grid: Grid) -> jax.Array:
    """Returns the float32 values of int32 ``codes``."""
    base = grid.knee << _MANTISSA
    magnitude = from_bits(base + jnp.abs(codes) * grid.step) - from_bits(base)
    return jnp.where(codes < 0, -magnitude, magnitude)


def encode(
    x: jax.Array,
    kind: MomentKind,
    bits: int,
    offset: jax.Array | float,
    previous: Grid | None = None,
    axis: int | tuple[int, ...] = -1,
) -> tuple[jax.Array, Grid]:
    """Returns int32 codes and grids for float32 blocks that lie along ``axis``.

    NaN is stored as zero, and an infinity as its block's largest finite magnitude. Neither
    reaches the grid, so a bad value costs its neighbours nothing.
    """
    magnitude = to_bits(x) & 0x7FFFFFFF
    huge = magnitude >= HUGE.view(np.int32)
    infinite = huge & (magnitude <= 0x7F800000)
    magnitude = jnp.where(huge | (magnitude < 1 << _MANTISSA), np.int32(0), magnitude)
    largest = magnitude.max(axis, keepdims=True)
    grid = _choose_grid(magnitude, largest, kind, bits, previous, axis)
    magnitude = jnp.where(infinite, largest, magnitude)
    if not kind.signed:
        return to_codes(magnitude, grid, kind, bits, offset), grid
    # The offset is added to the signed value, which spares a CPU taking the sign off.
    negative = to_bits(x) < 0
    up = jnp.asarray(offset, jnp.float32)
    codes = to_codes(magnitude, grid, kind, bits, jnp.where(negative, 1.0 - up, up))
    return jnp.where(negative, -codes, codes), grid


def to_codes(
    magnitude: jax.Array, grid: Grid, kind: MomentKind, bits: int, offset: jax.Array | float
) -> jax.Array:
    """Returns the unsigned codes on ``grid`` of magnitudes given as bit patterns."""
    steps = _height(magnitude, grid.knee) * (1.0 / grid.step.astype(jnp.float32))
    codes = jnp.minimum((steps + offset).astype(jnp.int32), kind.top_code(bits))
    # A denominator never collapses to zero.
    return codes if kind.signed else jnp.maximum(codes, jnp.minimum(magnitude, 1))


def _height(magnitude: jax.Array, knee: jax.Array) -> jax.Array:
    base = knee << _MANTISSA
    return (to_bits(from_bits(magnitude) + from_bits(base)) - base).astype(jnp.float32)


def _choose_knee(
    kind: MomentKind, bits: int, low: jax.Array, mean: jax.Array, high: jax.Array
) -> jax.Array:
    """Picks a knee from the least, mean and greatest exponent of a block's nonzero values."""
    # Even steps suit values of like size, and take a third of the instructions on a CPU.
    linear = high + 2
    if kind is MomentKind.VALUE:
        wide = jnp.minimum((mean + high + 1) >> 1, mean + 3)
        return jnp.where(high - mean <= 4, linear, wide)
    if kind is MomentKind.SIGN:
        # Steps of more than an octave would round a momentum up on average.
        return mean - 2 if bits == 8 else jnp.maximum(mean + 4, high - 6)
    if kind is MomentKind.RATIO:  # With the usual betas it stays below 8.
        return jnp.where(high <= 129, linear, np.int32(126 if bits == 8 else 128))
    # With few codes, a block's quietest values are given up. That only shortens their steps.
    return jnp.maximum(low, mean - 16) + 1 if bits == 8 else jnp.maximum(low, mean - 4)


def _choose_grid(
    magnitude: jax.Array,
    largest: jax.Array,
    kind: MomentKind,
    bits: int,
    previous: Grid | None,
    axis: int | tuple[int, ...],
) -> Grid:
    exponent = magnitude >> _MANTISSA
    nonzero = jnp.minimum(exponent, 1).astype(jnp.float32).sum(axis, keepdims=True)
    total = exponent.astype(jnp.float32).sum(axis, keepdims=True)
    mean = ((total + 0.5) / jnp.maximum(nonzero, 1.0)).astype(jnp.int32)
    low = ((exponent - 1) & 0xFF).min(axis, keepdims=True) + 1
    high = largest >> _MANTISSA
    knee = _choose_knee(kind, bits, low, mean, high)
    knee = jnp.clip(jnp.minimum(knee, high + 2), 1, _MAX_KNEE)

    # Low bits are filled so that back ends whose last place differs still pick one grid.
    peak = jnp.maximum(largest, 1 << _MANTISSA) | 0xFFF
    per_code = np.float32(1 / kind.top_code(bits))
    step = _height(peak, knee) * per_code
    # A signed grid ends at its block's peak, so that rounding noise can never feed on itself.
    # So does one whose codes are two octaves apart.
    if not kind.signed:
        # Moving a grid rounds every value anew, and a slow average remembers each rounding.
        # So its step is rounded up to a few bits, and a grid that still fits well is kept.
        fine = step < 2.0**24
        low_bits = 0xFFFFF if bits == 8 else 0x7FFFF
        step = jnp.where(fine, from_bits((to_bits(step) + low_bits) & ~low_bits), step)
        if previous is not None:
            old_knee = jnp.clip(previous.knee, 1, _MAX_KNEE)
            old_step = previous.step.astype(jnp.float32)
            fits = (_height(peak, old_knee) * per_code <= old_step) & (old_step <= step * 1.25)
            keep = fine & fits & (jnp.abs(old_knee - knee) <= 1)
            knee, step = jnp.where(keep, old_knee, knee), jnp.where(keep, old_step, step)

    room = (0x7F000000 - (knee << _MANTISSA)).astype(jnp.float32) * per_code  # Keeps codes finite.
    whole = jnp.minimum(step, room).astype(jnp.int32)
    return Grid(knee, jnp.clip((whole + 15) & ~15, 16, _MAX_STEP))
