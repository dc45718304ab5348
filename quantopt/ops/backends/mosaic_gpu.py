"""The GPU back end: the formulas of ``step.py`` on a tile of blocks, as a Pallas Mosaic GPU kernel.

A warpgroup takes consecutive blocks, one in each row of its tile, wherever they lie. Values go
straight from global memory to registers, and no thread touches another's.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.backends import mosaic_interpreter
from quantopt.ops.backends.base import Backend, Target, float_state
from quantopt.ops.codec.layout import MAX_BLOCK, Layout, ceil_div
from quantopt.ops.codec.packing import from_nibbles
from quantopt.ops.codec.tiles import Addresses, Places, locate
from quantopt.ops.operands import Arrays, Operands, Results
from quantopt.ops.step import Blocks, StepSpec, apply_rule, gradient, stored, write_output

_THREADS = 128
# The kernel writes through its operands. These releases of XLA fuse a neighbouring slice into the
# call, and then give an operand and its result different memory, so the result is never written.
# A barrier on each side prevents that. Other releases do not need the copies that it costs.
_SPLITS_ALIASES = (0, 11, 1) <= jax.__version_info__ < (0, 12, 1)


def _problem(spec: StepSpec, x: Operands, target: Target) -> str | None:
    if target.capability < (7, 5):  # A compiler that lacks an instruction aborts the process.
        return f"the GPU kernel needs a T4 or a later GPU, and this is a {target.kind}"
    # Blocks are numbered in int32, and so are the values of a tile, from its first segment on.
    if max(x.tiling.blocks, 2 * x.tiling.segment) >= 2**31 - _THREADS * MAX_BLOCK:
        return f"Mosaic GPU cannot address a shard of shape {x.grad.shape}"
    return None


@dataclasses.dataclass(frozen=True)
class Tile:
    """A tile of ``width`` cells in each row, which ``lanes`` threads hold ``vector`` at a time."""

    lanes: int
    vector: int
    width: int

    @classmethod
    def of(cls, layout: Layout) -> Tile:
        """Pads least, and then gives a thread as near 8 values as it can."""
        parts = 8 // layout.bits
        vector = 1 if layout.segment % parts else math.gcd(4, layout.segment // parts)

        def with_lanes(lanes: int) -> Tile:
            unit = parts * lanes * vector
            return cls(lanes, vector, ceil_div(layout.block, unit) * unit)

        tiles = [with_lanes(lanes) for lanes in (4, 8, 16, 32)]
        # A thread's fixed work costs as much as three values. Past 20 it takes too many registers.
        light = [tile for tile in tiles if tile.width <= 20 * tile.lanes] or tiles[-1:]
        return min(light, key=lambda tile: tile.width + 3 * tile.lanes)

    @property
    def rows(self) -> int:
        """Blocks in a tile."""
        return _THREADS // self.lanes


def step(spec: StepSpec, x: Operands, target: Target) -> Results:
    """Steps one leaf."""
    layout, written, types = x.tiling, spec.output.arrays(x), spec.result_types(x)
    flat = jax.tree.map(lambda array: array.reshape(-1), x)
    changed = ["moments", "metas", *filter(None, (each.overwrites for each in written.values()))]
    # XLA could copy a gradient that is still needed, if it went in as a ref.
    refs = jax.tree.map(jax.new_ref, _unfused({name: getattr(flat, name) for name in changed}))
    outputs = {
        name: refs[each.overwrites]
        if each.overwrites
        else jax.new_ref(lax.empty((x.grad.size,), each.dtype))
        for name, each in written.items()
    }
    results, tile = Results(refs["moments"], refs["metas"], **outputs), Tile.of(layout)

    def body(inputs: Operands, number: jax.Array, held: Any, memory: Any) -> None:
        _kernel(spec, layout, tile, inputs._replace(**refs), results, number, held, memory)

    inputs, tiles = flat._replace(**dict.fromkeys(changed)), ceil_div(layout.blocks, tile.rows)
    if target.interpret:
        held = mosaic_interpreter.TileLayout()
        lax.fori_loop(
            0, tiles, lambda i, _: body(inputs, jnp.int32(i), held, mosaic_interpreter), None
        )
    else:
        _launch(body, inputs, tile, tiles, f"quantopt_{spec.rule.name}")
    new = _unfused(jax.tree.map(jax.freeze, results))
    return jax.tree.map(lambda array, like: array.reshape(like.shape), new, types)


def _unfused(arrays: Any) -> Any:
    return lax.optimization_barrier(arrays) if _SPLITS_ALIASES else arrays


def _launch(body: Callable[..., None], inputs: Operands, tile: Tile, tiles: int, name: str) -> None:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from quantopt.ops.backends import mosaic_memory
    from quantopt.ops.backends.mosaic_layouts import TileLayout

    arrays, tree = jax.tree.flatten(inputs)

    def kernel(*refs: Any) -> None:
        held = TileLayout(tile.lanes, tile.vector)
        body(jax.tree.unflatten(tree, refs), lax.axis_index("tile"), held, mosaic_memory)

    pl.kernel(
        kernel,
        out_type=(),
        mesh=plgpu.Mesh(grid=(tiles,), grid_names=("tile",)),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,  # There is no shared memory.
            approx_math=True,
        ),
        name=name,
    )(*arrays)


def offsets(
    layout: Layout, tile: Tile, number: jax.Array, cell: jax.Array, first: jax.Array
) -> list[jax.Array]:
    """Returns where each value, byte of codes and word of metadata lies, or -1 for none.

    The first two count from the start of segment ``first``.
    """
    at = locate(layout, number, cell, tile.width)
    segment, masked = at.segment - first, np.int32(-1)
    return [
        jnp.where(at.valid, segment * layout.segment + at.column, masked),
        jnp.where(at.valid, segment * layout.segment_bytes + at.byte, masked),
        jnp.where(at.exists, number, masked),
    ]


def _kernel(
    spec: StepSpec,
    layout: Layout,
    tile: Tile,
    old: Operands,
    new: Results,
    tile_number: jax.Array,
    held: Any,
    memory: Any,
) -> None:
    """Steps one tile. ``held`` is a ``TileLayout``, and ``memory`` loads and stores.

    Fences keep three phases apart, so that a thread waits for memory once and needs few registers:

    1. It loads everything.
    2. It applies the rule to a few cells at a time, and stores the output.
    3. It encodes the new moments, and stores them.
    """
    first_block = tile_number * np.int32(tile.rows)
    first = lax.div(first_block, np.int32(layout.blocks_per_segment))
    where = first_block + held.iota((tile.rows,)), held.iota((tile.rows, tile.width))
    padded = bool(layout.block != tile.width or layout.segment % tile.width)
    masked = padded or layout.blocks % tile.rows != 0
    pitch = tile.lanes * tile.vector if layout.bits == 8 else 0
    at_value, at_byte, at_word = held.call(functools.partial(offsets, layout, tile), *where, first)
    values = Addresses(first, layout.segment, at_value, held.cells, masked, pitch)
    codes = values._replace(stride=layout.segment_bytes, offsets=at_byte)
    words = Addresses(first, 0, at_word, held.rows, masked, 0)

    scalars = [old.scalars[i] for i in range(len(old.scalars))]
    x = Operands(
        scalars=None,  # type: ignore[arg-type]
        step_count=old.step_count[0],
        seed=None if old.seed is None else old.seed[0],
        grad=memory.load(old.grad, values),
        param=None if old.param is None else memory.load(old.param, values),
        moments=tuple(memory.load(ref, codes) for ref in old.moments),
        metas=tuple(memory.load(ref, words) for ref in old.metas),
        correction=None if old.correction is None else memory.load(old.correction, values),
    )
    memory.fence()

    def advance(scalars: list[jax.Array], x: Operands, where: Arrays) -> tuple[Any, Arrays]:
        at = locate(layout, where[0], where[1], tile.width)
        x = _widened(spec, x, at)
        g = gradient(spec, scalars, x)
        direction, moments = apply_rule(spec, scalars, g, x)
        return write_output(spec, scalars, direction, g, x, at.index(layout)), moments

    arrays, moments = held.call_in_parts(advance, scalars, x, where)
    for name in spec.output.arrays(old):
        ref = getattr(new, name)
        memory.store(ref, values, arrays[name].astype(ref.dtype))
    memory.fence()

    def encode(scalars: list[jax.Array], x: Operands, where: Arrays, moments: Arrays) -> Results:
        at = locate(layout, where[0], where[1], tile.width)
        valid = at.valid if padded and not spec.rule.keeps_zeros else None  # Padding loads as zero.
        number, position = where[0].astype(jnp.uint32), at.position.astype(jnp.uint32)
        blocks = Blocks(layout.bits, number, position, None, valid)
        state = stored(spec, scalars, moments, _widened(spec, x, at), blocks)
        if at.shift is None:
            return state
        return state._replace(moments=tuple((m & 15) << at.shift for m in state.moments))

    state = held.call(encode, scalars, x, where, moments)
    for ref, moment in zip(new.moments, state.moments, strict=True):
        memory.store(ref, codes, moment.astype(ref.dtype), fold=layout.bits == 4)
    for ref, meta in zip(new.metas, state.metas, strict=True):
        memory.store(ref, words, meta)


def _widened(spec: StepSpec, x: Operands, at: Places) -> Operands:
    """Makes codes and corrections int32. Mosaic cannot select between 8-bit values."""
    moments = tuple(m.astype(jnp.int32) for m in x.moments) if x.metas else x.moments
    if at.shift is not None:
        moments = tuple(
            map(from_nibbles, (m >> at.shift for m in moments), spec.rule.moments.values())
        )
    correction = None if x.correction is None else x.correction.astype(jnp.int32)
    return x._replace(moments=moments, correction=correction)


BACKEND = Backend(
    name="pallas",
    kernel="mosaic_gpu",
    platform="cuda",
    summary="Mosaic GPU has a kernel for this GPU",
    step=step,
    problem=_problem,
    declines=float_state,
)
