"""Runs the accelerator tests and then the speed table, on a machine with a GPU or a TPU.

Needs pytest, hypothesis and a JAX for that device, but no network and no build. Other options,
such as --bandwidth or --millions, go to benchmarks/speed.py.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    _, options = argparse.ArgumentParser(description=__doc__).parse_known_args()
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # With the variable set, a test that finds no device fails where it would have been skipped.
    env = os.environ | {"PYTHONPATH": search, "QUANTOPT_REQUIRE_DEVICE": "1"}
    tests = ["-m", "pytest", "-q", "-rs", "--tb=short", "tests/ops/test_device.py"]
    speed = ["benchmarks/speed.py", "--millions", "500", "--no-peers", *options]
    for name, command in ("The tests", tests), ("The speed table", speed):
        if subprocess.run([sys.executable, *command], cwd=ROOT, env=env, check=False).returncode:
            sys.exit(f"{name} failed.")


if __name__ == "__main__":
    main()
