"""The three tasks: each a model, its data, and the recipe that it is trained by."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import data
import jax
import models


class Sources(NamedTuple):
    """Where the data is. ``None`` means the Bible, and DistilGPT-2 from the Hub."""

    text: Path | None = None
    images: Path = data.FASHION_MNIST
    checkpoint: Path | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model with its data. ``architecture`` is recorded among each run's settings."""

    split: data.Split
    init: Callable[[int], models.Weights]
    logits: Callable[[models.Params, jax.Array], jax.Array]
    architecture: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How long to train and how to measure, in steps and examples.

    The final loss takes up to ``held_out`` examples. The curve, at ``curve_points`` steps after the
    start, takes only the first ``curve_held_out`` of them.
    """

    steps: int
    batch: int
    held_out: int
    curve_held_out: int
    curve_points: int
    held_out_batch: int


@dataclasses.dataclass(frozen=True)
class Task:
    """Each peak in ``learning_rates`` is the better of two for the float32 twin, on seed 100.

    AdEMAMix and Muon take AdamW's. A rule that has none is run only with ``--learning-rate``.
    """

    title: str
    load: Callable[[Sources], Problem]
    recipe: Recipe
    learning_rates: dict[str, float]


def _language_model(sources: Sources) -> Problem:
    sizes = {"vocabulary": 4096, "context": 32, "width": 128, "layers": 2}
    heads = 4
    return Problem(
        data.words(data.read_lines(sources.text), sizes["vocabulary"], sizes["context"]),
        functools.partial(models.init_gpt, **sizes),
        functools.partial(models.gpt, layers=sizes["layers"], heads=heads),
        sizes | {"heads": heads},
    )


def _classifier(sources: Sources) -> Problem:
    split = data.images(sources.images)
    classes = 1 + int(max(split.train[1].max(), split.held_out[1].max()))
    init = functools.partial(
        models.init_convnet, image_shape=split.train[0].shape[1:], classes=classes
    )
    return Problem(split, init, models.convnet, {"values": sum(w.size for w in init(0).values())})


def _fine_tune(sources: Sources) -> Problem:
    lines = data.read_lines(sources.text)
    checkpoint = data.find_checkpoint(sources.checkpoint)
    config = json.loads((checkpoint / "config.json").read_text())
    if config.get("model_type") != "gpt2":
        raise data.InputError(
            f"{checkpoint} holds a {config.get('model_type')!r} model. Give --checkpoint a 'gpt2'."
        )
    sizes = {"layers": config["n_layer"], "heads": config["n_head"]}
    return Problem(
        data.subwords(lines, checkpoint, context=32),
        lambda seed: data.read_weights(checkpoint),
        functools.partial(models.gpt, **sizes),
        sizes | {"width": config["n_embd"]},
    )


TASKS = {
    "lm": Task(
        "Word-level transformer from scratch",
        _language_model,
        Recipe(800, 8, held_out=1536, curve_held_out=128, curve_points=10, held_out_batch=16),
        {"lion": 3e-4, "sgd": 0.1, "adamw": 1e-3, "ademamix": 1e-3, "muon": 1e-3},
    ),
    "conv": Task(
        "Convolutional classifier",
        _classifier,
        Recipe(1000, 32, held_out=10_000, curve_held_out=1000, curve_points=10, held_out_batch=100),
        {"lion": 3e-4, "sgd": 0.1, "adamw": 3e-3},
    ),
    "distilgpt2": Task(
        "DistilGPT-2 fine-tune",
        _fine_tune,
        Recipe(36, 2, held_out=64, curve_held_out=8, curve_points=4, held_out_batch=8),
        {"lion": 6e-5, "sgd": 1e-2, "adamw": 1e-4},
    ),
}
