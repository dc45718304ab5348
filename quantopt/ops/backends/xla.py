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

from quantopt.ops.backends.base import Backend, Target
from quantopt.ops.codec import grids, packing
from quantopt.ops.codec.layout import Layout, ceil_div
from quantopt.ops.operands import Operands, Results
from quantopt.ops.ordering import in_a_branch
from quantopt.ops.step import Blocks, StepSpec, apply_rule, block_step, gradient, to_encode
from quantopt.ops.stochastic import flat_index

CHUNK_VALUES = 1 << 20
"""The most coded values that a CPU steps at once, which bounds the temporaries."""
_ACCELERATOR_CHUNK = 1 << 24
_MOST_COPIES = 24  # For each of three moments, six to measure it and one to encode it; and outputs.


def step(spec: StepSpec, x: Operands, target: Target | None = None) -> Results:
    """Steps one leaf."""
    if not x.metas:
        return block_step(spec, list(x.scalars), x, None)
    if spec.one_block:
        return _step_one_block(spec, x)
    on_cpu, whole = target is None or target.platform == "cpu", _blocks(x.layout, x.layout)
    if on_cpu:
        if x.grad.size > CHUNK_VALUES // 4:
            return _step_in_chunks(spec, x, on_cpu)
        return _step_blocks(spec, x, x.layout, whole)
    if x.layout.bits == 4 and x.grad.size > 2 * _ACCELERATOR_CHUNK:  # Packing takes temporaries.
        return _step_in_chunks(spec, x, on_cpu)
    return _step_in_two_passes(spec, x, x.layout, whole)


def _step_in_two_passes(spec: StepSpec, x: Operands, layout: Layout, blocks: Blocks) -> Results:
    """Reads a leaf once to choose the grids, and again to write the results.

    XLA stores any value that several results depend on, which would be the moments as floats. So
    each reduction and each result has a computation of its own, whose small inputs differ by a zero
    that XLA cannot see. It then merges the computations that read the same large arrays.
    """
    zeros, chosen = iter(lax.optimization_barrier(jnp.zeros(_MOST_COPIES, jnp.uint32))), []

    def apart(x: Operands) -> Operands:
        zero = next(zeros)
        metas = tuple(meta + zero for meta in x.metas)
        return x._replace(scalars=x.scalars + zero.astype(jnp.float32), metas=metas)

    def values(moment: int) -> jax.Array:
        tiled = _tiled(spec, apart(x), layout)
        scalars = list(tiled.scalars)
        moments = apply_rule(spec, scalars, gradient(spec, scalars, tiled), tiled)[1]
        return to_encode(spec, moments, blocks)[moment]

    for i, kind in enumerate(spec.rule.moments.values()):
        old, again = (
            grids.Grid.unpack(packing.split_meta(x.metas[i], layout)),
            functools.partial(values, i),
        )
        chosen.append(grids.choose(again(), kind, layout.bits, old, -1, spec.narrow, again))
    x, chosen = lax.optimization_barrier((x, chosen))
    blocks = blocks._replace(chosen=chosen)
    write = _step_unpadded if layout.bits == 8 else _step_blocks
    *of_moments, new = (write(spec, apart(x), layout, blocks) for _ in range(len(chosen) + 1))
    return new._replace(moments=tuple(each.moments[i] for i, each in enumerate(of_moments)))


def _step_unpadded(spec: StepSpec, x: Operands, layout: Layout, blocks: Blocks) -> Results:
    """Is :func:`_step_blocks` once the grids are chosen, with no large array reshaped or padded.

    XLA fuses no further than a reshape that a value crosses twice, and cannot pad in place.
    """

    def for_each_value(array: jax.Array) -> jax.Array:
        shape = layout.segments, layout.blocks_per_segment, layout.block
        return packing.join(jnp.broadcast_to(array, shape), layout)

    fields = {name: getattr(blocks, name) for name in ("number", "position", "index", "chosen")}
    flat = x._replace(
        moments=tuple(codes.astype(jnp.int32) for codes in x.moments),
        metas=tuple(for_each_value(packing.split_meta(meta, layout)) for meta in x.metas),
    )
    places = blocks._replace(valid=None, **jax.tree.map(for_each_value, fields))
    new = block_step(spec, list(x.scalars), flat, places)
    codes = tuple(now.astype(old.dtype) for now, old in zip(new.moments, x.moments, strict=True))
    return new._replace(moments=codes, metas=_step_blocks(spec, x, layout, blocks).metas)


def _step_one_block(spec: StepSpec, x: Operands) -> Results:
    """Reshapes nothing, so that the partitioner can split it like any reduction."""
    shape = x.grad.shape
    position = flat_index(shape)
    blocks = Blocks(8, jnp.zeros((), jnp.uint32), position, position, axis=tuple(range(len(shape))))
    codes = tuple(m.astype(jnp.int32) for m in x.moments)
    new = block_step(spec, list(x.scalars), x._replace(moments=codes), blocks)
    stored = (code.astype(old.dtype) for code, old in zip(new.moments, x.moments, strict=True))
    return new._replace(moments=tuple(stored))


def _step_in_chunks(spec: StepSpec, x: Operands, on_cpu: bool) -> Results:
    """Loops over a large leaf in place. Stepped whole, it takes several float32 copies."""
    layout = x.layout
    block = layout.block
    # XLA unrolls a loop of one iteration, and then holds the temporaries of many leaves at once.
    limit = min(CHUNK_VALUES if on_cpu else _ACCELERATOR_CHUNK, x.grad.size // 2)
    flat = x.map_values(lambda array: array.reshape(layout.segments, -1))
    arrays = spec.output.arrays(x)
    overwritten = {name: each.overwrites for name, each in arrays.items() if each.overwrites}

    def chunk(row: Any, rows: int, column: Any, values: int, held: Results) -> Results:
        first, count = column // block, ceil_div(values, block)
        at = (row, column), (row, column // (8 // layout.bits)), (row, first)
        widths = values, ceil_div(values * layout.bits, 8), count

        def take(arrays: Any, which: int) -> Any:
            size = (rows, widths[which])
            return jax.tree.map(lambda a: lax.dynamic_slice(a, at[which], size), arrays)

        def put(arrays: Any, parts: Any, which: int) -> Any:
            return jax.tree.map(
                lambda a, part: lax.dynamic_update_slice(a, part, at[which]), arrays, parts
            )

        now = flat._replace(**{old: getattr(held, new) for new, old in overwritten.items()})
        part = x._replace(
            grad=take(now.grad, 0),
            param=take(now.param, 0),
            correction=take(now.correction, 0),
            moments=take(held.moments, 1),
            metas=take(held.metas, 2),
        )
        window = _Window((rows, values), 1, count, layout.bits, block)
        blocks = _blocks(window, layout, row, column)
        step = functools.partial(
            _step_blocks if on_cpu else _step_in_two_passes, spec, part, window, blocks
        )
        # If the reads of the old arrays were fused into the writes, XLA would copy those arrays
        # whole for every chunk. So the chunk is finished first.
        new = in_a_branch(step, x.step_count) if on_cpu else lax.optimization_barrier(step())
        return Results(
            put(held.moments, new.moments, 1),
            put(held.metas, new.metas, 2),
            **{name: put(getattr(held, name), getattr(new, name), 0) for name in arrays},
        )

    def band(row: Any, rows: int, held: Results) -> Results:
        width = max(limit // block, 1) * block
        return _sweep(layout.segment, width, functools.partial(chunk, row, rows), held)

    most = max(limit // layout.segment, 1)
    # A height that divides the leaf saves compiling a second, shorter chunk.
    height = next((n for n in range(most, most // 2, -1) if layout.segments % n == 0), most)
    first = {name: jnp.zeros_like(flat.grad, each.dtype) for name, each in arrays.items()}
    first |= {new: getattr(flat, old) for new, old in overwritten.items()}
    new = _sweep(layout.segments, height, band, Results(flat.moments, flat.metas, **first))
    like = spec.result_types(x)
    return jax.tree.map(lambda array, old: array.reshape(old.shape), new, like)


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


def _blocks(layout: Layout, leaf: Layout, row: Any = 0, first: Any = 0) -> Blocks:
    """Places a part of a leaf, which starts at the value ``first`` of the segment ``row``."""
    block = np.uint32(layout.block)
    segment = row + jnp.arange(layout.segments, dtype=jnp.uint32).reshape(-1, 1, 1)
    in_segment = jnp.arange(layout.blocks_per_segment, dtype=jnp.uint32).reshape(1, -1, 1)
    position = jnp.arange(layout.block, dtype=jnp.uint32).reshape(1, 1, -1)
    column = in_segment * block + position
    return Blocks(
        bits=layout.bits,
        number=segment * np.uint32(leaf.blocks_per_segment) + first // layout.block + in_segment,
        position=position,
        index=segment * np.uint32(leaf.segment % 2**32) + first + column,
        valid=column < np.uint32(layout.segment) if layout.segment % layout.block else None,
    )


def _tiled(spec: StepSpec, x: Operands, layout: Layout) -> Operands:
    kinds = spec.rule.moments.values()
    return x._replace(
        grad=packing.split(x.grad, layout),
        param=None if x.param is None else packing.split(x.param, layout),
        correction=None if x.correction is None else packing.split(x.correction, layout),
        moments=tuple(
            packing.split_codes(m, layout, k) for m, k in zip(x.moments, kinds, strict=True)
        ),
        metas=tuple(packing.split_meta(meta, layout) for meta in x.metas),
    )


def _step_blocks(spec: StepSpec, x: Operands, layout: Layout, blocks: Blocks) -> Results:
    kinds = spec.rule.moments.values()
    new = block_step(spec, list(x.scalars), _tiled(spec, x, layout), blocks)
    return Results(
        tuple(packing.join_codes(m, layout, k) for m, k in zip(new.moments, kinds, strict=True)),
        tuple(meta.reshape(layout.meta_shape) for meta in new.metas),
        **{name: packing.join(getattr(new, name), layout) for name in spec.output.arrays(x)},
    )


BACKEND = Backend(
    name="xla",
    kernel="xla",
    platform=None,
    summary="it runs everywhere",
    step=step,
    trusted=True,
)
