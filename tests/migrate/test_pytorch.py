"""Replays the runs that tools/record_pytorch.py took from torch.optim and from the Trainer."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import quantopt

RECORDED = pickle.loads((Path(__file__).parents[1] / "data" / "pytorch.pickle").read_bytes())
RUNS = {f"{run['name']} {' '.join(run['options'])}".strip(): run for run in RECORDED["optimizers"]}


def assert_moves_alike(found, expected, start, within):
    error = optax.tree.norm(optax.tree.sub(found, expected))
    assert error < within * optax.tree.norm(optax.tree.sub(expected, start))


def replay(tx, params, state, first):
    def step(carry, grads):
        return quantopt.apply_gradients(tx, grads, carry[1], carry[0]), None

    return jax.lax.scan(step, (params, state), [g[first:] for g in RECORDED["grads"]])[0][0]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_from_the_start_and_from_a_state_dict(name):
    run, start = RUNS[name], RECORDED["start"]
    tx = quantopt.from_config(f"torch.optim.{run['name']}", **run["options"])
    state = quantopt.convert_state(run["state_dict"], tx, run["midway"])
    whole, resumed = replay(tx, start, tx.init(start), 0), replay(tx, run["midway"], state, 7)
    for found, expected in zip([*whole, *resumed], 2 * run["end"], strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-6, rtol=0)
    assert abs(run["end"][0] - run["midway"][0]).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "tx", "message"),
    [
        ("AdamW", quantopt.lion8bit(1.0), "same family"),
        ("RMSprop", quantopt.adagrad(1.0), "same family"),
        ("Adagrad", quantopt.sgd(1.0), "sum.*would be lost"),
        ("RMSprop lr weight_decay momentum alpha eps", quantopt.sgd(1.0, 0.9), "square_avg.*lost"),
        *(
            ("RMSprop lr weight_decay momentum alpha eps", tx(1.0, momentum=0.5), "buffer.*lost")
            for tx in (quantopt.rmsprop, optax.rmsprop)
        ),
        ("AdamW lr weight_decay betas eps amsgrad foreach", quantopt.adamw(1.0), "max_exp.*lost"),
        ("AdamW lr weight_decay betas eps amsgrad foreach", quantopt.amsgrad(1.0), "maximum"),
    ],
)
def test_a_state_dict_is_never_misread(name, tx, message):
    with pytest.raises(ValueError, match=message):
        quantopt.convert_state(RUNS[name]["state_dict"], tx, RECORDED["start"])


def test_scheduled_sgd_needs_its_count():
    saved = RUNS["SGD lr weight_decay momentum nesterov"]["state_dict"]
    saved = saved | {"param_groups": [saved["param_groups"][0] | {"initial_lr": 0.1}]}
    tx = quantopt.sgd(optax.linear_schedule(0.1, 0, 20), 0.9)
    with pytest.raises(ValueError, match="count="):
        quantopt.convert_state(saved, tx, RECORDED["start"])
    state = quantopt.convert_state(saved, tx, RECORDED["start"], count=7)
    assert optax.tree.get(state, "count") == 7


def loss(params, tokens, labels):
    logits = jnp.tanh(params["tokens.weight"][tokens]) @ params["head.weight"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(
        (logits + params["head.bias"])[:, :-1], jnp.maximum(labels[:, 1:], 0)
    )
    return losses.mean(where=labels[:, 1:] != -100)


@pytest.mark.parametrize("run", RECORDED["trainers"], ids=lambda run: run["training_args"]["optim"])
def test_a_trainers_run_on_padded_batches_from_its_saved_arguments(run):
    tx = quantopt.from_config(run["training_args"], max_steps=run["steps"], weighted=True)
    step = jax.jit(quantopt.step_in_backward(loss, tx))
    params, state = run["start"], tx.init(run["start"])
    for i, (tokens, labels) in enumerate(zip(run["tokens"], run["labels"], strict=True)):
        weight = (labels[:, 1:] != -100).sum()
        params, state, _ = step(params, state, tokens, labels, weight=weight, flush=i % 10 == 9)
    assert_moves_alike(params, run["end"], run["start"], 1e-4)
