"""Paged state rests in pinned host memory, and changes no number."""

import functools

import jax
import optax
import pytest
from cases import assert_identical, each_path, noise_like, normal, scan, step

import quantopt
from quantopt.ops import ordering

PARAMS = [normal((21, 203), 1), normal((7,), 2), normal((21, 203), 3), normal((21, 203), 4)]
GRADS = noise_like(PARAMS)

lion = functools.partial(quantopt.lion8bit, 1e-2)


def memories(state):
    moments = optax.tree.get(state, "mu"), optax.tree.get(state, "mu_meta")
    return {array.sharding.memory_kind for array in jax.tree.leaves(moments) if array.size > 7}


def train(tx, path="update", wrap=jax.jit, state=None):
    run = wrap(lambda params, state: step(tx, path, GRADS, state, params))
    params = jax.device_put(PARAMS)
    held = params, tx.init(params) if state is None else state
    for _ in range(4):
        held = run(*held)
    return held


@each_path
@pytest.mark.parametrize(
    "wrap", [lambda f: f, functools.partial(jax.jit, donate_argnums=1)], ids=["eager", "donated"]
)
def test_paged_equals_resident(path, wrap):
    paged, resident = train(lion(paged=True), path, wrap), train(lion(), path, wrap)
    assert_identical(paged, resident)
    assert (memories(paged[1]), memories(resident[1])) == ({"pinned_host"}, {"device"})


@pytest.mark.parametrize("codec", ["8bit", "float32"])
def test_paged_equals_resident_in_scan(codec, monkeypatch):
    monkeypatch.setattr(ordering, "_platform", lambda: "cuda")

    def run(paged):
        tx = quantopt.adamw(1e-2, codec=codec, paged=paged)
        return jax.jit(functools.partial(scan, tx))(PARAMS, noise_like(PARAMS, 3))

    paged = run(True)
    assert_identical(paged, run(False))
    assert memories(paged.state) == {"pinned_host"}


def test_float_state_can_be_donated_on_a_cpu():
    """JAX would pair a moment on the host with a parameter's result, and abort."""
    donated = functools.partial(jax.jit, donate_argnums=1)
    paged, resident = (train(quantopt.lion(1e-2, paged=p), wrap=donated) for p in (True, False))
    assert_identical(paged, resident)


@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_wrappers_take_state_from_either_memory(wrapper):
    tx, resident = wrapper(lion(paged=True), 2), train(wrapper(lion(), 2))
    paged = train(tx)
    assert_identical(paged, resident)
    assert memories(paged[1]) == {"pinned_host"}
    assert_identical(train(tx, state=jax.device_get(tx.init(PARAMS))), resident)


def test_an_eager_step_moves_restored_state_to_the_host():
    tx = lion(paged=True)
    _, state = tx.update(GRADS, lion().init(PARAMS), PARAMS)
    assert memories(state) == {"pinned_host"}


def test_on_an_accelerator_a_traced_step_warns_of_state_on_the_device(monkeypatch):
    tx, state = lion(paged=True, backend="xla"), lion().init(PARAMS)
    monkeypatch.setattr(ordering, "_platform", lambda: "cuda")
    with pytest.warns(RuntimeWarning, match="state in device memory"):
        jax.jit(tx.update).trace(GRADS, state, PARAMS)
    moved = jax.device_put(state, jax.tree.map(lambda x: x.sharding, tx.init(PARAMS)))
    assert memories(moved) == {"pinned_host"}


def test_shapes_are_those_of_resident_state():
    def shapes(tx):
        result = jax.eval_shape(tx.update, GRADS, jax.eval_shape(tx.init, PARAMS), PARAMS)
        return jax.tree.map(lambda x: (x.shape, x.dtype), result)

    assert shapes(lion(paged=True)) == shapes(lion())


def test_each_leaf_waits_for_an_earlier_one_to_leave():
    tx = lion(paged=True)
    program = jax.jit(tx.update).lower(GRADS, tx.init(PARAMS), PARAMS).as_text()
    assert program.count("optimization_barrier") == 1  # Before the third paged leaf.
