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
    LONE_SQUARE = enum.auto()
    """A ``SQUARE`` that is its rule's first moment. It is stored in int8, as every first moment
    is at 8 bits, so that a state's dtypes tell its codes' width."""
    MAXIMUM = enum.auto()
    """A running maximum of a ``SQUARE``. Nothing pulls it back, so it is never dithered."""

    @property
    def signed(self) -> bool:
        """Whether codes carry a sign."""
        return self in (MomentKind.VALUE, MomentKind.SIGN, MomentKind.RATIO)

    def top_code(self, bits: int) -> int:
        """Returns the largest code."""
        return (1 << (bits - self.signed)) - 1

    def dtype(self, bits: int) -> np.dtype:
        """Returns the type of the stored codes."""
        first = self.signed or self is MomentKind.LONE_SQUARE
        return np.dtype(np.int8 if first and bits == 8 else np.uint8)
