"""Turns an optimizer into a step that can be timed, and has such steps take turns."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from shapes import Shapes

import quantopt

RATE = 1e-4
GRADIENTS = 3
FAMILIES: dict[str, dict[str, Any]] = {"lion": {}, "adamw": {}, "sgd": {"momentum": 0.9}}
IDLE = "no step"
"""In place of a path: hands the arrays back untouched, which times JAX's call alone."""
SLOW_SECONDS, SLOW_EVERY = 1.0, 3
"""A peer whose step takes longer than the first sits out all but one round in the second."""


class Optimizer(NamedTuple):
    """A JAX optimizer, and its path: ``update``, ``apply_gradients`` or ``step``."""

    name: str
    tx: Any
    path: str = "update"

    def step(self, params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        if self.path == IDLE:
            return params, state
        if self.path == "step":
            return self.tx.step(params, state, grads)
        if self.path == "apply_gradients":
            return quantopt.apply_gradients(self.tx, grads, state, params)
        updates, state = self.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state


def twin(family: str, **options: Any) -> Optimizer:
    """Returns the Optax optimizer that a family is measured against."""
    return Optimizer(f"optax.{family}", getattr(optax, family)(RATE, **FAMILIES[family], **options))


def ours(family: str, codec: str) -> Optimizer:
    """Returns one of our optimizers, swapped in with no wrapper."""
    suffix = {"8bit": "8bit", "4bit": ", 4-bit", "float32": ""}[codec]
    tx = getattr(quantopt, family)(RATE, **FAMILIES[family], codec=codec)
    return Optimizer(f"quantopt.{family}{suffix}", tx)


def twin_and_8bit(family: str) -> list[Optimizer]:
    """Returns the field of the smaller tables."""
    return [twin(family), ours(family, "8bit")]


@dataclasses.dataclass
class Workload:
    """Parameters, which the JAX contenders hand on to each other, and the steps' inputs.

    Attributes:
        inputs: Gradients, or what ``gradient`` makes them from. The steps take them in turn.
        gradient: A function of the parameters and an input, that runs inside the timed step.
    """

    params: Any
    inputs: list[Any]
    gradient: Callable[[Any, Any], Any] = lambda params, grads: grads

    @classmethod
    def random(cls, shapes: Shapes, dtype: Any = jnp.float32) -> Workload:
        rng = np.random.default_rng(0)
        params, *grads = (
            [jnp.asarray(0.01 * rng.standard_normal(s, np.float32), dtype) for s in shapes]
            for _ in range(1 + GRADIENTS)
        )
        return cls(params, grads)

    @functools.cached_property
    def size(self) -> int:
        return sum(p.size for p in jax.tree.leaves(self.params))


@dataclasses.dataclass
class Contender:
    """One row of a table. ``step`` returns when the step is done.

    Attributes:
        state: Bytes of optimizer state.
        temporaries: Bytes that XLA allocates during a step, or ``None`` for PyTorch.
        peak: Bytes of a step's arguments, results and temporaries, or ``None`` for PyTorch.
        peer: Whether it comes from a library other than quantopt and Optax.
    """

    name: str
    path: str
    step: Callable[[], object]
    state: int
    temporaries: int | None = None
    peak: int | None = None
    peer: bool = False
    times: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def nbytes(tree: Any) -> int:
    """Returns the bytes in a tree's arrays."""
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def jitted(optimizer: Optimizer, work: Workload) -> Contender:
    """Compiles a step, with parameters and state donated."""

    def step(params: Any, state: Any, inputs: Any) -> Any:
        return optimizer.step(params, state, work.gradient(params, inputs))

    state = optimizer.tx.init(work.params)
    compiled = (
        jax.jit(step, donate_argnums=(0, 1)).lower(work.params, state, work.inputs[0]).compile()
    )
    inputs = itertools.cycle(work.inputs)

    def run() -> None:
        nonlocal state
        work.params, state = jax.block_until_ready(compiled(work.params, state, next(inputs)))

    memory = compiled.memory_analysis()
    temporaries = memory.temp_size_in_bytes
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    name, _, path = optimizer
    return Contender(name, path, run, nbytes(state), temporaries, held + temporaries)


def race(field: list[Contender], rounds: int) -> None:
    """Fills in each contender's times, after two rounds that do not count."""
    latest = [0.0] * len(field)
    for turn in range(-2, rounds):
        for i, contender in enumerate(field):
            if contender.peer and latest[i] > SLOW_SECONDS and turn % SLOW_EVERY:
                continue
            start = time.perf_counter()
            contender.step()
            latest[i] = time.perf_counter() - start
            if turn >= 0:
                contender.times.append(latest[i])
            if contender.temporaries is None:
                time.sleep(0.05)  # PyTorch's threads spin for a while after their work.
