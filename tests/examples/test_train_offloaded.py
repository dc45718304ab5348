"""The example that steps on the host learns, recovers from overflow and keeps its devices apart."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_offloaded.py"


@pytest.mark.wide
def test_it_learns_after_lowering_too_high_a_loss_scale():
    command = [sys.executable, EXAMPLE, "--steps", "16", "--loss-scale", str(2**20)]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert result.returncode == 0, result.stderr

    first, last = map(float, re.findall(r"loss ([\d.]+),", result.stdout))
    assert last < first - 1
    assert 0 < int(re.search(r"overflow: (\d+)", result.stdout)[1]) < 8
    assert "backend 'cpu'" in result.stdout
    held = re.findall(r"([\d,]+) bytes on (.*)", result.stdout)
    assert [device for _, device in held] == ["cpu:0", "cpu:0", "cpu:1"]
    weights, state, half = (int(size.replace(",", "")) for size, _ in held)
    assert weights == 2 * half and state < 0.55 * weights
