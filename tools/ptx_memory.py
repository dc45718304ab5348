"""The global memory of the PTX emulator, which checks every access."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_GAP = 4096  # Illegal bytes before each buffer.


class KernelError(Exception):
    """The kernel did what a card would not allow, or what leaves its result to luck."""


class AddressesOnly:
    """Buffers that are too large to hold. Loads give zero, and stores are dropped.

    Attributes:
        starts: Each buffer's address.
        ends: One past the last byte of each that has been written.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = np.array(sizes)
        rooms = _GAP + -(-self._sizes // 256) * 256
        self.starts, self.ends = np.cumsum(rooms) - rooms + _GAP, np.zeros(len(sizes), int)

    def touch(
        self, addresses: np.ndarray, blocks: np.ndarray, writes: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns some bytes, and the place in them of each address."""
        buffer = np.searchsorted(self.starts, addresses, "right") - 1
        offsets = addresses - self.starts[buffer]
        if (buffer < 0).any() or (offsets >= self._sizes[buffer]).any():
            raise KernelError("an access is out of bounds")
        if writes:
            np.maximum.at(self.ends, buffer, offsets + 1)
        return np.zeros(1, np.uint8), np.zeros_like(addresses)


class GlobalMemory(AddressesOnly):
    """Buffers with contents. It also remembers which thread blocks have touched each byte."""

    def __init__(self, buffers: Sequence[np.ndarray]) -> None:
        super().__init__([buffer.nbytes for buffer in buffers])
        size = self.starts[-1] + buffers[-1].nbytes
        self._buffers, self._bytes = buffers, np.zeros(size, np.uint8)
        for start, buffer in zip(self.starts, buffers, strict=True):
            self._bytes[start : start + buffer.nbytes] = np.frombuffer(buffer.tobytes(), np.uint8)
        self._lowest, self._highest = np.full(size, 2**31), np.full(size, -1)
        self._written = np.zeros(size, bool)

    def touch(
        self, addresses: np.ndarray, blocks: np.ndarray, writes: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        super().touch(addresses, blocks, writes)
        np.minimum.at(self._lowest, addresses, blocks)
        np.maximum.at(self._highest, addresses, blocks)
        self._written[addresses] |= writes
        return self._bytes, addresses

    def contents(self) -> list[np.ndarray]:
        """Returns the buffers as they are now."""
        if (self._written & (self._lowest != self._highest)).any():
            raise KernelError("one thread block touches a byte that another writes")
        return [
            self._bytes[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
            for start, like in zip(self.starts, self._buffers, strict=True)
        ]
