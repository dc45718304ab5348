"""Trains the language model with master weights, and with an 8-bit accumulator.

Each has a float32 twin with the same initial weights and batches. The optimizer is Optax's AdamW
throughout, so that a gap comes from the one thing that is stored otherwise.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import runner
from results import TWIN
from tasks import TASKS, Sources

import quantopt

TASK = TASKS["lm"]
MICRO_BATCHES = 8


def train(
    trainer: runner.Trainer, tx: Any, seed: int, dtype: Any, parts: int = 1
) -> tuple[Any, Any]:
    """Returns the last weights and state. Each batch is cut into ``parts`` micro-batches."""

    def step(held: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], None]:
        grads = jax.grad(trainer.mean_loss)(optax.tree.cast(held[0], jnp.float32), batch)
        return quantopt.apply_gradients(tx, grads, held[1], held[0]), None

    steps = jax.jit(lambda held, batches: jax.lax.scan(step, held, batches)[0], donate_argnums=0)
    params = {name: jnp.array(value, dtype) for name, value in trainer.problem.init(seed).items()}
    held = params, jax.tree.map(jnp.copy, tx.init(params))
    batches = trainer.problem.split.batches(seed, trainer.recipe.batch)
    for _ in range(trainer.recipe.steps):
        micro = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), next(batches))
        held = jax.block_until_ready(steps(held, micro))
    return held


def gaps(trainer: runner.Trainer, seed: int) -> dict[str, float]:
    """Returns each variant's held-out loss above its twin's, in percent."""
    adamw = runner.optimizer("adamw", TWIN, TASK.learning_rates["adamw"], trainer.recipe.steps)
    tx = optax.chain(optax.clip_by_global_norm(runner.MAX_GRADIENT_NORM), adamw)

    def loss(params: Any) -> float:
        return trainer.held_out_loss(optax.tree.cast(params, jnp.float32), trainer.recipe.held_out)

    params = train(trainer, tx, seed, jnp.float32)[0]
    # Without this, Optax would give bfloat16 weights bfloat16 moments.
    wide = optax.GradientTransformation(
        lambda p: tx.init(optax.tree.cast(p, jnp.float32)), tx.update
    )
    master = train(trainer, optax.chain(wide, quantopt.master_weights()), seed, jnp.bfloat16)[0]
    gathering = quantopt.accumulate(tx, MICRO_BATCHES, codec="8bit")
    accumulated = train(trainer, gathering, seed, jnp.float32, MICRO_BATCHES)[0]
    ratios = {
        "bfloat16 with `master_weights`": loss(master) / loss(params),
        f"An 8-bit accumulator over {MICRO_BATCHES} micro-batches": loss(accumulated)
        / loss(params),
    }
    return {name: 100 * (ratio - 1) for name, ratio in ratios.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Debian's bible-kjv")
    args = parser.parse_args()
    trainer = runner.Trainer("lm", TASK.load(Sources(args.text)), TASK.recipe)
    runs = [gaps(trainer, seed) for seed in args.seeds]
    print("| | Mean gap | Each seed's |\n|---|---|---|")
    for name in runs[0]:
        found = [run[name] for run in runs]
        each = ", ".join(f"{gap:+.3f}%" for gap in found)
        print(f"| {name} | {statistics.mean(found):+.3f}% | {each} |")


if __name__ == "__main__":
    main()
