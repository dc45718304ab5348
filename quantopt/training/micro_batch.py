"""The keywords ``weight`` and ``flush`` of an update, which describe its micro-batch."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine import checks, wrapping
from quantopt._fusion import skipping
from quantopt._fusion.plan import find
from quantopt._fusion.traced import TracedUpdate

REFUSED = "refused_by_apply_if_finite"
"""The keyword with which ``apply_if_finite`` tells an accumulator to leave a gradient out."""


def weight_of(extra: dict[str, Any], required: bool = False) -> jax.Array | None:
    """Returns the ``weight`` among an update's keywords, in float32."""
    weight = extra.get("weight")
    if weight is None and required:
        raise TypeError(
            "With weighted=True, each update needs weight=, such as the number of tokens that the "
            "micro-batch's loss is a mean of. Flax's TrainState passes no keyword on, so "
            "with that, call quantopt.apply_gradients yourself."
        )
    if weight is None:
        return None
    checks.non_negative(weight=weight)
    return jnp.asarray(weight, jnp.float32)


def flush_of(extra: dict[str, Any]) -> jax.Array:
    """Returns the ``flush`` among an update's keywords, or false."""
    flush: Any = False if extra.get("flush") is None else extra["flush"]
    if not isinstance(flush, jax.Array) or flush.shape or flush.dtype != bool:
        checks.flags(flush=flush[()] if getattr(flush, "shape", None) == () else flush)
    return jnp.asarray(flush)


def one_for_each_step(
    tx: optax.GradientTransformationExtraArgs, weighted: bool
) -> optax.GradientTransformationExtraArgs:
    """Is ``accumulate(tx, 1)`` with no accumulator: a weight of zero skips the step."""

    def unless_empty(
        updates: optax.Updates, state: optax.OptState, params: Any, weight: jax.Array, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        traced = TracedUpdate.of(functools.partial(tx.update, **extra), updates, state, params)
        plan = find(traced, skipping.suits_kernels(traced, often=False))
        return skipping.unless(weight == 0, plan, state)

    skippable = wrapping.transformation("weighted step", tx.init, unless_empty)

    def update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        flush_of(extra)  # Every window ends here anyway.
        if (weight := weight_of(extra, weighted)) is None:
            return tx.update(updates, state, params, **extra)
        return skippable.update(updates, state, params, **extra | {"weight": weight})

    return optax.GradientTransformationExtraArgs(tx.init, update)
