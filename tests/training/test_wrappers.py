"""Master weights and accumulated gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    assert_close,
    each_backend,
    each_path,
    make_params,
    noise_like,
    normal,
    relative_error,
    run,
    temporaries,
)

import quantopt
from quantopt.ops import master

PARAMS = make_params()
GRADS = noise_like(PARAMS, steps=12)


def kernel(tree):
    return np.float32(tree["dense"]["kernel"])


@each_path
@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (quantopt.lion8bit(1e-4, weight_decay=0.0), jnp.bfloat16),
        (quantopt.sgd(1e-4, backend="xla"), jnp.float16),
        (optax.sgd(1e-4), jnp.bfloat16),
    ],
    ids=["kernel", "xla", "optax"],
)
@pytest.mark.runs_long
def test_master_weights_add_up_1000_small_steps(optimizer, dtype, path):
    params = {"half": np.ones(4096, dtype), "wide": np.ones(3, np.float32)}
    grads = jax.tree.map(lambda x: np.ones((1000, *x.shape), x.dtype), params)
    new = run(optax.chain(optimizer, quantopt.master_weights()), params, grads, path)
    exact = master.join(new.params["half"], new.state[1].correction["half"])
    np.testing.assert_allclose(1 - exact, 0.1, rtol=0.01)
    assert np.abs(np.float32(new.params["half"]) - exact).max() <= jnp.finfo(dtype).eps / 4
    np.testing.assert_allclose(new.params["wide"], 0.9, rtol=1e-4)


@each_backend
def test_master_weights_stay_in_the_kernel_through_a_skipped_step(backend):
    inner = optax.chain(quantopt.adamw8bit(1e-3, backend=backend), quantopt.master_weights())
    tx, params = quantopt.apply_if_finite(inner, 3), normal((40, 203), 1, jnp.bfloat16)
    grads = normal((4, 40, 203), 2, jnp.bfloat16)
    grads[2, 0, 0] = np.nan
    assert quantopt.explain(tx, params).leaves[0].in_place
    ours, clean = run(tx, params, grads, "apply_gradients"), run(inner, params, grads[[0, 1, 3]])
    joined = (master.join(r.params, optax.tree.get(r.state, "correction")) for r in (ours, clean))
    np.testing.assert_allclose(*joined, rtol=1e-4, atol=2e-5)


def test_apply_if_finite_gives_up_at_the_step_that_optax_does():
    params, grads = np.ones(8, np.float32), np.ones((7, 8), np.float32)
    grads[[0, 1, 3, 4, 5], 0] = np.nan
    ours = run(quantopt.apply_if_finite(quantopt.sgd(0.5), 2), params, grads)
    theirs = run(optax.apply_if_finite(optax.sgd(0.5), 2), params, grads)
    np.testing.assert_array_equal(ours.updates, theirs.updates)
    assert ours.state[:3] == theirs.state[:3]


def test_master_weights_refuse_misuse():
    half, sgd = jnp.ones(8, jnp.bfloat16), quantopt.sgd(0.1)
    both = optax.chain(sgd, quantopt.round_stochastically(), quantopt.master_weights())
    with pytest.raises(ValueError, match=r"both round.*Keep one"):
        both.update(half, both.init(half), half)
    early = optax.chain(quantopt.master_weights(), sgd)
    with pytest.raises(ValueError, match=r"Put master_weights\(\) last, or wrap.*in_place"):
        early.update(half, early.init(half), half)
    tx = quantopt.master_weights()
    with pytest.raises(ValueError, match="Cast the weights first"):
        tx.update(half, tx.init(jnp.ones(8)), half)


@each_path
@pytest.mark.parametrize(
    "options",
    [
        {"every_k_schedule": 3},
        {
            "every_k_schedule": lambda steps: 1 + steps,
            "use_grad_mean": False,
            "should_skip_update_fn": optax.skip_not_finite,
        },
    ],
    ids=["mean", "sum"],
)
def test_accumulate_gives_the_results_of_multisteps(options, path):
    grads = jax.tree.map(np.copy, GRADS)
    if "should_skip_update_fn" in options:
        grads["scale"][4] = np.nan

    def inner(library):
        return optax.chain(library.clip_by_global_norm(9.0), library.adamw(0.1, eps=0.1))

    twin = run(optax.MultiSteps(inner(optax), **options), PARAMS, grads)
    scaled = jax.tree.map(lambda g: 8 * g, grads)
    ours = run(quantopt.accumulate(inner(quantopt), **options), PARAMS, scaled, path, loss_scale=8)
    assert_close(ours.params, twin.params)
    assert ours.state[:2] == twin.state[:2]
    tx = quantopt.accumulate(inner(quantopt), **options, codec="8bit")
    coded = run(tx, PARAMS, scaled, path, loss_scale=8)
    moved = (kernel(r.params) - kernel(PARAMS) for r in (coded, twin))
    assert 0 < relative_error(*moved) < 0.02


def test_accumulate_calls_tx_only_when_a_step_is_due():
    calls = []

    def spy(updates, params):
        jax.debug.callback(calls.append, updates["scale"])
        return updates

    run(quantopt.accumulate(optax.stateless(spy), 4), PARAMS, GRADS)
    jax.effects_barrier()
    assert_close(np.float32(calls), GRADS["scale"].reshape(3, 4).mean(1))


@pytest.mark.parametrize("codec", ["float32", "8bit"])
def test_a_bad_micro_batch_spoils_its_own_step_and_no_other(codec):
    grads = jax.tree.map(np.copy, GRADS)
    grads["dense"]["kernel"][3, 0, 0] = grads["scale"][9] = np.nan
    tx = quantopt.accumulate(quantopt.apply_if_finite(quantopt.sgd(1.0), 9), 3, codec=codec)
    new = run(
        tx, PARAMS, jax.tree.map(lambda g: np.concatenate([g, g[:3]]), grads), "apply_gradients"
    )
    assert new.state.inner_opt_state.total_notfinite == 2
    expected = kernel(PARAMS) - kernel(GRADS)[[0, 1, 2, 6, 7, 8, 0, 1, 2]].sum(0) / 3
    assert_close(kernel(new.params), expected, 0.02)


@pytest.mark.parametrize("codec", ["float32", "8bit"])
def test_accumulate_steps_in_place(codec):
    inner = optax.chain(quantopt.clip_by_global_norm(1.0), quantopt.adamw8bit(1e-3))
    tx = quantopt.accumulate(inner, 4, codec=codec)
    params = [jax.ShapeDtypeStruct((1024, 1024), jnp.float32)] * 4
    assert all(leaf.in_place for leaf in quantopt.explain(tx, params).leaves)
    assert temporaries(tx, params) < 0.02


@pytest.mark.parametrize("at", [0, 2])
def test_a_bad_value_in_codes_drops_its_step_or_stays_in_its_element(at):
    grads = jax.tree.map(lambda g: np.copy(g[:6]), GRADS)
    grads["dense"]["kernel"][at, 0, 0] = np.inf
    inner = optax.chain(optax.clip(1.0), quantopt.sgd(1.0))
    new = run(quantopt.accumulate(inner, 3, codec="8bit"), PARAMS, grads, "apply_gradients")
    made = grads if at == 2 else jax.tree.map(lambda g: g[3:], grads)
    twin = run(quantopt.accumulate(inner, 3), PARAMS, made)
    assert new.state.gradient_step == twin.state.gradient_step
    assert_close(kernel(new.params), kernel(twin.params), 0.02)


@pytest.mark.parametrize("mean", [True, False], ids=["mean", "sum"])
@pytest.mark.parametrize(
    ("options", "noise"),
    [
        ({}, 1e-5),
        ({"accumulator_dtype": jnp.bfloat16}, 0.03),
        ({"accumulator_dtype": jnp.float16}, 0.005),
        ({"codec": "8bit"}, 0.1),
        ({"codec": "8bit", "accumulator_dtype": jnp.bfloat16}, 0.1),
    ],
    ids=str,
)
def test_a_window_of_256_counts_its_last_micro_batches_in_full(options, noise, mean):
    """The gradients grow by a fifth half way, which rounding to nearest would mostly lose."""
    params = {"large": np.zeros((32, 128), np.float32), "small": np.zeros(1000, np.float32)}
    growth = np.repeat(np.float32([1, 1.2]), 128)
    base = jax.tree.map(lambda p: 1e-2 * normal(p.shape), params)
    grads = jax.tree.map(lambda g: np.multiply.outer(growth, g), base)
    new = run(quantopt.accumulate(quantopt.sgd(1.0), 256, mean, **options), params, grads)
    for name, g in base.items():
        found, exact = np.asarray(new.params[name]), -1.1 * g * (1 if mean else 256)
        assert abs(np.vdot(found, exact) / np.vdot(exact, exact) - 1) < 0.005
        assert relative_error(found, exact) < noise
