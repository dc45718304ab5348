"""Two processes save and resume on another mesh, by the sharded example and by the manual."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "train_sharded.py"
PATIENCE = 300  # Seconds until a process counts as hung.


def in_two_processes(*arguments):
    """Runs a script on two devices in each process, and returns what the first printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *arguments]
    command += [f"--coordinator={address}", "--processes=2"]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1"}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    with ExitStack() as stack:
        logs, children = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)], []
        for number, log in enumerate(logs):
            own = [*command, f"--process-id={number}"]
            child = stack.enter_context(subprocess.Popen(own, env=env, stdout=log, stderr=log))
            stack.callback(child.kill)
            children.append(child)
        for child, log in zip(children, logs, strict=True):
            status = child.wait(PATIENCE)
            log.seek(0)
            assert status == 0, log.read()
        logs[0].seek(0)
        return logs[0].read()


def losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)}


@pytest.mark.wide
def test_two_processes_save_and_resume_on_another_mesh(tmp_path):
    options = [
        SCRIPT,
        "--layers=1",
        "--cpu-devices=2",
        "--steps=8",
        "--every=4",
        f"--checkpoint={tmp_path}",
    ]
    first = in_two_processes(*options)
    shutil.rmtree(tmp_path / "8")
    second = in_two_processes(*options, "--model-axis=2")

    assert "{'data': 4, 'model': 1}; processes: 2" in first
    assert "{'data': 2, 'model': 2}; processes: 2" in second
    assert "Resuming at step 4." in second
    assert losses(first)[8] < losses(first)[4]
    assert losses(second) == {8: pytest.approx(losses(first)[8], abs=2e-3)}
    for output in (first, second):
        found = re.search(r"State: ([\d,]+) bytes, ([\d,]+) on each", output)
        whole, held = (int(number.replace(",", "")) for number in found.groups())
        assert held <= 1.05 * whole / 4


@pytest.mark.wide
def test_the_manuals_checkpoint_code_in_two_processes(tmp_path):
    script = Path(__file__).with_name("manual_checkpoint.py")
    assert in_two_processes(script, tmp_path).count("restored") == 2
