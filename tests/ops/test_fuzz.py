"""Arbitrary shapes, block sizes and bit patterns, through every kernel."""

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from quantopt.ops import rules
from quantopt.ops.backends import cpu, triton, xla
from quantopt.ops.backends.base import Target
from quantopt.ops.codec.layout import Layout
from quantopt.ops.operands import Operands, SharedScalars
from quantopt.ops.outputs import Direction
from quantopt.ops.quantized import decode_array
from quantopt.ops.step import StepSpec

ADAM = [0.9, 0.1, 0.99, 0.01, 1, 0, 1, 0, 1e-8, 0, 1]
SCALARS = {
    rules.Lion(): [0.9, 0.1, 0.99, 0.01],
    rules.Momentum(): [0.9, 1],
    rules.Adam(): ADAM,
    rules.Adam(belief=True, amsgrad=True): ADAM,
}
each_layout = given(
    rule=st.sampled_from(list(SCALARS)),
    shape=st.lists(st.integers(1, 40), max_size=2).flatmap(
        lambda lead: st.integers(1, 700).map(lambda last: (*lead[:1], last, *lead[1:]))
    ),
    block=st.sampled_from([16, 32, 64, 128, 1024, 4096]),
    bits=st.sampled_from([4, 8]),
    seed=st.integers(0, 2**32 - 1),
)


def operands(rule, layout, rng, corrupt):
    """Gradients of any bit pattern, on new state or on state of any bit pattern."""

    def array(shape, dtype, noise):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.frombuffer(rng.bytes(size) if noise else bytes(size), dtype).reshape(shape)

    kinds = rule.moments.values()
    return Operands(
        np.float32([*SharedScalars(), *SCALARS[rule]]),
        np.uint32(rng.integers(2**31)),
        array(layout.shape, np.float32, True),
        None,
        tuple(array(layout.codes_shape, k.dtype(layout.bits), corrupt) for k in kinds),
        tuple(array(layout.meta_shape, np.uint32, corrupt) for _ in kinds),
    )


@pytest.mark.wide
@settings(max_examples=12)
@each_layout
@example(rule=rules.Adam(), shape=(3, 203), block=64, bits=4, seed=0)
@example(rule=rules.Lion(), shape=(2, 768), block=64, bits=4, seed=0)
@example(rule=rules.Momentum(), shape=(5, 512), block=64, bits=4, seed=0)
@example(rule=rules.Adam(), shape=(19,), block=32, bits=8, seed=0)
@example(rule=rules.Momentum(), shape=(1,), block=64, bits=4, seed=0)
def test_kernels_agree_and_state_heals(rule, shape, block, bits, seed):
    layout, rng, spec = (
        Layout.choose(shape, block, bits),
        np.random.default_rng(seed),
        StepSpec(rule, Direction()),
    )
    assert cpu.load().isas

    @jax.jit
    def every_kernel(x):
        others = [cpu.step(spec, x, Target("cpu", isa=isa)) for isa in cpu.load().isas]
        results = [
            xla.step(spec, x),
            triton.step(spec, x, Target("cuda", interpret="triton")),
            *others,
        ]
        parts = (zip(r.moments, r.metas, rule.moments.values(), strict=True) for r in results)
        return results, [[decode_array(c, m, layout, k) for c, m, k in part] for part in parts]

    x = operands(rule, layout, rng, corrupt=False)
    (expected, *others), values = every_kernel(x)
    assert np.isfinite(values).all()
    for found in others:
        np.testing.assert_allclose(found.update, expected.update, rtol=1e-5, atol=1e-30)
        for a, b in zip(found.moments, expected.moments, strict=True):
            differ = np.asarray(a != b)
            if a.shape == shape:  # A square that overflows may get either code beside the largest.
                assert abs(np.int8(np.asarray(a - b))).max() <= 1
                differ = differ & (abs(x.grad) < 2.0**63)
            assert differ.sum() <= 1 + 0.02 * a.size

    _, values = every_kernel(operands(rule, layout, rng, corrupt=True))
    assert np.isfinite(values).all()
