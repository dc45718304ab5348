"""Fine-tunes SmolLM2-135M at a small rate, to see how much of float32's gain bfloat16 keeps.

Every run has the same plain train step, with Optax's clipping. Only the optimizer's name and
the weights' dtype differ.
"""

from __future__ import annotations

import sys
from pathlib import Path

import jax.numpy as jnp
import optax

import quantopt

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import finetune


def main() -> None:
    args = finetune.parse(["--tokens=128", "--learning-rate=2e-5", *sys.argv[1:]])
    task, gains, rows = finetune.Task(args), [], []
    for dtype, name, adamw in [
        ("float32", "optax.adamw", optax.adamw),
        ("bfloat16", "optax.adamw", optax.adamw),
        ("bfloat16", "quantopt.adamw8bit", quantopt.adamw8bit),
    ]:
        recipe = finetune.plainly(task.model, name, jnp.dtype(dtype), adamw(args.learning_rate))
        result, _ = task.train(recipe, args.batch)
        gains.append(result.before - result.after)
        rows.append(f"| {dtype} | `{name}` | {gains[-1]:.4f} | {gains[-1] / gains[0]:.1%} |")
    print("| Weights | Optimizer | Held-out loss gained | Share of float32's |\n|---|---|---|---|")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
