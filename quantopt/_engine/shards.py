"""Tells from shapes alone whether a shard inside ``shard_map`` holds whole blocks."""

from __future__ import annotations

import itertools
import math

import jax

from quantopt.ops.codec.layout import Layout, Shape
from quantopt.ops.quantized import Blockwise
from quantopt.ops.sharding import varying_axes


def has_whole_blocks(shard: Layout, codec: Blockwise) -> bool:
    """Whether ``shard`` is an equal part of the blocks that ``codec`` gives some leaf.

    A shard of cut blocks can pass for one of shorter blocks. Each device would then write metadata
    of its own into an array that all are meant to share.
    """
    if codec.block_size is None:  # The devices agree on its one scale.
        return shard.blocks == 1 and shard.bits == codec.bits
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[name] for name in mesh.manual_axes)

    def times(shape: Shape, axis: int, ways: int) -> Shape:
        return (*shape[:axis], ways * shape[axis], *shape[axis + 1 :])

    if not varying_axes(jax.lax.axis_index(mesh.manual_axes)) and _could_be_cut(
        shard, codec, devices
    ):
        return False  # With check_vma=False nothing but the shapes can tell.
    return codec.bits == shard.bits and any(
        Layout.choose(times(shard.shape, axis, ways), codec.block_size, codec.bits).meta_shape
        == times(shard.meta_shape, axis, ways)
        for ways in range(1, devices + 1)
        if devices % ways == 0
        for axis in range(len(shard.shape))
    )


def _could_be_cut(shard: Layout, codec: Blockwise, devices: int) -> bool:
    """Whether some leaf, sharded in a way that cuts its blocks, has shards of these shapes."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    for ways in itertools.product(divisors, repeat=len(shard.shape)):
        whole = tuple(n * length for n, length in zip(ways, shard.shape, strict=True))
        if devices % math.prod(ways) or math.prod(whole) < codec.min_size:
            continue
        meta = list(
            zip(ways, Layout.choose(whole, codec.block_size, codec.bits).meta_shape, strict=True)
        )
        fitted = tuple(length // math.gcd(n, length) for n, length in meta)
        if fitted == shard.meta_shape and any(length % n for n, length in meta):
            return True
    return False
