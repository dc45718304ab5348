"""The learning rate and weight decay, as the scalars that a kernel reads."""

from __future__ import annotations

import typing
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from quantopt._engine import checks
from quantopt._engine.scalars import RateAndDecay
from quantopt._trees import Mask
from quantopt.ops.operands import SharedScalars

DecayMode = Literal["decoupled", "coupled", "absolute", "after_step"]


def value_at(value: optax.ScalarOrSchedule, count: jax.Array) -> Any:
    """Returns a number, or a schedule's value, in a dtype that mixes with float32."""
    value = value(count) if callable(value) else value
    if isinstance(value, int | float):
        return value
    if np.ndim(value):
        raise ValueError(f"A schedule must return a scalar, got shape {np.shape(value)}.")
    return jnp.asarray(value, jnp.float32)


def bias_correction(beta: Any, steps: jax.Array) -> Any:
    """Returns the share of its true size that an average from zero has after this many steps."""
    return 1 - beta**steps


def rate_and_decay(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Mask = None,
    decay_mode: DecayMode = "decoupled",
) -> RateAndDecay:
    """Returns the scaling of an optimizer with a learning rate and weight decay.

    With rate ``a``, decay ``d`` and direction ``D``, the modes are:

    - ``"decoupled"``: ``p -= a * (D + d * p)``.
    - ``"coupled"``: ``d * p`` is added to the gradient.
    - ``"absolute"``: ``p -= a * D + d * p``.
    - ``"after_step"``: ``p = (1 - a * d) * (p - a * D)``.
    """
    if weight_decay is None:
        if mask is not None or decay_mode != "decoupled":
            option = "a mask" if mask is not None else f"decay_mode={decay_mode!r}"
            raise ValueError(f"Got {option}, but weight_decay is None. Set it, or drop {option}.")
        weight_decay = 0.0
    checks.rates(learning_rate=learning_rate, weight_decay=weight_decay)
    modes = list(typing.get_args(DecayMode))
    if decay_mode not in modes:
        raise ValueError(f"decay_mode must be one of {modes}, got {decay_mode!r}.")

    def scalars(count: jax.Array, decays: bool) -> SharedScalars:
        rate = value_at(learning_rate, count)
        decay = value_at(weight_decay, count) if decays else 0.0
        if decay_mode == "coupled":
            return SharedScalars(rate=rate, l2=decay)
        shrink = decay if decay_mode == "absolute" else rate * decay
        return SharedScalars(
            rate=rate * (1 - shrink) if decay_mode == "after_step" else rate, shrink=shrink
        )

    if checks.is_zero(weight_decay):
        return RateAndDecay(scalars)
    return RateAndDecay(scalars, "coupled" if decay_mode == "coupled" else "decoupled", mask)
