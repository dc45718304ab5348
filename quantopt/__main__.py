"""``python -m quantopt`` names the kernel that runs here, checks it, and times it beside Optax."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import platform
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import quantopt
from quantopt.ops import backends, rules
from quantopt.ops.backends import proof, samples, xla
from quantopt.ops.backends.base import Backend, Target
from quantopt.ops.outputs import Parameter
from quantopt.ops.step import StepSpec
from quantopt.ops.stochastic import OPTIMIZER_STRIDE
from quantopt.report import format_table

_WIDTH, _LEAVES, _ROUNDS = 4096, 4, 9
_ADAM = StepSpec(rules.Adam(), Parameter())
_CHECKS = {
    "AdamW, 8 bits": (_ADAM, _WIDTH, jnp.float32, 8),
    "AdamW, 4 bits, short blocks": (_ADAM, 50257, jnp.float32, 4),
    "Lion, 8 bits, bfloat16": (
        StepSpec(rules.Lion(), Parameter(rounds_by=OPTIMIZER_STRIDE)),
        768,
        jnp.bfloat16,
        8,
    ),
}


def _versions() -> str:
    names = sorted({each.name for each in importlib.metadata.distributions()})
    ours = (name for name in names if name.lower().startswith(("jax", "optax", "libtpu")))
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ours)
    return (
        f"quantopt {quantopt.__version__}, {packages}\n"
        f"Python {platform.python_version()} on {platform.platform()}"
    )


def _failures(kernel: Backend, target: Target) -> Iterator[str | None]:
    """Prints and yields the result of each check."""
    for name, (spec, width, dtype, bits) in _CHECKS.items():
        x = samples.shapes_of(spec, (256, width), dtype, bits, 16 * bits)
        failure = proof.failure(kernel, spec, x, target)
        print(f"{name}: {f'FAILED: {failure}' if failure else 'agrees with XLA'}", flush=True)
        yield failure


def _timing(tx: Any, rows: int) -> tuple[float, int]:
    """Returns the median seconds of a donated step, and the bytes that it must read and write."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, grads = (
        [jax.random.normal(jax.random.key(first + i), (rows, _WIDTH)) for i in range(_LEAVES)]
        for first in (0, _LEAVES)
    )
    held, seconds = (params, jax.jit(tx.init)(params)), []
    for _ in range(2 + _ROUNDS):
        start = time.perf_counter()
        held = jax.block_until_ready(step(*held, grads))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:]), sum(
        x.nbytes for x in jax.tree.leaves((held, held, grads))
    )


def _speeds(rows: int) -> list[str]:
    seconds, nbytes = _timing(optax.sgd(1e-4), rows)
    bandwidth = nbytes / seconds
    table = [("optimizer", "ms", "times as fast as Optax", "GB/s", "share of bandwidth")]
    for name in "adamw", "lion":
        builders = {f"optax.{name}": getattr(optax, name)}
        builders[f"quantopt.{name}8bit"] = getattr(quantopt, f"{name}8bit")
        timings = {label: _timing(build(1e-4), rows) for label, build in builders.items()}
        for label, (seconds, nbytes) in timings.items():
            gain, rate = timings[f"optax.{name}"][0] / seconds, nbytes / seconds
            figures = f"{1e3 * seconds:.2f}", f"{gain:.2f}", f"{rate / 1e9:.0f}"
            table.append((label, *figures, f"{rate / bandwidth:.0%}"))
    return [
        f"One step of {_LEAVES * rows * _WIDTH:,} float32 parameters. The bandwidth is "
        f"{bandwidth / 1e9:.0f} GB/s, as optax.sgd with no momentum moves them.",
        *format_table(table),
    ]


def main() -> None:
    """Prints a report to paste into a bug report. It exits with 1 if the kernel fails a check."""
    parser = argparse.ArgumentParser(prog="python -m quantopt", description=__doc__)
    parser.add_argument("--millions", type=float, help="parameters: 34 on a CPU, and else 268")
    millions = parser.parse_args().millions
    if millions is not None and not 0 < millions < float("inf"):
        parser.error(f"--millions must be above 0, got {millions}")
    device = jax.local_devices()[0]
    print(_versions(), f"{jax.local_device_count()} x {device.device_kind}", sep="\n")
    print(quantopt.backend_info(), end="\n\n", flush=True)

    target = Target.of(device)
    kernel = backends.choose("auto", target, *backends.usual_step(), prove=False).backend
    failures = [] if kernel is xla.BACKEND else list(_failures(kernel, target))
    rows = 2048 if device.platform == "cpu" else 16384
    rows = rows if millions is None else max(round(1e6 * millions / _LEAVES / _WIDTH), 1)
    print("", *_speeds(rows), sep="\n")
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
