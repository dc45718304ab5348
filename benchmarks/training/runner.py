"""Trains one model with one optimizer, and measures the run."""

from __future__ import annotations

import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from data import Examples
from models import Params
from results import TWIN, Run
from tasks import Problem, Recipe

import quantopt

# By the name that Optax and quantopt share. Every other argument keeps their common default.
RULES: dict[str, dict[str, float]] = {
    "lion": {"weight_decay": 0.1},
    "sgd": {"momentum": 0.9},
    "adamw": {"weight_decay": 0.01},
    "ademamix": {"weight_decay": 0.01},
    "muon": {"weight_decay": 0.01, "consistent_rms": 0.2},
}
WARMUP_SHARE = 0.1
MAX_GRADIENT_NORM = 1.0


def _hidden_matrices(params: Params) -> dict[str, Any]:
    """Muon leaves embeddings and the output layer to AdamW, as its authors advise."""
    return {
        name: optax.contrib.MuonDimensionNumbers()
        if getattr(param, "ndim", 0) == 2 and not name.startswith(("wte", "wpe", "head"))
        else None
        for name, param in params.items()
    }


def optimizer(rule: str, codec: str, peak: float, steps: int) -> optax.GradientTransformation:
    """Optax's optimizer for the twin, or else quantopt's, with warmup and cosine decay to zero."""
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, int(WARMUP_SHARE * steps), steps)
    options: dict[str, Any] = dict(RULES[rule])
    if rule == "muon":
        options["muon_weight_dimension_numbers"] = _hidden_matrices
    elif "weight_decay" in options:
        options["mask"] = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    if codec == TWIN:
        return (getattr(optax, rule, None) or getattr(optax.contrib, rule))(schedule, **options)
    return getattr(quantopt, rule)(schedule, **options, codec=codec)


class Trainer:
    """Runs one task. The model compiles once, and each optimizer once for all its seeds."""

    def __init__(self, task: str, problem: Problem, recipe: Recipe) -> None:
        self.task, self.problem, self.recipe = task, problem, recipe
        self._digest = problem.split.digest()
        self._loss = jax.jit(self.mean_loss)
        self._gradient = jax.jit(self._clipped_gradient, donate_argnums=2, keep_unused=True)
        self._optimizer = functools.cache(functools.partial(optimizer, steps=recipe.steps))

    def settings(self, rule: str, peak: float) -> dict[str, Any]:
        """What two runs must share to be compared, or for one to stand in for the other."""
        return {
            "learning_rate": peak,
            **RULES[rule],
            "warmup_share": WARMUP_SHARE,
            "max_gradient_norm": MAX_GRADIENT_NORM,
            **dataclasses.asdict(self.recipe),
            **self.problem.architecture,
            "data": self._digest,
        }

    def run(self, rule: str, codec: str, seed: int, peak: float) -> Run:
        """Trains from the seed's weights on the seed's batches."""
        started = time.perf_counter()
        recipe, tx = self.recipe, self._optimizer(rule, codec, peak)
        params = {name: jnp.array(value) for name, value in self.problem.init(seed).items()}
        state, grads = _init(tx, params)
        largest = jnp.zeros((), jnp.float32)
        batches = self.problem.split.batches(seed, recipe.batch)
        marks = set(np.linspace(0, recipe.steps, recipe.curve_points + 1).round().astype(int))
        curve = [(0, self.held_out_loss(params, recipe.curve_held_out))]
        for step in range(1, recipe.steps + 1):
            grads = self._gradient(params, next(batches), grads)
            params, state, largest = _step(tx, params, state, largest, grads)
            largest.block_until_ready()  # Steps queued ahead would each hold their temporaries.
            if step in marks:
                curve.append((step, self.held_out_loss(params, recipe.curve_held_out)))
        return Run(
            self.task,
            rule,
            codec,
            seed,
            self.settings(rule, peak),
            loss=self.held_out_loss(params, recipe.held_out),
            largest_step=float(largest),
            curve=curve,
            seconds=round(time.perf_counter() - started, 1),
        )

    def held_out_loss(self, params: Params, examples: int) -> float:
        """Mean cross-entropy, in nats, over the first held-out ``examples``."""
        inputs, targets = (array[:examples] for array in self.problem.split.held_out)
        cuts = range(self.recipe.held_out_batch, len(inputs), self.recipe.held_out_batch)
        batches = zip(np.split(inputs, cuts), np.split(targets, cuts), strict=True)
        return sum(len(b[0]) * float(self._loss(params, b)) for b in batches) / len(inputs)

    def mean_loss(self, params: Params, batch: Examples) -> jax.Array:
        """Cross-entropy, in nats."""
        logits = self.problem.logits(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1].ravel()).mean()

    def _clipped_gradient(self, params: Params, batch: Examples, spent: Params) -> Params:
        del spent  # The last gradients, donated so that these reuse their memory.
        grads = jax.grad(self.mean_loss)(params, batch)
        return optax.clip_by_global_norm(MAX_GRADIENT_NORM).update(grads, optax.EmptyState())[0]


@functools.partial(jax.jit, static_argnums=0)
def _init(tx: optax.GradientTransformation, params: Params) -> tuple[optax.OptState, Params]:
    return tx.init(params), optax.tree.zeros_like(params)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _step(
    tx: optax.GradientTransformation,
    params: Params,
    state: optax.OptState,
    largest: jax.Array,
    grads: Params,
) -> tuple[Params, optax.OptState, jax.Array]:
    updates, state = tx.update(grads, state, params)
    peaks = [jnp.abs(update).max() for update in updates.values()]
    return optax.apply_updates(params, updates), state, jnp.stack([largest, *peaks]).max()
