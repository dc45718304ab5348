"""Whole arrays seen as ``(segments, blocks, values)``, with the short block padded by zeros."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import Layout


def _cut(x: jax.Array, layout: Layout, width: int) -> jax.Array:
    x = x.reshape(layout.segments, -1)
    x = jnp.pad(x, ((0, 0), (0, layout.blocks_per_segment * width - x.shape[1])))
    return x.reshape(layout.segments, layout.blocks_per_segment, width)


def split(x: jax.Array, layout: Layout) -> jax.Array:
    """Cuts values into blocks."""
    return _cut(x, layout, layout.block)


def join(x: jax.Array, layout: Layout) -> jax.Array:
    """Undoes :func:`split`."""
    return x.reshape(layout.segments, -1)[:, : layout.segment].reshape(layout.shape)


def split_meta(meta: jax.Array, layout: Layout) -> jax.Array:
    """Lines metadata up with the blocks."""
    return meta.reshape(layout.segments, layout.blocks_per_segment, 1)


def from_nibbles(nibbles: jax.Array, kind: MomentKind) -> jax.Array:
    """Returns the int32 codes that the low four bits hold."""
    low = nibbles.astype(jnp.int32) & 15
    return (low ^ 8) - 8 if kind.signed else low


def split_codes(stored: jax.Array, layout: Layout, kind: MomentKind) -> jax.Array:
    """Cuts stored codes into blocks of int32."""
    if layout.bits == 8:
        return split(stored, layout).astype(jnp.int32)
    rows, full = layout.segments, layout.blocks_per_segment - 1
    stored, half = stored.reshape(rows, -1), layout.block // 2
    parts = stored[:, : full * half].reshape(rows, full, half), stored[:, None, full * half :]
    halves = (jnp.concatenate([part, part >> np.uint8(4)], -1) for part in parts)
    nibbles = jnp.concatenate([x.reshape(rows, x.shape[1] * x.shape[2]) for x in halves], -1)
    return split(from_nibbles(nibbles[:, : layout.segment], kind), layout)


def join_codes(codes: jax.Array, layout: Layout, kind: MomentKind) -> jax.Array:
    """Undoes :func:`split_codes`. A byte pairs a code with the one half its block further on."""
    if layout.bits == 8:
        return join(codes.astype(kind.dtype(8)), layout)
    rows, full = layout.segments, layout.blocks_per_segment - 1
    nibbles = jnp.pad((codes & 15).astype(jnp.uint8), ((0, 0), (0, 0), (0, 1)))

    def pack(blocks: jax.Array, half: int) -> jax.Array:
        pairs = blocks[..., :half] | (blocks[..., half : 2 * half] << np.uint8(4))
        return pairs.reshape(rows, pairs.shape[1] * half)

    half = layout.block // 2
    parts = (
        pack(nibbles[:, :full], half),
        pack(nibbles[:, full:], layout.segment_bytes - full * half),
    )
    return jnp.concatenate(parts, -1).reshape(layout.codes_shape)
