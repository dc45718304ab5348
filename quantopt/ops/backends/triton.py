"""The GPU back end of JAX 0.10: ``block_step`` on a tile of blocks, lowered through Triton.

Arrays are seen as ``(segments, values)``. A program takes consecutive blocks, one in each row of
its tile, wherever they lie, so narrow and ragged leaves fill a tile as well as wide ones do.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.backends.base import Backend, Target, float_state
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import MAX_BLOCK, Layout, ceil_div
from quantopt.ops.codec.packing import from_nibbles
from quantopt.ops.codec.tiles import locate
from quantopt.ops.operands import Operands, Results
from quantopt.ops.step import Blocks, StepSpec, block_step

_TILE_VALUES = 1024  # Four warps, eight values a thread.
_WARPS = 4


def _problem(spec: StepSpec, x: Operands, target: Target) -> str | None:
    if target.capability < (8, 0):
        return (
            f"JAX {jax.__version__} has no kernel for the {target.kind}, whose compute capability "
            "is below 8.0. From JAX 0.11 on, which needs Python 3.12, a T4 has one"
        )
    # Pallas takes 64-bit offsets only for arrays of over 2**32 bytes, and Triton reads the 32-bit
    # ones as signed. Between the two, they would turn negative.
    layout = x.tiling
    sizes = [(a.size, a.dtype.itemsize) for a in jax.tree.leaves(x)]
    sizes += [(x.grad.size, each.dtype.itemsize) for each in spec.output.arrays(x).values()]
    wraps = any(2**31 < size <= 2**32 // width for size, width in sizes)
    if wraps or max(layout.segment, layout.blocks) >= 2**31 - MAX_BLOCK:
        return (
            f"Triton cannot address a shard of shape {x.grad.shape}, unless it is sharded further"
        )
    return None


def step(spec: StepSpec, x: Operands, target: Target) -> Results:
    """Steps one leaf."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    layout = x.tiling
    width = pl.next_power_of_2(layout.block)
    tile = (max(_TILE_VALUES // width, 1), width)
    blocks = layout.blocks

    def view(array: jax.Array) -> jax.Array:
        return array.reshape(layout.segments, -1)

    views = x.map_values(view)._replace(
        step_count=x.step_count.reshape(1),
        seed=None if x.seed is None else x.seed.reshape(1),
        metas=tuple(meta.reshape(blocks) for meta in x.metas),
    )
    tree = jax.tree.structure(views)
    results = pl.pallas_call(
        functools.partial(_kernel, spec, layout, tile, tree, bool(target.interpret)),
        out_shape=jax.tree.leaves(spec.result_types(views)),
        grid=(ceil_div(blocks, tile[0]),),
        input_output_aliases=spec.aliases(x),
        compiler_params=triton.CompilerParams(num_warps=_WARPS, num_stages=1),
        interpret=bool(target.interpret),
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

    number = pl.program_id(0) * np.int32(tile[0]) + lax.broadcasted_iota(jnp.int32, (tile[0], 1), 0)
    at = locate(layout, number, lax.broadcasted_iota(jnp.int32, (1, tile[1]), 1), tile[1])
    exists, valid, values = at.exists, at.valid, (jnp.broadcast_to(at.segment, tile), at.column)

    def load(ref: Any, at: Any = values, mask: jax.Array = valid) -> jax.Array:
        return triton.load(ref.at[at], mask=mask, other=jnp.zeros((), ref.dtype))

    def store(ref: Any, value: jax.Array, at: Any = values, mask: jax.Array = valid) -> None:
        triton.store(ref.at[at], value.astype(ref.dtype), mask=mask)

    def load_moment(ref: Any, kind: MomentKind) -> jax.Array:
        if at.shift is None:
            return load(ref).astype(jnp.int32) if old.metas else load(ref)
        return from_nibbles(load(ref, (values[0], at.byte)).astype(jnp.int32) >> at.shift, kind)

    def store_moment(ref: Any, moment: jax.Array) -> None:
        if at.shift is None:
            return store(ref, moment)
        pairs = ((moment & 15) << at.shift).reshape(tile[0], 2, -1).sum(1, dtype=jnp.int32)
        low = locate(layout, number, lax.broadcasted_iota(jnp.int32, (1, tile[1] // 2), 1), tile[1])
        return store(ref, pairs, (jnp.broadcast_to(at.segment, pairs.shape), low.byte), low.valid)

    x = Operands(
        old.scalars,
        old.step_count[0],
        load(old.grad),
        None if old.param is None else load(old.param),
        tuple(map(load_moment, old.moments, spec.rule.moments.values())),
        tuple(load(ref, number, exists) for ref in old.metas),
        None if old.correction is None else load(old.correction),
        None if old.seed is None else old.seed[0],
    )
    position = at.position.astype(jnp.uint32)
    blocks = Blocks(layout.bits, number.astype(jnp.uint32), position, at.index(layout), valid)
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
    kernel="triton",
    platform="cuda",
    summary="Triton has a kernel for this GPU",
    step=step,
    problem=_problem,
    declines=float_state,
)
