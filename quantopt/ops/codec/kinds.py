"""The kinds of moment that the encoder tells apart."""

from __future__ import annotations

import enum

import numpy as np


class MomentKind(enum.Enum):
    """What a stored moment is used for, which decides where its codes should be dense."""

    VALUE = enum.auto()
    """Added to the parameters, so its large values matter most."""
    SIGN = enum.auto()
    """Only its sign is used, so small values matter as much as large ones."""
    RATIO = enum.auto()
    """A mean over its root mean square, so of order one."""
    SQUARE = enum.auto()
    """A denominator: unsigned, and its relative error matters at every size."""
    MAXIMUM = enum.auto()
    """A running maximum of a ``SQUARE``. Nothing pulls it back, so it is never dithered."""

    @property
    def signed(self) -> bool:
        """Whether codes carry a sign."""
        return self not in (MomentKind.SQUARE, MomentKind.MAXIMUM)

    def top_code(self, bits: int) -> int:
        """Returns the largest code."""
        return (1 << (bits - self.signed)) - 1

    def dtype(self, bits: int) -> np.dtype:
        """Returns the type of the stored codes."""
        return np.dtype(np.int8 if self.signed and bits == 8 else np.uint8)
