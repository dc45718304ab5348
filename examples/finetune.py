"""Fine-tune SmolLM2-135M in the least memory, beside a float32 Optax twin.

Ours has bfloat16 weights and 8-bit state, and steps each layer inside the backward pass. Halfway,
it saves a checkpoint and carries on from what it reads back. Both runs see the same batches.

With --paged --accumulate 4, this is the recipe that fits an 8B model on a 24 GB card.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import quantopt

try:
    import lm
    import matplotlib.pyplot as plt
    import orbax.checkpoint as ocp
    import smollm
    from flax import nnx
    from tqdm import tqdm
except ModuleNotFoundError as error:
    sys.exit(f'This example needs {error.name}. Install it with: pip install ".[examples]"')

HELD_OUT_WINDOWS = 8


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The weights' dtype, a transformation, a step that returns the loss, and XLA's options."""

    name: str
    dtype: Any
    tx: optax.GradientTransformation
    step: Callable[[smollm.Model, nnx.Optimizer, jax.Array], jax.Array]
    options: dict[str, Any] | None = None

    def start(self, graph: nnx.GraphDef, weights: Any) -> tuple[smollm.Model, nnx.Optimizer]:
        """Returns a model with a copy of these weights, and a new optimizer for it."""
        model = nnx.merge(graph, jax.tree.map(lambda x: jnp.array(x, self.dtype), weights))
        return model, nnx.Optimizer(model, self.tx, wrt=nnx.Param)


def with_optax(rate: optax.Schedule, accumulate: int | None = None) -> Recipe:
    """Returns the usual way."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    if accumulate:
        tx = optax.MultiSteps(tx, accumulate).gradient_transformation()

    def step(model: smollm.Model, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
        # Not nnx.value_and_grad, which would keep the copy of the weights that nnx.scan returns.
        loss, grads = jax.value_and_grad(smollm.Model.loss)(model, tokens)
        optimizer.update(model, grads)
        return loss

    return Recipe("Optax, float32", jnp.float32, tx, step)


def with_quantopt(
    rate: optax.Schedule, accumulate: int | None = None, paged: bool = False
) -> Recipe:
    """Returns the way that takes least memory with 8-bit state."""
    tx = optax.chain(quantopt.clip_by_global_norm(1.0), quantopt.adamw8bit(rate, paged=paged))
    if accumulate:
        tx = quantopt.accumulate(tx, accumulate, accumulator_dtype=jnp.bfloat16, paged=paged)
    early = quantopt.nnx.step_in_backward(functools.partial(smollm.Model.loss, lean=paged))

    def step(model: smollm.Model, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
        return early(model, optimizer, tokens).loss

    options = quantopt.PAGING_OPTIONS if paged else None
    return Recipe("quantopt, bfloat16", jnp.bfloat16, tx, step, options)


@dataclasses.dataclass(frozen=True)
class Result:
    """Each step's loss, the held-out loss at the end, and the compiler's count of peak bytes."""

    name: str
    losses: list[float]
    held_out: float
    peak: int


def save_and_restore(model: smollm.Model, optimizer: nnx.Optimizer) -> None:
    """Writes the weights and the state to disk, and reads them back as a new process would."""
    held = nnx.state((model, optimizer))
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "halfway"), held)
        checkpointer.wait_until_finished()
        # A new process makes its target with init, which also says where paged state belongs.
        fresh = nnx.state((model, nnx.Optimizer(model, optimizer.tx, wrt=nnx.Param)))
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, fresh)
        nnx.update((model, optimizer), checkpointer.restore(Path(folder, "halfway"), target))
    state, params = nnx.as_pure((optimizer.opt_state, nnx.state(model)))
    quantopt.check_state(state, optimizer.tx, params)


@dataclasses.dataclass(frozen=True)
class Task:
    """A pretrained model, and windows of tokens to train it on and to score it by."""

    graph: nnx.GraphDef
    weights: Any
    windows: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, model: str, text: str, tokens: int) -> Task:
        """Loads ``model``, and cuts ``text`` into windows of this many tokens."""
        graph, weights, ids = smollm.load(model, text)
        windows = ids[: len(ids) // (tokens + 1) * (tokens + 1)].reshape(-1, 1, tokens + 1)
        if len(windows) <= HELD_OUT_WINDOWS:
            needed = (HELD_OUT_WINDOWS + 1) * (tokens + 1)
            raise lm.TextError(
                f"The text has {len(ids)} tokens. Give {needed} or more, or fewer --tokens."
            )
        held_out, rest = np.split(np.random.default_rng(0).permutation(windows), [HELD_OUT_WINDOWS])
        return cls(graph, weights, rest, held_out)

    def score(self, weights: Any) -> float:
        """Returns the held-out loss of these weights, computed in float32."""
        model = nnx.merge(self.graph, optax.tree.cast(weights, jnp.float32))
        return float(
            np.mean([nnx.jit(smollm.Model.loss)(model, window) for window in self.held_out])
        )


def train(recipe: Recipe, task: Task, steps: int, resume: bool = False) -> Result:
    """Takes one window in each step."""
    model, optimizer = recipe.start(task.graph, task.weights)
    batches, losses = task.windows[np.arange(steps) % len(task.windows)], []
    step = nnx.jit(recipe.step, donate_argnums=(0, 1)).lower(model, optimizer, batches[0])
    step = step.compile(recipe.options)
    for i, batch in enumerate(tqdm(batches, recipe.name, mininterval=10, unit="step")):
        if resume and i == steps // 2:
            save_and_restore(model, optimizer)
        losses.append(float(step(model, optimizer, batch)))
    used = step.memory_analysis()
    kept = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return Result(recipe.name, losses, task.score(nnx.state(model)), kept + used.temp_size_in_bytes)


def compare(
    model: str,
    text: str,
    steps: int,
    tokens: int,
    peak_rate: float,
    accumulate: int | None = None,
    paged: bool = False,
) -> list[Result]:
    """Fine-tunes ``model`` on ``text`` both ways, on windows of ``tokens``."""
    task = Task.of(model, text, tokens)
    print(f"Held-out loss before training: {task.score(task.weights):.4f}", flush=True)
    rate = optax.warmup_cosine_decay_schedule(0.0, peak_rate, steps // 10, steps)
    windows = steps * (accumulate or 1)
    return [
        train(with_optax(rate, accumulate), task, windows),
        train(with_quantopt(rate, accumulate, paged), task, windows, resume=True),
    ]


def report(results: list[Result]) -> None:
    """Prints the results, and draws them in the current figure."""
    _, (curves, bars) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for result in results:
        print(
            f"{result.name}: held-out loss {result.held_out:.4f}, peak {result.peak / 1e6:,.1f} MB"
        )
        curves.plot(result.losses, label=result.name)
        bars.bar(result.name, result.peak / 1e6)
    curves.set(xlabel="Step", ylabel="Training loss")
    curves.legend()
    bars.set(ylabel="Peak memory of a step, MB")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model", default=smollm.REPOSITORY, help=f"on the Hub, or {smollm.TINY!r} for a quick try"
    )
    add("--text", type=Path, metavar="FILE", help="default: Python's language reference")
    add("--steps", type=int, default=30, help="default: %(default)s")
    add("--tokens", type=int, default=256, help="in a window; default: %(default)s")
    add("--accumulate", type=int, metavar="K", help="windows in a step, summed in bfloat16")
    add("--paged", action="store_true", help="keep the state and the layers' inputs on the host")
    add("--learning-rate", type=float, default=1e-4, help="the peak; default: %(default)s")
    add("--plot", type=Path, default=Path("finetune.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    if not min(args.steps, args.tokens, args.learning_rate) > 0:
        parser.error("--steps, --tokens and --learning-rate must be positive.")
    if args.accumulate is not None and args.accumulate < 1:
        parser.error(f"--accumulate must be 1 or more, got {args.accumulate}.")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which is not a folder.")
    try:
        text = lm.without_repeats(
            lm.default_text() if args.text is None else lm.read_text(args.text)
        )
        sizes = args.steps, args.tokens, args.learning_rate, args.accumulate
        report(compare(args.model, text, *sizes, args.paged))
    except (lm.TextError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    plt.savefig(args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
