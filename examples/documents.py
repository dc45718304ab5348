"""Turns a text or JSONL file into padded batches of tokens."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import lm
import numpy as np
import tokenizers

Batch = tuple[np.ndarray, np.ndarray]
"""Rows of tokens that are padded on the right, and the mask of those that are no padding."""

HELD_OUT = 8  # Rows.


def read(path: Path | None) -> list[str]:
    """Returns the ``"text"`` of each line of a JSONL file, or else the file as one document."""
    if path is None:
        return [lm.without_repeats(lm.default_text())]
    text, found = lm.read_text(path), []
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    for number, line in enumerate(text.split("\n"), 1):
        try:
            document = json.loads(line)["text"] if line.strip() else ""
        except (ValueError, KeyError, TypeError):
            document = None
        if not isinstance(document, str):
            raise lm.TextError(f'Line {number} of {path} is not JSON like {{"text": "..."}}.')
        found += [document] * bool(document.strip())
    return found


def rows_of(
    documents: Sequence[str], folder: Path, end: int | list[int] | None, length: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Cuts documents into rows with at most ``length`` tokens to predict. Some are held out."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    rows = []
    for document in documents:
        tokens = np.int32(
            [*tokenizer.encode(document).ids, *np.ravel([] if end is None else end)[:1]]
        )
        rows += [tokens[i : i + length + 1] for i in range(0, len(tokens) - 1, length)]
    if len(rows) < 2 * HELD_OUT:
        raise lm.TextError(
            f"The text makes {len(rows)} rows, and {2 * HELD_OUT} are needed. Give more of it, or "
            "fewer --tokens."
        )
    rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def padded(rows: Sequence[np.ndarray], count: int, most: int) -> Batch:
    """Pads to ``count`` rows, and to one of three lengths, each of which is compiled once."""
    length = next(n for n in (most // 4, most // 2, most) if n + 1 >= max(map(len, rows))) + 1
    tokens, mask = np.zeros((count, length), np.int32), np.zeros((count, length), bool)
    for i, row in enumerate(rows):
        tokens[i, : len(row)], mask[i, : len(row)] = row, True
    return tokens, mask


def windows(rows: int, batch: int, accumulate: int, step: int) -> list[np.ndarray]:
    """Returns the row numbers of each micro-batch in a step. An epoch's last may be short."""
    size = batch * accumulate
    epoch, place = divmod(step, -(-rows // size))
    chosen = np.random.default_rng(epoch).permutation(rows)[place * size :][:size]
    return np.split(chosen, range(batch, len(chosen), batch))
