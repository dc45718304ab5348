"""Gradient clipping, leaf by leaf."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._engine.trees import Flat, as_float_array

HISTORY = 100


class PercentileState(NamedTuple):
    """State of :func:`clip_by_percentile`.

    Attributes:
        steps: Steps made so far.
        history: For each leaf, in flattened order, a ring of squared gradient norms.
    """

    steps: jax.Array
    history: jax.Array


def _squared_norm(grad: jax.Array, scale: Any) -> jax.Array:
    return jnp.sum(jnp.square(grad.astype(jnp.float32) * scale))


def norm_factor(grad: jax.Array, scale: Any, max_norm: Any) -> jax.Array:
    """Returns what brings the norm of ``grad * scale`` down to ``max_norm``, if that is positive.

    A norm that is not finite gives 1, so that one bad value does not spread over its leaf.
    """
    norm = jnp.sqrt(_squared_norm(grad, scale))
    limit = jnp.asarray(max_norm, jnp.float32)
    return jnp.where((limit > 0) & jnp.isfinite(norm), jnp.minimum(limit / (norm + 1e-6), 1), 1.0)


def clip_by_percentile(percentile: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf's gradient to a percentile of its own last 100 norms, as bitsandbytes did.

    The history holds norms before clipping, this step's included, and starts filled with the
    first. So 5 rescales about 94% of steps, and 95 only outliers. Nothing is clipped while that
    percentile is zero, and a norm that is not finite is neither recorded nor clipped. With a
    ``loss_scale`` argument, the norms are those of the unscaled gradients.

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
        grads = [
            None if leaf is None else as_float_array(path, leaf, "gradient")
            for path, leaf in zip(flat.paths, flat.leaves, strict=True)
        ]
        scale = 1.0 / checks.loss_scale(extra.get("loss_scale"))
        squares = jnp.array(
            [jnp.inf if g is None else _squared_norm(g, scale) for g in grads], jnp.float32
        )
        finite = jnp.isfinite(squares)
        steps = optax.safe_increment(state.steps)
        slots = (steps == 1) | (jnp.arange(HISTORY, dtype=jnp.int32) == steps % HISTORY)
        history = jnp.where(finite[:, None] & slots[None], squares[:, None], state.history)
        index = jnp.minimum(jnp.asarray(percentile).astype(jnp.int32), HISTORY - 1)
        limits = jnp.sort(history)[:, index]
        clips = finite & (limits > 0) & (squares > limits)
        factors = jnp.sqrt(jnp.where(clips, limits, 1.0) / jnp.where(clips, squares, 1.0))
        clipped = [None if g is None else _scaled(g, factors[i]) for i, g in enumerate(grads)]
        return flat.rebuild(clipped), PercentileState(steps, history)

    return optax.GradientTransformationExtraArgs(init, update)


def _scaled(grad: jax.Array, factor: jax.Array) -> jax.Array:
    wide = jnp.float64 if grad.dtype == jnp.float64 else jnp.float32
    return (grad.astype(wide) * factor.astype(wide)).astype(grad.dtype)
