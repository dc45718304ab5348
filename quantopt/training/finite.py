"""Skips steps whose gradients are not finite, without copying the state."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine import checks, wrapping
from quantopt._fusion import skipping
from quantopt._fusion.gradients import all_finite
from quantopt._fusion.plan import find
from quantopt._fusion.traced import TracedUpdate
from quantopt._trees import outermost
from quantopt.training import micro_batch
from quantopt.training.accumulation import AnyAccumulateState


def _zero_if(refused: jax.Array, grads: optax.Updates, state: optax.OptState) -> optax.Updates:
    """An accumulator ignores a refused gradient, but any floats kept beside it need zeros."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, AnyAccumulateState))
    if any(jnp.issubdtype(getattr(node, "dtype", bool), jnp.floating) for node in nodes):
        return jax.tree.map(lambda grad: jnp.where(refused, jnp.zeros_like(grad), grad), grads)
    return grads


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """``optax.apply_if_finite``, with its state and results, for a step that stays in place.

    If a gradient holds NaN or an infinity, the updates are zero and the inner state is unchanged.
    Optax puts the step in a branch, from which no weight is stepped in place. Here quantopt's
    kernels are told to skip it, and other transformations run and have their results thrown away.

    Around :func:`accumulate`, a gradient of ``weight`` zero is never an error, and ``flush`` ends
    the window even if its own gradient is refused.

    Args:
        inner: Any transformation.
        max_consecutive_errors: After this many skipped steps in a row, the next one is made anyway.

    Examples:
        >>> tx = quantopt.apply_if_finite(quantopt.lion8bit(0.5), max_consecutive_errors=3)
        >>> params = jnp.ones(8192)
        >>> grads = params.at[7].set(jnp.nan)
        >>> params, state = quantopt.apply_gradients(tx, grads, tx.init(params), params)
        >>> params[:2].tolist(), int(state.total_notfinite)
        ([1.0, 1.0], 1)
    """
    checks.transformation("inner", inner)
    checks.non_negative(max_consecutive_errors=max_consecutive_errors)
    inner = wrapping.with_extra_args(inner)

    def update(
        updates: optax.Updates, state: optax.ApplyIfFiniteState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.ApplyIfFiniteState]:
        finite, weight = all_finite(jax.tree.leaves(updates)), micro_batch.weight_of(extra)
        is_empty = False if weight is None else weight == 0
        good = finite | is_empty
        in_a_row = jnp.where(good, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(good, state.total_notfinite, optax.safe_increment(state.total_notfinite))
        skip = ~finite & (in_a_row <= max_consecutive_errors)
        describes_batch = weight is not None or extra.get("flush") is not None
        if describes_batch and outermost(state.inner_state, AnyAccumulateState):
            updates = _zero_if(skip, updates, state.inner_state)
            extra[micro_batch.REFUSED] = skip | extra.get(micro_batch.REFUSED, False)
            skip &= ~(micro_batch.flush_of(extra) | is_empty)
        arguments = updates, state.inner_state, params
        traced = TracedUpdate.of(functools.partial(inner.update, **extra), *arguments)
        plan = find(traced, skipping.suits_kernels(traced, often=False))
        updates, new = skipping.unless(skip, plan, state)
        return updates, optax.ApplyIfFiniteState(in_a_row, good, total, new)

    init = optax.apply_if_finite(inner, max_consecutive_errors).init
    return wrapping.transformation("apply_if_finite", init, update)
