"""MaxText's own training loop, in a process for each job."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import quantopt

RUN = {"run_name": "run", "per_device_batch_size": 1, "max_target_length": 32}
RUN |= {"attention": "dot_product", "dtype": "float32", "learning_rate": 1e-3}
TINY = {"base_emb_dim": 256, "base_mlp_dim": 512, "base_num_decoder_layers": 2, "vocab_size": 512}
TINY |= {"base_num_query_heads": 4, "base_num_kv_heads": 4, "head_dim": 64}


def job(folder, devices, library, task, **options):
    folder.mkdir(exist_ok=True)
    options |= RUN | {"base_output_directory": folder, "metrics_file": folder / "metrics.jsonl"}
    command = [sys.executable, Path(__file__).with_name("maxtext_job.py"), str(devices), library]
    command += [task, *(f"{key}={value}" for key, value in options.items())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def train(folder, library, steps=10, **options):
    options |= {"learning_rate_schedule_steps": 10, "checkpoint_period": 4}
    return job(folder, 16, library, "train", steps=steps, **TINY, **options)


def test_it_trains_resumes_and_takes_over_from_optax(tmp_path, manual, compare):
    theirs, ours = train(tmp_path / "optax", "optax"), train(tmp_path / "whole", "quantopt")
    compare(*((run["bytes"], run["loss"]) for run in (ours, theirs)))

    train(tmp_path / "broken", "quantopt", steps=5)
    assert train(tmp_path / "broken", "quantopt") == ours

    folders = {
        "old_items": tmp_path / "optax/run/checkpoints/4/items",
        "new_items": tmp_path / "new",
    }
    manual("MaxText", jax=jax, np=np, ocp=ocp, optax=optax, quantopt=quantopt, **folders)
    moved = train(tmp_path / "moved", "quantopt", load_full_state_path=folders["new_items"])
    assert moved["loss"] == pytest.approx(theirs["loss"], rel=1e-3)


@pytest.mark.parametrize("tensor", [1, 8])
def test_the_state_of_llama_70b_on_128_devices(tmp_path, tensor):
    options = {"model_name": "llama3-70b", "ici_tensor_parallelism": tensor}
    ours, theirs = (job(tmp_path, 128, name, "trace", **options) for name in ("quantopt", "optax"))
    print(f"\nOver Optax's: state {ours['bytes'] / theirs['bytes']:.2f}")
    assert ours["bytes"] <= 0.4 * theirs["bytes"]
