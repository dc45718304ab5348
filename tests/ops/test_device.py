"""What only a GPU or TPU can show. ``tools/device_check.py`` runs it, or rehearses it on a CPU."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CORE, assert_close, assert_identical, each_case, each_path, normal, step
from kernel_cases import RULES, assert_agrees_with_xla, denormal_step, moves_of, steps_of

import quantopt
from quantopt.ops import call, rules

MODE = os.environ.get("QUANTOPT_DEVICE_CHECK")
ON_CPU = jax.default_backend() == "cpu"
if ON_CPU and MODE == "real":
    pytest.fail(f"JAX sees no accelerator, only {jax.devices()[0]}.", pytrace=False)
KERNEL = "cpu" if ON_CPU else "pallas"
pytestmark = [
    pytest.mark.skipif(ON_CPU and not MODE, reason="needs a GPU or a TPU"),
    pytest.mark.filterwarnings("error:quantopt steps through XLA"),
]


def test_auto_steps_in_place_with_the_kernel():
    info = quantopt.backend_info()
    assert info.backend == KERNEL, info.reason
    tx, param = quantopt.adamw8bit(1e-2), jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
    jitted = jax.jit(lambda p, s, g: step(tx, "update", g, s, p), donate_argnums=(0, 1))
    compiled = jitted.lower(param, jax.eval_shape(tx.init, param), param).compile()
    assert re.search("triton|mosaic_gpu|tpu_custom_call|quantopt_step", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def kernel(spec, x):
    """The kernel with no trial before it, so that a failure shows which values differ."""
    target = call.expected_target(x.grad)
    return call.backends.choose(KERNEL, target, spec, x, prove=False).backend.step(spec, x, target)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_agreement_of_each_rule(rule):
    assert_agrees_with_xla(kernel, *steps_of(rule))


def test_agreement_of_moves_and_denormals():
    (specs, inputs), (spec, x) = moves_of(rules.Adam()), denormal_step()
    assert_agrees_with_xla(kernel, [*specs, spec], [*inputs, x])


def train(tx, path, device=None, steps=5):
    """Donated steps on leaves with enough tiles to fill a card many times over."""
    shapes = [(2048, 4096), (256, 128256), (4099, 768), (1025, 203), (64,)]
    shapes = [(max(rows // 16, 64), *rest) for rows, *rest in shapes] if ON_CPU else shapes
    params = jax.device_put([normal(shape, 1) for shape in shapes], device)
    state = tx.init(params)
    jitted = jax.jit(lambda p, s, g: step(tx, path, g, s, p), donate_argnums=(0, 1))
    for i in range(steps):
        params, state = jitted(params, state, [normal(shape, 2 + i) for shape in shapes])
    return params, state


@each_path
@each_case(CORE)
def test_training_agrees_with_the_cpu(case, path):
    """A rare sign or code may tip, so this compares how far the parameters moved."""
    on_cpu, _ = train(case.make(codec="8bit", backend="xla"), path, jax.devices("cpu")[0])
    found = train(case.make(codec="8bit"), path)[0]
    for a, e in zip(*jax.device_get((found, on_cpu)), strict=True):
        assert abs(a - e).mean() < 0.01 * abs(e - normal(e.shape, 1)).mean()


@pytest.mark.parametrize("block_size", [16, 128, 4096])
def test_training_repeats_exactly(block_size):
    """Threads that raced over state in place would not."""
    tx = quantopt.adamw8bit(1e-2, codec=quantopt.Blockwise(block_size=block_size))
    assert_identical(train(tx, "apply_gradients"), train(tx, "apply_gradients"))


@pytest.mark.parametrize("clipped", [False, True])
def test_training_in_the_backward_pass(clipped):
    def loss(layers, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0] ** 2)

    links = [quantopt.clip_by_global_norm(0.01)] * clipped
    tx = quantopt.chain(*links, quantopt.sgd8bit(1.0, 0.9))
    layers, x = jnp.asarray(normal((6, 512, 512)) / 20), normal((64, 512), 1)
    early = quantopt.step_in_backward(loss, tx)
    assert early.explain(layers, x).leaves[0].when == "layer by layer"
    with jax.default_matmul_precision("highest"):
        expected = step(tx, "apply_gradients", jax.grad(loss)(layers, x), tx.init(layers), layers)[
            0
        ]
        found = jax.jit(early, donate_argnums=(0, 1))(layers.copy(), tx.init(layers), x)[0]
    assert_close(found - layers, expected - layers, 1e-2)


@each_path
def test_paged_equals_resident(path):
    params, state = train(quantopt.adamw8bit(1e-2, paged=True), path)
    kinds = {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.size > 64}
    assert kinds == {"pinned_host"}
    assert_close(params, train(quantopt.adamw8bit(1e-2), path)[0], 1e-6)


def test_paged_state_in_a_reversed_loop():
    params, grads = jnp.asarray(normal((1024, 1024))), normal((4, 1024, 1024), 1)

    def trained(tx):
        def body(held, g):
            return step(tx, "apply_gradients", g, *held[::-1]), None

        loop = jax.jit(functools.partial(jax.lax.scan, body, reverse=True))
        return loop((params, tx.init(params)), grads)[0][0]

    assert_close(*(trained(quantopt.adamw8bit(1e-2, paged=on)) for on in (True, False)), 1e-6)


def test_paged_state_streams_through_the_backward_pass():
    """Each layer's slice of the host's arrays is read in reverse, and then in order."""
    layers, batches = jnp.asarray(normal((4, 256, 256))) / 16, normal((4, 8, 256), 1)

    def loss(layers, x):
        return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0] ** 2)

    def trained(paged):
        tx = quantopt.chain(
            quantopt.clip_by_global_norm(0.01), quantopt.adamw8bit(1e-2, paged=paged)
        )
        tx = quantopt.accumulate(tx, 2, accumulator_dtype="bfloat16", paged=paged)
        early = quantopt.step_in_backward(loss, tx)
        early = jax.jit(early, donate_argnums=1, compiler_options=quantopt.PAGING_OPTIONS)
        return functools.reduce(
            lambda held, x: early(*held, x)[:2], batches, (layers, tx.init(layers))
        )

    assert_close(trained(True)[0], trained(False)[0], 1e-4)


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_host_weights_give_the_step_on_the_device(is_scanned, accumulates):
    """The activations are large enough to go to the host too."""
    stack, batches = normal((4, 512, 512)) / 22, normal((4, 1024, 512), 1)
    start = stack if is_scanned else list(stack)

    def loss(layers, x):
        if is_scanned:
            return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0] ** 2)
        return jnp.mean(functools.reduce(lambda x, w: jnp.tanh(x @ w), layers, x) ** 2)

    def moved(params):
        tx = quantopt.chain(
            quantopt.clip_by_global_norm(0.01), quantopt.sgd8bit(1.0, 0.9, paged=True)
        )
        tx = quantopt.accumulate(tx, 2, paged=True) if accumulates else tx
        options = {"donate_argnums": (0, 1), "compiler_options": quantopt.PAGING_OPTIONS}
        early, state = jax.jit(quantopt.step_in_backward(loss, tx), **options), tx.init(params)
        for x in batches:
            params, state, _ = early(params, state, x)
        return np.array(jax.device_get(params)) - stack

    with jax.default_matmul_precision("highest"):
        assert_close(moved(quantopt.to_host(start)), moved(jax.tree.map(jnp.array, start)), 1e-2)


@pytest.mark.parametrize("codec", ["8bit", "4bit"])
def test_a_huge_leaf_is_stepped_to_its_end(codec):
    """It has over 2**31 values. Each row has a gradient of its own size, and all start at one."""
    shape = (42, 64, 1024) if ON_CPU else (42, 3584, 14336)
    tx = quantopt.chain(quantopt.sgd(1.0, 0.5, codec=codec), quantopt.master_weights())
    sizes = 2.0 ** -(3 + np.arange(shape[0], dtype=np.float32) % 5)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def once(params, state):
        grads = jnp.broadcast_to(jnp.bfloat16(sizes)[:, None, None], shape)
        return step(tx, "apply_gradients", grads, state, params)

    params = jnp.ones(shape, jnp.bfloat16)
    params = once(*once(params, jax.jit(tx.init)(params)))[0]
    for extreme in params.min((1, 2)), params.max((1, 2)):
        np.testing.assert_allclose(np.float32(extreme), 1 - 2.5 * sizes, atol=0.01)
