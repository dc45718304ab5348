"""Refuses chains whose transformations are each right, and together silently wrong."""

from __future__ import annotations

import contextvars
from typing import Any, NamedTuple

from jax.extend.core import get_opaque_trace_state
from jax.tree_util import KeyPath

from quantopt._engine.notes import Notes
from quantopt._trees import Flat, leaf_name

ROUNDED: Notes[str] = Notes()
"""The updates that have been fitted to 16-bit weights, and the name of what did that."""


def check_not_rounded(path: KeyPath, grad: Any) -> None:
    """Raises if an optimizer is given what should have ended its chain."""
    if name := ROUNDED.get(grad):
        raise ValueError(
            f"{name}() was applied to the gradient of {leaf_name(path)}, where it "
            "has no effect. Put it last in the chain."
        )


def check_rounded_once(path: KeyPath, update: Any, name: str) -> None:
    """Raises if the rounding that is called ``name`` is given the other kind's result."""
    if (earlier := ROUNDED.get(update)) not in (None, name):
        raise ValueError(
            f"{earlier}() and {name}() both round the update of {leaf_name(path)}. Keep one."
        )


class _Unscaling(NamedTuple):
    """A call that took a loss scale off. It holds identities, so that no tracer outlives it."""

    optimizer: int
    grads: list[int]
    step: tuple[Any, ...]


_LAST: contextvars.ContextVar[_Unscaling | None] = contextvars.ContextVar("last", default=None)


def check_unscaled_once(
    optimizer: object, has_no_rate: bool, loss_scale: Any, grads: Flat, params: Flat | None
) -> None:
    """Raises if the transformation before, in this chain, has taken ``loss_scale`` off already.

    Optax gives every transformation the same extra arguments, and tells none about the others. So
    this knows a chain by its signs: one that returns only a direction, and straight after it
    another, with the very same scale and parameters but other gradients.
    """
    leaves = [id(leaf) for leaf in (params.leaves if params else ())]
    step = get_opaque_trace_state(), id(loss_scale), grads.paths, leaves
    last, now = _LAST.get(), _Unscaling(id(optimizer), list(map(id, grads.leaves)), step)
    chained = last and last.step == step and last.optimizer != now.optimizer
    _LAST.set(now if has_no_rate and not chained else None)
    if chained and last and last.grads != now.grads:
        raise ValueError(
            "loss_scale reaches two quantopt transformations in one chain, and each would divide "
            "by it. Divide the gradients by the scale yourself, and leave loss_scale out."
        )
