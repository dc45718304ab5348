"""Reads the text, images and pretrained weights, and splits them for training.

Sources:
    The King James Bible (1611), whose copyright has expired, from Chip Chapin's Bible Retrieval
    System as Debian's ``bible-kjv`` packages it.

    Fashion-MNIST, by Xiao, Rasul and Vollgraf, 2017, https://arxiv.org/abs/1708.07747. Its images
    and labels are copyright Zalando SE, under the MIT licence.

    DistilGPT-2, by Hugging Face, under the Apache 2.0 licence, distilled from OpenAI's GPT-2 by the
    method of Sanh et al., 2019, https://arxiv.org/abs/1910.01108.
"""

from __future__ import annotations

import collections
import dataclasses
import gzip
import hashlib
import importlib
import re
import shutil
import subprocess
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Where Debian puts it.
DISTILGPT2 = "distilbert/distilgpt2"
CHECKPOINT_FILES = ("config.json", "model.safetensors", "tokenizer.json")

_PASSAGE_LINES = 8
_HOLD_OUT_EVERY = 20
_MAX_SUBWORD_PASSAGES = 500  # A short fine-tune reads a fraction of even these.

Examples = tuple[np.ndarray, np.ndarray]  # Inputs and integer targets, one example a row.


class InputError(Exception):
    """Something that the benchmark reads is missing or unusable. The message says what to do."""


def require(module: str) -> ModuleType:
    """Imports a package that only a part of the benchmark needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(f"This needs {package}: pip install {package}") from error


@dataclasses.dataclass(frozen=True)
class Split:
    """Examples to train on, and held-out ones in an order that makes any prefix a fair sample."""

    train: Examples
    held_out: Examples

    def batches(self, seed: int, size: int) -> Iterator[Examples]:
        """Shuffled epochs without end, the same for the same seed."""
        rng = np.random.default_rng(seed)
        inputs, targets = self.train
        order = np.empty(0, int)
        while True:
            while len(order) < size:
                order = np.append(order, rng.permutation(len(inputs)))
            rows, order = order[:size], order[size:]
            yield inputs[rows], targets[rows]

    def digest(self) -> str:
        """Tells results on these examples from results on others."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.held_out):
            digest.update(array.tobytes())
        return digest.hexdigest()[:12]


def read_lines(path: Path | None) -> list[str]:
    """The lines of a UTF-8 file that are not blank, or by default the Bible's verses."""
    if path is not None:
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error
        return [line.strip() for line in lines if line.strip()]
    way_out = "Run `apt install bible-kjv`, or give a text file with --text."
    if shutil.which("bible") is None:
        raise InputError(f"The `bible` program, which prints the text, is missing. {way_out}")
    command = ["bible", "-f", "Gen1:1-Rev22:21"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise InputError(f"`{' '.join(command)}` failed: {result.stderr.strip()} {way_out}")
    return [verse.partition(" ")[2] for verse in result.stdout.splitlines()]


def _passages(lines: list[str]) -> tuple[list[str], list[str]]:
    """Holds out passages from all over the text, so that both sides cover its subjects."""
    train: list[str] = []
    held_out: list[str] = []
    for number, start in enumerate(range(0, len(lines), _PASSAGE_LINES), 1):
        side = train if number % _HOLD_OUT_EVERY else held_out
        side.append(" ".join(lines[start : start + _PASSAGE_LINES]))
    return train, held_out


def _windows(tokens: list[int], context: int) -> Examples:
    """Cuts a stream into windows and their next tokens, in a fixed random order."""
    count = len(tokens) // (context + 1)
    if not count:
        raise InputError(
            f"The text is too short. One passage of {_PASSAGE_LINES} lines in {_HOLD_OUT_EVERY} is "
            f"held out, which leaves one side {len(tokens)} tokens where a window takes "
            f"{context + 1}. Give --text at least {_PASSAGE_LINES * _HOLD_OUT_EVERY} full lines."
        )
    rows = np.array(tokens[: count * (context + 1)], np.int32).reshape(count, -1)
    rows = np.random.default_rng(0).permutation(rows)
    return rows[:, :-1], rows[:, 1:]


def words(lines: list[str], vocabulary: int, context: int) -> Split:
    """Lower-case words and punctuation. Token 0 stands for all but the commonest in training."""
    train, held_out = (re.findall(r"\w+|\S", " ".join(side).lower()) for side in _passages(lines))
    common = collections.Counter(train).most_common(vocabulary - 1)
    ids = {word: number for number, (word, _) in enumerate(common, 1)}
    return Split(*(_windows([ids.get(w, 0) for w in side], context) for side in (train, held_out)))


def subwords(lines: list[str], checkpoint: Path, context: int) -> Split:
    """Evenly spaced passages, in the tokens of a pretrained model."""
    tokenizer = require("tokenizers").Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer = tokenizer.compile()

    def encode(side: list[str]) -> Examples:
        spaced = side[:: 1 + len(side) // _MAX_SUBWORD_PASSAGES]
        return _windows(tokenizer.encode(" ".join(spaced)).ids, context)

    return Split(*map(encode, _passages(lines)))


def _read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    """An IDX file of unsigned bytes, gzipped or not."""
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise InputError(
            f"{folder} holds neither {name}.gz nor {name}. Run `apt install "
            "dataset-fashion-mnist`, or give the folder of its four files with --images."
        )
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if raw[:4] != bytes([0, 0, 8, axes]):
            raise ValueError(f"it starts with {raw[:4]!r}")
        shape = np.frombuffer(raw, ">u4", count=axes, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * axes).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"Cannot read {path} as {axes}-axis IDX bytes: {error}") from error


def images(folder: Path) -> Split:
    """Fashion-MNIST's training and test sets, or any others in MNIST's four files."""

    def read(side: str) -> Examples:
        pixels = _read_idx(folder, f"{side}-images-idx3-ubyte", 3)
        labels = _read_idx(folder, f"{side}-labels-idx1-ubyte", 1)
        if len(pixels) != len(labels) or not len(labels):
            raise InputError(
                f"The {side} files in {folder} hold {len(pixels)} images and {len(labels)} labels. "
                "Expected some images, and one label for each."
            )
        return pixels, labels.astype(np.int32)

    return Split(read("train"), read("t10k"))


def find_checkpoint(folder: Path | None) -> Path:
    """The folder of a GPT-2 checkpoint: by default DistilGPT-2, from the Hugging Face Hub."""
    way_out = f"Give --checkpoint a folder with {', '.join(CHECKPOINT_FILES)}."
    if folder is None:
        hub = require("huggingface_hub")
        try:
            folder = Path(hub.snapshot_download(DISTILGPT2, allow_patterns=list(CHECKPOINT_FILES)))
        except OSError as error:
            raise InputError(f"Cannot download {DISTILGPT2}: {error} {way_out}") from error
    if missing := [name for name in CHECKPOINT_FILES if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks {', '.join(missing)}. {way_out}")
    return folder


def read_weights(checkpoint: Path) -> dict[str, np.ndarray]:
    """A GPT-2 checkpoint's trainable weights, without its stored masks and tied output layer."""
    stored = require("safetensors.numpy").load_file(checkpoint / "model.safetensors")
    return {
        name.removeprefix("transformer."): value.astype(np.float32, copy=False)
        for name, value in stored.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias", "lm_head.weight"))
    }
