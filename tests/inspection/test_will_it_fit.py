"""The report of a step's peak memory. Compiling for a card is checked by tools/compile_gpu.py."""

import functools
import importlib.util
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax

import quantopt
from quantopt._inspect import limits
from quantopt._inspect.paged_inputs import paged_inputs

Shape = jax.ShapeDtypeStruct
PARAMS = {"in": Shape((256, 256), "float32"), "layers": Shape((8, 256, 256), "float32")}
WEIGHTS, X = 9 * 256 * 256 * 4, Shape((4, 256), "float32")


def loss(params, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x @ params["in"], params["layers"])[
        0
    ].sum()


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def train_step(state, x, scale=1):
    return state.apply_gradients(grads=jax.grad(loss)(state.params, scale * x))


@pytest.mark.parametrize("tx", [optax.adamw(1e-3), quantopt.adamw8bit(1e-3, paged=True)])
def test_it_splits_the_compilers_peak(tx, capsys):
    state = jax.eval_shape(lambda p: TrainState.create(apply_fn=None, params=p, tx=tx), PARAMS)
    fit = quantopt.will_it_fit(train_step, state, X, 2)
    assert fit.card[:2] == (WEIGHTS, nbytes(state.opt_state)) and fit.host.total == 0
    assert fit.card.rest == pytest.approx(
        fit.compiled.memory_analysis().temp_size_in_bytes, abs=1e4
    )
    assert fit.fits and not fit.notes and capsys.readouterr().out == f"{fit}\n"


def test_a_jitted_step_is_counted_with_its_own_donation():
    tx = quantopt.lion8bit(1e-3)
    step, args = quantopt.step_in_backward(loss, tx), (PARAMS, jax.eval_shape(tx.init, PARAMS), X)
    plain, donated, kept = (
        quantopt.will_it_fit(each, *args)
        for each in (step, jax.jit(step, donate_argnums=(0, 1)), jax.jit(step))
    )
    assert plain.card == donated.card and kept.card.total > donated.card.total + WEIGHTS
    assert "Donate" in repr(kept) and "Donate" not in repr(donated)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: nnx.jit(f, donate_argnums=(0, 1))])
def test_what_nnx_changes_in_place_is_counted(wrap):
    def create():
        model = nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, quantopt.adamw8bit(1e-3, paged=True), wrt=nnx.Param)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    model, optimizer = nnx.eval_shape(create)
    fit = quantopt.will_it_fit(wrap(step), model, optimizer, X)
    assert fit.card[:2] == (nbytes(model), nbytes(optimizer)) and not fit.notes


def scaled(step):
    return lambda params, state, x, by: step(params, state, x * jnp.asarray(by))


def decorated(step):
    return functools.wraps(step)(lambda *args: step(*args, 2.0))


def on_a_mesh(step):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    return jax.shard_map(
        lambda p, s, x: step(p, s, lax.pmean(x, "d")),
        mesh=mesh,
        in_specs=jax.P(),
        out_specs=jax.P(),
    )


WRAPPED = {
    "partial": lambda f, **how: functools.partial(
        jax.jit(scaled(f), compiler_options=quantopt.PAGING_OPTIONS, **how), by=2.0
    ),
    "static": lambda f, **how: functools.partial(
        jax.jit(scaled(f), static_argnames="by", **how), by=np.int64(2)
    ),
    "decorated": lambda f, **how: decorated(jax.jit(scaled(f), **how)),
    "shard_map": lambda f, **how: jax.jit(on_a_mesh(f), **how),
    "equinox": lambda f, donate_argnums: eqx.filter_jit(
        f, donate="all" if len(donate_argnums) == 2 else "none"
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_donation_shows_through_wrappers(name):
    tx = quantopt.adamw(1e-3)
    step, args = quantopt.step_in_backward(loss, tx), (PARAMS, jax.eval_shape(tx.init, PARAMS), X)
    both, state = (
        quantopt.will_it_fit(WRAPPED[name](step, donate_argnums=which), *args)
        for which in ((0, 1), (1,))
    )
    assert both.card.weights == WEIGHTS and state.card.total > both.card.total + 0.9 * WEIGHTS
    assert state.notes and not both.notes


def test_a_step_that_is_too_large_does_not_fit():
    params = Shape((1 << 20, 1 << 20), "float32")
    fit = quantopt.will_it_fit(lambda params: params + 1, params)
    assert not fit.fits and "does not fit" in repr(fit)


def test_it_names_what_fills_the_device():
    def step(params, x):
        scores = x @ x.T
        return params + lax.optimization_barrier(jnp.sort(scores))[0, 0]

    fit = quantopt.will_it_fit(step, X, Shape((1 << 20, 8), "float32"))
    line = f"4398.05 GB  f32[1048576,1048576]  {__file__}:{step.__code__.co_firstlineno + 1}, in"
    assert line in repr(fit)
    assert "fewer tokens" in fit.notes[-1]


@pytest.mark.parametrize("how", ["closed over", "closed over by an inner jit", "unread"])
def test_frozen_arrays_are_counted_once(how):
    frozen = jax.random.normal(jax.random.key(0), (256, 4096))
    read = {"closed over": lambda x: x @ frozen, "unread": jnp.sin}.get(how)
    read = read or jax.jit(lambda x: x @ frozen)
    fit = quantopt.will_it_fit(lambda x, *_: x + read(x).sum(), X, *[frozen] * (how == "unread"))
    assert fit.card.rest == pytest.approx(frozen.nbytes, rel=0.05)
    assert ("as arguments" in repr(fit)) == (how != "unread")


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_gpu_never_has_more_than_its_memory(name, monkeypatch):
    gpu = types.SimpleNamespace(platform="gpu", device_memory_bytes_limit=1000)
    assert limits.on_device(None, gpu, 100) == (950, {}, [])
    monkeypatch.setenv(name, "0.5")
    limit, variables, notes = limits.on_device(None, gpu, 600)
    assert (limit, variables) == (950, {"XLA_CLIENT_MEM_FRACTION": "0.95"})
    assert bool(notes) == ("PYTHON" in name)


def test_pinned_memory_is_always_bounded():
    variables, (note,) = limits.on_host(34_800_000_000)
    assert variables == {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "34"}
    assert "pins 36.5 GB" in note and "up to 68.7 GB" in note


@pytest.mark.parametrize("way", ["backward", "plain", "loop"])
def test_paged_state_is_found_from_shapes(way):
    inner = optax.partition(
        {"in": quantopt.lion8bit(0.1), "layers": quantopt.adamw8bit(0.1, paged=True)},
        {name: name for name in PARAMS},
    )
    tx = quantopt.accumulate(quantopt.apply_if_finite(inner, 1), 2, codec="8bit", paged=True)

    def plain(params, state, x):
        return quantopt.apply_gradients(tx, jax.grad(loss)(params, x), state, params)

    def loop(params, state, x):
        return lax.fori_loop(0, 2, lambda _, held: jax.jit(plain)(*held, x), (params, state))

    step = {"backward": quantopt.step_in_backward(loss, tx), "plain": plain, "loop": loop}[way]
    found = paged_inputs(jax.make_jaxpr(step)(PARAMS, jax.eval_shape(tx.init, PARAMS), X))
    real = jax.tree.leaves((PARAMS, tx.init(optax.tree.zeros_like(PARAMS))))
    assert found == {
        i for i, x in enumerate(real) if x.sharding and "host" in x.sharding.memory_kind
    }


def test_misuse():
    with pytest.raises(ValueError, match=r"card must be one of T4, .* got 'RTX 9000'"):
        quantopt.will_it_fit(jnp.sin, X, card="RTX 9000")
    with pytest.raises(TypeError, match="step must be a function"):
        quantopt.will_it_fit(X, jnp.sin)


@pytest.mark.skipif(bool(importlib.util.find_spec("jax_plugins")), reason="A plugin is installed")
@pytest.mark.parametrize("card", ["RTX 4090", "4090", "NVIDIA GeForce RTX 4090", "rtx-4090"])
def test_without_the_compiler_it_says_what_to_install(card):
    with pytest.raises(RuntimeError, match=r"GeForce RTX 4090 needs .* pip install"):
        quantopt.will_it_fit(jnp.sin, X, card=card)
