"""Every kind of state that commit ae322cc could save opens, and takes the step that it took then.

data/ae322cc.pickle holds, for each recipe below, the weights and the state after three steps of
that commit, and the weights after a fourth. Never write it again.
"""

import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import assert_close, assert_identical

import quantopt

CODEC = quantopt.Blockwise(8, 64, 100)


def recipes():
    def ours(name, **options):
        return getattr(quantopt, name)(0.01, **options, codec=CODEC)

    adamw, clip = ours("adamw"), quantopt.clip_by_global_norm(1.0)
    names = "muon", "ademamix", "rmsprop", "adagrad", "lamb", "lars", "adabelief", "radam"
    return {name: ours(name) for name in names} | {
        "rmsprop with momentum": ours("rmsprop", momentum=0.9),
        "centred rmsprop": quantopt.rmsprop(0.01, centered=True),
        "bitsandbytes.LAMB": quantopt.from_config("bitsandbytes.LAMB", codec=CODEC),
        "bitsandbytes.LARS": quantopt.from_config("bitsandbytes.LARS", lr=0.1, momentum=0.9),
        "quantize_state": quantopt.quantize_state(optax.adan(0.01), CODEC),
        "accumulate": quantopt.accumulate(optax.chain(clip, adamw), 2),
        "accumulate codes": quantopt.accumulate(adamw, 2, codec=CODEC),
        "apply_if_finite": quantopt.apply_if_finite(adamw, 3),
        "round_stochastically": optax.chain(adamw, quantopt.round_stochastically()),
        "master_weights": optax.chain(adamw, quantopt.master_weights()),
    }


@pytest.fixture(scope="module")
def saved():
    return pickle.loads((Path(__file__).parent / "data" / "ae322cc.pickle").read_bytes())


@pytest.mark.parametrize("name", recipes())
def test_it_takes_the_same_step(saved, name):
    tx, run = recipes()[name], saved[name]
    target = jax.eval_shape(tx.init, run["params"])
    assert jax.tree.structure(run["state"]) == jax.tree.structure(target)
    assert_identical(flax.serialization.from_bytes(target, run["flax"]), run["state"])
    step = jax.jit(lambda g, s, p: quantopt.apply_gradients(tx, g, s, p)[0])
    found = step(run["grads"], run["state"], run["params"])
    if run["params"]["w"].dtype == np.float32:
        assert_close(found, run["in place"], 1e-6)
    else:
        assert_rounded_from_the_same_values(found, run["in place"])


@pytest.mark.parametrize("name", ["round_stochastically", "master_weights"])
def test_rounding_on_a_bare_update_gives_the_same_weights(saved, name):
    tx, run = recipes()[name], saved[name]
    step = jax.jit(lambda g, s, p: optax.apply_updates(p, tx.update(g, s, p)[0]))
    found = step(run["grads"], run["state"], run["params"])
    assert_rounded_from_the_same_values(found, run["bare"])


@pytest.mark.parametrize("reader", ["pickle", "flax", "orbax"])
def test_an_average_stored_as_a_distance_is_converted_exactly(saved, reader, tmp_path):
    tx, run = quantopt.ema_weights(quantopt.adamw(0.01, codec=CODEC), 0.9), saved["ema_weights"]
    old, params = run["state"], run["params"]
    with pytest.raises(TypeError, match="convert_state"):
        tx.update(run["grads"], old, params)
    distance = quantopt.decode_state(old.distance, params).mu
    if reader == "flax":
        old = flax.serialization.msgpack_restore(run["flax"])
    elif reader == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", old)
            checkpointer.wait_until_finished()
            old = checkpointer.restore(tmp_path / "state")
    state = quantopt.convert_state(old, tx, params)
    average = optax.tree.add(params, distance)
    assert_identical(quantopt.get_ema_weights(state, params), average)

    params, state = quantopt.apply_gradients(tx, run["grads"], state, params)
    assert_close(params, run["in place"], 1e-3)
    expected = optax.incremental_update(params, average, 0.1)
    assert_close(quantopt.get_ema_weights(state, params), expected, 1e-6)


def assert_rounded_from_the_same_values(found, expected):
    """The random bits are no part of the format, so a weight may go to its other neighbour."""
    found, expected = (np.float64(tree["w"]) for tree in (found, expected))
    spacing = 2 ** (np.floor(np.log2(np.maximum(abs(found), abs(expected)))) - 7)
    apart = (found - expected) / np.maximum(spacing, 2**-14)  # That of an update of 0.01.
    assert abs(apart).max() <= 1 and abs(apart).mean() < 0.4 and abs(apart.mean()) < 0.05
