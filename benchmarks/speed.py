"""Times quantopt's steps against Optax and its other peers, and prints Markdown tables.

One process, all cores, float32 parameters in transformer shapes. Each JAX contender is jitted with
its parameters and state donated. All take turns, and each is scored by its median.
"""

from __future__ import annotations

import argparse
import gc
import os
import platform
import re
import sys
from pathlib import Path

import jax
import optax
import peers
import shapes
import step_tables
import tables
from contenders import FAMILIES

import quantopt

# XLA allocates temporaries anew on each call, and their page faults can double a time, Optax's
# above all. These keep freed memory in the process, for everyone.
MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_ARENA_MAX": "1",
}
# Peak memory bandwidth in GB/s, by a word of the card's name. The first match counts.
BANDWIDTH = {"H200": 4800, "H100 PCIe": 2000, "H100 NVL": 3900, "H100": 3350}
BANDWIDTH |= {"A100-SXM4-80GB": 2039, "A100 80GB": 1935, "A100": 1555, "L4": 300, "T4": 320}
BANDWIDTH |= {"TPU v5 lite": 819, "TPU v5": 2765, "TPU v6 lite": 1640, "TPU v4": 1228}
SECTIONS = {
    "steps": tables.steps,
    "model": tables.model,
    "others": step_tables.others,
    "backward": step_tables.backward,
    "shapes": tables.real_shapes,
}


def processor() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {peers.cores()} cores"


def print_table(rows: tables.Rows) -> None:
    """Prints each row as it comes. The first is the header, and short ones are filled out."""
    header = next(rows)
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("|", " | ".join(row + [""] * (len(header) - len(row))), "|", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {k:9}{f.__doc__}" for k, f in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=[*SECTIONS, "all"],
        default=["steps", "model"],
        help="the tables to print (default: steps model)",
    )
    parser.add_argument("--millions", type=float, default=50, help="parameters, in millions")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="*", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--bandwidth", type=float, help="the device's peak, in GB/s")
    parser.add_argument("--no-peers", action="store_true", help="time only quantopt and Optax")
    parser.add_argument("--windows", type=int, default=2, help="the model's batch, 64 tokens each")
    args = parser.parse_args()
    for name in ("millions", "rounds", "windows"):
        if getattr(args, name) <= 0:
            parser.error(f"--{name} must be positive")
    return args


def main() -> None:
    args = parse_arguments()
    if any(os.environ.get(name) != value for name, value in MALLOC.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC)
    jax.config.update("jax_enable_compilation_cache", False)

    known = (rate for card, rate in BANDWIDTH.items() if re.search(rf"\b{card}\b", processor()))
    settings = tables.Settings(
        millions=args.millions,
        rounds=args.rounds,
        families=args.only,
        with_peers=not args.no_peers,
        bandwidth=args.bandwidth or next(known, None),
        windows=args.windows,
    )
    size = shapes.size(shapes.transformer(args.millions))
    print(f"{processor()}; {size:,} parameters; {args.rounds} rounds")
    others = peers.versions() if settings.with_peers else ()
    print(f"JAX {jax.__version__}", f"Optax {optax.__version__}", *others, sep=", ")
    print(quantopt.backend_info())
    for name, section in SECTIONS.items():
        if {name, "all"} & set(args.sections):
            print(f"\n{section.__doc__}\n")
            print_table(section(settings))
            gc.collect()


if __name__ == "__main__":
    main()
