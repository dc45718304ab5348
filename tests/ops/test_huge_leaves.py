"""In a leaf of 2**31 to 2**32 values, each kernel's last block lies inside its buffers.

No such leaf is made. ``tools/compile_gpu.py`` checks the same in the kernels' real PTX, and a slow
test steps one through the C++ kernel.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_cases import huge_steps

from quantopt._inspect.cards import CARDS, aimed_at
from quantopt.ops.backends import mosaic_gpu, tpu, triton
from quantopt.ops.backends.base import GPU_KERNEL, Target

STEPS = huge_steps()
each_step = pytest.mark.parametrize(("spec", "x"), STEPS.values(), ids=STEPS)


@each_step
def test_mosaic_gpu(spec, x):
    assert 2**31 < x.grad.size < 2**32 and not mosaic_gpu.BACKEND.problem(spec, x, Target("cuda"))
    layout, tile = x.layout, mosaic_gpu.Tile.of(x.layout)
    start = (layout.blocks - 1) // tile.rows * tile.rows
    first = start // layout.blocks_per_segment
    number, cell = start + jnp.arange(tile.rows)[:, None], jnp.arange(tile.width)[None]
    found = mosaic_gpu.offsets(layout, tile, number, cell, jnp.int32(first))
    strides, arrays = (layout.segment, layout.segment_bytes, 0), (x.grad, x.moments[0], x.metas[0])
    for offsets, stride, array in zip(map(np.int64, found), strides, arrays, strict=True):
        assert offsets.min() >= -1 and first * stride + offsets.max() == array.size - 1


@pytest.mark.skipif(GPU_KERNEL != "triton", reason="this JAX takes Mosaic GPU")
@each_step
def test_triton(spec, x, triton_modules):
    """Its 32-bit offsets are signed, so no array of over 2**31 elements may have one."""
    large = [a for a in jax.tree.leaves((x, spec.result_types(x))) if a.size > 2**31]
    if triton.BACKEND.problem(spec, x, Target("cuda")):
        assert any(array.dtype.itemsize == 1 for array in large)
        return
    with aimed_at(CARDS["H100"]):
        step = jax.jit(functools.partial(triton.step, spec, target=Target("cuda")))
        step.trace(x).lower(lowering_platforms=("cuda",))
    names = {"bfloat16": "bf16", "float32": "f32", "int8": "i8", "uint8": "i8"}
    narrow = set(
        re.findall(r"tt\.addptr.*tensor<\S+ptr<(\w+)>>, tensor<\w+xi32>", triton_modules[0])
    )
    assert "i32" in narrow and not narrow & {names[array.dtype.name] for array in large}


@each_step
@pytest.mark.sampled
def test_tpu(spec, x):
    """Three int32 indices name each window of an array. The last window must cover its end."""
    target = Target("tpu", "TPU v5 lite", interpret="tpu")
    assert not tpu.BACKEND.problem(spec, x, target)
    jaxpr = jax.make_jaxpr(functools.partial(tpu.step, spec, target=target))(x)
    (mapping,) = (eqn.params["grid_mapping"] for eqn in jaxpr.eqns if "grid_mapping" in eqn.params)
    windows = [each for each in mapping.block_mappings if each.array_aval.ndim == 3]
    assert len(windows) >= 5
    for each in windows:
        indices = jax.extend.core.jaxpr_as_fun(each.index_map_jaxpr)(*np.int32(mapping.grid) - 1)
        sizes = [getattr(axis, "block_size", 1) for axis in each.block_shape]
        for index, size, length in zip(indices, sizes, each.array_aval.shape, strict=True):
            assert int(index) * size < length <= min((int(index) + 1) * size, 2**31 - 1)
