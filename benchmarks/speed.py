"""Times one optimizer step for quantopt and its peers, and prints a Markdown table.

One process, all cores, float32 parameters in transformer shapes. Each JAX contender is jitted with
its parameters and state donated. All take turns, and each is scored by its median.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import quantopt

# XLA allocates temporaries anew on each call, and their page faults can double a time, Optax's
# above all. These keep freed memory in the process, for everyone.
MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_ARENA_MAX": "1",
}
RATE = 1e-4
FAMILIES: dict[str, dict[str, Any]] = {"lion": {}, "adamw": {}, "sgd": {"momentum": 0.9}}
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
# Peak memory bandwidth in GB/s, by a word of the card's name. The first match counts.
BANDWIDTH = {"H200": 4800, "H100 PCIe": 2000, "H100 NVL": 3900, "H100": 3350}
BANDWIDTH |= {"A100-SXM4-80GB": 2039, "A100 80GB": 1935, "A100": 1555, "L4": 300, "T4": 320}
Shapes = list[tuple[int, ...]]


@dataclasses.dataclass
class Contender:
    """One row of the table. ``step`` returns when the step is done.

    ``traffic`` is the least that a step moves: it reads gradients, and reads and writes the rest.
    """

    name: str
    path: str
    step: Callable[[], None]
    temporaries: int | None = None
    traffic: int = 0
    moments: int = 0
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def transformer(millions: float, width: int = 1024) -> Shapes:
    """Returns the shapes of a transformer with at least this many million parameters."""
    layer = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer += [(width,), (width,), (4 * width,)]
    return layer * math.ceil(millions * 1e6 / sum(map(math.prod, layer)))


def jax_contender(name: str, tx: Any, in_place: bool, grads: list[jax.Array]) -> Contender:
    def step(params: Any, state: Any, grads: Any) -> Any:
        if in_place:
            return quantopt.apply_gradients(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [2 * g for g in grads]
    held = [params, tx.init(params)]
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*held, grads).compile()

    def run() -> None:
        held[:] = jax.block_until_ready(compiled(*held, grads))

    path = "apply_gradients" if in_place else "update"
    traffic = sum(x.nbytes for x in jax.tree.leaves((held, held, grads)))
    values = sum(leaf.values for leaf in quantopt.memory_report(held[1]).leaves)
    moments = values // sum(g.size for g in grads)
    return Contender(
        name, path, run, compiled.memory_analysis().temp_size_in_bytes, traffic, moments
    )


def torch_contenders(family: str, grads: list[jax.Array]) -> Iterator[Contender]:
    try:
        import bitsandbytes.optim as bnb
        import torch
    except ImportError as error:
        print(f'No PyTorch peers ({error}). Run: pip install ".[peers]"', file=sys.stderr)
        return
    fused = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}.get(family)
    eight = {"lion": bnb.Lion8bit, "adamw": bnb.AdamW8bit, "sgd": bnb.SGD8bit}[family]
    makers: dict[str, Any] = {f"bitsandbytes {eight.__name__}": eight}
    if fused:
        makers[f"PyTorch fused {fused.__name__}"] = functools.partial(fused, fused=True)
    shared = [torch.from_numpy(np.array(g)) for g in grads]
    for name, make in makers.items():
        params = [torch.nn.Parameter(2 * g) for g in shared]
        for param, grad in zip(params, shared, strict=True):
            param.grad = grad
        yield Contender(name, "step", make(params, lr=RATE, **FAMILIES[family]).step)


def contenders(family: str, grads: list[jax.Array], peers: bool) -> Iterator[Contender]:
    """Yields the Optax twin first."""
    options = FAMILIES[family]
    yield jax_contender(f"optax.{family}", getattr(optax, family)(RATE, **options), False, grads)
    for name, in_place in [(f"{family}8bit", False), (f"{family}8bit", True), (family, True)]:
        tx = getattr(quantopt, name)(RATE, **options)
        yield jax_contender(f"quantopt.{name}", tx, in_place, grads)
    for in_place in (False, True):
        tx = getattr(quantopt, family)(RATE, **options, codec="4bit")
        yield jax_contender(f"quantopt.{family}, 4-bit", tx, in_place, grads)
    yield jax_contender("floor: optax.sgd, no momentum", optax.sgd(RATE), False, grads)
    if peers:
        yield from torch_contenders(family, grads)


def race(field: list[Contender], rounds: int) -> None:
    """Fills in each contender's times, after two rounds that do not count."""
    for turn in range(-2, rounds):
        for contender in field:
            start = time.perf_counter()
            contender.step()
            if turn >= 0:
                contender.times.append(time.perf_counter() - start)
            if contender.temporaries is None:
                time.sleep(0.05)  # PyTorch's threads spin for a while after their work.


def print_family(field: list[Contender], bandwidth: float | None) -> None:
    for c in field:
        temporaries = "" if c.temporaries is None else f"{c.temporaries / 1e6:.0f}"
        rate = c.traffic / c.median / 1e9
        moved = f"{rate:.0f}" + (f" ({rate / bandwidth:.0%})" if bandwidth else "") if rate else ""
        ratio = f"{field[0].median / c.median:.2f}"
        row = [c.name, f"`{c.path}`", f"{c.median * 1e3:.1f}", ratio, temporaries, moved]
        print("|", " | ".join(row), "|", flush=True)


def print_variants(grads: list[jax.Array], rounds: int) -> None:
    print("\n| With 8-bit state | Through | Moments | ms | Time per moment, over AdamW's |")
    print("|---|---|---|---|---|")
    for in_place in (False, True):
        field = [
            jax_contender(name, quantopt.from_config(name, codec="8bit", **kw), in_place, grads)
            for name, kw in VARIANTS.items()
        ]
        race(field, rounds)
        for c in field:
            ratio = (c.median / c.moments) / (field[0].median / field[0].moments)
            print(f"| {c.name} | `{c.path}` | {c.moments} | {c.median * 1e3:.1f} | {ratio:.2f} |")


def processor() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=50, help="parameters, in millions")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="*", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--variants", action="store_true", help="also time Adam's variants")
    parser.add_argument("--bandwidth", type=float, help="the device's peak, in GB/s")
    parser.add_argument("--no-peers", action="store_true", help="leave out the PyTorch peers")
    args = parser.parse_args()
    if args.millions <= 0 or args.rounds < 1:
        parser.error("--millions and --rounds must be positive")
    if any(os.environ.get(name) != value for name, value in MALLOC.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC)

    shapes = transformer(args.millions)
    size = sum(map(math.prod, shapes))
    rng = np.random.default_rng(0)
    grads = [jnp.asarray(0.01 * rng.standard_normal(shape, np.float32)) for shape in shapes]
    print(f"{processor()}; JAX {jax.__version__}; {size:,} parameters; {args.rounds} rounds")
    print(quantopt.backend_info(), end="\n\n")
    known = (rate for card, rate in BANDWIDTH.items() if re.search(rf"\b{card}\b", processor()))
    bandwidth = args.bandwidth or next(known, None)
    share = f" (share of {bandwidth:.0f})" if bandwidth else ""
    print(
        f"| Optimizer | Through | ms | Times as fast as the twin | Temporaries, MB | GB/s{share} |"
    )
    print("|---|---|---|---|---|---|")
    for family in args.only:
        field = list(contenders(family, grads, not args.no_peers))
        race(field, args.rounds)
        print_family(field, bandwidth)
        field.clear()
    if args.variants:
        print_variants(grads, args.rounds)


if __name__ == "__main__":
    main()
