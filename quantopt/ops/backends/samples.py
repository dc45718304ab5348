"""Small steps that stand for large ones, and whether two back ends agree on them."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.backends.tpu_windows import Windows
from quantopt.ops.codec.layout import Layout, Shape
from quantopt.ops.operands import Operands, Results, SharedScalars, leaf_names
from quantopt.ops.step import StepSpec

_ROWS = 137  # A prime, so the last tile is never full, and more than a TPU's 128 lanes.


def shapes_of(
    spec: StepSpec, shape: Shape, dtype: Any = jnp.float32, bits: int = 8, block_size: int = 128
) -> Operands:
    """Returns the shapes of a step's operands, for a weight with coded moments."""
    layout, kinds = Layout.choose(shape, block_size, bits), spec.rule.moments.values()
    array: Any = jax.ShapeDtypeStruct
    x = Operands(
        scalars=array((len(SharedScalars._fields + spec.rule.Scalars._fields),), jnp.float32),
        step_count=array((), jnp.uint32),
        grad=array(shape, dtype),
        param=array(shape, dtype),
        moments=tuple(array(layout.codes_shape, kind.dtype(bits)) for kind in kinds),
        metas=(array(layout.meta_shape, jnp.uint32),) * len(kinds),
        correction=array(shape, jnp.int8),
        seed=array((), jnp.uint32) if spec.output.stride else None,
    )
    return x._replace(
        param=x.param if spec.reads_param else None,
        correction=x.correction if "correction" in spec.output.arrays(x) else None,
    )


def like(x: Operands, platform: str = "") -> Operands:
    """Returns the shapes of a small step that takes the same way through a kernel as ``x``."""
    layout = _small_layout(x.layout) if x.metas else Layout.choose((_ROWS, 203), 128, 8)
    if platform == "tpu" and x.metas:
        layout = _with_windows_like(x.layout, layout)

    def shaped(arrays: Any, shape: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(shape, array.dtype), arrays)

    return x.map_values(lambda array: shaped(array, layout.shape))._replace(
        moments=shaped(x.moments, layout.codes_shape), metas=shaped(x.metas, layout.meta_shape)
    )


def _small_layout(layout: Layout) -> Layout:
    """Keeps what a tile depends on: the block, whether one is short, and a segment's alignment."""
    if layout.blocks_per_segment == 1:
        return Layout((_ROWS, 3 * layout.block), 1, 3, layout.bits)
    short = layout.block // 2 + math.gcd(layout.segment, 8)
    # A row is one segment if its length shares no factor with its number of blocks.
    blocks = next(n for n in (3, 5, 7, 11) if ((n - 1) * layout.block + short) % n)
    return Layout((_ROWS, (blocks - 1) * layout.block + short), 1, blocks, layout.bits)


def _with_windows_like(leaf: Layout, small: Layout) -> Layout:
    """Repeats a sample's rows until a TPU cuts them as the leaf's: in windows, and with a halo."""
    real, copies = Windows.of(leaf), (1, 2, 4, 8, 16, 32, 64)
    longer = [
        Layout((_ROWS, n * small.shape[1]), 1, n * small.blocks_per_row, leaf.bits) for n in copies
    ]
    alike = (
        w
        for w in map(Windows.of, longer)
        if w.count >= min(real.count, 2) and (w.halo or not real.halo)
    )
    return next(alike, Windows.of(longer[-1])).layout


def with_nans(x: Operands) -> Operands:
    """Puts in the NaN whose bits are all set. Rounding on the bits would turn it into a zero."""

    def poisoned(array: Any, start: int) -> Any:
        if array is not None:
            array = array.copy()
            array.reshape(-1).view(f"i{array.itemsize}")[start::997] = -1
        return array

    return x._replace(grad=poisoned(x.grad, 0), param=poisoned(x.param, 500))


def filled(spec: StepSpec, shapes: Operands, seed: int) -> Operands:
    """Returns NumPy operands with a state of zeros. The step is as large as the weight."""
    rng = np.random.default_rng(seed)
    shared = SharedScalars(0.5, l2=0.25 * spec.coupled_decay, rate=0.75, shrink=0.125)
    own = np.linspace(0.9, 0.3, len(spec.rule.Scalars._fields))
    if getattr(spec.rule, "plain", False):  # Adam promises this.
        own[spec.rule.Scalars._fields.index("g_weight")] = 0

    def normal(like: Any, size: float = 1.0) -> Any:
        if like is None:
            return None
        return (size * rng.normal(size=like.shape).clip(-3, 3)).astype(like.dtype)

    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)._replace(
        scalars=np.array([*shared, *own], np.float32),
        step_count=np.uint32(seed),
        grad=normal(shapes.grad),
        param=normal(shapes.param, 0.25),
        correction=normal(shapes.correction, 40),
        seed=None if shapes.seed is None else np.uint32(0xFFFFFF00),
    )


def differing(found: Results, expected: Results, x: Operands) -> str | None:
    """Names the first array that differs by more than the last place of a float32 explains.

    That may tip a few 16-bit floats, codes or grids to their neighbours, and a rare sign.
    """
    floats = (
        a.dtype for a in jax.tree.leaves((x, expected)) if jnp.issubdtype(a.dtype, jnp.inexact)
    )
    spacing = max(1e-4, *(float(jnp.finfo(dtype).eps) for dtype in floats))
    arrays = zip(leaf_names(expected), *map(jax.tree.leaves, (found, expected)), strict=True)
    for name, a, e in arrays:
        if name.startswith("metas"):
            tipped, far = a != e, np.zeros(1, bool)
        elif jnp.issubdtype(e.dtype, jnp.integer):
            nibbles = name.startswith("moments") and x.layout.bits == 4
            shifts, span = ((0, 4), 16) if nibbles else ((0,), 256)
            steps = np.stack([((a >> n).astype(int) - (e >> n) + 1) % span for n in shifts])
            tipped, far = steps != 1, steps > 2
            if name == "correction":  # It is so fine that a sum near zero moves it several steps.
                tipped, far = far, np.zeros(1, bool)
        else:
            if (np.isnan(a.astype(np.float32)) != np.isnan(e.astype(np.float32))).any():
                return name
            a, e = (np.nan_to_num(each.astype(np.float32)).astype(np.float64) for each in (a, e))
            gap = abs(a - e) / (abs(e) + np.sqrt(np.mean(e * e)) + 1e-30)
            tipped, far = gap > 1e-4, gap > 2 * spacing
        if tipped.mean() > 0.1 or far.mean() > 0.001:
            return name
    return None
