"""Gradient clipping that a kernel applies as it reads."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from quantopt._engine import checks, wrapping
from quantopt._engine.scalars import clip_factor
from quantopt._fusion.gradients import scale, sum_of_squares
from quantopt._trees import Flat, as_float_array
from quantopt.ops.ordering import in_a_branch

HISTORY = 100


class PercentileState(NamedTuple):
    """State of :func:`clip_by_percentile`.

    Attributes:
        steps: Steps made so far.
        history: For each leaf, in flattened order, a ring of squared gradient norms.
    """

    steps: jax.Array
    history: jax.Array


def _gradients(flat: Flat) -> list[jax.Array | None]:
    pairs = zip(flat.paths, flat.leaves, strict=True)
    return [None if g is None else as_float_array(path, g, "gradient") for path, g in pairs]


def clip_by_global_norm(max_norm: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """``optax.clip_by_global_norm``, without writing the clipped gradients to memory.

    A quantopt optimizer that comes next reads the original gradients, and multiplies them as it
    goes. Any other transformation gets the clipped gradients. The norm is summed in float32.

    Args:
        max_norm: The largest norm that all the gradients together may have.

    Examples:
        >>> tx = quantopt.clip_by_global_norm(2.5)
        >>> grads = jnp.array([3.0, 4.0])
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [1.5, 2.0]
    """
    if checks.known("max_norm", max_norm) != math.inf:
        checks.non_negative(max_norm=max_norm)

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.EmptyState]:
        flat = Flat.of(updates)
        grads = _gradients(flat)
        square = sum((sum_of_squares(g) for g in grads if g is not None), jnp.float32(0))
        factor = clip_factor(square, jnp.asarray(max_norm, jnp.float32))
        return flat.rebuild([None if g is None else scale(g, factor) for g in grads]), state

    return wrapping.transformation("clip_by_global_norm", optax.init_empty_state, update)


def clip_by_percentile(percentile: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf's gradient to a percentile of its own last 100 norms, as bitsandbytes did.

    The history holds norms before clipping, this step's included, and starts filled with the
    first. So 5 rescales about 94% of steps, and 95 only outliers. Nothing is clipped while that
    percentile is zero, and a norm that is not finite is neither recorded nor clipped.

    Args:
        percentile: A whole number from 0 to 100: an index into the sorted history. 100 never clips.

    Examples:
        >>> tx = quantopt.clip_by_percentile(95)
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> tx.update(jnp.array([0.0, 40.0]), state)[0].tolist()
        [0.0, 5.0]
    """
    number = checks.known("percentile", percentile)
    if number is not None and number not in range(HISTORY + 1):
        raise ValueError(f"percentile must be a whole number from 0 to 100, got {number}.")

    def init(params: optax.Params) -> PercentileState:
        history = jnp.zeros((len(Flat.of(params).leaves), HISTORY), jnp.float32)
        return PercentileState(jnp.zeros((), jnp.int32), history)

    def update(
        updates: optax.Updates, state: PercentileState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, PercentileState]:
        flat = Flat.of(updates)
        if len(flat.leaves) != len(state.history):
            raise ValueError(
                f"The gradients have {len(flat.leaves)} leaves, but the clipping state is for "
                f"{len(state.history)}. Call init with the parameters that they belong to."
            )
        grads = _gradients(flat)
        squares = jnp.array(
            [jnp.inf if g is None else sum_of_squares(g) for g in grads], jnp.float32
        )
        finite = jnp.isfinite(squares)
        steps = optax.safe_increment(state.steps)
        slots = (steps == 1) | (jnp.arange(HISTORY, dtype=jnp.int32) == steps % HISTORY)
        history = jnp.where(finite[:, None] & slots[None], squares[:, None], state.history)
        index = jnp.minimum(jnp.asarray(percentile).astype(jnp.int32), HISTORY - 1)
        limits = jnp.sort(history)[:, index]
        clips = finite & (limits > 0)
        factors = clip_factor(
            jnp.where(clips, squares, 1.0), jnp.sqrt(jnp.where(clips, limits, 1.0))
        )
        indices = list(np.arange(len(grads), dtype=np.int32))
        if isinstance(steps, jax.core.Tracer):
            # With constant indices, XLA would compile a kernel for each leaf to pick its factor.
            indices = in_a_branch(functools.partial(list, indices), steps)
        clipped = [
            None if g is None else scale(g, lax.dynamic_index_in_dim(factors, i, keepdims=False))
            for g, i in zip(grads, indices, strict=True)
        ]
        return flat.rebuild(clipped), PercentileState(steps, history)

    return wrapping.transformation("clip_by_percentile", init, update)
