"""The sections of the speed benchmark. Each yields the header of a table, and then its rows."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peers
import shapes
from contenders import (
    IDLE,
    RATE,
    Contender,
    Optimizer,
    Workload,
    jitted,
    nbytes,
    ours,
    race,
    twin,
    twin_and_8bit,
)

import quantopt

Rows = Iterator[list[str]]

MODEL_MILLIONS = 50  # At most: a deeper model only takes longer to compile.
AGAINST_TWIN = "Times as fast as Optax"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The command's options."""

    millions: float
    rounds: int
    families: list[str]
    with_peers: bool
    bandwidth: float | None
    windows: int

    def workload(self) -> Workload:
        """Returns the main table's leaves."""
        return Workload.random(shapes.transformer(self.millions))


def _timing(c: Contender, baseline: Contender) -> list[str]:
    return [f"{c.median * 1e3:.1f}", f"{baseline.median / c.median:.2f}"]


def _family_rows(family: str, work: Workload, settings: Settings) -> Rows:
    option = "accumulator_dtype" if family == "sgd" else "mu_dtype"
    half = twin(family, **{option: jnp.bfloat16})
    optimizers = [twin(family), half._replace(name=f"{half.name}, bfloat16 `{option}`")]
    optimizers += [ours(family, codec) for codec in ("8bit", "4bit", "float32")]
    field = [jitted(optimizer, work) for optimizer in optimizers]
    entries = list(peers.enter(family, work)) if settings.with_peers else []
    field += [entry for entry in entries if isinstance(entry, Contender)]
    field.append(jitted(Optimizer("floor: optax.sgd, no momentum", optax.sgd(RATE)), work))
    race(field, settings.rounds)
    baseline, floor = field[0], field[-1]
    for c in field:
        # The least that a step moves: it reads the gradients, and reads and writes the rest.
        rate = (3 * nbytes(work.params) + 2 * c.state) / c.median / 1e9
        share = f" ({rate / settings.bandwidth:.0%})" if settings.bandwidth else ""
        yield [
            c.name,
            *_timing(c, baseline),
            f"{c.median / floor.median:.2f}",
            f"{c.state / baseline.state:.0%}",
            "" if c.temporaries is None else f"{c.temporaries / 1e6:.0f}",
            f"{rate:.0f}{share}",
        ]
    for entry in entries:
        if isinstance(entry, peers.Absent):
            yield [entry.name, f"Not run. {entry.reason}"]


def steps(settings: Settings) -> Rows:
    """One optimizer step, for quantopt and its peers."""
    share = f" (share of {settings.bandwidth:.0f})" if settings.bandwidth else ""
    costs = ["Time over the floor's", "State", "Temporaries, MB", f"GB/s{share}"]
    yield ["Optimizer", "ms", AGAINST_TWIN, *costs]
    work = settings.workload()
    for family in settings.families:
        yield from _family_rows(family, work, settings)


def _model_rows(family: str, work: Workload, rounds: int) -> Rows:
    clip = optax.clip_by_global_norm(1.0)
    field = [
        jitted(each._replace(tx=quantopt.chain(clip, each.tx)), work)
        for each in twin_and_8bit(family)
    ]
    race(field, rounds)
    for c in field:
        memory = [f"{c.peak / 1e6:.0f}", f"{c.peak / field[0].peak:.2f}"]
        yield [c.name, *_timing(c, field[0]), *memory]


def model(settings: Settings) -> Rows:
    """A whole train step of the examples' Flax transformer, with gradient clipping."""
    yield ["Optimizer", "ms", AGAINST_TWIN, "Peak memory, MB", "Peak over Optax's"]
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    try:
        import lm
    except ImportError as error:
        yield [f'Not run. {error}: `pip install ".[examples]"`']
        return
    depth = shapes.layers(min(settings.millions, MODEL_MILLIONS))
    network = lm.Transformer(shapes.WIDTH, depth, heads=16)
    batch = np.random.default_rng(0).integers(
        lm.VOCABULARY, size=(settings.windows, lm.CONTEXT + 1)
    )
    gradient = jax.grad(functools.partial(lm.loss, network))
    work = Workload(lm.init_params(network, 0), [jnp.asarray(batch)], gradient)
    for family in settings.families:
        yield from _model_rows(family, work, settings.rounds)


def _cost_rows(family: str, works: list[Workload], rounds: int) -> Rows:
    group = twin_and_8bit(family)
    group.append(group[-1]._replace(path=IDLE))
    grid = [[jitted(optimizer, work) for work in works] for optimizer in group]
    race([c for row in grid for c in row], rounds)
    theirs, own, call = np.array([[c.median for c in row] for row in grid])
    cost = (own - call) / [work.size for work in works]
    cells = zip(theirs / own, cost / cost[0], strict=True)
    yield [f"`{family}8bit`", *(f"{speed:.2f} ({relative:.2f})" for speed, relative in cells)]


def real_shapes(settings: Settings) -> Rows:
    """Times as fast as Optax; in brackets, time per parameter over the first column's."""
    widths = {f"Width {n}": shapes.of_width(n, settings.millions) for n in (4096, 1280, 768, 50257)}
    works = {name: Workload.random(leaves) for name, leaves in widths.items()}
    works["Width 4096, bfloat16"] = Workload.random(widths["Width 4096"], jnp.bfloat16)
    works["GPT-2"], works["ResNet-50"] = map(Workload.random, (shapes.gpt2(), shapes.resnet50()))
    yield ["Optimizer", *works]
    for family in settings.families:  # All shapes take turns, so that drift reaches them alike.
        yield from _cost_rows(family, list(works.values()), settings.rounds)
