"""The sections of the speed benchmark. Each yields the header of a table, and then its rows."""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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

VARIANTS: dict[str, dict[str, Any]] = {
    "adamw": {"learning_rate": RATE},
    "amsgrad": {"learning_rate": RATE},
    "radam": {"learning_rate": RATE},
    "adabelief": {"learning_rate": RATE},
    "openai_adam": {"learning_rate": RATE, "schedule": "warmup_cosine", "warmup": 0.1}
    | {"t_total": 1000, "l2": 0.01},
    "labml.AdaBelief": {"amsgrad": True, "weight_decay": 0.01},
    "colossalai.CPUAdam": {"adamw_mode": False, "weight_decay": 0.01, "loss_scale": 1024},
}
MODEL_MILLIONS = 50  # At most: a deeper model only takes longer to compile.
GROWTH = 10
AGAINST_TWIN = "Times as fast as the twin"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The command's options."""

    millions: float
    rounds: int
    families: list[str]
    with_peers: bool
    bandwidth: float | None
    windows: int
    leaves: int

    def workload(self, growth: int = 1, dtype: Any = jnp.float32) -> Workload:
        """Returns the main table's leaves, ``growth`` times over."""
        return Workload.random(shapes.transformer(self.millions) * growth, dtype)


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
    yield ["Optimizer", "ms", AGAINST_TWIN, "Peak memory, MB", "Peak over the twin's"]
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
    work = Workload(lm.init_params(network, 0), jnp.asarray(batch), gradient)
    for family in settings.families:
        yield from _model_rows(family, work, settings.rounds)


def _variant_rows(work: Workload, rounds: int) -> Rows:
    group = [
        Optimizer(name, quantopt.from_config(name, codec="8bit", **options))
        for name, options in VARIANTS.items()
    ]
    field = [jitted(optimizer, work) for optimizer in group]
    race(field, rounds)
    moments = [c.state // work.size for c in field]  # A moment takes just over a byte a value.
    for c, count in zip(field, moments, strict=True):
        ratio = (c.median / count) / (field[0].median / moments[0])
        yield [c.name, str(count), f"{c.median * 1e3:.1f}", f"{ratio:.2f}"]


def variants(settings: Settings) -> Rows:
    """Adam's variants."""
    yield ["With 8-bit state", "Moments", "ms", "Time per moment, over AdamW's"]
    yield from _variant_rows(settings.workload(), settings.rounds)


def _cost_rows(family: str, works: list[Workload], rounds: int) -> Rows:
    group = twin_and_8bit(family)
    idle = group[-1]._replace(name="of which JAX's call", path=IDLE)
    grid = [[jitted(optimizer, work) for work in works] for optimizer in [*group, idle]]
    race([c for row in grid for c in row], rounds)
    *costs, calls = np.array([[c.median for c in row] for row in grid]) / [w.size for w in works]
    for optimizer, row in zip(group, costs, strict=True):
        figures = [f"{row[0] * 1e9:.3f}", *(f"{cost / row[0]:.2f}" for cost in row[1:])]
        cells = zip(figures, costs[0] / row, strict=True)
        yield [optimizer.name, *(f"{cell} ({speed:.2f})" for cell, speed in cells)]
    yield [idle.name, *(f"{share:.0%}" for share in calls / costs[-1])]


def _cost_per_parameter(settings: Settings, others: dict[str, Workload]) -> Rows:
    """All the workloads take turns in one race, so the machine's drift reaches them alike."""
    yield ["Optimizer", "Main table's shapes, ns a parameter", *others]
    works = [settings.workload(), *others.values()]
    for family in settings.families:
        yield from _cost_rows(family, works, settings.rounds)


def scaling(settings: Settings) -> Rows:
    """Time per parameter over that at the main size; in brackets, times as fast as the twin."""
    large = settings.workload(GROWTH)
    return _cost_per_parameter(settings, {f"{large.size / 1e6:.0f} million": large})


def real_shapes(settings: Settings) -> Rows:
    """Time per parameter over that of the main shapes; in brackets, times as fast as the twin."""
    others = {
        "GPT-2": Workload.random(shapes.gpt2()),
        "ResNet-50": Workload.random(shapes.resnet50()),
        "50,257-wide output layer": Workload.random(shapes.output_layer()),
        "bfloat16 parameters and gradients": settings.workload(dtype=jnp.bfloat16),
    }
    return _cost_per_parameter(settings, others)


def _stage_seconds(optimizer: Optimizer, leaves: shapes.Shapes) -> np.ndarray:
    """Returns the time to trace, to lower and to compile a step, with nothing cached."""
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in leaves]
    state = jax.eval_shape(optimizer.tx.init, params)
    jax.clear_caches()
    marks = [time.perf_counter()]
    traced = jax.jit(optimizer.step, donate_argnums=(0, 1)).trace(params, state, params)
    marks.append(time.perf_counter())
    lowered = traced.lower()
    marks.append(time.perf_counter())
    lowered.compile()
    return np.diff([*marks, time.perf_counter()])


def compile_time(settings: Settings) -> Rows:
    """Seconds to trace, lower and compile one step, each measured once."""
    stages = ["Trace", "Lower", "Compile", "In all", "Time over the twin's"]
    yield ["Optimizer", f"{settings.leaves} leaves", *stages]
    mixes = {"repeated shapes": shapes.repeated, "all different": shapes.all_different}
    for family in settings.families:
        group = twin_and_8bit(family)
        for optimizer in group:  # Imports and the compiler's start are paid here.
            _stage_seconds(optimizer, shapes.all_different(1))
        for mix, make in mixes.items():
            times = [_stage_seconds(optimizer, make(settings.leaves)) for optimizer in group]
            for optimizer, parts in zip(group, times, strict=True):
                figures = [*parts, parts.sum(), parts.sum() / times[0].sum()]
                yield [optimizer.name, mix, *(f"{figure:.2f}" for figure in figures)]
