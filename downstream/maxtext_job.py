"""One MaxText job on CPU devices, with no cloud service. It prints JSON as its last line.

Usage: maxtext_job.py DEVICES optax|quantopt train|trace [option=value ...]
"""

import hashlib
import json
import math
import os
import sys
from pathlib import Path

os.environ |= {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}

import jax
import numpy as np
import optax
from flax import nnx

import quantopt

OFF = """enable_goodput_recording monitor_goodput monitor_step_time_deviation enable_tensorboard
    enable_gcp_goodput_metrics enable_gcp_step_deviation_metrics async_checkpointing log_config"""
OFFLINE = ["hardware=cpu", "skip_jax_distributed_system=true", "dataset_type=synthetic"]
OFFLINE += ["jax_cache_dir=''", *(f"{name}=false" for name in OFF.split())]


def traced_state(config):
    from maxtext.common.train_state_nnx import TrainStateNNX
    from maxtext.utils import maxtext_utils, model_creation_utils, train_utils

    mesh = maxtext_utils.get_mesh_from_config(config)
    build, shapes = model_creation_utils.create_nnx_abstract_model(config, mesh)
    tx = train_utils.create_training_optimizer(config, shapes, mesh=mesh)[1]

    def create():
        return TrainStateNNX(model := build(), nnx.Optimizer(model, tx, wrt=nnx.Param))

    return maxtext_utils.get_abstract_state(config, mesh, create)[0]


def main(devices, library, task, *options):
    jax.config.update("jax_num_cpu_devices", int(devices))
    if library == "quantopt":
        optax.adamw = quantopt.adamw8bit
    import maxtext
    from maxtext.trainers.pre_train import train

    defaults = Path(maxtext.__file__).with_name("configs") / "base.yml"
    config, recorder = train.initialize(["train", str(defaults), *OFFLINE, *options])
    state = train.train_loop(config, recorder) if task == "train" else traced_state(config)
    arrays = jax.tree.leaves(state["optimizer"]["opt_state"])
    found = {
        "bytes": sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
    }
    if task == "train":
        arrays += jax.tree.leaves(nnx.filter_state(state["model"], nnx.Param))
        found["digest"] = hashlib.sha256(
            b"".join(np.asarray(x).tobytes() for x in arrays)
        ).hexdigest()
        last = Path(config.metrics_file).read_text().splitlines()[-1]
        found["loss"] = json.loads(last)["learning/loss"]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
