"""Train a fully sharded Flax transformer with 8-bit AdamW, and resume it on any mesh.

Only the parameters and the batch are given shardings: the optimizer's state follows them.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import quantopt

try:
    import lm
    import orbax.checkpoint as ocp
except ModuleNotFoundError as error:
    sys.exit(f'This example needs {error.name}. Install it with: pip install ".[examples]"')

WARMUP_STEPS = 20


def make_mesh(columns: int, width: int) -> Mesh:
    """Puts every device on a mesh: ``data`` splits batches and rows, ``model`` splits columns."""
    devices = jax.device_count()
    if devices % columns or width % columns or lm.BATCH % (devices // columns):
        raise ValueError(
            f"--model-axis {columns} must divide the {devices} devices and the width of {width}, "
            f"and leave a number of devices that divides the batch of {lm.BATCH}."
        )
    return Mesh(np.reshape(jax.devices(), (-1, columns)), ("data", "model"))


def start(
    model: lm.Transformer,
    tx: optax.GradientTransformation,
    mesh: Mesh,
    saver: ocp.CheckpointManager | None,
) -> tuple[dict[str, Any], int]:
    """Returns parameters and state, new or restored, and the number of steps that made them."""

    def place(leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        return NamedSharding(mesh, P("data", "model") if leaf.ndim == 2 else P())

    def abstract(shapes: Any, shardings: Any) -> Any:
        return jax.tree.map(lambda leaf, s: leaf.update(sharding=s), shapes, shardings)

    make = functools.partial(lm.init_params, model, 0)
    shapes = jax.eval_shape(make)
    shardings = jax.tree.map(place, shapes)
    done = None if saver is None else saver.latest_step()
    if saver is None or done is None:
        params = jax.jit(make, out_shardings=shardings)()  # No device ever holds them all.
        return {"params": params, "state": jax.jit(tx.init)(params)}, 0

    params = abstract(shapes, shardings)
    state = abstract(jax.eval_shape(tx.init, params), quantopt.state_shardings(tx, params))
    say(f"Resuming at step {done}.")
    held = saver.restore(done, args=ocp.args.StandardRestore({"params": params, "state": state}))
    quantopt.check_state(held["state"], tx, params)
    return held, done


def say(message: str) -> None:
    """Prints from the first process only."""
    if jax.process_index() == 0:
        print(message, flush=True)


def train(
    model: lm.Transformer, mesh: Mesh, steps: int, every: int, saver: ocp.CheckpointManager | None
) -> None:
    """Trains until ``steps`` are done, from the last checkpoint if there is one."""
    rate = optax.linear_schedule(3e-4, 3e-3, WARMUP_STEPS)
    tx = quantopt.chain(optax.clip_by_global_norm(1.0), quantopt.adamw8bit(rate, b2=0.99))
    run, done = start(model, tx, mesh, saver)
    leaves = jax.tree.leaves(run["state"])
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    say(f"Mesh: {dict(mesh.shape)}; processes: {jax.process_count()}.")
    say(f"State: {sum(leaf.nbytes for leaf in leaves):,} bytes, {held:,} on each device.")

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(run: dict[str, Any], batch: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        loss, grads = jax.value_and_grad(lm.loss, argnums=1)(model, run["params"], batch)
        params, state = quantopt.apply_gradients(tx, grads, run["state"], run["params"])
        return {"params": params, "state": state}, loss

    # Every process draws the same batches, and keeps its devices' rows.
    batches = itertools.islice(lm.Corpus.of(lm.default_text()).batches(0), done, steps)
    by_rows = NamedSharding(mesh, P("data"))
    for step, batch in enumerate(batches, done + 1):
        rows = jax.make_array_from_callback(batch.shape, by_rows, batch.__getitem__)
        run, loss = jax.block_until_ready(train_step(run, rows))
        if step % every == 0 or step == steps:
            say(f"step {step}: loss {float(loss):.5f}")
            if saver:
                saver.save(step, args=ocp.args.StandardSave(run))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default, meaning in [
        ("--steps", 200, "the step to stop at"),
        ("--every", 50, "steps between reports and checkpoints"),
        ("--layers", 2, "the model's depth"),
        ("--model-axis", 1, "ways to split columns; the other devices split rows"),
        ("--cpu-devices", 4, "devices in each process, where there is no accelerator"),
    ]:
        parser.add_argument(name, type=_positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save here, and resume")
    group = parser.add_argument_group("several processes", "Run the script once for each.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--processes", type=_positive, help="how many there are")
    group.add_argument("--process-id", type=int, help="this one's number, from 0")
    args = parser.parse_args()

    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    cluster = (args.coordinator, args.processes, args.process_id)
    if cluster != (None, None, None):
        if None in cluster or not 0 <= args.process_id < args.processes:
            parser.error("give --coordinator, --processes and a --process-id below that number")
        jax.distributed.initialize(
            *cluster,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )

    model = lm.Transformer(layers=args.layers)
    try:
        mesh = make_mesh(args.model_axis, model.width)
    except ValueError as error:
        parser.error(str(error))
    with contextlib.ExitStack() as stack:
        saver = None
        if args.checkpoint:
            options = ocp.CheckpointManagerOptions(max_to_keep=2)
            saver = ocp.CheckpointManager(args.checkpoint.resolve(), options=options)
            stack.enter_context(saver)
        train(model, mesh, args.steps, args.every, saver)


if __name__ == "__main__":
    main()
