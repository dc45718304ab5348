"""Low-precision parameters keep moving with round_stochastically."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_identical, each_path, make_params, noise_like, step

import quantopt
from quantopt.ops import stochastic
from quantopt.ops.backends.base import INTERPRET_VARIABLE

each_kernel = pytest.mark.parametrize("backend", ["cpu", "xla", "pallas"])


@pytest.fixture(autouse=True)
def _interpret(monkeypatch):
    monkeypatch.setenv(INTERPRET_VARIABLE, "1")


def means(tx, path, params, grads, steps=1000):
    def body(_, carry):
        return step(tx, path, grads, carry[1], carry[0])

    end, _ = jax.jit(lambda: jax.lax.fori_loop(0, steps, body, (params, tx.init(params))))()
    return np.array([np.float64(leaf).mean() for leaf in end])


@each_path
@each_kernel
def test_small_steps_add_up(backend, path):
    params = [jnp.ones(4096, jnp.bfloat16), jnp.ones(999, jnp.bfloat16), -jnp.ones(999, "float16")]
    lion = quantopt.lion8bit(1e-4, weight_decay=0.0, backend=backend)
    tx = quantopt.chain(lion, quantopt.round_stochastically())
    np.testing.assert_allclose(means(tx, path, params, params), [0.9, 0.9, -0.9], atol=1e-3)


def test_without_it_they_are_lost():
    params = [jnp.ones(4096, jnp.bfloat16)]
    assert means(quantopt.lion8bit(1e-4), "apply_gradients", params, params) == 1


@each_path
def test_decay_survives_beside_a_larger_step(path):
    """Lion's sign and a decay of 1e-3 times the weight do not fit one bfloat16 update."""
    params = [jnp.ones(1 << 16, jnp.bfloat16)]
    combine = optax.chain if path == "update" else quantopt.chain

    def end(decay):
        tx = combine(quantopt.lion8bit(2**-9, weight_decay=decay), quantopt.round_stochastically())
        return means(tx, path, params, [-params[0]], steps=400)

    assert end(0.0) - end(1e-3) == pytest.approx(400 * 2**-9 * 1e-3 * 1.39, rel=0.2)


def test_it_follows_any_optimizer():
    params = [jnp.ones(999, jnp.bfloat16)]
    tx = optax.chain(optax.sgd(1e-4), quantopt.round_stochastically())
    assert means(tx, "update", params, params) == pytest.approx(0.9, abs=1e-3)
    with pytest.raises(ValueError, match="params is None"):
        tx.update(params, tx.init(params))


@each_path
@each_kernel
def test_values_that_need_no_rounding_stay(backend, path):
    """Every finite 16-bit value with no gradient, and float32 parameters with any."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    halves = [patterns.view(jnp.bfloat16), patterns.view(np.float16)]
    with np.errstate(invalid="ignore"):
        sizes = [np.abs(np.float32(x)) for x in halves]
        halves = [x[(s < np.inf) & (s > 2e-38)] for x, s in zip(halves, sizes, strict=True)]
    params = [halves, make_params()]
    grads = [[np.zeros_like(x) for x in halves], noise_like(params[1])]
    plain = quantopt.sgd(0.1, backend=backend)
    ours, expected = (
        jax.jit(lambda tx=tx: step(tx, path, grads, tx.init(params), params)[0])()
        for tx in (quantopt.chain(plain, quantopt.round_stochastically()), plain)
    )
    assert_identical(ours, [halves, expected[1]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("value", [1.0003, -0.99991, 3.3e-7, 2e-8, -1234.567])
def test_each_result_is_a_neighbour_and_the_mean_is_right(value, dtype):
    x = jnp.full(1 << 16, value, jnp.float32)
    rounded = np.asarray(stochastic.round_to(x, dtype, jnp.uint32(3)))
    low, high = np.unique(rounded).astype(dtype)
    assert np.nextafter(low, high) == high and np.float32(low) < value < np.float32(high)
    assert abs(np.float64(rounded).mean() - value) < 0.01 * (float(high) - float(low))


def test_the_one_pass_step_needs_three_bytes_a_parameter():
    tx = quantopt.chain(quantopt.lion8bit(1e-4), quantopt.round_stochastically())
    params = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    train = jax.jit(lambda p, s, g: quantopt.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
    memory = (
        train.lower(params, jax.eval_shape(tx.init, params), params).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < 4096 and memory.output_size_in_bytes < 3.04 * params.size


def test_leaves_draw_apart_and_back_ends_draw_alike():
    params = [jnp.ones(4096, jnp.bfloat16)] * 4

    def went_down(backend, wrap):
        sgd = quantopt.sgd8bit(2.0**-9, 0.9, backend=backend)  # Half of the last place below 1.
        tx = wrap(optax.chain(sgd, quantopt.round_stochastically()))
        step = jax.jit(lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
        return np.array([leaf < 1 for leaf in step(params)])

    found = went_down("cpu", quantopt.in_place)
    assert_identical(found, went_down("xla", quantopt.in_place))
    assert_identical(found, went_down("cpu", lambda tx: tx))
    assert np.abs(np.corrcoef(found) - np.eye(4)).max() < 0.1
