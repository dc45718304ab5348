"""How a leaf's shape is cut into blocks.

A *row* is the leaf's last axis, or its fewest trailing axes that make 64 values. A row is cut
into equal *segments*, and each segment into blocks, of which the last may be short. The number of
segments is the greatest common divisor of the row's leading axis and its number of blocks. So the
shapes of the stored arrays alone give the layout, and any sharding that divides the
metadata evenly leaves every block whole, with the same layout on a shard as on the leaf.
"""

from __future__ import annotations

import dataclasses
import math

Shape = tuple[int, ...]

MIN_ROW = 64
MIN_BLOCK = 16
MAX_BLOCK = 4096


def ceil_div(a: int, b: int) -> int:
    """Returns ``a / b`` rounded up."""
    return -(-a // b)


def is_narrow(shape: Shape) -> bool:
    """Whether each block holds the whole of the last axis, which may be a stack of layers."""
    return len(shape) > 1 and 1 < shape[-1] < MIN_ROW


@dataclasses.dataclass(frozen=True)
class Layout:
    """The blocks of one leaf, or of one shard of it.

    Attributes:
        shape: Shape of the values.
        axis: First of the trailing axes that make a row.
        blocks_per_row: Length of the metadata along ``axis``.
        bits: Width of a code.
    """

    shape: Shape
    axis: int
    blocks_per_row: int
    bits: int

    @classmethod
    def choose(cls, shape: Shape, block_size: int | None, bits: int) -> Layout:
        """Returns the layout of new state. ``block_size=None`` makes the leaf one block."""
        if block_size is None:
            return cls(shape, 0, 1, bits)
        axis = len(shape) - 1
        while axis > 0 and math.prod(shape[axis:]) < MIN_ROW:
            axis -= 1
        row = math.prod(shape[axis:])
        if row == 1:  # Nothing to pair it with, and its codes would look like 8-bit ones.
            bits = 8
        shortest = max(MIN_ROW, block_size // 2)
        # Rows are often split 2, 4 or 8 ways over devices: give each part blocks of its own.
        parts = next((n for n in (8, 4, 2) if shape[axis] % n == 0 and row >= n * shortest), 1)
        meta_shape = cls(shape, axis, parts * ceil_div(row // parts, block_size), bits).meta_shape
        # If there is one block for each entry of `axis`, a reader sees rows start further in.
        return dataclasses.replace(cls.read(shape, shape, meta_shape), bits=bits)

    @classmethod
    def read(cls, shape: Shape, codes_shape: Shape, meta_shape: Shape) -> Layout:
        """Returns the layout that stored arrays imply. Check it with :meth:`describes`."""
        differing = (i for i, (n, m) in enumerate(zip(shape, meta_shape, strict=True)) if n != m)
        axis = next(differing, len(shape) - 1)
        return cls(shape, axis, meta_shape[axis], 8 if codes_shape == shape else 4)

    def describes(self, codes_shape: Shape, meta_shape: Shape) -> bool:
        """Whether arrays of these shapes hold exactly this layout."""
        return (
            self.blocks_per_row > 0
            and ceil_div(self.segment, self.block) == self.blocks_per_segment
            and (codes_shape, meta_shape) == (self.codes_shape, self.meta_shape)
        )

    @property
    def segments_per_row(self) -> int:
        """Equal parts of a row, each of which starts a new block."""
        return math.gcd(self.blocks_per_row, self.shape[self.axis])

    @property
    def segments(self) -> int:
        """Segments in the whole array."""
        return math.prod(self.shape[: self.axis]) * self.segments_per_row

    @property
    def segment(self) -> int:
        """Values in a segment."""
        return math.prod(self.shape[self.axis :]) // self.segments_per_row

    @property
    def blocks_per_segment(self) -> int:
        """Blocks in a segment, the short one included."""
        return self.blocks_per_row // self.segments_per_row

    @property
    def blocks(self) -> int:
        """Blocks in the whole array."""
        return self.segments * self.blocks_per_segment

    @property
    def block(self) -> int:
        """Values in a full block: the whole segment, or else a power of two."""
        if self.blocks_per_segment == 1:
            return self.segment
        return 1 << (ceil_div(self.segment, self.blocks_per_segment) - 1).bit_length()

    @property
    def parts(self) -> Shape:
        """For each axis, the number of equal parts that no block straddles."""
        return self._with_row(self.segments_per_row)

    @property
    def segment_bytes(self) -> int:
        """Bytes of codes in a segment."""
        return ceil_div(self.segment * self.bits, 8)

    @property
    def codes_shape(self) -> Shape:
        """Shape of the stored codes."""
        if self.bits == 8:
            return self.shape
        return self._with_row(self.segments_per_row * self.segment_bytes)

    @property
    def meta_shape(self) -> Shape:
        """Shape of the metadata: one word a block, in an array of the values' rank."""
        return self._with_row(self.blocks_per_row)

    def _with_row(self, length: int) -> Shape:
        merged = len(self.shape) - self.axis - 1
        return (*self.shape[: self.axis], length, *(1,) * merged)
