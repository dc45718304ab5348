"""Stands in for ``mosaic_layouts`` and ``mosaic_memory`` in plain JAX, on any platform.

Pallas' own interpreter cannot run inline PTX, and its callbacks cannot be part of a step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from quantopt.ops.codec.tiles import Addresses


class TileLayout:
    """A tile that is an ordinary array."""

    cells = rows = None

    def iota(self, shape: tuple[int, ...]) -> jax.Array:
        """Numbers the last axis."""
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls ``function``, which sees each ``(rows,)`` argument as a column."""
        results = function(*jax.tree.map(lambda x: x[:, None] if x.ndim == 1 else x, args))
        return jax.tree.map(lambda x: x[:, 0] if x.shape[1] == 1 else x, results)

    call_in_parts = call


def load(ref: Any, at: Addresses) -> jax.Array:
    """Returns the cells, with zero for masked ones."""
    return jnp.where(at.offsets < 0, 0, ref[...][at.first * at.stride + at.offsets])


def store(ref: Any, at: Addresses, values: jax.Array, fold: bool = False) -> None:
    """Writes the cells. With ``fold``, the right half of the tile is ORed into the left."""
    offsets = at.offsets
    if fold:
        offsets, values = jnp.split(offsets, 2, 1)[0], jnp.bitwise_or(*jnp.split(values, 2, 1))
    places = jnp.where(offsets < 0, ref.size, at.first * at.stride + offsets)
    ref[...] = ref[...].at[places].set(values, mode="drop")


def fence() -> None:
    """There are no instructions to keep in order."""
