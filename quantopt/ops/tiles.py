"""Whole arrays seen as ``(segments, blocks, values)``, with the short block padded by zeros."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from quantopt.ops.blocks import Layout
from quantopt.ops.codecs import Kind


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


def split_codes(stored: jax.Array, layout: Layout, kind: Kind) -> jax.Array:
    """Cuts stored codes into blocks of int32."""
    return split(stored, layout).astype(jnp.int32)


def join_codes(codes: jax.Array, layout: Layout, kind: Kind) -> jax.Array:
    """Undoes :func:`split_codes`."""
    return join(codes.astype(kind.dtype(layout.bits)), layout)
