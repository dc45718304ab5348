"""Finished runs, kept one to a line in a JSON-lines file."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from data import InputError

TWIN = "float32"  # In place of a codec's name: Optax's own optimizer.


@dataclasses.dataclass(frozen=True)
class Run:
    """One training run.

    Attributes:
        loss: The final loss over the whole held-out set.
        largest_step: The largest size of any element's update, at any step.
        curve: Pairs of a step and the loss over a sample of the held-out set.
    """

    task: str
    rule: str
    codec: str
    seed: int
    settings: dict[str, Any]
    loss: float
    largest_step: float
    curve: list[tuple[int, float]]
    seconds: float


def read(path: Path) -> list[Run]:
    """The file's runs, oldest first. A file that does not exist holds none."""
    runs = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            if line.strip():
                runs.append(Run(**json.loads(line)))
        except (ValueError, TypeError) as error:
            raise InputError(
                f"Line {number} of {path} is not a run: {error}. Delete it, or give another file."
            ) from error
    return runs


def append(path: Path, run: Run) -> None:
    """Adds a run in one write, so that processes can share the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(dataclasses.asdict(run)) + "\n")
