"""Weights of 24 bits, and the kernels' steps that no optimizer's own tests reach."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_identical
from kernel_cases import (
    QUICK,
    WITHOUT_OPTIMIZER,
    assert_agrees_with_xla,
    moves_of,
    operands,
    steps_of,
)

from quantopt.ops import master, rules
from quantopt.ops.backends import cpu, tpu, triton
from quantopt.ops.backends.base import Target
from quantopt.ops.outputs import Master
from quantopt.ops.step import StepSpec
from quantopt.ops.stochastic import LATER_STRIDE, Key

each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@each_dtype
def test_splitting_keeps_eight_more_bits_without_bias(dtype):
    """The sizes cross binades, and float16's subnormals."""
    rng = np.random.default_rng(0)
    edges = np.outer(2.0 ** np.arange(-16, 3), 1 + np.linspace(-3e-3, 3e-3, 41)).ravel()
    x = np.float32([*(10 ** rng.uniform(-8, 4, 500)), *edges, 0])
    x *= rng.choice([-1, 1], x.size)

    def there_and_back(count):
        weight, correction = master.split(x, dtype, Key(LATER_STRIDE, count, np.uint32(7), x))
        return weight, master.join(weight.astype(dtype), correction)

    weights, joined = np.float64(
        jax.jit(jax.vmap(there_and_back))(np.arange(4000, dtype=np.uint32))
    )
    info = jnp.finfo(dtype)
    last_place = 2.0 ** np.floor(np.log2(np.maximum(np.abs(x), float(info.tiny)))) * float(info.eps)
    assert (np.abs(weights - x) <= 0.505 * last_place).all()
    assert (np.abs(joined - x) <= 1.05 * last_place / 256).all()
    assert (np.abs(joined.mean(0) - x) <= 0.05 * last_place / 256).all()


@each_dtype
def test_special_weights_ignore_a_stale_correction(dtype):
    weights = jnp.array([0.0, np.inf, -np.inf, np.nan], dtype)
    joined = master.join(weights, jnp.full(4, -100, jnp.int8))
    np.testing.assert_allclose(joined, np.float32(weights), atol=2.0**-25)


each_kernel = pytest.mark.parametrize(
    ("backend", "target"),
    [
        (cpu, Target("cpu")),
        (triton, Target("cuda", interpret=True)),
        (tpu, Target("tpu", interpret=True)),
    ],
    ids=["cpu", "triton", "tpu"],
)


@each_kernel
def test_each_kernel_steps_the_correction(backend, target):
    spec, inputs = StepSpec(rules.Momentum(), Master(), coupled_decay=True, skippable=True), []
    for dtype, shape in [(jnp.bfloat16, (33, 203)), (jnp.float16, (33, 128))]:
        correction = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
        x = operands(spec.rule, shape, 128, dtype)
        inputs.append(x._replace(correction=correction, seed=np.uint32(5)))
    kernel = functools.partial(backend.step, target=target)
    assert_agrees_with_xla(kernel, [spec] * 2, inputs, QUICK)


@each_kernel
def test_a_move_lands_where_the_step_in_place_does(backend, target):
    for spec, x in zip(*moves_of(rules.Momentum()), strict=True):
        x = x._replace(grad=np.nan_to_num(x.grad, posinf=1, neginf=1))
        in_place = dataclasses.replace(spec, output=spec.output.weight)
        both = jax.jit(
            lambda x, specs=(spec, in_place): [backend.step(s, x, target) for s in specs]
        )
        moved, stepped = jax.device_get(both.lower(x).compile(QUICK)(x))
        wanted = np.float32(stepped.param) - np.float32(x.param)
        np.testing.assert_array_equal(moved.update, wanted.astype(spec.output.dtype))
        assert_identical(moved._replace(update=None), stepped._replace(param=None))


@pytest.mark.parametrize("rule", WITHOUT_OPTIMIZER, ids=lambda rule: rule.name)
def test_the_cpp_kernel_agrees_on_the_rules_of_wrappers(rule):
    specs, inputs = steps_of(rule)
    kernel = functools.partial(cpu.step, target=Target("cpu"))
    assert_agrees_with_xla(kernel, specs[1::4], inputs[1::4], QUICK)
