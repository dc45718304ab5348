"""Cuts the rows of a leaf into the windows that a TPU kernel holds, and finds their blocks."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from quantopt.ops.codec.layout import Layout, ceil_div

LANES = 128
_UNIT = 2 * LANES  # Values whose 4-bit codes fill the lanes.
_USUAL_WIDTH, _MAX_WIDTH = 1024, 2048


def _round_up(n: int, unit: int) -> int:
    return ceil_div(n, unit) * unit


@dataclasses.dataclass(frozen=True)
class Windows:
    """A leaf seen as ``(batch, rows, columns)``, whose columns are taken ``width`` at a time.

    Windows must start at multiples of 128 columns, and blocks need not. A window steps the blocks
    that start in it. If one can end in the next window, it also needs a ``halo`` of that one's
    columns, whose results it carries over.

    Attributes:
        layout: The leaf's blocks.
        batch: The product of the axes before the rows. Merging them could move memory.
        rows: The rows in each matrix.
        segments: The segments in each row.
    """

    layout: Layout
    batch: int
    rows: int
    segments: int

    @classmethod
    def of(cls, layout: Layout) -> Windows:
        """Keeps the leaf's own rows, unless they are too few to fill the lanes."""
        lead = layout.shape[: layout.axis]
        if lead and lead[-1] >= LANES:
            return cls(layout, math.prod(lead[:-1]), lead[-1], layout.segments_per_row)
        return cls(layout, 1, layout.segments, 1)

    @property
    def columns(self) -> int:
        """Values in a row."""
        return self.segments * self.layout.segment

    @property
    def blocks(self) -> int:
        """Blocks in a row."""
        return self.segments * self.layout.blocks_per_segment

    @property
    def _period(self) -> int:
        """The fewest columns after which blocks and windows start together again."""
        layout = self.layout
        if self.segments == 1 or layout.segment % layout.block == 0:
            repeat = layout.block
        else:
            repeat = layout.segment
        if layout.bits == 4 and repeat % 2:  # Codes drift away from their values.
            return _round_up(self.columns, _UNIT)
        return min(math.lcm(repeat, LANES * 8 // layout.bits), _round_up(self.columns, _UNIT))

    @property
    def halo(self) -> int:
        """Columns past its end that a window may need."""
        if self._period <= max(_MAX_WIDTH, self.layout.block):
            return 0
        return _round_up(self.layout.block + self.segments * (self.layout.bits == 4), _UNIT)

    @property
    def width(self) -> int:
        """Columns in a window."""
        if self.halo:
            return max(_USUAL_WIDTH, self.halo)
        return _round_up(min(_USUAL_WIDTH, self.columns), self._period)

    @property
    def count(self) -> int:
        """Windows in a row."""
        return ceil_div(self.columns, self.width)

    @property
    def most_blocks(self) -> int:
        """The most blocks that start in one window."""
        firsts = self.first_block(np.arange(self.count + 1))
        return int(np.diff(np.minimum(firsts, self.blocks)).max())

    def first_block(self, window: Any) -> Any:
        """Returns the first block that starts in this window or later."""
        layout = self.layout
        segment, within = divmod(window * self.width, layout.segment)
        return segment * layout.blocks_per_segment + (within + layout.block - 1) // layout.block

    def start(self, block: Any) -> tuple[Any, Any, Any]:
        """Returns a block's first column, its first byte of codes, and its start in its segment."""
        layout = self.layout
        segment, number = divmod(block, layout.blocks_per_segment)
        within = number * layout.block
        byte = segment * layout.segment_bytes + within * layout.bits // 8
        return segment * layout.segment + within, byte, within
