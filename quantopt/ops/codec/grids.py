"""Encodes and decodes whole blocks. ``csrc/codecs.h`` computes the same in C++.

A float's bit pattern is nearly its logarithm, so ``bits(|x| + knee)`` is linear in ``x`` below
the knee and logarithmic above it. Each block has a *grid*, a knee and a step, and a code counts
steps from the knee. Decoding is the same for every moment; a :class:`MomentKind` only says how the
encoder picks the grid. Everything here must lower to Triton as well as to XLA.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.codec import knees
from quantopt.ops.codec.dither import ONE_CODE
from quantopt.ops.codec.intrinsics import abs_or_zero, next_phase
from quantopt.ops.codec.kinds import MomentKind

HUGE = np.float32(2.0**126)
"""Magnitudes from here up count as infinite, which leaves room to add a knee."""

GRID_OF_ZEROS = np.uint32(1 << 24 | 1)
"""A valid metadata word. Only state that has never been stepped has a word of zero."""

_MANTISSA = 23
_STEP_SHIFT = 4  # Metadata holds step / 16, in 24 bits.
_MAX_STEP = 0xFFFFFF << _STEP_SHIFT
_MAX_KNEE = 250
_LEAST_NORMAL_KNEE = 32  # Below it, the gap between two codes can be denormal.
_SIGN_BIT = np.int32(-(2**31))
_WRAPS_HUGE = np.int32(2**31 - int(HUGE.view(np.int32)))  # Makes bits from HUGE on negative.
_WHOLE = np.float32(1.5 * 2**_MANTISSA)
_OCTAVE = 1 << _MANTISSA
# In units of the last place: about 0.1% of a value. A peak this near a code has not moved.
_STILL = np.float32(2.0**13)

_REDUCTIONS = {"max": lax.reduce_max, "min": lax.reduce_min, "sum": lax.reduce_sum}

Axis = int | tuple[int, ...]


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


def decode(codes: jax.Array, grid: Grid, kind: MomentKind) -> jax.Array:
    """Returns the float32 values of int32 ``codes``."""
    codes = codes if kind.signed else codes & 0xFF  # They may have been stored as int8.
    base = grid.knee << _MANTISSA
    magnitude = from_bits(base + jnp.abs(codes) * grid.step) - from_bits(base)
    return from_bits(to_bits(magnitude) ^ (codes & _SIGN_BIT)) if kind.signed else magnitude


def gap(x: jax.Array, grid: Grid) -> jax.Array:
    """Returns the distance between codes at a decoded value."""
    octave = to_bits(jnp.abs(x) + from_bits(grid.knee << _MANTISSA)) & 0x7F800000
    return from_bits(octave) * (grid.step.astype(jnp.float32) * 2.0**-_MANTISSA)


class Choice(NamedTuple):
    """A grid for each block, and what else encoding its values needs.

    Attributes:
        grid: The grids.
        largest: The bits of each block's largest finite magnitude.
        slow: For a signed kind, which blocks have hardly moved.
    """

    grid: Grid
    largest: jax.Array
    slow: jax.Array | None


def choose(
    x: jax.Array,
    kind: MomentKind,
    bits: int,
    previous: Grid | None = None,
    axis: Axis = -1,
    narrow: bool = False,
    again: Callable[[], jax.Array] | None = None,
) -> Choice:
    """Picks the grids for float32 blocks. No NaN or infinity stretches one.

    Args:
        x: The values.
        kind: What they are used for.
        bits: Width of a code.
        previous: The grids that the values were last stored on.
        axis: The axes along which one block lies.
        narrow: Whether :func:`~quantopt.ops.codec.layout.is_narrow` holds for the leaf.
        again: Computes ``x`` anew for each reduction, so that XLA has no reason to store it.
    """

    def measure(name: str, of: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """Takes the ``max``, ``min`` or ``sum`` over each block of a function of :func:`_sizes`."""
        each = of(*(sizes if again is None else _sizes(again())))
        if not isinstance(axis, tuple):
            return lax.expand_dims(_REDUCTIONS[name](each, (axis % each.ndim,)), [axis])
        # The whole leaf is one block. Its sum would overflow, and shard_map may show only a part.
        found = _REDUCTIONS[name](each.astype(jnp.float32) if name == "sum" else each, axis)
        shards = jax.sharding.get_abstract_mesh().manual_axes
        return lax.expand_dims(getattr(lax, f"p{name}")(found, shards) if shards else found, axis)

    sizes = _sizes(x)
    if kind is MomentKind.RATIO:  # Its grid needs no other measure, and this spares the select.
        wrapped = measure("max", lambda size, _: size + _WRAPS_HUGE)
        largest = jnp.maximum(wrapped, _WRAPS_HUGE) - _WRAPS_HUGE
        knee = knees.usual(kind, bits, *[largest >> _MANTISSA] * 3)
        return _with_step(knee, largest, kind, bits, previous)

    largest = measure("max", lambda _, finite: finite)
    count = measure("sum", lambda _, finite: jnp.minimum(finite, 1))
    total = measure("sum", lambda _, finite: finite >> _MANTISSA)
    # This sum wraps, which turns zero into the greatest integer and keeps the others in order.
    least = measure("min", lambda _, finite: finite + ~_SIGN_BIT) - ~_SIGN_BIT

    def average(x: jax.Array) -> jax.Array:
        nonzero = jnp.maximum(count, 1).astype(jnp.float32)
        return ((x.astype(jnp.float32) + 0.5) / nonzero).astype(jnp.int32)

    low, mean, high = least >> _MANTISSA, average(total), largest >> _MANTISSA
    knee = knees.usual(kind, bits, low, mean, high)
    if bits == 8 and (kind is MomentKind.VALUE or (narrow and kind is MomentKind.SIGN)):
        squares = measure("sum", lambda _, finite: (finite >> _MANTISSA) * (finite >> _MANTISSA))
        centre = mean.astype(total.dtype)
        variance = average(squares - centre * (2 * total - count * centre))
        was_low = None if previous is None else (previous.step > 0) & (previous.knee < mean)
        knee = knees.for_decades(knee, knees.Exponents(low, mean, high, variance), was_low, narrow)
    return _with_step(knee, largest, kind, bits, previous)


def _sizes(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the bits of ``|x|`` with zero for NaN, and the same with zero for infinities too."""
    size = to_bits(abs_or_zero(x))
    return size, jnp.where(jnp.abs(x) < HUGE, size, np.int32(0))


def encode(
    x: jax.Array, choice: Choice, kind: MomentKind, bits: int, offset: jax.Array | float = 0.0
) -> jax.Array:
    """Returns int32 codes. With no ``offset`` from the dither, they are the nearest.

    NaN is stored as zero, and an infinity within one code of its block's largest finite magnitude.
    """
    (grid, largest, _), (size, magnitude), x = choice, _sizes(x), next_phase(x)

    def steps_to(size: jax.Array) -> jax.Array:
        height = _height(size, grid.knee)
        if bits == 4 and kind is not MomentKind.MAXIMUM:
            return _by_value(height, grid, kind) * unit
        return height.astype(jnp.float32) * (unit / grid.step.astype(jnp.float32))

    # A signed kind multiplies by `scale` twice: to give the offset its sign, and then the code.
    unit = np.sqrt(ONE_CODE) if kind.signed else ONE_CODE
    scale = 1 / unit
    if kind.signed:
        scale = from_bits(scale.view(np.int32) | (to_bits(x) & _SIGN_BIT))
        offset = offset * scale
    # One limit serves for infinities and for both ends of the codes' range.
    limit = jnp.minimum(steps_to(largest) + unit / 2, unit * kind.top_code(bits))
    steps = jnp.minimum(steps_to(size) + offset, limit)
    # The sum's last place is 1, so adding rounds. That costs a GPU less than a conversion.
    codes = to_bits(steps * scale + _WHOLE) - _WHOLE.view(np.int32)
    # A denominator never collapses to zero.
    return codes if kind.signed else jnp.maximum(codes, jnp.minimum(magnitude, 1))


def _by_value(height: jax.Array, grid: Grid, kind: MomentKind) -> jax.Array:
    """Returns a height in steps, with the way from one code to the next measured by value.

    Between 4-bit codes, rounding by logarithm would make an average a quarter too large. A second
    moment rises by addition and falls by multiplication, so it takes the right time to cross a gap
    if only the lower half is measured by value. Where its gaps pass an octave, that would often
    leave it far too small.
    """
    steps = height.astype(jnp.float32) * (1.0 / grid.step.astype(jnp.float32))
    whole = jnp.minimum(steps.astype(jnp.int32), kind.top_code(4) - 1)
    base = grid.knee << _MANTISSA
    code = base + whole * grid.step
    below, above = from_bits(code), from_bits(code + grid.step)
    share = (from_bits(base + height) - below) / (above - below)
    exact = whole.astype(jnp.float32) + share
    usable = grid.knee >= _LEAST_NORMAL_KNEE
    if not kind.signed:
        usable = (usable & (grid.step < _OCTAVE)) & (share < 0.5)
    return jnp.where(usable, exact, steps)


def _height(magnitude: jax.Array, knee: jax.Array) -> jax.Array:
    base = knee << _MANTISSA
    return to_bits(from_bits(magnitude) + from_bits(base)) - base


def _with_step(
    knee: jax.Array, largest: jax.Array, kind: MomentKind, bits: int, previous: Grid | None
) -> Choice:
    """Finishes the grids that have these knees, or keeps the previous ones."""
    knee = jnp.clip(jnp.minimum(knee, (largest >> _MANTISSA) + 2), 1, _MAX_KNEE)

    # Low bits are filled so that back ends whose last place differs still pick one grid.
    peak = jnp.maximum(largest, _OCTAVE) | 0xFFF
    per_code = np.float32(1 / kind.top_code(bits))
    step = _height(peak, knee).astype(jnp.float32) * per_code
    # A new signed grid ends at its block's peak, so that rounding noise can never feed on itself.
    # So does one whose codes are an octave apart. Other steps are rounded up, to leave room.
    if not kind.signed:
        low_bits = 0xFFFFF if bits == 8 else 0x7FFFF
        step = jnp.where(step < _OCTAVE, from_bits((to_bits(step) + low_bits) & ~low_bits), step)
    slow = None
    if previous is not None:
        old = Grid(jnp.clip(previous.knee, 1, _MAX_KNEE), previous.step.astype(jnp.float32))
        keep, slow = _compare(old, Grid(knee, step), largest, kind, bits)
        if slow is not None and bits == 8:
            # A code to spare lets a slowly growing peak move its grid once, and not at every step.
            step = jnp.where(slow, step * np.float32(127 / 126), step)
        knee, step = jnp.where(keep, old.knee, knee), jnp.where(keep, old.step, step)

    room = (0x7F000000 - (knee << _MANTISSA)).astype(jnp.float32) * per_code  # Keeps codes finite.
    whole = jnp.minimum(step, room).astype(jnp.int32)
    whole = (whole + 15) & ~15
    # A word's low seven bits are never all zero, which is how casts.py knows it for metadata.
    whole = jnp.where(whole & 0x7F0 == 0, whole + 16, whole)
    return Choice(Grid(knee, jnp.clip(whole, 16, _MAX_STEP)), largest, slow)


def _compare(
    old: Grid, new: Grid, largest: jax.Array, kind: MomentKind, bits: int
) -> tuple[jax.Array, jax.Array | None]:
    """Returns which blocks keep their grids, and which are slow. The steps are float32 here.

    Moving a grid rounds every value anew, and a slow average remembers each rounding. But a fast
    average rounds least on a grid that shrinks with it. So a signed grid stays only while its peak
    stays on one of the top two codes.
    """
    peak = _height(largest, old.knee).astype(jnp.float32)
    spare = old.step * np.float32(kind.top_code(bits)) - peak
    slack = -16.0 if kind is MomentKind.MAXIMUM else 0.0  # A maximum stays on its code for long.
    fits = (spare >= slack) & (old.step > 0.0) & (jnp.abs(old.knee - new.knee) <= 1)
    if not kind.signed:
        return fits & (old.step <= new.step * 1.25), None
    stays = (jnp.abs(spare) < _STILL) | (jnp.abs(spare - old.step) < _STILL)
    return fits & stays, stays | (jnp.abs(spare - 2.0 * old.step) < _STILL)
