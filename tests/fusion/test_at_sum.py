"""With no wrapper, 16-bit weights are rounded once, where they meet their update."""

import functools
import os

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_identical
from hypothesis import strategies as st

import quantopt
from quantopt._fusion import at_sum, history

RNG, RATE, STEPS = np.random.default_rng(0), 1e-4, 100
# Each step is a tenth of float16's spacing here, and an eightieth of bfloat16's.
START = {key: RNG.uniform(1.4, 1.6, 8192).astype(jnp.bfloat16) for key in "ab"}
NORM = 0.5 * RATE * 16384**0.5

FIRST = {
    "adamw": lambda r: quantopt.adamw8bit(RATE, rounding=r),
    "lion": lambda r: quantopt.lion8bit(RATE, rounding=r),
    "rmsprop": lambda r: quantopt.rmsprop(RATE / 2, 0.5, momentum=0.5, rounding=r),
    "scale_by_adam": lambda r: optax.chain(
        quantopt.scale_by_adam(codec="8bit", rounding=r), optax.scale(-RATE)
    ),
    "scale_by_lion": lambda r: optax.chain(
        quantopt.scale_by_lion(mode="smooth", smooth_beta=9.0, rounding=r), optax.scale(-RATE)
    ),
    "trace": lambda r: optax.chain(optax.scale(-RATE / 2), quantopt.trace(0.5, rounding=r)),
}
LATER = {
    "scale": lambda r: optax.scale(0.6),
    "schedule": lambda r: optax.scale_by_schedule(optax.linear_schedule(1.5, 0.5, STEPS)),
    "ema": lambda r: optax.ema(0.5),
    "clip": lambda r: optax.clip(0.7 * RATE),
    "decay": lambda r: optax.add_decayed_weights(-RATE / 4),
    "nonnegative": lambda r: optax.keep_params_nonnegative(),
    "masked": lambda r: optax.masked(optax.scale(2.0), lambda p: {"a": True, "b": False}),
    "our clipping": lambda r: quantopt.clip_by_global_norm(NORM),
    "our trace": lambda r: quantopt.trace(0.3, rounding=r),
    "our sgd": lambda r: quantopt.sgd(-1.0, rounding=r),
}
AROUND = {
    "nothing": lambda tx: tx,
    "optax.apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "apply_if_finite": lambda tx: quantopt.apply_if_finite(tx, 3),
    "accumulate": lambda tx: quantopt.accumulate(tx, 2),
    "ema_weights": lambda tx: quantopt.ema_weights(tx, 0.9),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda: tx)(),
}


def distance(tx, dtype, kept_as=None, add=optax.apply_updates):
    """Returns how far each leaf moves. The optimizer sees weights of ``dtype`` in any case."""

    def body(i, carry):
        noise = jax.random.normal(jax.random.key(i), (8192,))
        grads = dict.fromkeys("ab", (1 + 0.1 * noise).astype(dtype))
        seen = optax.tree.cast(carry[0], dtype) if kept_as else carry[0]
        updates, state = tx.update(grads, carry[1], seen)
        return add(carry[0], updates), optax.tree.cast_like(state, carry[1])

    @jax.jit
    def run(start):
        state = tx.init(optax.tree.cast(start, dtype))
        return jax.lax.fori_loop(0, STEPS, body, (optax.tree.cast(start, kept_as or dtype), state))

    end = run(START)[0]
    return np.array([np.mean(np.float32(START[key]) - np.float32(end[key])) for key in "ab"])


def assert_moves_as_float32(build, dtype=jnp.bfloat16, **options):
    expected = distance(build("nearest"), dtype, kept_as=jnp.float32)
    np.testing.assert_allclose(distance(build("stochastic"), dtype, **options), expected, 0.05)


@hypothesis.settings(
    max_examples=int(os.environ.get("QUANTOPT_CHAINS", "12")), phases=[hypothesis.Phase.generate]
)
@hypothesis.given(
    first=st.sampled_from(list(FIRST)),
    inside=st.lists(st.sampled_from(list(LATER)), max_size=2),
    around=st.sampled_from(list(AROUND)),
    outside=st.lists(st.sampled_from(list(LATER)), max_size=2),
    dtype=st.sampled_from(["bfloat16", "float16"]),
)
def test_random_chains_move_as_float32_does(first, inside, around, outside, dtype):
    def build(rounding):
        inner = optax.chain(FIRST[first](rounding), *(LATER[name](rounding) for name in inside))
        return optax.chain(AROUND[around](inner), *(LATER[name](rounding) for name in outside))

    assert_moves_as_float32(build, jnp.dtype(dtype))


@pytest.mark.parametrize("last", [[], ["scale"]])
@pytest.mark.parametrize("ours", ["our trace", "our sgd"])
def test_a_clip_between_two_of_ours_sees_exact_updates(ours, last):
    names = "clip", ours, *last
    assert_moves_as_float32(lambda r: optax.chain(FIRST["lion"](r), *(LATER[n](r) for n in names)))


def test_a_frozen_leaf_adds_its_exact_update_to_a_later_norm():
    later = optax.clip_by_global_norm(NORM), optax.freeze({"a": False, "b": True})
    assert_moves_as_float32(lambda r: optax.chain(FIRST["adamw"](r), *later))


def under_vmap(tx):
    def step(params):
        return optax.apply_updates(params, tx.update(params, tx.init(params), params)[0])

    return jax.jit(jax.vmap(step))(jnp.ones((2, 1 << 16), jnp.bfloat16))


def in_a_branch(tx):
    def step(params, state):
        def moved(state):
            return eqx.apply_updates(params, tx.update(params, state, params)[0])

        return jax.lax.cond(params[0] > 0, moved, lambda _: params, state)

    params = jnp.ones(1 << 17, jnp.bfloat16)
    with jax.checking_leaks():
        return jax.jit(step, keep_unused=True)(params, tx.init(params))


@pytest.mark.parametrize("step", [under_vmap, in_a_branch])
def test_other_ways_to_take_a_step(step):
    new = step(optax.chain(quantopt.sgd(1e-3), optax.clip(5e-4)))
    assert 1 - np.float32(new).mean() == pytest.approx(5e-4, rel=0.05)


@pytest.mark.parametrize("name", ["nonnegative", "scale"])
def test_an_update_whose_sum_is_not_seen_stays_rounded(name):
    """Neither a transformation's trial sum nor the user's may leave the update exact."""
    params, sgd = jnp.ones(8192, jnp.bfloat16), quantopt.sgd(1e-3)
    later = optax.chain(optax.scale(2.0), optax.keep_params_nonnegative())
    tx = optax.chain(sgd, later) if name == "scale" else sgd

    @jax.jit
    def update(params):
        updates = tx.update(params, tx.init(params), params)[0]
        return updates, (optax.apply_updates(params, updates) if tx is sgd else None)

    assert set(np.float32(update(params)[0])) == {0, -(2.0**-8) * (1 if tx is sgd else 2)}


def test_the_users_own_sums_do_not_change():
    params, tx = jnp.asarray(START["a"]), quantopt.adamw8bit(1e-3)

    def sums(params, stepped):
        return params + params / 999, 1e-3 + params, params + (stepped - params) / 3

    @jax.jit
    def after_a_step(params):
        stepped = optax.apply_updates(params, tx.update(params, tx.init(params), params)[0])
        return sums(params, stepped), stepped

    found, stepped = after_a_step(params)
    assert_identical(found, jax.jit(sums)(params, stepped))


def test_momentum_after_accumulate_gets_new_random_bits_in_each_micro_batch():
    tx = optax.chain(quantopt.accumulate(quantopt.sgd(1e-4), 64), optax.trace(1.0))

    def body(_, held):
        updates, state = tx.update(jnp.ones_like(held[0]), held[1], held[0])
        return optax.apply_updates(held[0], updates), state

    params = jnp.ones(4096, jnp.bfloat16)
    end = np.float32(jax.lax.fori_loop(0, 127, body, (params, tx.init(params)))[0])
    assert 1 - end.mean() == pytest.approx(6.4e-3, rel=0.05) and end.std() < 2 * 2**-8


def test_a_jax_whose_tracers_have_no_history_gets_a_warning(monkeypatch):
    assert at_sum.works()
    monkeypatch.setattr(at_sum, "works", functools.cache(at_sum.works.__wrapped__))
    monkeypatch.setattr(history, "equation_of", lambda value: None)
    with pytest.warns(RuntimeWarning, match="wrap your chain in quantopt.in_place"):
        assert distance(FIRST["lion"]("stochastic"), jnp.bfloat16) == pytest.approx(0.01, rel=0.05)


def test_a_leaf_with_master_weights_keeps_its_rounding_when_another_leaf_is_switched():
    master = optax.masked(quantopt.master_weights(), {"a": True, "b": False})
    tx = quantopt.in_place(optax.chain(quantopt.lion8bit(30 * RATE), master))

    @functools.partial(jax.jit, static_argnums=1)
    def step(params, change):
        updates, _ = tx.update(params, tx.init(params), params)
        return optax.apply_updates(params, jax.tree.map(change, updates))["a"]

    assert_identical(step(START, lambda u: 2 * u / 2), step(START, lambda u: u))
