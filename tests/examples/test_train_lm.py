"""The language-model example: it runs, and it reads the text files that people have."""

import codecs
import gzip
import importlib
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "".join(f"Line {i}: the naïve café sold {i * i} crêpes that day.\n" for i in range(100))


def example(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return importlib.import_module(name)


lm, train_lm = example("lm"), example("train_lm")


@pytest.mark.runs_long
def test_a_few_steps_end_with_the_comparison(tmp_path):
    command = [
        sys.executable,
        EXAMPLES / "train_lm.py",
        "--steps",
        "6",
        "--plot",
        tmp_path / "a.png",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    def figures(label):
        (line,) = [line for line in result.stdout.splitlines() if line.startswith(label)]
        return [float(n) for n in re.findall(r"\d[\d.]*", line.replace(",", ""))]

    assert re.search(r"quantopt\.adamw8bit +optax\.adamw", result.stdout)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "backend 'cpu'" in result.stdout
    ours, twin, _ = figures("held-out loss")
    assert ours < math.log(lm.VOCABULARY)
    assert ours == pytest.approx(twin, rel=0.01)
    assert figures("state bytes")[2] < 0.27
    assert figures("Values quantized")[0] >= 90


@pytest.mark.parametrize("name", train_lm.OPTIMIZERS)
def test_every_optimizer_has_a_twin(name):
    twin = name.removesuffix("8bit")
    assert list(train_lm.make_optimizers(name, 2)) == [f"quantopt.{name}", f"optax.{twin}"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding, newline=newline)
    assert lm.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("line", "encoding", "end"),
    [
        ("He said “five € is enough” and left.\n", "cp1252", b""),
        ("Мороз и солнце; день чудесный! Ещё ты дремлешь, друг прелестный.\n", "cp1251", b""),
        ("Мороз и солнце; день чудесный!\n", "utf-8", "я".encode()[:1]),
    ],
    ids=["windows quotes", "cp1251", "cut inside a character"],
)
def test_other_texts_survive(tmp_path, line, encoding, end):
    path = tmp_path / "text.txt"
    path.write_bytes((100 * line).encode(encoding) + end)
    assert lm.read_text(path) == 100 * line


def error_of(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["train_lm.py", *map(str, arguments)])
    with pytest.raises(SystemExit, match="2"):
        train_lm.main()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "Cannot read", id="missing"),
        pytest.param(b"", "too short", id="empty"),
        pytest.param(b"One long line, said over and over again.\n" * 999, "too short", id="echo"),
        pytest.param(gzip.compress(TEXT.encode()), "not plain text", id="gzip"),
        pytest.param(bytes(9999), "not plain text", id="zeros"),
        pytest.param(codecs.BOM_UTF16_LE + b"odd", "too short", id="cut-short"),
    ],
)
def test_unusable_text_is_explained(tmp_path, monkeypatch, capsys, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    assert message in error_of(monkeypatch, capsys, "--text", path)


def test_bad_options_are_explained(monkeypatch, capsys):
    error = error_of(monkeypatch, capsys, "--optimizer", "tiger")
    assert all(name in error for name in train_lm.OPTIMIZERS)
    assert "must be from 2" in error_of(monkeypatch, capsys, "--steps", 0)


def test_repeated_passages_are_dropped():
    indented = TEXT.replace("Line", "   Line")
    once, twice = lm.Corpus.of(TEXT), lm.Corpus.of(TEXT + indented)
    np.testing.assert_array_equal(twice.train, once.train)
    np.testing.assert_array_equal(twice.held_out, once.held_out)


def test_default_held_out_text_is_large_and_unseen():
    corpus = lm.Corpus.of(lm.default_text())
    train = corpus.train.tobytes()
    assert corpus.held_out.size > 20_000
    assert np.mean([window.tobytes() in train for window in corpus.held_out]) < 0.03
