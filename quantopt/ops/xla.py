"""The jax.numpy back end: the oracle for the kernels, and the path on any other platform."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops import tiles
from quantopt.ops.step import Blocks, Operands, Plan, Results, block_step


def step(plan: Plan, x: Operands) -> Results:
    """Steps one leaf."""
    if not x.metas:
        return block_step(plan, list(x.scalars), x, None)
    if plan.one_block:
        return _step_one_block(plan, x)
    return _step_blocks(plan, x)


def _step_one_block(plan: Plan, x: Operands) -> Results:
    """Reshapes nothing, so that the partitioner can split it like any reduction."""
    shape = x.grad.shape
    position = jnp.zeros((), jnp.uint32)
    for axis, length in enumerate(shape):
        position = position * np.uint32(length) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    blocks = Blocks(8, jnp.zeros((), jnp.uint32), position, axis=tuple(range(len(shape))))
    codes = tuple(m.astype(jnp.int32) for m in x.moments)
    new = block_step(plan, list(x.scalars), x._replace(moments=codes), blocks)
    stored = (code.astype(old.dtype) for code, old in zip(new.moments, x.moments, strict=True))
    return new._replace(moments=tuple(stored))


def _step_blocks(plan: Plan, x: Operands) -> Results:
    layout, kinds = x.layout, plan.rule.moments.values()
    per_segment = layout.blocks_per_segment
    index = jnp.arange(layout.segments * per_segment, dtype=jnp.uint32).reshape(-1, per_segment, 1)
    position = jnp.arange(layout.block, dtype=jnp.uint32).reshape(1, 1, -1)
    valid: jax.Array | None = None
    if layout.segment % layout.block:
        valid = index[:1] * np.uint32(layout.block) + position < np.uint32(layout.segment)
    tiled = x._replace(
        grad=tiles.split(x.grad, layout),
        param=None if x.param is None else tiles.split(x.param, layout),
        moments=tuple(
            tiles.split_codes(m, layout, k) for m, k in zip(x.moments, kinds, strict=True)
        ),
        metas=tuple(tiles.split_meta(meta, layout) for meta in x.metas),
    )
    new = block_step(plan, list(x.scalars), tiled, Blocks(layout.bits, index, position, valid))
    return Results(
        tiles.join(new.out, layout),
        tuple(tiles.join_codes(m, layout, k) for m, k in zip(new.moments, kinds, strict=True)),
        tuple(meta.reshape(layout.meta_shape) for meta in new.metas),
    )
