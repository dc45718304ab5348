"""Cuts a large array along its first axis, in a way that XLA can copy to the host and back.

A slice of host memory is a plain, asynchronous copy only inside a loop of two iterations or more.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

from quantopt.ops.codec.layout import Shape, ceil_div

_Carry = TypeVar("_Carry")

MOST_VALUES = 1 << 26
"""In a chunk, unless one row has more. One layer's matrix usually fits."""


def rows_in_chunk(shape: Shape) -> int | None:
    """Returns a chunk's length along the first axis, or ``None`` for an array that goes whole."""
    if math.prod(shape) <= MOST_VALUES or shape[0] == 1:
        return None
    most = max(1, MOST_VALUES // math.prod(shape[1:]))
    even = (rows for rows in range(most, most // 4, -1) if shape[0] % rows == 0)
    # Otherwise a few rows are left over, to go one at a time. One alone would not make a loop.
    near = range(shape[0] // ceil_div(shape[0], most), 0, -1)
    return next(even, None) or next(rows for rows in near if shape[0] % rows != 1)


def sweep(
    iteration: Callable[[_Carry, Any, int], _Carry], carry: _Carry, length: int, rows: int
) -> _Carry:
    """Calls ``iteration(carry, start, rows)`` for each chunk of an axis of this length."""
    chunks, rest = divmod(length, rows)
    carry = lax.fori_loop(0, chunks, lambda i, carry: iteration(carry, i * rows, rows), carry)
    if not rest:
        return carry
    return lax.fori_loop(0, rest, lambda i, carry: iteration(carry, chunks * rows + i, 1), carry)
