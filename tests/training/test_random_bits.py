"""Stochastic rounding stays unbiased whatever the step count and the gradients do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import normal

import quantopt
from quantopt.ops.backends.base import INTERPRET_VARIABLE

START = normal((64, 128), 3, jnp.bfloat16)
ROUND = quantopt.round_stochastically()
OPTIMIZERS = {
    "cpu": quantopt.sgd(1e-3),
    "cpu, 8 bits": quantopt.sgd8bit(1e-3, 1e-6),
    "xla": quantopt.sgd(1e-3, backend="xla"),
    "pallas": quantopt.sgd8bit(1e-3, 1e-6, backend="pallas"),
    "round_stochastically": optax.chain(optax.sgd(1e-3), ROUND),
}
COUNTS = {
    "made anew": lambda i: 0 * i,
    "made anew every 4 steps": lambda i: i % 4,
    "saturated": lambda i: 0 * i + (2**31 - 1),
    "every 765th step": lambda i: 765 * i,
}


@pytest.fixture(autouse=True)
def _interpret(monkeypatch):
    monkeypatch.setenv(INTERPRET_VARIABLE, "1")


def moved(tx, dtype, gradient, count=lambda i: i, steps=400):
    def body(i, held):
        params, state = held
        state = jax.tree.map(lambda x: x if x.shape or x.dtype != "int32" else count(i), state)
        updates, state = tx.update(gradient(i, params).astype(dtype), state, params)
        return optax.apply_updates(params, updates), state

    start = jnp.asarray(START, dtype)
    end = jax.jit(lambda p: jax.lax.fori_loop(0, steps, body, (p, tx.init(p)))[0])(start)
    return np.float32(end) - np.float32(start)


def noise(i, params):
    return jax.random.normal(jax.random.key(i), params.shape).astype(jnp.bfloat16)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.runs_long
@pytest.mark.sampled
def test_the_error_does_not_depend_on_the_count(name, count):
    exact = moved(optax.sgd(1e-3), jnp.float32, noise)
    usual, found = (
        np.linalg.norm(moved(OPTIMIZERS[name], jnp.bfloat16, noise, each) - exact)
        for each in (lambda i: i, COUNTS[count])
    )
    assert found < 1.15 * usual < 2.5 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_gradient_that_follows_its_weight_moves_it_as_far_as_in_float32(name):
    """An L2 penalty gives a rare token's embedding such a gradient."""
    exact, found = (
        moved(tx, dtype, lambda i, params: params / 4)
        for tx, dtype in [(optax.sgd(1e-3), jnp.float32), (OPTIMIZERS[name], jnp.bfloat16)]
    )
    assert np.vdot(found, exact) / np.vdot(exact, exact) == pytest.approx(1, abs=0.02)
