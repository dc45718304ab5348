"""Skips steps whose gradients are not finite, without copying the state."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine import checks, notes, recording
from quantopt._engine.skipping import Skip
from quantopt._engine.totals import all_finite


def apply_if_finite(
    inner: optax.GradientTransformation, max_consecutive_errors: int
) -> optax.GradientTransformationExtraArgs:
    """``optax.apply_if_finite``, with its state and results, for a step that stays in place.

    If a gradient holds NaN or an infinity, the updates are zero and the inner state is unchanged.
    Optax puts the step in a branch, which hides it from :func:`in_place`. Here quantopt's kernels
    are told to skip it, and other transformations run and have their results thrown away.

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
    inner = optax.with_extra_args_support(inner)

    def update(
        updates: optax.Updates, state: optax.ApplyIfFiniteState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.ApplyIfFiniteState]:
        finite = _is_finite(updates)
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(
            finite, state.total_notfinite, optax.safe_increment(state.total_notfinite)
        )
        skip = Skip(~finite & (in_a_row <= max_consecutive_errors))
        with skip.requested():
            updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        return unless_skipped(skip, updates), optax.ApplyIfFiniteState(
            notfinite_count=in_a_row,
            last_finite=finite,
            total_notfinite=total,
            inner_state=skip.select(state.inner_state, inner_state),
        )

    init = optax.apply_if_finite(inner, max_consecutive_errors).init
    return optax.GradientTransformationExtraArgs(init, update)


def _is_finite(grads: optax.Updates) -> jax.Array:
    parts = [notes.as_scaled(grad) for grad in jax.tree.leaves(grads)]
    distinct = {id(array): jnp.asarray(array) for array in jax.tree.leaves(parts)}
    return all_finite(list(distinct.values()))


def unless_skipped(skip: Skip, updates: optax.Updates) -> optax.Updates:
    """Returns zeros for a skipped step. A kernel that honours ``skip`` can still step in place."""

    def select(update: jax.Array) -> jax.Array:
        result = jnp.where(skip.when, jnp.zeros_like(update), update)
        if (origin := recording.origin_of(update)) and skip in origin.call.skips:
            recording.pass_on(result, origin)
        return result

    return jax.tree.map(select, updates)
