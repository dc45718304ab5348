"""The TPU back end: the step as a Pallas kernel over windows of 128 rows.

A TPU reduces cheaply down its sublanes, and slowly across its lanes. So each window's gradient and
codes are transposed into scratch memory, where a block lies down the sublanes, each row of the leaf
has a lane, and one vector holds the grids of 128 blocks. The results are transposed back.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt.ops.backends.base import Backend, Target, float_state
from quantopt.ops.backends.tpu_windows import LANES, Windows
from quantopt.ops.codec.layout import ceil_div
from quantopt.ops.codec.packing import from_nibbles
from quantopt.ops.operands import Operands, Results
from quantopt.ops.outputs import Direction
from quantopt.ops.step import Blocks, StepSpec, gradient, step_moments, write_output

_MIN_ROWS = 32
_MAX_BLOCKS_IN_ROW = 2048  # The metadata of 128 whole rows stays in vector memory.
_VECTOR_MEMORY = 48 << 20


def _declines(x: Operands) -> str | None:
    if x.metas and Windows.of(x.layout).rows < _MIN_ROWS:
        return "the leaf has too few rows to fill a TPU's lanes"
    return float_state(x)


def _problem(spec: StepSpec, x: Operands, target: Target) -> str | None:
    if not target.kind:
        return "no kind of TPU is named. Lower the step under a mesh that has an abstract device"
    if x.metas and re.search(r"\bv[23]\b", target.kind):
        return f"a {target.kind} has no casts to 8 bits"
    if x.metas and Windows.of(x.layout).blocks > _MAX_BLOCKS_IN_ROW:
        return f"the rows of shape {x.grad.shape} are too long for the TPU kernel"
    return None


def _vector_memory(target: Target) -> int:
    """Returns the bytes that the kernel may take. A core has from 16 MiB up, by its generation."""
    from jax.experimental.pallas import tpu as pltpu

    if target.interpret:
        return _VECTOR_MEMORY
    return min(_VECTOR_MEMORY, pltpu.get_tpu_info().vmem_capacity_bytes * 7 // 8)


def step(spec: StepSpec, x: Operands, target: Target) -> Results:
    """Steps one leaf."""
    floats = jax.tree.leaves((x.grad, x.param, x.moments, spec.result_types(x).update))
    run = _step_float16 if any(array.dtype == jnp.float16 for array in floats) else _step
    return run(spec, target, x)


def _step_float16(spec: StepSpec, target: Target, x: Operands) -> Results:
    """TPUs have no float16 of their own, so the kernel works on float32 copies."""
    wide = jax.tree.map(lambda a: a.astype(jnp.float32) if a.dtype == jnp.float16 else a, x)
    inner = dataclasses.replace(spec, output=Direction(over_gradient=True))
    param = wide.param if inner.reads_param else None
    new = _step(inner, target, wide._replace(param=param, correction=None, seed=None))
    moments = tuple(m.astype(was.dtype) for m, was in zip(new.moments, x.moments, strict=True))
    scalars = list(x.scalars)
    arrays = write_output(spec, scalars, new.update, gradient(spec, scalars, x), x)
    return Results(moments, new.metas, **arrays)


def _step(spec: StepSpec, target: Target, x: Operands) -> Results:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    windows = Windows.of(x.tiling)
    per_byte, lag = 8 // windows.layout.bits, int(windows.halo > 0)
    views = x.map_values(lambda array: array.reshape(windows.batch, windows.rows, -1))
    views = views._replace(
        step_count=x.step_count.astype(jnp.int32).reshape(1),
        seed=None if x.seed is None else x.seed.astype(jnp.int32).reshape(1),
        metas=tuple(meta.mT for meta in views.metas),
    )
    types = spec.result_types(views)

    def specs(arrays: Any, window: Callable[[Any], Any]) -> list[Any]:
        def columns(width: int) -> Any:
            return pl.BlockSpec((None, LANES, width), lambda b, i, j: (b, i, window(j)))

        words = pl.BlockSpec((None, windows.blocks, LANES), lambda b, i, j: (b, 0, i))
        each = jax.tree.map(lambda _: columns(windows.width), arrays)._replace(
            moments=(columns(windows.width // per_byte),) * len(arrays.moments),
            metas=(words,) * len(arrays.metas),
        )
        return jax.tree.leaves(each)

    reads = specs(views, lambda j: jnp.minimum(j, windows.count - 1))
    for i, array in enumerate(jax.tree.leaves(views)):
        if array.ndim == 1:
            reads[i] = pl.BlockSpec(memory_space=pltpu.SMEM)
    # A short block is read and written at full length, so there is room past the last column.
    height = (1 + lag) * windows.width + ceil_div(windows.layout.block, LANES) * LANES
    dtypes = [jnp.float32, *[jnp.int32 if x.metas else jnp.float32] * len(x.moments)]
    transposed = [pltpu.VMEM((height, LANES), dtype) for dtype in dtypes]
    weights = {name: pltpu.VMEM((LANES, windows.width), a.dtype) for name, a in _weights(x).items()}
    results = pl.pallas_call(
        functools.partial(_kernel, spec, windows, jax.tree.structure(views)),
        out_shape=jax.tree.leaves(types),
        grid=(windows.batch, ceil_div(windows.rows, LANES), windows.count + lag),
        in_specs=reads,
        out_specs=specs(types, lambda j: jnp.maximum(j - lag, 0)),
        scratch_shapes=[_Scratch(transposed, transposed, weights)],
        input_output_aliases=spec.aliases(x),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"),
            vmem_limit_bytes=_vector_memory(target),
        ),
        interpret=bool(target.interpret),
        name=f"quantopt_{spec.rule.name}",
    )(*jax.tree.leaves(views))
    new = spec.results(x, results)
    new = new._replace(metas=tuple(meta.mT for meta in new.metas))
    return jax.tree.map(lambda array, like: array.reshape(like.shape), new, spec.result_types(x))


class _Scratch(NamedTuple):
    """Vector memory that lasts from one window to the next.

    Attributes:
        before: The gradient and the old codes, transposed.
        after: The direction and the new codes, transposed.
        weights: With a halo, the parameter and correction of the window that is being stepped.
    """

    before: list[Any]
    after: list[Any]
    weights: dict[str, Any]


def _weights(x: Operands) -> dict[str, Any]:
    arrays = {"param": x.param, "correction": x.correction}
    return {name: array for name, array in arrays.items() if array is not None}


def _kernel(spec: StepSpec, windows: Windows, tree: Any, *refs: Any) -> None:
    from jax.experimental import pallas as pl

    old: Operands = jax.tree.unflatten(tree, refs[: tree.num_leaves])
    new, scratch = spec.results(old, refs[tree.num_leaves : -1]), refs[-1]
    scalars = [old.scalars[i] for i in range(old.scalars.shape[0])]
    first_row = pl.program_id(0) * windows.rows + pl.program_id(1) * LANES
    iteration = pl.program_id(2)
    x = old._replace(
        step_count=old.step_count[0].astype(jnp.uint32),
        seed=None if old.seed is None else old.seed[0].astype(jnp.uint32),
        grad=old.grad[...],
        **{name: ref[...] for name, ref in _weights(old).items()},
    )
    inputs = gradient(spec, scalars, x), *(ref[...] for ref in old.moments)
    step_window = functools.partial(_step_window, spec, windows, scalars, new, scratch, first_row)
    if not windows.halo:
        for before, values in zip(scratch.before, inputs, strict=True):
            before[: values.shape[1]] = values.astype(before.dtype).T
        step_window(x, iteration)
        return

    # A window is stepped one iteration late, when the next has come in behind it.
    for before, after, values in zip(scratch.before, scratch.after, inputs, strict=True):
        width = values.shape[1]
        halo = windows.halo * width // windows.width
        before[:width], after[:halo] = before[width : 2 * width], after[width : width + halo]
        before[width : 2 * width] = values.astype(before.dtype).T
    earlier = x._replace(**{name: ref[...] for name, ref in scratch.weights.items()})
    pl.when(iteration > 0)(lambda: step_window(earlier, iteration - 1))
    for name, values in _weights(x).items():
        scratch.weights[name][...] = values


def _step_window(
    spec: StepSpec,
    windows: Windows,
    scalars: list[jax.Array],
    new: Results,
    scratch: _Scratch,
    first_row: jax.Array,
    x: Operands,
    window: jax.Array,
) -> None:
    """Steps the blocks that start in a window, and writes its results."""
    from jax.experimental import pallas as pl

    row = first_row + lax.broadcasted_iota(jnp.int32, (1, LANES), 1)

    # The last window may hold nothing but the end of a block that the one before has stepped.
    @pl.when(not windows.halo or windows.first_block(window) < windows.blocks)
    def _() -> None:
        for place in range(windows.most_blocks):
            _step_block(spec, windows, scalars, x, new, scratch, row, window, place)

    shape = LANES, windows.width
    rows = first_row + lax.broadcasted_iota(jnp.int32, shape, 0)
    columns = window * windows.width + lax.broadcasted_iota(jnp.int32, shape, 1)
    index = (rows * windows.columns + columns).astype(jnp.uint32)
    g, direction = (refs[0][: windows.width].T for refs in (scratch.before, scratch.after))
    for name, values in write_output(spec, scalars, direction, g, x, index).items():
        getattr(new, name)[...] = values
    for ref, after in zip(new.moments, scratch.after[1:], strict=True):
        ref[...] = after[: ref.shape[1]].T.astype(ref.dtype)


def _step_block(
    spec: StepSpec,
    windows: Windows,
    scalars: list[jax.Array],
    x: Operands,
    new: Results,
    scratch: _Scratch,
    row: jax.Array,
    window: jax.Array,
    place: int,
) -> None:
    """Steps one block of each row, in the scratch memory."""
    from jax.experimental import pallas as pl

    layout, per_byte = windows.layout, 8 // windows.layout.bits
    before, after = scratch.before, scratch.after
    # A window with fewer blocks than the most steps its last one again, to the same effect.
    last = jnp.minimum(windows.first_block(window + 1), windows.blocks) - 1
    block = windows.first_block(window) + place
    if windows.halo:
        block = jnp.minimum(block, last)
        column, byte, within = windows.start(block)
        column, byte = column - window * windows.width, byte - window * (windows.width // per_byte)
    else:
        column, byte, within = windows.start(place)
        within = windows.start(block)[2] if windows.segments == 1 else within
    ragged = layout.segment % layout.block != 0
    length = _least(layout.segment - within, layout.block) if ragged else layout.block

    # With 4-bit codes a block has two halves, which share their bytes.
    span = ceil_div(layout.block, per_byte)
    half = (length + 1) // 2 if per_byte == 2 else length
    starts = [column, column + half][:per_byte]
    cell = lax.broadcasted_iota(jnp.int32, (span, 1), 0)
    position = jnp.concatenate([cell, cell + half][:per_byte])
    valid = (jnp.concatenate([cell] * per_byte) < half) & (position < length)

    def read_moment(ref: Any, kind: Any) -> jax.Array:
        stored = ref[pl.ds(byte, span)]
        return (
            stored if per_byte == 1 else from_nibbles(jnp.concatenate([stored, stored >> 4]), kind)
        )

    word = pl.ds(jnp.minimum(block, last), 1)
    part = x._replace(
        moments=tuple(map(read_moment, before[1:], spec.rule.moments.values())),
        metas=tuple(ref[word] for ref in x.metas),
    )
    blocks = Blocks(
        bits=layout.bits,
        number=(row * windows.blocks + block).astype(jnp.uint32),
        position=position.astype(jnp.uint32),
        index=None,
        valid=valid if ragged or layout.block % per_byte else None,
        axis=0,
    )
    g = jnp.concatenate([before[0][pl.ds(start, span)] for start in starts])
    direction, stepped = step_moments(spec, scalars, g, part, blocks)

    # What lies past a short block's end is overwritten by the next block.
    for i, start in enumerate(starts):
        after[0][pl.ds(start, span)] = direction[i * span : (i + 1) * span]
    for ref, codes in zip(after[1:], stepped.moments, strict=True):
        packed = codes if per_byte == 1 else (codes[:span] & 15) | ((codes[span:] & 15) << 4)
        ref[pl.ds(byte, span)] = packed
    for ref, meta in zip(new.metas, stepped.metas, strict=True):
        # Without a halo, the last window's surplus blocks lie past the row's end.
        ref[word] = jnp.where(block <= last, meta, ref[word])


def _least(a: Any, b: int) -> Any:
    """Keeps a length static where it can be."""
    return min(a, b) if isinstance(a, int) else jnp.minimum(a, np.int32(b))


BACKEND = Backend(
    name="pallas",
    kernel="tpu",
    platform="tpu",
    summary="Pallas has a kernel for this TPU",
    step=step,
    problem=_problem,
    declines=_declines,
)
