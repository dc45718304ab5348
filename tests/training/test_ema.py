"""The average of the weights is the one that a float32 copy would keep."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical, each_path, normal, run, temporaries

import quantopt
from quantopt.ops import ordering

GOAL, START = 0.05 * normal((2, 64, 64))


def errors_of_average(tx, decay, steps, dtype=jnp.float32, after=lambda p: p, every=1):
    """Trains on a noisy bowl. Returns the average's error over its distance from the weights."""

    def step(i, carry):
        params, state, lag = carry
        grads = params - GOAL + 0.1 * jax.random.normal(jax.random.key(i), GOAL.shape)
        updates, state = tx.update(grads.astype(dtype), state, params)
        new = jax.lax.optimization_barrier(after(optax.apply_updates(params, updates)))
        # The distance is small, so float32 holds it far better than it would the average.
        lag -= jnp.float32(new) - jnp.float32(params)
        return new, state, jnp.where((i + 1) % every, lag, decay * lag)

    first = after(jnp.asarray(START)).astype(dtype)
    carry = first, tx.init(first), jnp.zeros(GOAL.shape)
    params, state, lag = jax.lax.fori_loop(0, steps, step, carry)
    params = jnp.float32(params)
    found = quantopt.get_ema_weights(state, params) - params
    return float(jnp.linalg.norm(found - lag) / jnp.linalg.norm(lag))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("decay", [0.99, 0.999, 0.9999])
@pytest.mark.runs_long
@pytest.mark.sampled
def test_it_is_right_after_five_time_constants(decay, dtype):
    tx = quantopt.ema_weights(quantopt.adamw8bit(1e-3), decay)
    assert errors_of_average(tx, decay, round(5 / (1 - decay)), dtype) < 0.01


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.runs_long
def test_it_is_right_at_a_fine_tunes_rate(dtype):
    tx = quantopt.ema_weights(quantopt.adamw8bit(1e-6), 0.9999)
    assert errors_of_average(tx, 0.9999, 50_000, dtype) < 0.01


def test_it_follows_weights_that_are_changed_between_steps():
    def unit_rows(params):
        return params / jnp.linalg.norm(params, axis=1, keepdims=True)

    tx = quantopt.ema_weights(quantopt.adamw8bit(1e-3), 0.999)
    assert errors_of_average(tx, 0.999, 3000, after=unit_rows) < 0.01


@pytest.mark.parametrize("link", [quantopt.round_stochastically, quantopt.master_weights])
def test_a_later_link_cannot_mislead_it(link):
    tx = optax.chain(quantopt.ema_weights(quantopt.adamw8bit(1e-4), 0.999), link())
    assert errors_of_average(tx, 0.999, 3000, jnp.bfloat16) < 0.01


@pytest.mark.parametrize("gather", [quantopt.accumulate, optax.MultiSteps])
@pytest.mark.parametrize("outside", [True, False])
def test_it_decays_once_for_each_step_of_an_accumulator(gather, outside):
    adamw = quantopt.adamw8bit(1e-3)
    if outside:
        tx = quantopt.ema_weights(gather(adamw, 4), 0.99)
    else:
        tx = gather(quantopt.ema_weights(adamw, 0.99), 4)
    assert errors_of_average(tx, 0.99, 802, every=4) < 0.01


@each_path
def test_a_schedule_of_decays_counts_from_zero(path):
    tx = quantopt.ema_weights(quantopt.lion(0.01), lambda count: count / (count + 1))
    grads = normal((6, 64, 64), 1)
    new, plain = run(tx, START, grads, path), run(quantopt.lion(0.01), START, grads)
    assert_close(new.params, plain.params)
    mean = START + np.cumsum(plain.updates, 0).mean(0)
    assert_close(quantopt.get_ema_weights((new.state,), new.params), mean)


def test_resetting_the_moments_leaves_the_average():
    tx = quantopt.ema_weights(quantopt.adamw8bit(1e-3), 0.99)
    new = run(tx, START, normal((20, 64, 64), 1))
    reset = quantopt.map_moments(lambda path, name, x: 0 * x, new.state, tx, new.params)
    assert_identical(*(quantopt.get_ema_weights(s, new.params) for s in (reset, new.state)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_step_round_it_is_in_place(dtype):
    tx = quantopt.ema_weights(quantopt.adamw8bit(1e-3), 0.999)
    params = [jax.ShapeDtypeStruct((1024, 1024), dtype)] * 4
    assert all(leaf.in_place for leaf in quantopt.explain(tx, params).leaves)
    assert temporaries(tx, params) < 0.02


def test_a_paged_average_rests_on_the_host_with_the_same_values(monkeypatch):
    monkeypatch.setattr(ordering, "_platform", lambda: "cuda")
    paged, plain = (quantopt.ema_weights(optax.sgd(0.1), 0.9, paged=on) for on in (True, False))
    found, expected = (run(tx, START, normal((5, 64, 64), 1)) for tx in (paged, plain))
    assert paged.init(jnp.asarray(START)).average.sharding.memory_kind == "pinned_host"
    assert_identical(*(quantopt.get_ema_weights(r.state, r.params) for r in (found, expected)))


def test_misuse_is_refused():
    with pytest.raises(ValueError, match=r"only codec='float32', got '8bit'.*paged=True"):
        quantopt.ema_weights(optax.sgd(0.1), 0.999, "8bit")
    tx = quantopt.ema_weights(optax.sgd(0.1), 0.9)
    state = tx.init(START)
    with pytest.raises(ValueError, match="holds 0 averages"):
        quantopt.get_ema_weights(state.inner_state, START)
    with pytest.raises(TypeError, match=r"add an average to a running job.*convert_state"):
        tx.update(START, state.inner_state, START)
    with pytest.raises(ValueError, match=r"its average has shape \(64, 64\)"):
        tx.update(START[:8], state, START[:8])
