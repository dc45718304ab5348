"""The benchmarks run from their command lines, and report what their runs hold."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def command(script, *arguments):
    return subprocess.run(
        [sys.executable, BENCHMARKS / script, *map(str, arguments)], capture_output=True, text=True
    )


def training(results, *arguments):
    return command("training/run.py", "--results", results, *arguments)


def rows(done):
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def write_images(folder):
    """Two classes, dark and bright, in MNIST's files."""
    rng = np.random.default_rng(0)
    for side in ("train", "t10k"):
        labels = np.arange(100, dtype=np.uint8) % 2
        pixels = rng.integers(128, size=(100, 8, 8), dtype=np.uint8) + 127 * labels[:, None, None]
        for name, array in ("images-idx3", pixels), ("labels-idx1", labels):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (folder / f"{side}-{name}-ubyte").write_bytes(header + array.tobytes())


@pytest.mark.wide
def test_training_pairs_runs_and_resumes(tmp_path):
    write_images(tmp_path)
    results = tmp_path / "runs.jsonl"
    options = shlex.split("--tasks conv --rules adamw --seeds 0 --steps 20 --codecs float32 8bit")
    options += ["--images", tmp_path]
    row = rows(training(results, *options, "--plots", tmp_path))[-1]
    twin, ours = map(json.loads, results.read_text().splitlines())
    assert twin["curve"][0] == ours["curve"][0]  # The same initial weights.
    assert twin["curve"] != ours["curve"] and ours["loss"] < 0.5 * ours["curve"][0][1]
    assert row[:3] == ["conv", "adamw", "1"]
    assert (tmp_path / "training_conv.png").read_bytes().startswith(b"\x89PNG")
    assert rows(training(results, *options))[-1] == row
    assert len(results.read_text().splitlines()) == 2


def test_the_report_pairs_by_seed(tmp_path):
    losses = {"float32": [1, 2, 4], "8bit": [1.001, 2.004, 4.012], "4bit": [1.03, 2.06, 4.12]}
    runs = [
        {"task": "lm", "rule": "lion", "codec": codec, "seed": seed, "settings": {}, "loss": loss}
        | {"largest_step": 1 + seed * (codec == "4bit"), "curve": [], "seconds": 0}
        for codec, values in losses.items()
        for seed, loss in enumerate(values)
    ]
    (tmp_path / "runs").write_text("\n".join(map(json.dumps, runs[::-1])))
    row = rows(training(tmp_path / "runs", "--report-only"))[-1]
    assert row[5:] == ["+0.20% ± 0.06", "1.00", "within", "+3.00% ± 0.00", "3.00", "**over**"]


@pytest.mark.parametrize(
    ("task", "option", "message"),
    [("lm", "--text", "too short"), ("conv", "--images", "holds neither")],
)
def test_training_names_unusable_data(task, option, message, tmp_path):
    (tmp_path / "data").write_text("One line.")
    done = training(tmp_path / "runs", "--tasks", task, option, tmp_path / "data")
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.wide
def test_the_speed_tables_have_each_codec():
    options = shlex.split("--sections steps --only lion --millions 1 --rounds 1 --no-peers")
    table = rows(command("speed.py", *options))
    state = {row[0]: row[4] for row in table}
    assert state["quantopt.lion8bit"] == "26%"
    assert state["quantopt.lion, 4-bit"] == "14%"
    assert state["quantopt.lion"] == "100%"
