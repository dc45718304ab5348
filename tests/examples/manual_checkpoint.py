"""One of two processes that save and restore with the manual's functions, as they stand there."""

import functools
import re
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import quantopt


def main(folder, address, processes, number):
    jax.config.update("jax_num_cpu_devices", 2)
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, int(processes), int(number), **options)
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], manual := {})
    values = np.float32(np.random.default_rng(0).normal(size=(64, 128)))

    def weights(shape):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("rows", "columns"))
        placed = jax.NamedSharding(mesh, jax.P("rows", "columns"))
        return {"w": jax.make_array_from_callback(values.shape, placed, values.__getitem__)}

    def gathered(tree):
        on_device = (
            jax.device_put(x, x.sharding.with_memory_kind("device")) for x in jax.tree.leaves(tree)
        )
        return [process_allgather(x, tiled=True) for x in on_device]

    for paged in False, True:
        tx, params = quantopt.adamw8bit(0.01, paged=paged), weights((4, 1))
        step = jax.jit(functools.partial(quantopt.apply_gradients, tx))
        saved = step(params, tx.init(params), params)
        manual["save"](Path(folder, str(paged)), *saved)
        params, state = manual["restore"](Path(folder, str(paged)), tx, weights((1, 4)))
        assert state[0].mu["w"].addressable_data(0).shape == (64, 32)
        assert state[0].mu["w"].sharding.memory_kind == ("pinned_host" if paged else "device")
        jax.tree.map(np.testing.assert_array_equal, gathered((params, state)), gathered(saved))
        assert int(step(params, state, params)[1][0].count) == 2
        print("restored")


if __name__ == "__main__":
    main(*(argument.rpartition("=")[2] for argument in sys.argv[1:]))
