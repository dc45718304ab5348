"""Quiet values keep their precision beside loud ones, and rounding is not taken for a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import each_backend, normal, relative_error, run

import quantopt

ONE_QUIET = np.float32([1e-3] + [1] * 15)
SCALES = {
    "16 layers on the last axis": ((512, 16), np.logspace(0, -3, 16)),
    "4 layers, two decades": ((2048, 4), np.logspace(0, -2, 4)),
    "48 layers, four decades": ((128, 48), np.logspace(0, -4, 48)),
    "one quiet layer": ((512, 16), ONE_QUIET),
    "columns of a wide leaf": ((8, 1024), np.tile(np.logspace(0, -3, 16), 64)),
}


def quietest_updates(tx, shape, scales):
    grads = np.float32((0.3 * normal(shape) + normal((100, *shape), 1)) * scales)
    return run(tx, np.zeros(shape, np.float32), grads).updates[..., scales == scales.min()]


@each_backend
@pytest.mark.parametrize(("shape", "scales"), SCALES.values(), ids=SCALES)
@pytest.mark.runs_long
def test_the_quietest_values_step_as_in_float32(shape, scales, backend):
    for name, arguments in (
        ("sgd", (1.0, 0.9)),
        ("adam", (1.0, 0.9, 0.999, 1e-12)),
        ("lion", (1.0,)),
    ):
        ours = getattr(quantopt, name)(*arguments, codec="8bit", backend=backend)
        twin = getattr(optax, name)(*arguments)
        found, exact = (quietest_updates(tx, shape, scales) for tx in (ours, twin))
        error = np.mean(found * exact < 0) * 3 if name == "lion" else relative_error(found, exact)
        assert error < 0.15, name  # For Lion, one sign in twenty.


def test_rare_tokens_move_as_far_behind_a_coded_accumulator():
    """Half the columns have a small steady gradient, and the others large noisy ones."""
    rare = np.random.default_rng(0).random(1024) < 0.5
    grads = np.float32(np.where(rare, 1e-6, 1e-3 * normal((160, 8, 1024))))
    grads *= 1 + 0.2 * normal(grads.shape, 1)
    twin = optax.MultiSteps(optax.adam(1e-3), 8)
    ours = quantopt.accumulate(quantopt.adam8bit(1e-3), 8, codec="8bit")
    found, exact = (run(tx, 0 * grads[0], grads).params[:, rare] for tx in (ours, twin))
    assert relative_error(found, exact) < 0.05


@each_backend
@pytest.mark.parametrize("noise", [0.01, 0.02, 0.1])
@pytest.mark.runs_long
@pytest.mark.sampled
def test_adabelief_keeps_its_stride_on_steady_gradients(noise, backend):
    mean = normal((16, 259))  # Each row ends in values that fill no vector.

    def last_updates(tx):
        def step(i, carry):
            z = noise * jax.random.normal(jax.random.key(i), mean.shape)
            return tx.update([mean * (1 + z), mean + z], carry[1])

        params = [jnp.asarray(mean)] * 2
        return np.asarray(jax.lax.fori_loop(0, 5000, step, (params, tx.init(params)))[0])

    found = last_updates(quantopt.adabelief8bit(1e-3, backend=backend))
    exact = last_updates(optax.adabelief(1e-3))
    ratios = np.linalg.norm(found, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    assert ((ratios > 0.8) & (ratios < 1.25)).all(), ratios
