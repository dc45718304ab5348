"""Fine-tunes SmolLM2-135M at a small rate, to see how much of float32's gain bfloat16 keeps.

Every run has the same plain NNX train step, with Optax's clipping. Only the optimizer's name and
the weights' dtype differ.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path

import jax.numpy as jnp
import optax

import quantopt

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import finetune
import lm
import smollm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=smollm.REPOSITORY)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rate", type=float, default=2e-5)
    args = parser.parse_args()
    task = finetune.Task.of(args.model, lm.without_repeats(lm.default_text()), args.tokens)
    before, gains = task.score(task.weights), []
    print("| Weights | Optimizer | Held-out loss gained | Share of float32's |\n|---|---|---|---|")
    for dtype, name, adamw in [
        ("float32", "optax.adamw", optax.adamw),
        ("bfloat16", "optax.adamw", optax.adamw),
        ("bfloat16", "quantopt.adamw8bit", quantopt.adamw8bit),
    ]:
        tx = optax.chain(optax.clip_by_global_norm(1.0), adamw(args.rate))
        plain = finetune.with_optax(optax.constant_schedule(args.rate))
        recipe = dataclasses.replace(plain, name=name, dtype=jnp.dtype(dtype), tx=tx)
        gains.append(before - finetune.train(recipe, task, args.steps).held_out)
        print(f"| {dtype} | `{name}` | {gains[-1]:.4f} | {gains[-1] / gains[0]:.1%} |", flush=True)


if __name__ == "__main__":
    main()
