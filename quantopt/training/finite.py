"""Skips steps whose gradients are not finite, without copying the state."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine import checks, links
from quantopt._fusion import skipping
from quantopt._fusion.gradients import all_finite
from quantopt._fusion.plan import find
from quantopt._fusion.traced import TracedUpdate


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """``optax.apply_if_finite``, with its state and results, for a step that stays in place.

    If a gradient holds NaN or an infinity, the updates are zero and the inner state is unchanged.
    Optax puts the step in a branch, from which no weight is stepped in place. Here quantopt's
    kernels are told to skip it, and other transformations run and have their results thrown away.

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
    inner = links.with_extra_args(inner)

    def update(
        updates: optax.Updates, state: optax.ApplyIfFiniteState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.ApplyIfFiniteState]:
        finite = all_finite(jax.tree.leaves(updates))
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(
            finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        arguments = updates, state.inner_state, params
        traced = TracedUpdate.of(functools.partial(inner.update, **extra), *arguments)
        skip = ~finite & (in_a_row <= max_consecutive_errors)
        plan = find(traced, skipping.suits_kernels(traced, often=False))
        updates, new = skipping.unless(skip, plan, state)
        return updates, optax.ApplyIfFiniteState(in_a_row, finite, total, new)

    init = optax.apply_if_finite(inner, max_consecutive_errors).init
    return links.link("apply_if_finite", init, update)
