"""Where the values of a GPU's tile lie. Each row of a tile is one block, from any segment."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.codec.layout import Layout


class Places(NamedTuple):
    """For each cell of a tile, in int32. With 4-bit codes, a block's halves fill the tile's.

    Attributes:
        segment: The block's segment.
        exists: Whether the leaf has that block.
        position: The value's place in its block.
        column: Its place in its segment.
        valid: Whether there is such a value.
        byte: The place in its segment of the byte that holds its code.
        shift: Where a 4-bit code starts in that byte.
    """

    segment: jax.Array
    exists: jax.Array
    position: jax.Array
    column: jax.Array
    valid: jax.Array
    byte: jax.Array
    shift: jax.Array | None

    def index(self, layout: Layout) -> jax.Array:  # type: ignore[override]
        """Returns each value's place in the flattened leaf, modulo 2**32."""
        segment, column = self.segment.astype(jnp.uint32), self.column.astype(jnp.uint32)
        return segment * np.uint32(layout.segment) + column


class Addresses(NamedTuple):
    """Where a tile's cells lie in a flat array: at ``first * stride + offsets``, in 64 bits.

    Attributes:
        first: The tile's first segment.
        stride: The length of a segment in that array.
        offsets: An int32 for each cell. A negative one masks its cell.
        layout: How the threads hold ``offsets``.
        masked: Whether any offset can be negative.
        pitch: The distance from each of a thread's registers to its next, or 0 if that varies. With
            a pitch, every register after a masked one must be masked too.
    """

    first: jax.Array
    stride: int
    offsets: jax.Array
    layout: Any
    masked: bool
    pitch: int


def locate(layout: Layout, number: jax.Array, cell: jax.Array, width: int) -> Places:
    """Places the cells of a tile that is ``width`` wide, whose rows hold the blocks ``number``."""
    per_segment = np.int32(layout.blocks_per_segment)
    segment, start = lax.div(number, per_segment), lax.rem(number, per_segment) * layout.block
    exists = number < layout.blocks
    # A block that is narrower than the tile is a whole segment, so `valid` masks that padding too.
    position, column, byte, shift = cell, start + cell, start + cell, None
    if layout.bits == 4:
        middle = np.int32(width // 2)
        upper, pair = lax.div(cell, middle), lax.rem(cell, middle)
        byte, shift = (start >> 1) + pair, upper * 4
        if layout.block != width or layout.segment % width:
            half = (jnp.minimum(layout.segment - start, layout.block) + 1) >> 1
            position = upper * half + pair
            column = jnp.where(pair < half, start + position, np.int32(layout.segment))
    valid = exists & (column < layout.segment)
    return Places(segment, exists, position, column, valid, byte, shift)
