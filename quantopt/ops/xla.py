"""The jax.numpy back end: the oracle for the kernels, and the path on any other platform."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops import tiles
from quantopt.ops.blocks import Layout, ceil_div
from quantopt.ops.step import Blocks, Operands, Plan, Results, block_step
from quantopt.ops.stochastic import flat_index

CHUNK_VALUES = 1 << 20
"""The most coded values that are stepped at once, which bounds the temporaries."""


def step(plan: Plan, x: Operands) -> Results:
    """Steps one leaf."""
    if not x.metas:
        return block_step(plan, list(x.scalars), x, None)
    if plan.one_block:
        return _step_one_block(plan, x)
    if x.grad.size > CHUNK_VALUES // 4:
        return _step_in_chunks(plan, x)
    return _step_blocks(plan, x, x.layout, np.uint32(0))


def _step_one_block(plan: Plan, x: Operands) -> Results:
    """Reshapes nothing, so that the partitioner can split it like any reduction."""
    shape = x.grad.shape
    position = flat_index(shape)
    blocks = Blocks(8, jnp.zeros((), jnp.uint32), position, axis=tuple(range(len(shape))))
    codes = tuple(m.astype(jnp.int32) for m in x.moments)
    new = block_step(plan, list(x.scalars), x._replace(moments=codes), blocks)
    stored = (code.astype(old.dtype) for code, old in zip(new.moments, x.moments, strict=True))
    return new._replace(moments=tuple(stored))


def _step_in_chunks(plan: Plan, x: Operands) -> Results:
    """Loops over a large leaf in place. Stepped whole, it takes several float32 copies."""
    layout = x.layout
    block, per_segment = layout.block, layout.blocks_per_segment
    # XLA unrolls a loop of one turn, and then holds the temporaries of many leaves at once.
    limit = min(CHUNK_VALUES, x.grad.size // 2)
    flat = x._replace(scalars=None, step_count=None)  # type: ignore[arg-type]
    flat = jax.tree.map(lambda array: array.reshape(layout.segments, -1), flat)

    def chunk(row: Any, rows: int, column: Any, values: int, held: Results) -> Results:
        first, blocks = column // block, ceil_div(values, block)
        at = (row, column), (row, column // (8 // layout.bits)), (row, first)
        widths = values, ceil_div(values * layout.bits, 8), blocks

        def take(arrays: Any, which: int) -> Any:
            size = (rows, widths[which])
            return jax.tree.map(lambda a: lax.dynamic_slice(a, at[which], size), arrays)

        def put(arrays: Any, parts: Any, which: int) -> Any:
            return jax.tree.map(
                lambda a, part: lax.dynamic_update_slice(a, part, at[which]), arrays, parts
            )

        part = x._replace(
            grad=take(flat.grad, 0),
            param=take(held.out if plan.in_place else flat.param, 0),
            moments=take(held.moments, 1),
            metas=take(held.metas, 2),
        )
        window = _Window((rows, values), 1, blocks, layout.bits, block)
        start = jnp.asarray(row * per_segment + first).astype(jnp.uint32)
        new = _unfused(lambda part: _step_blocks(plan, part, window, start), part)
        return Results(
            put(held.out, new.out, 0),
            put(held.moments, new.moments, 1),
            put(held.metas, new.metas, 2),
        )

    def band(row: Any, rows: int, held: Results) -> Results:
        width = max(limit // block, 1) * block
        return _sweep(layout.segment, width, functools.partial(chunk, row, rows), held)

    most = max(limit // layout.segment, 1)
    # A height that divides the leaf saves compiling a second, shorter chunk.
    height = next((n for n in range(most, most // 2, -1) if layout.segments % n == 0), most)
    out = flat.param if plan.in_place else jnp.zeros_like(flat.grad, jnp.float32)
    new = _sweep(layout.segments, height, band, Results(out, flat.moments, flat.metas))
    like = Results(x.grad, x.moments, x.metas)
    return jax.tree.map(lambda array, old: array.reshape(old.shape), new, like)


def _unfused(step: Callable[[Operands], Results], x: Operands) -> Results:
    """Finishes ``step`` before its results are written back.

    If the reads of the old arrays were fused into the writes, XLA would copy those arrays whole
    for every chunk. JAX 0.10 drops barriers too early on a CPU, so a branch stands in there.
    """
    step = jax.jit(step)

    def in_a_branch(x: Operands) -> Results:
        always = x.step_count != np.uint32(0xFFFFFFFF)  # The count stops at 2**31 - 1.
        return lax.cond(always, step, lambda x: jax.tree.map(jnp.zeros_like, step(x)), x)

    return lax.platform_dependent(
        x, cpu=in_a_branch, default=lambda x: lax.optimization_barrier(step(x))
    )


def _sweep(
    total: int, size: int, body: Callable[[Any, int, Results], Results], held: Results
) -> Results:
    """Folds ``body(start, length, held)`` over ``total`` items, ``size`` at a time."""
    whole, rest = divmod(total, size)
    if whole:
        held = lax.fori_loop(
            np.uint32(0), np.uint32(whole), lambda i, h: body(i * np.uint32(size), size, h), held
        )
    return body(np.uint32(whole * size), rest, held) if rest else held


@dataclasses.dataclass(frozen=True)
class _Window(Layout):
    """Rows that are each one segment, or a run of whole blocks from one."""

    width: int

    @property
    def segments_per_row(self) -> int:
        return 1

    @property
    def block(self) -> int:
        return self.width


def _step_blocks(plan: Plan, x: Operands, layout: Layout, start: Any) -> Results:
    """Steps consecutive blocks, of which the first has the number ``start`` in its leaf."""
    kinds = plan.rule.moments.values()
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
    blocks = Blocks(layout.bits, start + index, position, valid)
    new = block_step(plan, list(x.scalars), tiled, blocks)
    return Results(
        tiles.join(new.out, layout),
        tuple(tiles.join_codes(m, layout, k) for m, k in zip(new.moments, kinds, strict=True)),
        tuple(meta.reshape(layout.meta_shape) for meta in new.metas),
    )
