"""Compares quantized runs with their twins, in a table and in plots."""

from __future__ import annotations

import collections
import dataclasses
import math
from pathlib import Path

import numpy as np
from data import require
from results import TWIN, Run
from tasks import TASKS

LIMITS = {"8bit": 0.5, "4bit": 2.0}  # How far the mean loss may be above the twin's, in percent.
_COLOURS = {TWIN: "black", "8bit": "tab:blue", "4bit": "tab:orange"}

LEGEND = """\
Spread: the standard deviation of the twin's loss between seeds, over its mean.
Gap: the final held-out loss above the twin's of the same seed, as mean ± standard error.
Step: the largest update of any element over the twin's, for the worst seed.
Unsure: there is one seed, or the limit is within two standard errors of the mean. Run more."""


@dataclasses.dataclass(frozen=True)
class Group:
    """The runs of one task and rule that share their settings, by codec and then by seed."""

    task: str
    rule: str
    runs: dict[str, dict[int, Run]]

    def pairs(self, codec: str) -> list[tuple[Run, Run]]:
        """Each of the codec's runs that has a twin, with that twin."""
        twins = self.runs[TWIN]
        return [(run, twins[seed]) for seed, run in self.runs[codec].items() if seed in twins]


def groups(runs: list[Run]) -> list[Group]:
    """Keeps each task and rule's latest settings, and the latest of any repeated run."""
    latest = {(run.task, run.rule): run.settings for run in runs}
    found = {key: Group(*key, collections.defaultdict(dict)) for key in sorted(latest)}
    for run in runs:
        if run.settings == latest[run.task, run.rule]:
            found[run.task, run.rule].runs[run.codec][run.seed] = run
    return [group for group in found.values() if group.runs[TWIN]]


def _twin_cells(group: Group) -> list[str]:
    losses = np.array([run.loss for run in group.runs[TWIN].values()])
    spread = f"{losses.std(ddof=1) / losses.mean():.2%}" if len(losses) > 1 else "-"
    return [str(len(losses)), f"{losses.mean():.4f}", spread]


def _codec_cells(group: Group, codec: str) -> list[str]:
    pairs = group.pairs(codec)
    if not pairs:
        return ["-", "-", "not run"]
    gaps = np.array([100 * (run.loss / twin.loss - 1) for run, twin in pairs])
    if not np.isfinite(gaps).all():
        return ["-", "-", "**diverged**"]
    gap, error = f"{gaps.mean():+.2f}%", math.inf
    if len(gaps) > 1:
        error = gaps.std(ddof=1) / math.sqrt(len(gaps))
        gap += f" ± {error:.2f}"
    if len(pairs) < len(group.runs[TWIN]):
        gap += f" (n = {len(pairs)})"
    verdict = "within" if gaps.mean() <= LIMITS[codec] else "**over**"
    if abs(gaps.mean() - LIMITS[codec]) < 2 * error:
        verdict += ", unsure"
    step = max(run.largest_step / twin.largest_step for run, twin in pairs)
    return [gap, f"{step:.2f}", verdict]


def table(runs: list[Run]) -> str:
    """A Markdown table with a row for each task and rule."""
    head = ["Task", "Rule", "Seeds", "Twin's loss", "Spread"]
    for codec, limit in LIMITS.items():
        head += [f"{codec} gap", f"{codec} step", f"Against +{limit:g}%"]
    rows = [head, ["---"] * len(head)]
    for group in groups(runs):
        cells = [cell for codec in LIMITS for cell in _codec_cells(group, codec)]
        rows.append([group.task, group.rule, *_twin_cells(group), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _plot_task(task: str, columns: list[Group], path: Path) -> None:
    """Mean curves above. Below, since those all but coincide, each seed's gap to its twin."""
    figure = require("matplotlib.figure").Figure((1 + 2.7 * len(columns), 5), layout="constrained")
    axes = figure.subplots(2, len(columns), sharex="col", sharey="row", squeeze=False)
    for group, (above, below) in zip(columns, axes.T, strict=True):
        for codec, colour in _COLOURS.items():
            if curves := [run.curve for run in group.runs[codec].values()]:
                above.plot(*np.mean(curves, axis=0).T, color=colour, linewidth=1, label=codec)
            for run, twin in group.pairs(codec):
                steps, losses = np.transpose(run.curve)
                gaps = 100 * (losses / np.transpose(twin.curve)[1] - 1)
                below.plot(steps, gaps, color=colour, linewidth=0.7)
        above.set(title=group.rule)
        below.set(xlabel="Step")
    axes[0, 0].set(ylabel="Loss on a held-out sample")
    axes[1, 0].set(ylabel="Above Optax, by seed (%)")
    axes[0, 0].legend(frameon=False)
    figure.suptitle(TASKS[task].title)
    figure.savefig(path, dpi=80)


def plot(runs: list[Run], folder: Path) -> list[Path]:
    """Writes one PNG for each task that has runs, and returns their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for task in TASKS:
        if columns := [group for group in groups(runs) if group.task == task]:
            paths.append(folder / f"training_{task}.png")
            _plot_task(task, columns, paths[-1])
    return paths
