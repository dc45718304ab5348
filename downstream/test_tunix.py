"""Tunix's PeftTrainer, on a mesh of four devices."""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from tunix.sft import checkpoint_manager, peft_trainer  # noqa: F401

import quantopt

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import train_tunix as example

STEPS = 20
RATE = optax.cosine_decay_schedule(1e-3, STEPS)
OPTIONS = argparse.Namespace(dtype="float32", seed=0, accumulate=1, steps=STEPS)


@pytest.fixture(autouse=True, params=[(4, 1), (2, 2)], ids=["fsdp", "fsdp and tp"])
def mesh(request, monkeypatch):
    mesh, build = (
        jax.sharding.Mesh(np.reshape(jax.devices(), request.param), ("fsdp", "tp")),
        example.new_model,
    )

    def sharded(*args):
        model = build(*args)
        state = nnx.state(model)
        nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, mesh)))
        return model

    monkeypatch.setattr(example, "new_model", sharded)
    with mesh:
        yield


def loss(trainer):
    return trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, "loss", "eval")[-1]


def test_it_trains_resumes_and_takes_over_from_optax(tmp_path, manual, compare, on_one_device):
    tx, old_tx = quantopt.adamw8bit(RATE), optax.adamw(RATE)
    ours, theirs = (example.train(each, OPTIONS, STEPS, None) for each in (tx, old_tx))
    compare(*((on_one_device(run.optimizer.opt_state), loss(run)) for run in (ours, theirs)))

    example.train(tx, OPTIONS, STEPS // 2, str(tmp_path / "ours"))
    resumed = example.train(tx, OPTIONS, STEPS, str(tmp_path / "ours"))
    states = (nnx.state((run.model, run.optimizer)) for run in (resumed, ours))
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, states))

    config = example.train(old_tx, OPTIONS, STEPS // 2, str(tmp_path / "optax")).config
    given = {"model": example.new_model(np.float32, 1), "rate": RATE, "tx": tx, "config": config}
    manual("Tunix", **globals(), **given, new_folder=str(tmp_path / "moved"))
    moved = example.train(tx, OPTIONS, STEPS, str(tmp_path / "moved"))
    assert loss(moved) == pytest.approx(loss(theirs), rel=1e-3)
