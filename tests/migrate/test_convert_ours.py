"""Between our own optimizers, wrappers and codecs, convert_state continues the job or refuses."""

import functools
import itertools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical, normal, relative_error

import quantopt
from quantopt import convert_state

PARAMS = {"w": jnp.asarray(normal((32, 128))), "b": jnp.ones(5)}
GRADS = [jax.tree.map(lambda p, i=i: p + 0.2 * normal(p.shape, i), PARAMS) for i in range(1, 9)]
OPTIMIZERS = {
    "adam": quantopt.adam,
    "adamw": quantopt.adamw,
    "radam": quantopt.radam,
    "lamb": quantopt.lamb,
    "adabelief": quantopt.adabelief,
    "amsgrad": quantopt.amsgrad,
    "maximum": functools.partial(quantopt.adam, amsgrad=True),
    "belief maximum": functools.partial(quantopt.adabelief, amsgrad=True),
    "ademamix": quantopt.ademamix,
    "lion": quantopt.lion,
    "muon": quantopt.muon,
    "sgd": functools.partial(quantopt.sgd, momentum=0.9),
    "lars": quantopt.lars,
    "rmsprop": quantopt.rmsprop,
    "rmsprop with momentum": functools.partial(quantopt.rmsprop, momentum=0.9),
    "adagrad": quantopt.adagrad,
}


def advance(tx, state, grads):
    update = jax.jit(tx.update)
    for g in grads:
        updates, state = update(g, state, PARAMS)
    return updates["w"], state


@functools.cache
def warmed(name, codec):
    tx = OPTIMIZERS[name](0.01, codec=codec)
    return tx, advance(tx, tx.init(PARAMS), GRADS[:7])[1]


@pytest.mark.parametrize("source", OPTIMIZERS)
def test_each_pair_of_optimizers_continues_or_is_refused(source):
    for target in OPTIMIZERS:
        tx, own = warmed(target, "float32")
        try:
            state = convert_state(warmed(source, "8bit")[1], tx, PARAMS)
        except ValueError:
            assert target != source
            continue
        found, expected = (advance(tx, s, GRADS[7:])[0] for s in (state, own))
        assert relative_error(found, expected) < 0.1, target


@pytest.mark.parametrize(("first", "second"), [("adabelief", "adam"), ("amsgrad", "maximum")])
def test_a_variants_state_restored_into_another_makes_no_step(first, second):
    for source, target in (first, second), (second, first):
        state, tx = warmed(source, "8bit")[1], warmed(target, "8bit")[0]
        updates, after = advance(tx, state, GRADS[7:])
        assert np.isnan(updates).all()
        with pytest.raises(ValueError, match="means something else"):
            quantopt.check_state(after, tx, PARAMS)
        with pytest.raises(ValueError, match="means something else"):
            tx.update(GRADS[7], state, PARAMS)


@pytest.mark.parametrize("size", [1e-6, 1e-3, 5.0, 1e4])
@pytest.mark.parametrize("b2", [0.9, 0.999, 0.9999])
def test_no_true_state_of_adam_is_refused(size, b2):
    """Gradients that grow by b2 / b1 at each step give the greatest mu for their nu."""
    twin = optax.adam(0.01, b2=b2)
    for growth in 1.0, b2 / 0.9:
        grads = [optax.tree.full_like(PARAMS, size * growth**-i) for i in range(60, 0, -1)]
        state = advance(twin, twin.init(PARAMS), grads)[1]
        assert_identical(
            convert_state(state, quantopt.adam(0.01, b2=b2), PARAMS)[0].mu, state[0].mu
        )


def accumulators():
    adam = quantopt.adam(0.01, eps=1.0)
    return {
        "MultiSteps": optax.MultiSteps(optax.adam(0.01, eps=1.0), 4),
        "float32": quantopt.accumulate(adam, 4),
        "bfloat16": quantopt.accumulate(adam, 4, accumulator_dtype=jnp.bfloat16),
        "8bit": quantopt.accumulate(adam, 4, codec="8bit"),
    }


@pytest.mark.parametrize("made", [4, 6], ids=["after a step", "within a window"])
def test_an_accumulator_moves_between_codecs_and_multisteps(made):
    txs = accumulators()
    states = {name: advance(tx, tx.init(PARAMS), GRADS[:made])[1] for name, tx in txs.items()}
    expected = advance(txs["MultiSteps"], states["MultiSteps"], GRADS[made:])[0]
    for source, target in itertools.permutations(txs, 2):
        state = convert_state(states[source], txs[target], PARAMS)
        quantopt.check_state(state, txs[target], PARAMS)
        found, state = advance(txs[target], state, GRADS[made:])
        assert relative_error(found, expected) < 0.01 and state.gradient_step == 2, (source, target)


WRAPPERS = {
    "ema_weights": lambda tx: quantopt.ema_weights(tx, 0.9),
    "accumulate": lambda tx: quantopt.accumulate(tx, 1, codec="8bit"),
    "apply_if_finite": lambda tx: quantopt.apply_if_finite(tx, 3),
}


@pytest.mark.parametrize(("inner", "outer"), list(itertools.permutations(WRAPPERS, 2)))
def test_wrappers_are_added_to_a_running_job_but_never_dropped(inner, outer):
    tx, state = warmed("adamw", "float32")
    expected = advance(tx, state, GRADS[7:])[0]
    for wrapped in WRAPPERS[inner](tx), WRAPPERS[outer](WRAPPERS[inner](tx)):
        state = convert_state(state, wrapped, PARAMS)
        assert_close(advance(wrapped, state, GRADS[7:])[0], expected)
    if "ema_weights" in (inner, outer):
        assert_identical(quantopt.get_ema_weights(state, PARAMS), PARAMS)
    with pytest.raises(ValueError, match="keep the wrappers"):
        convert_state(state, tx, PARAMS)


def test_plain_dicts_change_their_codec():
    (tx, _), (_, state) = warmed("adamw", "8bit"), warmed("adamw", "float32")
    plain = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    assert_identical(convert_state(plain, tx, PARAMS), convert_state(state, tx, PARAMS))
    with pytest.raises(ValueError, match="Plain dicts name no classes"):
        convert_state(plain, quantopt.lion8bit(0.01), PARAMS)


@pytest.mark.parametrize("count", [2**31, 2**40, np.int64(2**32 + 3), np.uint32(2**31 + 3)])
def test_a_count_past_int32_saturates(count):
    tx, state = warmed("adamw", "8bit")
    edited = (state[0]._replace(count=count),)
    assert convert_state(state, tx, PARAMS, count=count)[0].count == 2**31 - 1
    assert convert_state(edited, tx, PARAMS)[0].count == 2**31 - 1
    assert tx.update(GRADS[7], edited, PARAMS)[1][0].count == 2**31 - 1
