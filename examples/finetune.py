"""Fine-tune SmolLM2-135M in the least memory, beside a float32 Optax twin.

Ours has bfloat16 weights and 8-bit state, and steps each layer inside the backward pass. Halfway,
it saves a checkpoint and carries on from what it reads back. Both runs see the same batches.
"""

from __future__ import annotations

import argparse
import dataclasses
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
Loss = Callable[[Any, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A dtype for the weights, a transformation, and a step that returns the loss last."""

    name: str
    dtype: Any
    tx: optax.GradientTransformation
    step: Callable[[Any, Any, jax.Array], tuple[Any, Any, jax.Array]]


def with_optax(loss: Loss, rate: optax.Schedule) -> Recipe:
    """Returns the usual way."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return Recipe("Optax, float32", jnp.float32, tx, step)


def with_quantopt(loss: Loss, rate: optax.Schedule) -> Recipe:
    """Returns the way that takes least memory with 8-bit state."""
    clip, adamw = quantopt.clip_by_global_norm(1.0), quantopt.adamw8bit(rate)
    tx = optax.chain(clip, adamw, quantopt.round_stochastically())

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        params, state, metrics = quantopt.step_in_backward(loss, tx)(params, state, tokens)
        return params, state, metrics.loss

    return Recipe("quantopt, bfloat16", jnp.bfloat16, tx, step)


@dataclasses.dataclass(frozen=True)
class Result:
    """Each step's loss, the held-out loss at the end, and the compiler's count of peak bytes."""

    name: str
    losses: list[float]
    held_out: float
    peak: int


def saved_and_restored(held: tuple[Any, Any], tx: optax.GradientTransformation) -> tuple[Any, Any]:
    """Writes the weights and the state to disk, and reads them back as a new process would."""
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder, "halfway"), held)
        checkpointer.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, held)
        params, state = checkpointer.restore(Path(folder, "halfway"), target)
    quantopt.check_state(state, tx, params)
    return params, state


def train(
    recipe: Recipe, start: Any, batches: np.ndarray, score: Callable[[Any], float], resume: bool
) -> Result:
    """Takes a step for each batch."""
    params = jax.tree.map(lambda x: jnp.array(x, recipe.dtype), start)
    held, losses = (params, jax.jit(recipe.tx.init)(params)), []
    step = jax.jit(recipe.step, donate_argnums=(0, 1)).lower(*held, batches[0]).compile()
    for i, batch in enumerate(tqdm(batches, recipe.name, mininterval=10, unit="step")):
        if resume and i == len(batches) // 2:
            held = saved_and_restored(held, recipe.tx)
        params, state, loss = step(*held, batch)
        held = params, state
        losses.append(float(loss))
    used = step.memory_analysis()
    kept = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return Result(recipe.name, losses, score(params), kept + used.temp_size_in_bytes)


def compare(model: str, text: str, steps: int, tokens: int, peak_rate: float) -> list[Result]:
    """Fine-tunes ``model`` on ``text`` both ways, on one window of ``tokens`` a step."""
    graph, start, ids = smollm.load(model, text)
    windows = ids[: len(ids) // (tokens + 1) * (tokens + 1)].reshape(-1, 1, tokens + 1)
    if len(windows) <= HELD_OUT_WINDOWS:
        needed = (HELD_OUT_WINDOWS + 1) * (tokens + 1)
        raise lm.TextError(
            f"The text has {len(ids)} tokens. Give {needed} or more, or fewer --tokens."
        )
    held_out, rest = np.split(np.random.default_rng(0).permutation(windows), [HELD_OUT_WINDOWS])

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        return nnx.merge(graph, params).loss(tokens)

    def score(params: Any) -> float:
        params = optax.tree.cast(params, jnp.float32)
        return float(np.mean([jax.jit(loss)(params, window) for window in held_out]))

    print(f"Held-out loss before training: {score(start):.4f}", flush=True)
    rate = optax.warmup_cosine_decay_schedule(0.0, peak_rate, steps // 10, steps)
    batches = rest[np.arange(steps) % len(rest)]
    return [
        train(with_optax(loss, rate), start, batches, score, resume=False),
        train(with_quantopt(loss, rate), start, batches, score, resume=True),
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
    add("--tokens", type=int, default=256, help="in a step; default: %(default)s")
    add("--learning-rate", type=float, default=1e-4, help="the peak; default: %(default)s")
    add("--plot", type=Path, default=Path("finetune.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    if not min(args.steps, args.tokens, args.learning_rate) > 0:
        parser.error("--steps, --tokens and --learning-rate must be positive.")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which is not a folder.")
    try:
        text = lm.without_repeats(
            lm.default_text() if args.text is None else lm.read_text(args.text)
        )
        report(compare(args.model, text, args.steps, args.tokens, args.learning_rate))
    except (lm.TextError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    plt.savefig(args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
