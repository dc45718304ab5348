"""The bare swap steps in place, costs no more if its update is read, and fails safe."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import OPTIMIZERS, assert_close, assert_identical, normal
from recipes import nbytes, train_state_step

import quantopt
from quantopt._fusion import handover, history, primitive

each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
ONE_PASS = [name for name in OPTIMIZERS if name not in ("lamb", "lars", "muon")]
ADAMW = quantopt.adamw8bit(1e-2)


def large(dtype):
    return [jax.ShapeDtypeStruct((1024, 1024), dtype)] * 2


def compiled(tx, params, use=optax.apply_updates, **options):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return use(params, updates), state

    jitted = jax.jit(step, donate_argnums=(0, 1), **options)
    return jitted.lower(params, jax.eval_shape(tx.init, params), params).compile()


def temporaries(program, params):
    return program.memory_analysis().temp_size_in_bytes / nbytes(params)


def outputs(program):
    """Returns what each call of the C++ kernel writes."""
    return re.findall(r'output = \\?"(\w+)', program.as_text())


@each_dtype
@pytest.mark.parametrize("name", ONE_PASS)
def test_each_optimizer_steps_in_place_with_no_wrapper(name, dtype):
    tx = getattr(quantopt, f"{name}8bit")(**OPTIMIZERS[name])
    step, *args = train_state_step(tx, large(dtype))
    assert temporaries(step.lower(*args).compile(), large(dtype)) < 0.02


def test_an_update_that_is_added_to_other_weights_moves_those():
    @jax.jit
    def step(params, others):
        updates, _ = ADAMW.update(jnp.ones_like(params), ADAMW.init(params), params)
        return optax.apply_updates(others, updates)

    assert_close(step(jnp.zeros(8192), jnp.ones(8192)), jnp.full(8192, 0.99), 1e-6)


READERS = {
    "logged": lambda p, u: (optax.apply_updates(p, u), optax.tree.norm(u)),
    "scaled": lambda p, u: optax.apply_updates(p, optax.tree.scale(0.5, u)),
    "inside jit": jax.jit(optax.apply_updates),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("dtype", "tx"),
    [
        ("float32", ADAMW),
        ("bfloat16", ADAMW),
        ("bfloat16", quantopt.in_place(optax.chain(ADAMW, quantopt.master_weights()))),
    ],
    ids=["float32", "bfloat16", "master"],
)
def test_an_update_that_is_read_takes_one_kernel(dtype, tx, reader):
    found = outputs(compiled(tx, large(dtype), READERS[reader]))
    half = "update" if reader == "scaled" and tx is ADAMW else "move"  # That sum is rounded later.
    assert found == ["direction" if dtype == "float32" else half] * 2


@pytest.mark.parametrize("last", [optax.identity(), quantopt.master_weights()])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_weights_land_alike_however_the_step_is_taken(dtype, last):
    """The weights are larger than their steps, so a 16-bit update holds each difference."""
    params, grads = (1 + np.abs(normal((64, 203), 1))).astype(dtype), normal((64, 203), 2, dtype)
    tx = quantopt.in_place(optax.chain(ADAMW, last))
    args = params, tx.init(params), grads

    def run(use=optax.apply_updates, **options):
        return compiled(tx, params, use, **options)(*jax.tree.map(jnp.array, args))[0]

    handed = run()
    assert_identical(run(READERS["logged"])[0], handed)
    assert_identical(quantopt.apply_gradients(tx, grads, args[1], params)[0], handed)
    assert np.mean(run(keep_unused=True) != handed) < 1e-3 < np.mean(handed != params)


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_float32_gradients_step_16_bit_weights_in_place(rounding):
    tx, params = quantopt.adamw8bit(1e-2, rounding=rounding), large("bfloat16")
    step, held, _ = train_state_step(tx, params)
    assert temporaries(step.lower(held, large("float32")).compile(), params) < 0.02


@each_dtype
def test_our_clipping_and_skipping_need_no_wrapper(dtype):
    tx = quantopt.apply_if_finite(optax.chain(quantopt.clip_by_global_norm(1.0), ADAMW), 3)
    bare, wrapped = (compiled(each, large(dtype)) for each in (tx, quantopt.in_place(tx)))
    assert outputs(bare) == ["parameter"] * 2
    assert temporaries(bare, large(dtype)) <= temporaries(wrapped, large(dtype)) + 1e-4
    assert temporaries(bare, large("float32") if dtype == "float32" else large(dtype)) < 0.02


def test_apply_gradients_does_not_rest_on_the_dead_code_pass():
    params = large("bfloat16")
    step = jax.jit(
        lambda p, s, g: quantopt.apply_gradients(ADAMW, g, s, p),
        donate_argnums=(0, 1),
        keep_unused=True,
    )
    program = step.lower(params, jax.eval_shape(ADAMW.init, params), params).compile()
    assert outputs(program) == ["parameter"] * 2


def weight_copies(wrap=lambda layer: layer):
    def loss(params, x):
        for weight in params:
            x = wrap(lambda x, weight: jnp.tanh(x @ weight))(x, weight)
        return x.sum()

    def step(params, state, x):
        updates, state = ADAMW.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct((256, 256), jnp.float32)] * 4
    args = params, jax.eval_shape(ADAMW.init, params), normal((8, 256))
    text = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile().as_text()
    return len(re.findall(r"f32\[256,256\]\S* copy\(", text[text.index("ENTRY") :]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_whole_train_step_copies_no_weight(wrap):
    assert weight_copies(wrap) == 0


def test_without_the_tracers_history_it_costs_only_copies(monkeypatch):
    monkeypatch.setattr(history, "equation_of", lambda value: None)
    assert weight_copies() > 0


@pytest.fixture
def untried():
    handover.works.cache_clear()
    yield
    handover.works.cache_clear()


def _refuse(*args):
    raise TypeError("this JAX has changed")


@pytest.mark.parametrize(
    ("module", "name"), [(handover, "_with_handover"), (primitive, "drop_unused_results")]
)
def test_a_jax_that_breaks_the_handover_trains_on_with_one_warning(
    module, name, untried, monkeypatch
):
    params = [normal((64, 128), 1), normal((64, 128), 2, jnp.bfloat16)]
    expected = quantopt.apply_gradients(ADAMW, params, ADAMW.init(params), params)[0]
    handover.works.cache_clear()
    monkeypatch.setattr(module, name, _refuse)
    with pytest.warns(RuntimeWarning, match="goes on through plain updates") as caught:
        programs = [compiled(tx, params) for tx in (ADAMW, quantopt.in_place(ADAMW))]
    assert len(caught) == 1
    for program in programs:
        assert "parameter" not in outputs(program)
        found = program(jax.tree.map(jnp.array, params), ADAMW.init(params), params)[0]
        assert_close(found[0], expected[0])
        assert_close(found[1], expected[1], 2**-8)


WRAPPERS = {
    "apply_if_finite": quantopt.apply_if_finite(ADAMW, 3),
    "accumulate": quantopt.accumulate(ADAMW, 2, use_grad_mean=False, codec="8bit"),
    "master_weights": quantopt.in_place(optax.chain(ADAMW, quantopt.master_weights())),
    "in a branch": optax.apply_if_finite(optax.chain(ADAMW, quantopt.master_weights()), 3),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_no_past_state_stays_alive(name):
    tx, params = WRAPPERS[name], jnp.ones((256, 256), jnp.bfloat16)
    state, live = tx.init(params), []
    with jax.checking_leaks():
        jax.jit(lambda p, s: optax.apply_updates(p, tx.update(p, s, p)[0])).trace(params, state)
    for i in range(7):
        state = tx.update(params, state, params)[1]
        if i in (2, 6):
            gc.collect()
            live.append(sum(x.nbytes for x in jax.live_arrays()))
    assert live[1] - live[0] < params.nbytes
