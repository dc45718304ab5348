"""The updates of bitsandbytes' optimizers, with the options that are particular to each."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.scalars import RateAndDecay, clip_factor
from quantopt._fusion.gradients import sum_of_squares
from quantopt._trees import Mask
from quantopt.migrate.options import (
    Betas,
    Optimizer,
    Rate,
    adam_direction,
    rounding_of,
    storage_and_backend,
    torch_sgd,
)
from quantopt.optimizers.adam import adamw
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.ademamix import ademamix
from quantopt.optimizers.lion import lion
from quantopt.optimizers.naming import Builder
from quantopt.optimizers.rms import RmsOptions, adagrad_direction
from quantopt.optimizers.scaling import rate_and_decay, value_at
from quantopt.optimizers.sgd import momentum_direction
from quantopt.optimizers.stages import RoundingName, in_stages, plain_step, with_scaling
from quantopt.optimizers.trust import scale_by_norms


def _lion(
    lr: Rate = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: float = 0.0, **ours: Any
) -> Optimizer:
    return lion(lr, *betas, weight_decay=weight_decay, **ours)


def _adam(
    lr: Rate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    **ours: Any,
) -> Optimizer:
    return adamw(lr, *betas, eps, weight_decay=weight_decay, amsgrad=amsgrad, **ours)


def _rmsprop(
    lr: Rate = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    **ours: Any,
) -> Optimizer:
    checks.shares(alpha=alpha)
    kept = None if checks.is_zero(momentum) else momentum
    options = RmsOptions(alpha, eps, centered=centered, momentum=kept)
    scaling = rate_and_decay(lr, weight_decay, decay_mode="coupled")
    return options.build(scaling, *storage_and_backend(ours), rounding_of(ours))


def _adagrad(
    lr: Rate = 1e-2,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    mask: Mask = None,
    **ours: Any,
) -> Optimizer:
    checks.rates(lr=lr)
    checks.non_negative(lr_decay=lr_decay, eps=eps)

    def rate(count: Any) -> Any:
        return value_at(lr, count) / (1 + lr_decay * count.astype(jnp.float32))

    direction = adagrad_direction(initial_accumulator_value, 0.0, eps, *storage_and_backend(ours))
    scaling = rate_and_decay(rate, weight_decay, mask, decay_mode="coupled")
    return with_scaling(direction, scaling, rounding_of(ours))


def _limited(
    direction: FusedOptimizer,
    max_unorm: float,
    scaling: RateAndDecay,
    name: str,
    rounding: RoundingName,
) -> Optimizer:
    """Cuts each leaf's direction to ``max_unorm`` times its weights' norm, if neither is zero."""
    checks.non_negative(max_unorm=max_unorm)

    def factor(param: jax.Array, update: jax.Array) -> jax.Array:
        limit, square = max_unorm * jnp.sqrt(sum_of_squares(param)), sum_of_squares(update)
        return jnp.where((limit > 0) & ~jnp.isnan(square), clip_factor(square, limit), 1.0)

    step = plain_step(scaling, direction.storage, direction.backend)
    return in_stages(direction, scale_by_norms(name, factor), step, rounding=rounding)


def _lamb(
    lr: Rate = 1e-3,
    bias_correction: bool = True,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    adam_w_mode: bool = True,
    max_unorm: float = 1.0,
    **ours: Any,
) -> Optimizer:
    corrections = dict.fromkeys(["bias_correction_mu", "bias_correction_nu"], bias_correction)
    options = AdamOptions(*betas, eps, amsgrad=amsgrad, **corrections)  # type: ignore[arg-type]
    coupled = rate_and_decay(-1.0, 0.0 if adam_w_mode else weight_decay, decay_mode="coupled")
    direction = dataclasses.replace(adam_direction(options, ours), scaling=coupled)
    scaling = rate_and_decay(lr, weight_decay if adam_w_mode else 0.0)
    return _limited(direction, max_unorm, scaling, "LAMB", rounding_of(ours))


def _lars(
    lr: Rate,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    max_unorm: float = 0.02,
    **ours: Any,
) -> Optimizer:
    checks.positive(momentum=momentum)
    direction = momentum_direction(momentum, nesterov, dampening, *storage_and_backend(ours))
    coupled = rate_and_decay(-1.0, weight_decay, decay_mode="coupled")
    direction = dataclasses.replace(direction, scaling=coupled)
    return _limited(direction, max_unorm, rate_and_decay(lr), "LARS", rounding_of(ours))


def _ademamix(
    lr: Rate = 1e-3,
    betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
    alpha: float = 5.0,
    t_alpha: int | None = None,
    t_beta3: int | None = None,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    **ours: Any,
) -> Optimizer:
    b1, b2, b3 = betas
    checks.steps(t_alpha=t_alpha or 0, t_beta3=t_beta3 or 0)
    checks.fractions(b3=b3)
    if t_beta3:
        checks.positive(b1=b1, b3=b3)

    def progress(count: Any, steps: Any) -> jax.Array:
        return jnp.minimum((count.astype(jnp.float32) + 1) / steps, 1.0)

    def slow_decay(count: Any) -> jax.Array:
        """The average's half-life grows evenly, from that of ``b1`` to that of ``b3``."""
        done = progress(count, t_beta3)
        return jnp.minimum(jnp.exp(1 / ((1 - done) / math.log(b1) + done / math.log(b3))), b3)

    weight: Any = (lambda count: alpha * progress(count, t_alpha)) if t_alpha else alpha
    decay: Any = slow_decay if t_beta3 else b3
    return ademamix(lr, b1, b2, decay, weight, eps, weight_decay=weight_decay, **ours)


PAGED: dict[str, Builder] = {
    "Lion": _lion,
    "Adam": _adam,
    "AdamW": functools.partial(_adam, weight_decay=0.01),
    "AdEMAMix": _ademamix,
}
"""The optimizers that bitsandbytes can page."""

UNPAGED: dict[str, Builder] = {
    "SGD": torch_sgd,
    "RMSprop": _rmsprop,
    "Adagrad": _adagrad,
    "LAMB": _lamb,
    "LARS": _lars,
}
