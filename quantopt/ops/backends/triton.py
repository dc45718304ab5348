"""A GPU back end: ``block_step`` on a tile of blocks, as a Pallas kernel lowered through Triton.

Arrays are seen as ``(segments, values)``. A program takes consecutive blocks, one in each row of
its tile, wherever they lie, so narrow and ragged leaves fill a tile as well as wide ones do.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.backends.base import Backend, Target
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import MAX_BLOCK, Layout, ceil_div
from quantopt.ops.codec.packing import from_nibbles
from quantopt.ops.operands import Operands, Results
from quantopt.ops.step import Blocks, StepSpec, block_step

MIN_CAPABILITY = (8, 0)

_TILE_VALUES = 1024  # Four warps, eight values a thread.
_WARPS = 4
_FLOAT_BLOCK = 128


@functools.cache
def problem() -> str | None:
    """Returns why this JAX cannot build the kernel, or ``None`` if it can."""
    try:
        triton = importlib.import_module("jax.experimental.pallas.triton")
        _ = triton.load, triton.store, triton.debug_barrier, triton.CompilerParams
    except (ImportError, AttributeError) as error:
        return f"JAX {jax.__version__} has no Triton back end for Pallas ({error})"
    return None


def _device_problem(target: Target) -> str | None:
    if target.capability < MIN_CAPABILITY and not target.interpret:
        return f"Triton needs compute capability 8.0 or more, which the {target.kind} does not have"
    return problem()


def _layout(x: Operands) -> Layout:
    return x.layout if x.metas else Layout.choose(x.grad.shape or (1,), _FLOAT_BLOCK, 8)


def _shard_problem(x: Operands) -> str | None:
    """Checks that every offset fits its dtype.

    Pallas takes 64-bit offsets only for arrays of over 2**32 bytes, and Triton reads the 32-bit
    ones as signed. Between the two, the codes' offsets would turn negative.
    """
    layout = _layout(x)
    wraps = any(2**31 < a.size <= 2**32 // a.dtype.itemsize for a in x.moments)
    blocks = layout.segments * layout.blocks_per_segment
    if wraps or max(layout.segment, blocks) >= 2**31 - MAX_BLOCK:
        return (
            f"Triton cannot address a shard of shape {x.grad.shape}, unless it is sharded further"
        )
    return None


def step(spec: StepSpec, x: Operands, target: Target) -> Results:
    """Steps one leaf."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    layout = _layout(x)
    width = pl.next_power_of_2(layout.block)
    tile = (max(_TILE_VALUES // width, 1), width)
    blocks = layout.segments * layout.blocks_per_segment

    def view(array: jax.Array) -> jax.Array:
        return array.reshape(layout.segments, -1)

    views = jax.tree.map(view, x._replace(scalars=None, step_count=None, metas=()))  # type: ignore[arg-type]
    views = views._replace(
        scalars=x.scalars,
        step_count=x.step_count.reshape(1),
        metas=tuple(meta.reshape(blocks) for meta in x.metas),
    )
    tree = jax.tree.structure(views)
    results = pl.pallas_call(
        functools.partial(_kernel, spec, layout, tile, tree, target.interpret),
        out_shape=jax.tree.leaves(spec.result_types(views)),
        grid=(ceil_div(blocks, tile[0]),),
        input_output_aliases=spec.aliases(x),
        compiler_params=triton.CompilerParams(num_warps=_WARPS, num_stages=1),
        interpret=target.interpret,
        name=f"quantopt_{spec.rule.name}",
    )(*jax.tree.leaves(views))
    shapes = jax.tree.leaves(spec.result_types(x))
    return spec.results(x, [r.reshape(s.shape) for r, s in zip(results, shapes, strict=True)])


def _kernel(
    spec: StepSpec, layout: Layout, tile: tuple[int, int], tree: Any, interpret: bool, *refs: Any
) -> None:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    old: Operands = jax.tree.unflatten(tree, refs[: tree.num_leaves])
    new = spec.results(old, refs[tree.num_leaves :])

    rows, per_segment = np.int32(tile[0]), np.int32(layout.blocks_per_segment)
    number = pl.program_id(0) * rows + lax.broadcasted_iota(jnp.int32, (tile[0], 1), 0)
    position = lax.broadcasted_iota(jnp.int32, (1, tile[1]), 1)
    start = lax.rem(number, per_segment) * np.int32(layout.block)
    segment = lax.div(number, per_segment)
    exists = number < layout.segments * layout.blocks_per_segment
    column = start + position
    if layout.bits == 4:
        # Each half of a block takes a half of the tile, so a byte's codes lie a fixed way apart.
        middle = np.int32(tile[1] // 2)
        upper, pair = lax.div(position, middle), lax.rem(position, middle)
        half = (jnp.minimum(layout.segment - start, layout.block) + 1) >> 1
        if layout.segment % tile[1]:
            position = upper * half + pair
            column = jnp.where(pair < half, start + position, np.int32(layout.segment))
    # A block narrower than the tile is a whole segment, so this also masks the tile's padding.
    valid = exists & (column < layout.segment)
    values = (jnp.broadcast_to(segment, tile), column)

    def load(ref: Any, at: Any = values, mask: jax.Array = valid) -> jax.Array:
        return triton.load(ref.at[at], mask=mask, other=jnp.zeros((), ref.dtype))

    def store(ref: Any, value: jax.Array, at: Any = values, mask: jax.Array = valid) -> None:
        triton.store(ref.at[at], value.astype(ref.dtype), mask=mask)

    def load_moment(ref: Any, kind: MomentKind) -> jax.Array:
        if layout.bits == 8:
            return load(ref).astype(jnp.int32) if old.metas else load(ref)
        pairs = load(ref, (values[0], (start >> 1) + pair)).astype(jnp.int32)
        return from_nibbles(pairs >> (upper * 4), kind)

    def store_moment(ref: Any, moment: jax.Array) -> None:
        if layout.bits == 8:
            return store(ref, moment)
        pairs = ((moment & 15) << (upper * 4)).reshape(tile[0], 2, -1).sum(1, dtype=jnp.int32)
        place = lax.broadcasted_iota(jnp.int32, (1, tile[1] // 2), 1)
        at = (jnp.broadcast_to(segment, pairs.shape), (start >> 1) + place)
        return store(ref, pairs, at, exists & (place < half))

    x = Operands(
        old.scalars,
        old.step_count[0],
        load(old.grad),
        None if old.param is None else load(old.param),
        tuple(map(load_moment, old.moments, spec.rule.moments.values())),
        tuple(load(ref, number, exists) for ref in old.metas),
    )
    index = segment.astype(jnp.uint32) * np.uint32(layout.segment) + column.astype(jnp.uint32)
    blocks = Blocks(
        layout.bits, number.astype(jnp.uint32), position.astype(jnp.uint32), index, valid
    )
    scalars = [old.scalars[i] for i in range(old.scalars.shape[0])]
    result = block_step(spec, scalars, x, blocks)

    if not interpret:
        # Threads of several warps may read a word that one of them overwrites in place.
        triton.debug_barrier()
    for name in spec.output.arrays(old):
        store(getattr(new, name), getattr(result, name))
    for ref, moment in zip(new.moments, result.moments, strict=True):
        store_moment(ref, moment)
    for ref, meta in zip(new.metas, result.metas, strict=True):
        store(ref, meta, number, exists)


BACKEND = Backend(
    name="pallas",
    platform="cuda",
    summary="Triton supports this card",
    step=step,
    device_problem=_device_problem,
    shard_problem=_shard_problem,
    takes_float_state=False,
)
