"""Train a small Flax transformer with a quantopt optimizer, beside the same optimizer from Optax.

Both use Flax's own TrainState, start from the same weights and see the same batches.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import optax

import quantopt

try:
    import lm
    from flax.training.train_state import TrainState
    from matplotlib.figure import Figure
    from tqdm import tqdm
except ModuleNotFoundError as error:
    sys.exit(f'This example needs {error.name}. Install it with: pip install ".[examples]"')

# The peak learning rate and the other options, which quantopt and Optax spell alike.
RECIPES: dict[str, tuple[float, dict[str, float]]] = {
    "lion": (3e-4, {"weight_decay": 0.3}),
    "sgd": (0.2, {"momentum": 0.9}),
    "adam": (3e-3, {"b2": 0.99}),
    "adamw": (3e-3, {"b2": 0.99, "weight_decay": 0.1}),
}
OPTIMIZERS = [family + suffix for family in RECIPES for suffix in ("8bit", "")]
WARMUP_FRACTION = 0.1


class Run:
    """One optimizer's training run."""

    def __init__(
        self, name: str, optimizer: optax.GradientTransformation, model: lm.Transformer, seed: int
    ) -> None:
        params = lm.init_params(model, seed)
        create = functools.partial(TrainState.create, apply_fn=model.apply, tx=optimizer)

        @functools.partial(jax.jit, donate_argnums=0)
        def train_step(state: TrainState, batch: jax.Array) -> tuple[TrainState, jax.Array]:
            loss, grads = jax.value_and_grad(lm.loss, argnums=1)(model, state.params, batch)
            return state.apply_gradients(grads=grads), loss

        self.name = name
        self.state = jax.jit(create)(params=params)
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self._train_step = train_step

    def step(self, batch: jax.typing.ArrayLike) -> float:
        """Trains on one batch, and returns its loss."""
        start = time.perf_counter()
        self.state, loss = jax.block_until_ready(self._train_step(self.state, batch))
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(float(loss))
        return self.losses[-1]


def make_optimizers(name: str, steps: int) -> dict[str, optax.GradientTransformation]:
    """The quantopt optimizer of that name, then its Optax twin with the same options."""
    family = name.removesuffix("8bit")
    peak, options = RECIPES[family]
    rate = optax.warmup_cosine_decay_schedule(0.0, peak, int(WARMUP_FRACTION * steps), steps)
    ours = optax.chain(quantopt.clip_by_global_norm(1.0), getattr(quantopt, name)(rate, **options))
    twin = optax.chain(optax.clip_by_global_norm(1.0), getattr(optax, family)(rate, **options))
    return {f"quantopt.{name}": ours, f"optax.{family}": twin}


def print_results(runs: list[Run], model: lm.Transformer, corpus: lm.Corpus) -> None:
    """Prints the two runs side by side, with the first's figures over the second's."""
    reports = [quantopt.memory_report(run.state.opt_state) for run in runs]
    losses = [lm.held_out_loss(model, run.state.params, corpus) for run in runs]
    # The first step compiles.
    times = [1e3 * statistics.median(run.seconds[1:]) for run in runs]
    print(f"\n{'':28}{runs[0].name:>20}{runs[1].name:>14}{'ratio':>9}")
    for label, spec, (ours, twin) in [
        ("held-out loss (nats a byte)", ".4f", losses),
        ("state bytes", ",", [report.nbytes for report in reports]),
        ("train step (median ms)", ".1f", times),
    ]:
        print(f"{label:28}{ours:>20{spec}}{twin:>14{spec}}{ours / twin:>9.4f}")
    print(f"\nValues quantized: {reports[0].quantized_fraction:.1%}")
    print(f"Bigram model's held-out loss: {corpus.bigram_loss():.4f}")


def plot(runs: list[Run], path: Path) -> None:
    """Draws each run's training loss, and the size of its optimizer's state."""
    figure = Figure((8, 2.8), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    for run, width in zip(runs[::-1], (2.5, 0.8), strict=True):
        curves.plot(run.losses, label=run.name, linewidth=width)
        size = quantopt.memory_report(run.state.opt_state).nbytes / 1e6
        bars.bar_label(bars.bar(run.name, size), fmt="%.2f")
    curves.set(xlabel="Step", ylabel="Training loss")
    curves.legend(frameon=False)
    bars.set(ylabel="Optimizer state, MB", ymargin=0.12)
    figure.savefig(path, dpi=100)


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, got {text}")
        return int(text)

    return integer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--optimizer", choices=OPTIMIZERS, default="adamw8bit", help="default: %(default)s"
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="plain text; default: Python's language reference"
    )
    parser.add_argument(
        "--steps", type=_between(2, 2**31 - 1), default=800, help="default: %(default)s"
    )
    parser.add_argument(
        "--seed", type=_between(0, 2**32 - 1), default=0, help="for the weights and the batches"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="draw the loss and memory")
    args = parser.parse_args()
    if args.plot and not (
        args.plot.parent.is_dir() and args.plot.suffix in (".png", ".pdf", ".svg")
    ):
        parser.error(
            f"--plot must be a .png, .pdf or .svg file in a folder that exists, got {args.plot}"
        )
    try:
        corpus = lm.Corpus.of(lm.default_text() if args.text is None else lm.read_text(args.text))
    except lm.TextError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")

    model = lm.Transformer()
    optimizers = make_optimizers(args.optimizer, args.steps)
    runs = [Run(name, optimizer, model, args.seed) for name, optimizer in optimizers.items()]
    print(quantopt.backend_info())
    print(
        f"{sum(leaf.size for leaf in jax.tree.leaves(runs[0].state.params)):,} parameters; "
        f"{corpus.train.size:,} bytes to train on and {corpus.held_out.size:,} held out.",
        flush=True,
    )

    # The runs take turns, so that other load on the machine slows both alike.
    batches = itertools.islice(corpus.batches(args.seed), args.steps)
    interval = 0.1 if sys.stderr.isatty() else 10.0
    with tqdm(batches, total=args.steps, unit="step", mininterval=interval) as bar:
        for batch in bar:
            bar.set_postfix({run.name: f"{run.step(batch):.3f}" for run in runs}, refresh=False)
    print_results(runs, model, corpus)
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
