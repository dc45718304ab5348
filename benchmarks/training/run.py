"""Train real models with quantized optimizers beside their float32 Optax twins, and compare.

Runs of one seed share their initial weights, their batches and every hyperparameter. Each finished
run is added to the results file, and is skipped next time unless its settings have changed. A
change to quantopt itself is not noticed: pass --redo, or start another file.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import data
import report
import results
from runner import RULES, Trainer
from tasks import TASKS, Sources

CODECS = (results.TWIN, *report.LIMITS)


def _above(bound: int, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not bound < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"expected a number above {bound}, got {text}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=data.__doc__.partition("\n\n")[2],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--results", type=Path, default=Path("build/training.jsonl"), help="default: %(default)s")
    add("--plots", type=Path, metavar="FOLDER", help="write one PNG for each task here")
    add("--report-only", action="store_true", help="train nothing")
    add("--redo", action="store_true", help="repeat the chosen runs even if they are in the file")

    add = parser.add_argument_group("runs").add_argument
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--rules", nargs="+", choices=RULES, default=list(RULES))
    add("--codecs", nargs="+", choices=CODECS, default=CODECS, help="float32 is the Optax twin")
    add("--seeds", nargs="+", type=_above(-1, int), default=[0, 1, 2], help="default: 0 1 2")
    add("--steps", type=_above(0, int), help="in place of each task's own number")
    add("--learning-rate", type=_above(0, float), help="in place of each task and rule's own peak")

    add = parser.add_argument_group("data").add_argument
    add("--text", type=Path, help="a UTF-8 file; by default Debian's bible-kjv")
    add("--images", type=Path, default=data.FASHION_MNIST, help="a folder of MNIST's IDX files")
    add("--checkpoint", type=Path, help=f"a GPT-2 folder; by default the Hub's {data.DISTILGPT2}")
    return parser


def train(args: argparse.Namespace) -> None:
    """Does the chosen runs that the results file lacks."""
    sources = Sources(args.text, args.images, args.checkpoint)
    # All are loaded first, so that missing data shows now and not half an hour in.
    problems = {name: TASKS[name].load(sources) for name in args.tasks}
    for name, problem in problems.items():
        task = TASKS[name]
        recipe = dataclasses.replace(task.recipe, steps=args.steps or task.recipe.steps)
        trainer = Trainer(name, problem, recipe)
        for seed, rule, codec in itertools.product(args.seeds, args.rules, args.codecs):
            peak = args.learning_rate or task.learning_rates.get(rule)
            if peak is None:
                continue
            wanted = (name, rule, codec, seed, trainer.settings(rule, peak))
            runs = results.read(args.results)
            if (
                wanted in [(r.task, r.rule, r.codec, r.seed, r.settings) for r in runs]
                and not args.redo
            ):
                continue
            run = trainer.run(rule, codec, seed, peak)
            results.append(args.results, run)
            print(
                f"{name} {rule} {codec} seed {seed}: loss {run.loss:.4f}, "
                f"largest step {run.largest_step:.3g}, {run.seconds} s",
                file=sys.stderr,
            )


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    try:
        if not args.report_only:
            train(args)
        runs = results.read(args.results)
        if not runs:
            raise data.InputError(f"{args.results} holds no runs. Train without --report-only.")
        print(report.table(runs), report.LEGEND, sep="\n\n")
        for path in report.plot(runs, args.plots) if args.plots else []:
            print(f"Wrote {path}", file=sys.stderr)
    except (data.InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
