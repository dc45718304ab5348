"""What only a GPU or TPU can show. ``tools/device_check.py`` fails if there is none."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest
from cases import CORE, assert_close, assert_identical, each_case, each_path, normal, step
from kernel_cases import RULES, assert_agrees_with_xla, steps_of

import quantopt
from quantopt.ops import call

if jax.default_backend() == "cpu":
    if os.environ.get("QUANTOPT_REQUIRE_DEVICE"):
        pytest.fail(f"JAX sees no accelerator, only {jax.devices()[0]}.", pytrace=False)
    pytestmark = pytest.mark.skip(reason="needs a GPU or a TPU")


@pytest.fixture
def kernel():
    info = quantopt.backend_info()
    if info.backend != "pallas":
        pytest.skip(info.reason)


def train(tx, path, device=None, steps=5):
    """Donated steps on leaves with enough tiles to fill a card many times over."""
    shapes = [(2048, 4096), (256, 128256), (4099, 768), (1025, 203), (64,)]
    params = jax.device_put([normal(shape, 1) for shape in shapes], device)
    state = tx.init(params)
    jitted = jax.jit(lambda p, s, g: step(tx, path, g, s, p), donate_argnums=(0, 1))
    for i in range(steps):
        params, state = jitted(params, state, [normal(shape, 2 + i) for shape in shapes])
    return params, state


def assert_trained_alike(actual, expected):
    """A rare sign or code may tip, so this compares how far the parameters moved."""
    for a, e in zip(*jax.device_get((actual, expected)), strict=True):
        assert abs(a - e).mean() < 0.01 * abs(e - normal(e.shape, 1)).mean()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_kernel_agrees_with_xla(rule, kernel):
    assert_agrees_with_xla(functools.partial(call.step_leaf, backend="pallas"), *steps_of(rule))


@each_path
@each_case(CORE)
def test_training_agrees_with_the_cpu(case, path):
    on_cpu, _ = train(case.make(codec="8bit", backend="xla"), path, jax.devices("cpu")[0])
    assert_trained_alike(train(case.make(codec="8bit"), path)[0], on_cpu)


@pytest.mark.parametrize("block_size", [16, 128, 4096])
def test_runs_repeat_exactly(block_size):
    """Threads that raced over state in place would not."""
    tx = quantopt.adamw8bit(1e-2, codec=quantopt.Blockwise(block_size=block_size))
    assert_identical(train(tx, "apply_gradients"), train(tx, "apply_gradients"))


@each_path
def test_paged_equals_resident(path):
    params, state = train(quantopt.adamw8bit(1e-2, paged=True), path)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.size > 64} == {
        "pinned_host"
    }
    assert_close(params, train(quantopt.adamw8bit(1e-2), path)[0], 1e-6)


def test_auto_steps_in_place_with_the_kernel(kernel):
    tx, param = quantopt.adamw8bit(1e-2), jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    jitted = jax.jit(functools.partial(quantopt.apply_gradients, tx), donate_argnums=(1, 2))
    compiled = jitted.lower(param, jax.eval_shape(tx.init, param), param).compile()
    assert re.search("triton|mosaic_gpu|tpu_custom_call", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
