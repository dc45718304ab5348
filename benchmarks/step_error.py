"""Print how far quantized optimizers' updates stray from float32's, on real gradients.

Every contender replays the same recorded gradients. Its step error is the RMS of the difference
between its updates and those of Optax in float32, over the RMS of the latter.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.metadata
import os
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gradients
import jax
import numpy as np
import optax

import quantopt

# torchao compiles its step, which needs a C++ compiler and takes longer than it saves here.
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

INSTALL_PEERS = 'pip install ".[peers]"'
BLOCK = 256  # The peers' block size.
MIN_VALUES = 4096  # Every contender keeps a smaller leaf in float32.
SPIKE_STEP, SPIKE_SIZE, SPIKE_EVERY = 500, 1000.0, 128
DECADES = np.logspace(0, -3, 16, dtype=np.float32)  # The scales of neighbouring columns.
MUON_STEPS, MUON_SHAPE = 200, (128, 256)

Streams = dict[str, np.ndarray]  # By leaf, each (steps, rows, columns).


def relative_rms(updates: np.ndarray, exact: np.ndarray) -> float:
    error = np.square(updates - exact, dtype=np.float64).sum()
    return float(np.sqrt(error / np.square(exact, dtype=np.float64).sum()))


def differing_signs(updates: np.ndarray, exact: np.ndarray) -> float:
    return float(np.mean(np.sign(updates) != np.sign(exact)))


def with_spike(streams: Streams) -> Streams:
    if min(map(len, streams.values())) <= SPIKE_STEP:
        return {}
    spiked = {leaf: stream.copy() for leaf, stream in streams.items()}
    for stream in spiked.values():
        stream[SPIKE_STEP, :, ::SPIKE_EVERY] = SPIKE_SIZE
    return spiked


def beside_the_spike(updates: np.ndarray) -> np.ndarray:
    return updates.reshape(-1, SPIKE_EVERY)[:, 1:]


def over_decades(streams: Streams) -> Streams:
    """The first leaf, scaled as if each of 16 neighbouring columns were a layer of its own."""
    first = next(iter(streams.values()))
    return {"decades": first * np.resize(DECADES, first.shape[-1])}


def quietest_columns(updates: np.ndarray) -> np.ndarray:
    return updates.reshape(-1, len(DECADES))[:, -1]


def of_low_rank(streams: Streams) -> Streams:
    """Normal gradients in a fixed subspace, or in one whose directions fade as 1 / n or 1 / n^2."""
    rng, (rows, columns) = np.random.default_rng(0), MUON_SHAPE
    basis, n = np.linalg.qr(rng.normal(size=(rows, rows)))[0], np.arange(1.0, rows + 1)
    spectra = {"rank 4": n <= 4, "rank 16": n <= 16, "1 / n": 1 / n, "1 / n^2": 1 / n**2}
    noise = 0.3 * rng.normal(size=MUON_SHAPE) + rng.normal(size=(MUON_STEPS, rows, columns))
    return {name: np.float32((basis * sizes) @ noise) for name, sizes in spectra.items()}


@dataclasses.dataclass(frozen=True)
class Case:
    """One table. ``rule`` and ``options`` are Optax's; ``target`` bounds the ratio to BASELINE.

    ``streams`` makes its gradients from the recorded ones, and ``scored`` picks the updates that
    are measured.
    """

    title: str
    rule: str
    options: Mapping[str, float]
    target: float = 1.0
    streams: Callable[[Streams], Streams] = lambda recorded: recorded
    scored: Callable[[np.ndarray], np.ndarray] = lambda updates: updates
    measure: Callable[[np.ndarray, np.ndarray], float] = relative_rms


ADAM = {"b1": 0.9, "b2": 0.999, "eps": 1e-8}
LION = {"b1": 0.9, "b2": 0.99, "weight_decay": 0.0}
SPIKE = f"at step {SPIKE_STEP} one gradient in {SPIKE_EVERY} is {SPIKE_SIZE:g}: the other elements"
CASES = [
    Case("Adam, b2 = 0.999", "adam", ADAM, target=0.5),
    Case("Adam, b2 = 0.95", "adam", ADAM | {"b2": 0.95}),
    Case(f"Adam, b2 = 0.999; {SPIKE}", "adam", ADAM, 0.5, with_spike, beside_the_spike),
    Case("AMSGrad", "amsgrad", ADAM),
    Case("RAdam", "radam", ADAM),
    Case("AdaBelief", "adabelief", ADAM),
    Case("RMSprop", "rmsprop", {"decay": 0.99, "eps": 1e-8, "eps_in_sqrt": False}),
    Case("Adagrad", "adagrad", {"initial_accumulator_value": 0.0, "eps": 1e-20}),
    Case("AdEMAMix", "ademamix", ADAM),
    Case("LAMB", "lamb", ADAM),
    Case("LARS", "lars", {}),
    Case("Muon", "muon", {}),
    Case("SGD, momentum 0.9", "sgd", {"momentum": 0.9}),
    Case("Lion: share of signs that differ", "lion", LION, measure=differing_signs),
    Case("Muon, on synthetic gradients of low rank", "muon", {}, streams=of_low_rank),
]
CASES += [
    dataclasses.replace(
        case,
        title=f"{case.title}; the quietest of columns that span three decades",
        streams=over_decades,
        scored=quietest_columns,
    )
    for case in CASES
    if case.title.startswith(("SGD", "Lion")) or case is CASES[0]
]


def replay(tx: optax.GradientTransformation, streams: Streams) -> Streams:
    """The updates that ``tx`` makes at each step, with the parameters held at one."""
    params = {leaf: np.ones_like(stream[0]) for leaf, stream in streams.items()}

    def step(state: optax.OptState, grads: optax.Updates) -> tuple[optax.OptState, optax.Updates]:
        updates, state = tx.update(grads, state, params)
        return state, updates

    return jax.device_get(jax.lax.scan(step, tx.init(params), streams)[1])


class NoResult(Exception):
    """A contender cannot run a case. The message takes the place of its figures."""


@dataclasses.dataclass(frozen=True)
class Ours:
    """quantopt with one codec. Only a ``judged`` one is held to the cases' targets."""

    codec: str
    judged: bool = False

    @property
    def name(self) -> str:
        return f"quantopt, {self.codec}"

    def updates(self, case: Case, streams: Streams) -> Streams:
        return replay(getattr(quantopt, case.rule)(1.0, **case.options, codec=self.codec), streams)


@dataclasses.dataclass(frozen=True)
class Peer:
    """A PyTorch package, with the class in its ``optim`` module for each rule that it has."""

    package: str
    codec: str
    classes: Mapping[str, str]

    @property
    def name(self) -> str:
        try:
            return f"{self.package} {importlib.metadata.version(self.package)}, {self.codec}"
        except importlib.metadata.PackageNotFoundError:
            return f"{self.package}, {self.codec}"

    def updates(self, case: Case, streams: Streams) -> Streams:
        if case.rule not in self.classes:
            raise NoResult("has no such optimizer")
        try:
            optim = importlib.import_module(f"{self.package}.optim")
            import torch
        except ImportError as error:
            raise NoResult(f"missing ({error}): `{INSTALL_PEERS}`") from error

        torch.set_num_threads(1)  # The tensor is too small to share out.
        options: dict[str, Any] = {"weight_decay": 0.0, **case.options}
        if "b1" in options:
            slow = (0.9999,) if case.rule == "ademamix" else ()
            options["betas"] = options.pop("b1"), options.pop("b2"), *slow
        if case.rule == "rmsprop":
            options = {"alpha": options["decay"], "eps": options["eps"]}
        if case.rule == "adagrad":  # Optax adds its eps under the root.
            options["eps"] **= 0.5
        # One tensor steps faster than several, and each leaf is a whole number of blocks.
        rows = [stream.reshape(len(stream), -1, BLOCK) for stream in streams.values()]
        tape = np.concatenate(rows, axis=1)
        param = torch.nn.Parameter(torch.zeros(tape.shape[1:]))
        optimizer = getattr(optim, self.classes[case.rule])([param], lr=1.0, **options)
        for frame in torch.from_numpy(tape):
            param.data.zero_()
            param.grad = frame
            optimizer.step()
            frame.copy_(param.data)  # From zero, the new parameter is the update.
        parts = np.split(tape, np.cumsum([r.shape[1] for r in rows])[:-1], axis=1)
        return {
            leaf: part.reshape(streams[leaf].shape)
            for leaf, part in zip(streams, parts, strict=True)
        }


# Its 8-bit LAMB and LARS drop the trust ratio, and so compute something else.
_SAME_IN_BITSANDBYTES = ("Adam", "SGD", "Lion", "RMSprop", "Adagrad", "AdEMAMix")
BASELINE = Peer("bitsandbytes", "8bit", {n.lower(): f"{n}8bit" for n in _SAME_IN_BITSANDBYTES})
CONTENDERS: list[Ours | Peer] = [
    Ours("8bit", judged=True),
    BASELINE,
    Peer("torchao", "8bit", {"adam": "Adam8bit"}),
    Ours("4bit"),
    Peer("torchao", "4bit", {"adam": "Adam4bit"}),
]


def score(case: Case, streams: Streams) -> dict[str, list[float] | str]:
    """By contender's name, its error on each leaf or the reason that it has none."""
    twin = getattr(optax, case.rule, None) or getattr(optax.contrib, case.rule)
    exact = replay(twin(1.0, **case.options), streams)
    results: dict[str, list[float] | str] = {}
    for contender in CONTENDERS:
        try:
            updates = contender.updates(case, streams)
        except NoResult as reason:
            results[contender.name] = str(reason)
        else:
            results[contender.name] = [
                case.measure(case.scored(updates[leaf]), case.scored(exact[leaf]))
                for leaf in streams
            ]
    return results


def table(case: Case, leaves: list[str], results: Mapping[str, list[float] | str]) -> str:
    """A Markdown table of the errors, then of our ratios to the baseline, with the verdict."""
    rows = [["", *leaves, "note"], ["---", *["---:"] * len(leaves), "---"]]
    blank = [""] * len(leaves)
    for name, errors in results.items():
        cells = [*blank, errors] if isinstance(errors, str) else [*map("{:.3g}".format, errors), ""]
        rows.append([name, *cells])
    baseline = results[BASELINE.name]
    for ours in (c for c in CONTENDERS if isinstance(c, Ours) and c.judged):
        label, target = f"{ours.name} / {BASELINE.package}", f"target <= {case.target:g}"
        if isinstance(baseline, str):
            rows.append([label, *blank, f"{target} not checked"])
            continue
        mine, theirs = np.array(results[ours.name]), np.array(baseline)
        holds = mine <= case.target * theirs
        missed = ", ".join(leaf for leaf, ok in zip(leaves, holds, strict=True) if not ok)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = [f"{ratio:.3f}" for ratio in mine / theirs]
        rows.append([label, *ratios, f"{target} " + (f"MISSED on {missed}" if missed else "holds")])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def load(path: Path, steps: int | None) -> Streams:
    """The first ``steps`` of a recording, or all of it."""
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file. Record one with benchmarks/gradients.py.")
    with np.load(path) as arrays:
        in_order = [leaf for leaf in gradients.LEAVES if leaf in arrays] + arrays.files
        streams = {leaf: np.asarray(arrays[leaf], np.float32) for leaf in dict.fromkeys(in_order)}
    for leaf, stream in streams.items():
        if stream.ndim != 3 or stream.shape[2] % BLOCK or np.prod(stream.shape[1:]) < MIN_VALUES:
            raise ValueError(
                f"{leaf} in {path} has shape {stream.shape}. It must be (steps, rows, columns), "
                f"with a multiple of {BLOCK} columns and at least {MIN_VALUES} values a step."
            )
    lengths = {len(stream) for stream in streams.values()}
    if len(lengths) != 1:
        raise ValueError(f"{path} must hold one or more arrays, all with the same number of steps.")
    if min(lengths) < (steps or 1):
        raise ValueError(f"{path} holds only {min(lengths)} steps.")
    return {leaf: stream[:steps] for leaf, stream in streams.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--gradients", type=Path, metavar="FILE.npz", help="a recording; by default one is made"
    )
    source.add_argument("--seed", type=int, default=0, help="for a new recording; default: 0")
    parser.add_argument(
        "--steps", type=int, help=f"default: {gradients.DEFAULT_STEPS}, or all that the file holds"
    )
    args = parser.parse_args()
    if args.seed < 0 or (args.steps is not None and args.steps < 1):
        parser.error("--steps must be positive, and --seed must not be negative.")
    if args.gradients is None:
        print("Recording gradients, which takes a minute or so...", file=sys.stderr)
        streams = gradients.record(args.steps or gradients.DEFAULT_STEPS, args.seed)
    else:
        try:
            streams = load(args.gradients, args.steps)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            parser.error(str(error))

    steps = min(map(len, streams.values()))
    origin = args.gradients.name if args.gradients else f"a new recording, seed {args.seed}"
    eager = " torchao runs without torch.compile." * (os.environ["TORCHDYNAMO_DISABLE"] == "1")
    print(f"Step error against Optax in float32, over {steps} steps of {origin}.{eager}")
    print(quantopt.backend_info())
    for case in CASES:
        print(f"\n### {case.title}\n")
        if own := case.streams(streams):
            print(table(case, list(own), score(case, own)), flush=True)
        else:
            print(f"Not measured: it needs more than {SPIKE_STEP} steps.")


if __name__ == "__main__":
    main()
