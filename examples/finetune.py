"""Fine-tune a Hugging Face Llama on your own text, and write a checkpoint that Transformers loads.

The weights are bfloat16, the state is 8-bit, and each layer is stepped inside the backward pass.
With --weights-on-host, the GPU holds little more than a layer. Run the command again to resume.
"""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import quantopt

try:
    import documents
    import hf_checkpoint
    import orbax.checkpoint as ocp
    from hf_llama import Llama
    from tqdm import tqdm
except ModuleNotFoundError as error:
    sys.exit(f'This example needs {error.name}. Install it with: pip install ".[examples]"')


class Recipe(NamedTuple):
    """The weights' dtype, a transformation, and a train step that returns the loss last."""

    name: str
    dtype: Any
    tx: Any
    step: Callable[..., Any]


def with_quantopt(model: Llama, rate: Any, accumulate: int = 1, paged: bool = False) -> Recipe:
    """Returns the way that takes least memory with 8-bit state."""
    tx = optax.chain(quantopt.clip_by_global_norm(1.0), quantopt.adamw8bit(rate, paged=paged))
    accumulates = accumulate > 1 or paged  # Inside accumulate, clipping needs no second pass.
    if accumulates:
        tx = quantopt.accumulate(
            tx, accumulate, accumulator_dtype=jnp.bfloat16, weighted=True, paged=paged
        )

    def step(params: Any, state: Any, tokens: jax.Array, mask: jax.Array, is_last: Any) -> Any:
        extra = {"weight": mask[:, 1:].sum(), "flush": is_last} if accumulates else {}
        backward = quantopt.step_in_backward(model.loss, tx)
        params, state, metrics = backward(params, state, tokens, mask, **extra)
        return params, state, metrics.loss

    return Recipe("quantopt, bfloat16", jnp.bfloat16, tx, step)


def plainly(model: Llama, name: str, dtype: Any, adamw: Any) -> Recipe:
    """Returns the usual way, which takes all of a step's rows at once."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    def step(params: Any, state: Any, tokens: jax.Array, mask: jax.Array, _: Any) -> Any:
        loss, grads = jax.value_and_grad(model.loss)(params, tokens, mask)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return Recipe(name, dtype, tx, step)


class Result(NamedTuple):
    """Each step's loss, the held-out loss at both ends, and the compiler's count of peak bytes."""

    name: str
    losses: list[float]
    before: float
    after: float
    peak: int


class Task:
    """A pretrained model, and rows of tokens to train it on and to score it by."""

    def __init__(self, args: argparse.Namespace) -> None:
        texts = documents.read(args.text)
        self.args, self.source = args, hf_checkpoint.folder_of(args.model)
        self.model = Llama(json.loads((self.source / "config.json").read_bytes()), args.attention)
        end = self.model.config.get("eos_token_id")
        self.rows, self.held_out = documents.rows_of(texts, self.source, end, args.tokens)
        loss = functools.partial(Llama(self.model.config).loss, dtype=jnp.float32)
        self._loss = jax.jit(quantopt.with_host_weights(loss))

    def score(self, params: Any) -> float:
        """Returns the mean loss over the held-out tokens, computed in float32."""
        rows, tokens = self.held_out, self.args.tokens
        losses = [self._loss(params, *documents.padded([row], 1, tokens)) for row in rows]
        return float(np.average(losses, weights=[len(row) - 1 for row in rows]))

    def train(
        self,
        recipe: Recipe,
        batch: int,
        accumulate: int = 1,
        on_host: bool = False,
        checkpoints: ocp.CheckpointManager | None = None,
    ) -> tuple[Result, Any]:
        """Returns the result and the weights. It goes on from the last of any ``checkpoints``."""
        args, shapes = self.args, self._shapes(recipe, on_host)
        longest = documents.padded([np.zeros(args.tokens + 1)], batch, args.tokens)
        fit = quantopt.will_it_fit(recipe.step, *shapes, *longest, np.True_)
        if not fit.fits:
            raise ValueError("The step does not fit. Try --weights-on-host, or fewer --tokens.")
        step = jax.jit(recipe.step, donate_argnums=(0, 1), compiler_options=fit.options)

        if done := (checkpoints and checkpoints.latest_step()) or 0:
            places = ocp.checkpoint_utils.construct_restore_args(shapes)
            params, state = checkpoints.restore(done, args=ocp.args.PyTreeRestore(shapes, places))
            print(f"Resuming after step {done}.")
        else:
            params = hf_checkpoint.load(self.source, shapes[0])
            state = recipe.tx.init(params)
        before, losses = self.score(params), []
        for i in (bar := tqdm(range(done, args.steps), recipe.name, args.steps, initial=done)):
            window, found = documents.windows(len(self.rows), batch, accumulate, i), []
            for n, numbers in enumerate(window, 1):
                tokens, mask = documents.padded([self.rows[j] for j in numbers], batch, args.tokens)
                params, state, loss = step(params, state, tokens, mask, np.bool_(n == len(window)))
                found.append((float(loss), mask[:, 1:].sum()))
            losses.append(float(np.average([x for x, _ in found], weights=[n for _, n in found])))
            bar.set_postfix(loss=losses[-1], refresh=False)
            if checkpoints and ((i + 1) % args.save_every == 0 or i + 1 == args.steps):
                checkpoints.save(i + 1, args=ocp.args.PyTreeSave((params, state)))
                checkpoints.wait_until_finished()  # The next step overwrites these arrays.
        return Result(recipe.name, losses, before, self.score(params), fit.card.total), params

    def _shapes(self, recipe: Recipe, on_host: bool) -> tuple[Any, Any]:
        """Returns the shapes of the weights and of the state, each in its memory."""
        params = quantopt.to_host(self.model.shapes(recipe.dtype))
        if not on_host:
            params = jax.tree.map(
                lambda x: x.update(sharding=x.sharding.with_memory_kind("device")), params
            )
        state, homes = (
            jax.eval_shape(recipe.tx.init, params),
            quantopt.state_shardings(recipe.tx, params),
        )
        return params, jax.tree.map(lambda x, home: x.update(sharding=home), state, homes)


def checkpoints_in(args: argparse.Namespace) -> ocp.CheckpointManager:
    """Opens the run's checkpoints, and raises if they are those of another run."""
    free = ("steps", "output", "save_every", "compare", "plot", "weights_on_host", "attention")
    settings = {key: str(value) for key, value in vars(args).items() if key not in free}
    args.output.mkdir(parents=True, exist_ok=True)
    file, folder = args.output / "finetune.json", (args.output / "checkpoints").resolve()
    if not file.exists() and any(args.output.iterdir()):
        raise ValueError(f"{args.output} holds other files. Choose a new --output.")
    if any(folder.glob("*[0-9]")) and (saved := json.loads(file.read_bytes())) != settings:
        changed = {key: value for key, value in saved.items() if settings.get(key) != value}
        raise ValueError(f"{args.output} holds a run with {changed}. Choose a new --output.")
    file.write_text(json.dumps(settings))
    handler = ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    return ocp.CheckpointManager(folder, options=options, item_handlers=handler)


def run(args: argparse.Namespace) -> list[Result]:
    """Fine-tunes, writes the model to ``args.output``, and returns the result of each run."""
    task = Task(args)
    rate = optax.warmup_cosine_decay_schedule(0.0, args.learning_rate, args.steps // 10, args.steps)
    recipe = with_quantopt(task.model, rate, args.accumulate, args.paged)
    with checkpoints_in(args) as checkpoints:
        ours, params = task.train(
            recipe, args.batch, args.accumulate, args.weights_on_host, checkpoints
        )
    hf_checkpoint.save(params, task.source, args.output)
    print(f"Wrote the model to {args.output}.")
    del params
    results = [ours]
    if args.compare:
        usual = plainly(task.model, "Optax, float32", jnp.float32, optax.adamw(rate))
        results.append(task.train(usual, args.batch * args.accumulate)[0])
    for name, _, before, after, peak in results:
        print(f"{name}: held-out loss {before:.4f} to {after:.4f}, peak {peak / 1e6:,.1f} MB")
    return results


def draw(results: list[Result]) -> Any:
    """Returns a figure of the losses and the peaks."""
    import matplotlib.pyplot as plt

    figure, (curves, bars) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for result in results:
        curves.plot(result.losses, label=result.name)
        bars.bar(result.name, result.peak / 1e6)
    curves.set(xlabel="Step", ylabel="Training loss")
    curves.legend()
    bars.set(ylabel="Peak memory of a step, MB")
    return figure


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a folder, or a name on the Hub")
    add("--text", type=Path, help='text, or JSONL with "text"; if none, the Python reference')
    add("--output", type=Path, default=Path("finetuned"), help="for the model and checkpoints")
    add("--steps", type=int, default=30, help="of the optimizer")
    add("--tokens", type=int, default=256, help="the most in a row")
    add("--batch", type=int, default=1, help="rows in a micro-batch")
    add("--accumulate", type=int, default=1, help="micro-batches in a step")
    add("--learning-rate", type=float, default=1e-4, help="the peak")
    add("--save-every", type=int, default=100, help="steps between checkpoints")
    add("--paged", action="store_true", help="keep the state on the host")
    add("--weights-on-host", action="store_true", help="keep the weights there too")
    add("--attention", choices=["xla", "cudnn"], default="xla", help="cudnn keeps no scores")
    add("--compare", action="store_true", help="then train with Optax in float32 as well")
    add("--plot", type=Path, help="draw the losses in this file")
    args = parser.parse_args(argv)
    args.paged |= args.weights_on_host
    for name in "steps", "tokens", "batch", "accumulate", "learning_rate", "save_every":
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {getattr(args, name)}.")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which is not a folder.")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    try:
        results = run(args)
    except (OSError, ValueError) as error:
        sys.exit(f"finetune.py: error: {error}")
    if args.plot:
        draw(results).savefig(args.plot)


if __name__ == "__main__":
    main()
