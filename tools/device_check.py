"""The full trial of the kernels on a GPU or a TPU, in parts, with the most telling first.

It needs Optax, Flax, pytest-xdist and a JAX for that device, but no network and no build. Each
part is stopped after eight minutes. Its output goes to a file as it comes, and its verdict to
summary.txt, so a run that is cut short loses nothing. A step that falls back to XLA fails.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMIT_SECONDS = 8 * 60 - 10
NO_FALLBACK = "error:quantopt steps through XLA"


def parts(rehearsal: bool, speed_options: list[str]) -> dict[str, list[str]]:
    """Returns each part's arguments to Python."""

    def tests(which: str, processes: int) -> list[str]:
        # The tests' own conftest.py sets up CPU devices, and needs Hypothesis.
        pytest = ["-m", "pytest", "-v", "--tb=short", "--noconftest", "-p", "no:cacheprovider"]
        workers = min(processes, os.cpu_count() or 1) if not _has_tpu() else 0
        return [*pytest, "-n", str(workers), "tests/ops/test_device.py", "-k", which]

    millions = ["--millions", "2" if rehearsal else "500"]
    return {
        "kernel": tests("auto", 0),
        "host_weights": tests("host_weights", 4),
        "host_step": ["tools/large_step.py", "--host", *["--small"] * rehearsal],
        "report": ["-m", "quantopt", *millions * rehearsal],
        "agreement": tests("agreement", 16),
        "training": tests("training", 8),
        "large_step": ["tools/large_step.py", *["--small"] * rehearsal],
        "streaming": ["tools/large_step.py", "--paged", *["--small"] * rehearsal],
        "huge_leaf": tests("huge", 0),
        "paging": tests("paged", 3),
        "speed": [
            "benchmarks/speed.py",
            *millions,
            "--no-peers",
            "--sections",
            "steps",
            *speed_options,
        ],
    }


def _has_tpu() -> bool:
    """Only one process can hold a TPU."""
    return importlib.util.find_spec("libtpu") is not None


def run(arguments: list[str], log: Path, rehearsal: bool) -> str:
    """Runs one part, and returns its verdict."""
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": NO_FALLBACK,
        "QUANTOPT_DEVICE_CHECK": "rehearsal" if rehearsal else "real",
        "XLA_PYTHON_CLIENT_PREALLOCATE": str("pytest" not in arguments).lower(),
        "XLA_CLIENT_MEM_FRACTION": "0.9",
    }
    env.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses both names together.
    with log.open("w") as file:
        command, output = [sys.executable, *arguments], {"stdout": file, "stderr": file}
        process = subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **output)
        try:
            return "FAILED" if process.wait(LIMIT_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            return "FAILED, out of time,"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options, such as --bandwidth, go to benchmarks/speed.py."
    )
    names = list(parts(False, []))
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "device_check")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, at small sizes")
    args, speed_options = parser.parse_known_args()
    platform = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    if subprocess.check_output(platform, text=True).strip() == "cpu" and not args.rehearse:
        sys.exit("JAX sees no GPU or TPU. To try this script on a CPU, pass --rehearse.")

    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.parts:
        start, log = time.perf_counter(), args.out / f"{name}.txt"
        verdict = run(parts(args.rehearse, speed_options)[name], log, args.rehearse)
        line = f"{name}: {verdict} in {time.perf_counter() - start:.0f} s"
        with (args.out / "summary.txt").open("a") as summary:
            print(line, file=summary)
        print(
            line,
            *(f"    {each}" for each in log.read_text().splitlines()[-12:]),
            sep="\n",
            flush=True,
        )
        failed += [name] * (verdict != "passed")
    sys.exit(f"Failed: {', '.join(failed)}. See {args.out}." if failed else None)


if __name__ == "__main__":
    main()
