"""Catches a leaf that was saved as floats and restored as codes, or the reverse.

Orbax casts each array to its target's dtype. In a few small leaves the metadata of codes has the
shape of a float leaf's placeholder, so after such a cast only the values can tell. A placeholder
holds ``MARK``, or zero if it is old or has been zeroed. No word that the encoder writes ends in
either byte. All that is done here is elementwise, so a sharded leaf needs no collective.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops import paging
from quantopt.ops.codec.layout import MAX_BLOCK, MIN_BLOCK, Layout, Shape
from quantopt.ops.operands import Arrays

MARK = 0x80
ANY_BLOCK = (None, *(1 << n for n in range(MIN_BLOCK.bit_length() - 1, MAX_BLOCK.bit_length())))
RESTORE = (
    "Restore the checkpoint as it was saved, with the optimizer and the shapes that it had. Then "
    "change its codec with quantopt.convert_state, or its shapes with quantopt.map_moments."
)
_GRID_OF_NAN = np.uint32(0xFF000000)  # Its knee is infinite.


def placeholder_shape(shape: Shape) -> Shape:
    """Returns the shape of a float leaf's metadata, among coded leaves.

    ``tree_map_params`` needs an array there, Orbax refuses an empty one, and the parameter's
    partition spec should divide it.
    """
    return tuple(math.gcd(n, 64 if len(shape) == 1 else 8) for n in shape)


def could_be_cast(shape: Shape, moment: Any, meta: Any, blocks: Sequence[int | None]) -> bool:
    """Whether a leaf has the same shapes as floats and as codes in one of these block sizes."""
    if moment.shape != shape or not shape or not math.prod(shape):
        return False
    if jax.sharding.get_abstract_mesh().manual_axes:  # These may be a shard's shapes.
        return all(n % m == 0 for n, m in zip(placeholder_shape(shape), meta.shape, strict=True))
    if meta.dtype == jnp.uint32:
        return meta.shape == placeholder_shape(shape)
    return any(Layout.choose(shape, block, 8).meta_shape == meta.shape for block in blocks)


def _is_cast(meta: jax.Array) -> jax.Array:
    return meta == MARK if meta.dtype == jnp.uint32 else (meta != MARK) & (meta != 0)


def problem(metas: Sequence[jax.Array]) -> str | None:
    """Outside ``jit``, says how a leaf was cast, if it was."""
    with jax.ensure_compile_time_eval():  # A jitted function may have closed over the state.
        if not any(_is_cast(paging.to_device(meta)).any() for meta in metas):
            return None
    saved, now = ("floats", "codes") if metas[0].dtype == jnp.uint32 else ("codes", "floats")
    return f"holds {saved} that were cast to {now}"


def poisoned(moments: Arrays, metas: Arrays) -> tuple[Arrays, Arrays]:
    """Returns a leaf's arrays, changed so that what was cast reads as NaN."""
    if metas[0].dtype == jnp.uint32:
        return moments, tuple(paging.on_device(_nan_grids, meta) for meta in metas)
    pairs = zip(moments, metas, strict=True)
    return tuple(paging.on_device(_nan_values, *pair) for pair in pairs), metas


def after_step(old: Arrays, new: Arrays) -> Arrays:
    """Returns the metadata to store. It keeps the signs of a cast, for ``check_state`` to find."""

    def kept(old: jax.Array, *new: jax.Array) -> jax.Array:
        return jnp.where(_is_cast(old), old, new[0] if new else MARK)

    return tuple(paging.on_device(kept, meta, *new[i : i + 1]) for i, meta in enumerate(old))


def _nan_grids(meta: jax.Array) -> jax.Array:
    return jnp.where(_is_cast(meta), _GRID_OF_NAN, meta)


def _nan_values(values: jax.Array, meta: jax.Array) -> jax.Array:
    """Each entry of the placeholder stands for an equal part of the leaf."""
    cut = [k for n, m in zip(values.shape, meta.shape, strict=True) for k in (m, n // m)]
    spread = lax.broadcast_in_dim(_is_cast(meta), cut, range(0, len(cut), 2))
    placed = jax.typeof(meta).sharding
    explicit = placed if placed.mesh.explicit_axes else None
    return jnp.where(lax.reshape(spread, values.shape, out_sharding=explicit), jnp.nan, values)
