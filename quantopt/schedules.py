"""Warmup schedules from PyTorch recipes, as ``optax.Schedule`` functions.

Each takes Optax's count, which starts at 0, and computes its source's formula at step
``t = count + 1``, so the first rate is not zero. Past ``total_steps`` each holds its last value.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from quantopt._engine import checks

__all__ = ["noam", "ramp", "ramp_cosine", "warmup_constant", "warmup_cosine", "warmup_linear"]


def _float(x: Any) -> jax.Array:
    # A Python integer such as 10**10 would overflow int32 on the way.
    return jnp.asarray(float(x) if isinstance(x, int) else x, jnp.float32)


def _half_cosine(x: jax.Array) -> jax.Array:
    return 0.5 * (1 + jnp.cos(jnp.pi * x))


def _by_fraction(
    learning_rate: ArrayLike,
    warmup_fraction: ArrayLike,
    total_steps: ArrayLike,
    shape: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
) -> optax.Schedule:
    """``shape`` takes the shares of training and of warmup done, and whether warmup is on."""
    checks.non_negative(learning_rate=learning_rate)
    checks.share_of_training(warmup_fraction=warmup_fraction)
    checks.positive(total_steps=total_steps)
    checks.steps(total_steps=total_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        x, w = jnp.minimum((_float(count) + 1) / _float(total_steps), 1), _float(warmup_fraction)
        # The cosine jumps where warmup ends, so rounding must not move that step.
        warming = x <= w * (1 + 3e-7)
        return _float(learning_rate) * shape(x, x / jnp.where(warming, w, 1.0), warming)

    return schedule


def warmup_constant(
    learning_rate: ArrayLike, warmup_fraction: ArrayLike, total_steps: ArrayLike
) -> optax.Schedule:
    """OpenAI's: ``x / w`` while ``x = t / total_steps`` is at most ``w``, then 1.

    Args:
        learning_rate: Multiplies the whole schedule.
        warmup_fraction: ``w``, the share of ``total_steps`` spent warming up. 0 means none.
        total_steps: Length of training.

    Examples:
        >>> schedule = quantopt.schedules.warmup_constant(1.0, 0.25, 16)
        >>> [float(schedule(count)) for count in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    return _by_fraction(
        learning_rate, warmup_fraction, total_steps, lambda x, up, on: jnp.where(on, up, 1.0)
    )


def warmup_linear(
    learning_rate: ArrayLike, warmup_fraction: ArrayLike, total_steps: ArrayLike
) -> optax.Schedule:
    """OpenAI's: :func:`warmup_constant` times ``1 - x``, so it peaks below ``learning_rate``."""
    return _by_fraction(
        learning_rate,
        warmup_fraction,
        total_steps,
        lambda x, up, on: jnp.where(on, up, 1.0) * (1 - x),
    )


def warmup_cosine(
    learning_rate: ArrayLike, warmup_fraction: ArrayLike, total_steps: ArrayLike
) -> optax.Schedule:
    """OpenAI's: warms up as :func:`warmup_constant`, then drops onto ``(1 + cos(pi * x)) / 2``."""
    return _by_fraction(
        learning_rate,
        warmup_fraction,
        total_steps,
        lambda x, up, on: jnp.where(on, up, _half_cosine(x)),
    )


def ramp(learning_rate: ArrayLike, warmup_steps: ArrayLike) -> optax.Schedule:
    """labml's: ``1e-8 + learning_rate * t / warmup_steps`` below ``warmup_steps``, then constant.

    Args:
        learning_rate: The rate after warmup.
        warmup_steps: Length of the warmup. 0 means none.
    """
    checks.non_negative(learning_rate=learning_rate)
    checks.steps(warmup_steps=warmup_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        t, rate, steps = _float(count) + 1, _float(learning_rate), _float(warmup_steps)
        return jnp.where(t < steps, 1e-8 + rate * t / jnp.maximum(steps, 1), rate)

    return schedule


def ramp_cosine(
    learning_rate: ArrayLike, warmup_steps: ArrayLike, total_steps: ArrayLike
) -> optax.Schedule:
    """labml's: :func:`ramp`, then half a cosine to ``total_steps``, cut off at a tenth."""
    checks.positive(total_steps=total_steps)
    checks.steps(total_steps=total_steps)
    warm = ramp(learning_rate, warmup_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        steps = _float(warmup_steps)
        x = (_float(count) + 1 - steps) / jnp.maximum(_float(total_steps) - steps, 1)
        return warm(count) * jnp.maximum(_half_cosine(jnp.clip(x, 0, 1)), 0.1)

    return schedule


def noam(learning_rate: ArrayLike, warmup_steps: ArrayLike, d_model: ArrayLike) -> optax.Schedule:
    """The Transformer's: ``learning_rate * d_model**-0.5 * min(t**-0.5, t * warmup_steps**-1.5)``.

    Args:
        learning_rate: Multiplies the whole schedule.
        warmup_steps: The step at which the rate peaks. 0 means no warmup.
        d_model: The model's width.
    """
    checks.non_negative(learning_rate=learning_rate)
    checks.steps(warmup_steps=warmup_steps)
    checks.positive(d_model=d_model)

    def schedule(count: ArrayLike) -> jax.Array:
        t = _float(count) + 1
        peak = jnp.maximum(t, _float(warmup_steps))
        return _float(learning_rate) * (t / peak) / jnp.sqrt(peak * _float(d_model))

    return schedule
