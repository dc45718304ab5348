"""A weighted window steps on the mean over its tokens, however they are cut into micro-batches."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st

import quantopt

CODEC = quantopt.Blockwise(8, 64, 100)
PARAMS = {"w": jnp.full((2, 16, 16), 0.1), "b": jnp.zeros(16)}
TOKENS = np.float32(np.random.default_rng(0).normal(0.3, 1, (3, 12, 16)))  # Three windows of 12.
K = 4


def loss(params, x, mask):
    h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["w"])
    return jnp.sum(mask * jnp.sum((h + params["b"] - x) ** 2, -1)) / jnp.sum(mask)


def inner(library=quantopt):
    return optax.chain(library.clip_by_global_norm(5.0), library.sgd(0.01, 0.9))


def weighted(tx=None, **options):
    return quantopt.accumulate(tx or inner(), K, weighted=True, **options)


def plainly(tx):
    def step(params, state, x, mask, **extra):
        scale = extra.get("loss_scale", 1)
        grads = jax.grad(lambda p: scale * loss(p, x, mask))(params)
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def in_backward(tx):
    return lambda *args, **extra: quantopt.step_in_backward(loss, tx)(*args, **extra)[:2]


@functools.cache
def expected():
    tx = inner(optax)
    params, state = PARAMS, tx.init(PARAMS)
    for x in TOKENS:
        params, state = plainly(tx)(params, state, x, np.ones(12))
    return optax.tree.sub(params, PARAMS)


def guarded(tx):
    return quantopt.apply_if_finite(tx, 0)


FORMS = {
    "floats": (weighted, plainly, 1e-5),
    "codes": (lambda: weighted(codec=CODEC), plainly, 0.02),
    "in backward": (weighted, in_backward, 1e-5),
    "codes in backward": (lambda: weighted(codec=CODEC, paged=True), in_backward, 0.02),
    "bfloat16": (lambda: weighted(accumulator_dtype=jnp.bfloat16), plainly, 0.02),
    "loss scale": (weighted, lambda tx: functools.partial(plainly(tx), loss_scale=64.0), 1e-5),
    "skip function": (lambda: weighted(should_skip_update_fn=optax.skip_not_finite), plainly, 1e-5),
    "guard outside": (lambda: guarded(weighted()), plainly, 1e-5),
    "guard inside": (lambda: weighted(guarded(inner()), codec=CODEC), in_backward, 0.02),
    "average outside": (lambda: guarded(quantopt.ema_weights(weighted(), 0.9)), plainly, 1e-5),
    "Optax inside": (lambda: weighted(inner(optax)), plainly, 1e-5),
}


@functools.cache
def compiled(form):
    build, way, _ = FORMS[form]
    return build(), jax.jit(way(build()))


CUTS = st.lists(st.sampled_from([0, 0, 1, 5, 11, 12, 12]), max_size=K - 1).map(sorted)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=15)
@given(cuts=st.lists(CUTS, min_size=3, max_size=3), empty_window=st.integers(0, K))
def test_a_run_does_not_depend_on_how_its_batches_are_cut(form, cuts, empty_window):
    tx, step = compiled(form)
    windows = [(x, [0, *edges, 12]) for x, edges in zip(TOKENS, cuts, strict=True)]
    windows.insert(1, (TOKENS[0], [0] * (empty_window + 1)))
    params, state = PARAMS, tx.init(PARAMS)
    for x, edges in windows:
        for i in range(1, len(edges)):
            mask = np.float32((edges[i - 1] <= np.arange(12)) & (np.arange(12) < edges[i]))
            is_short = i == len(edges) - 1 < K
            params, state = step(params, state, x, mask, weight=mask.sum(), flush=is_short)
    error = optax.tree.norm(optax.tree.sub(optax.tree.sub(params, PARAMS), expected()))
    assert error < FORMS[form][2] * optax.tree.norm(expected())
    assert optax.tree.get(state, "gradient_step") == 3
    assert not optax.tree.get(state, "total_notfinite") and not optax.tree.get(state, "should_skip")
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def run(tx, *batches, state=None):
    """Each batch is a constant gradient and its keywords. Returns the sum of the updates."""
    w = jnp.zeros(256)
    state = tx.init(w) if state is None else state
    for value, extra in batches:
        updates, state = jax.jit(tx.update)(jnp.full(256, value), state, w, **extra)
        w += updates
    return round(float(w.mean()), 2), state


@pytest.mark.parametrize("codec", ["float32", CODEC])
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_refused_micro_batch_still_flushes(codec, is_outside):
    skip = None if is_outside else optax.skip_not_finite
    tx = quantopt.accumulate(quantopt.sgd(1.0), K, should_skip_update_fn=skip, codec=codec)
    tx = quantopt.apply_if_finite(tx, 5) if is_outside else tx
    batches = [(1.0, False), (np.nan, False), (3.0, False), (np.nan, True), (np.nan, True)]
    moved, state = run(tx, *((value, {"flush": flush}) for value, flush in batches))
    assert moved == -2 and optax.tree.get(state, "gradient_step") == 1
    assert optax.tree.get(state, "mini_step") == 0


def test_sums_are_weighted_too():
    tx = quantopt.accumulate(quantopt.sgd(1.0), 3, use_grad_mean=False, weighted=True)
    assert run(tx, (1.0, {"weight": 2}), (np.nan, {"weight": 0}), (3.0, {"weight": 0.5}))[0] == -3.5


def test_nested_windows_pass_on_their_weight_and_the_flush():
    tx = quantopt.accumulate(weighted(quantopt.sgd(1.0)), 2, weighted=True)
    last = (9.0, {"weight": 4, "flush": True})
    assert run(tx, (1.0, {"weight": 1}), (1.0, {"weight": 3}), last)[0] == -5


@pytest.mark.parametrize("way", [plainly, in_backward])
def test_a_recipe_with_no_accumulator_skips_an_empty_batch(way):
    tx = quantopt.from_config(optim="adamw_8bit", max_steps=9, weighted=True)
    step, state = jax.jit(way(tx)), tx.init(PARAMS)
    assert optax.tree.get(state, "acc_grads") is None
    empty = step(PARAMS, state, TOKENS[0], np.zeros(12), weight=0, flush=False)
    assert_identical(empty, (PARAMS, state))
    plain = quantopt.from_config(optim="adamw_8bit", max_steps=9)
    full = PARAMS, state, TOKENS[0], np.ones(12)
    assert_close(step(*full, weight=12, flush=True), jax.jit(way(plain))(*full), 1e-6)


def test_weights_cost_no_memory_and_no_second_pass():
    params = {"w": jnp.ones((8, 256, 256)), "b": jnp.zeros(256)}
    batch = jnp.ones((4, 256)), jnp.ones(4)

    def temporaries(tx, **extra):
        step = quantopt.step_in_backward(loss, tx)
        assert step.explain(params, *batch, **extra).passes == 1
        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
            params, tx.init(params), *batch, **extra
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    plain = temporaries(quantopt.accumulate(inner(), K))
    assert temporaries(weighted(), weight=3, flush=True) < plain + 4096


def test_an_nnx_model_takes_both_keywords():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, weighted(quantopt.sgd(1.0)), wrt=nnx.Param)
    step = nnx.jit(quantopt.nnx.step_in_backward(lambda model, x: model(x).mean()))
    step(model, optimizer, jnp.ones((1, 1)), weight=1, flush=False)
    grads = nnx.grad(lambda model: model(jnp.full((1, 1), 5.0)).mean())(model)
    optimizer.update(model, grads, weight=3, flush=True)
    assert model.kernel[...] == -4


@pytest.mark.parametrize("is_plain_data", [False, True])
def test_a_window_converts_between_weighted_and_not(is_plain_data):
    plain, ours = quantopt.accumulate(quantopt.sgd(1.0), K), weighted(quantopt.sgd(1.0))

    def converted(state, tx):
        state = flax.serialization.to_state_dict(state) if is_plain_data else state
        return quantopt.convert_state(state, tx, jnp.zeros(256))

    _, state = run(plain, (1.0, {}), (3.0, {}))
    with pytest.raises(ValueError, match="convert_state"):
        run(ours, (1.0, {"weight": 1}), state=state)
    _, state = run(ours, (5.0, {"weight": 6}), state=converted(state, ours))
    assert run(ours, (0.25, {"weight": 8}), state=converted(state, ours))[0] == -2.25
    assert run(plain, (0.25, {}), state=converted(state, plain))[0] == -3.25


@pytest.mark.parametrize(
    ("is_weighted", "extra", "message"),
    [
        (False, {"weight": 3}, "weighted=True"),
        (True, {}, "needs weight="),
        (True, {"weight": -1}, "weight must be finite and 0 or more"),
        (True, {"weight": np.ones(2)}, "weight must be a real number"),
        (False, {"flush": "no"}, "flush must be True or False"),
    ],
)
def test_bad_keywords(is_weighted, extra, message):
    tx = quantopt.accumulate(inner(), K, weighted=is_weighted)
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, **extra)
