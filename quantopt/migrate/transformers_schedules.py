"""The schedules that the Trainer's ``lr_scheduler_type`` names. Their warmup starts at zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax

from quantopt._engine import checks
from quantopt.migrate.hints import suggest
from quantopt.migrate.options import Rate, offer
from quantopt.migrate.parsing import call


def _linear(rate: float, steps: int, /) -> optax.Schedule:
    return optax.linear_schedule(rate, 0.0, steps)


def _cosine(rate: float, steps: int, /) -> optax.Schedule:
    return optax.cosine_decay_schedule(rate, steps)


def _cosine_with_min_lr(
    rate: float, steps: int, /, min_lr: float | None = None, min_lr_rate: float | None = None
) -> optax.Schedule:
    if min_lr is not None and min_lr_rate is None:
        checks.non_negative(min_lr=min_lr)
        checks.positive(learning_rate=rate)
        return optax.cosine_decay_schedule(rate, steps, min_lr / rate)
    if min_lr_rate is not None and min_lr is None:
        checks.shares(min_lr_rate=min_lr_rate)
        return optax.cosine_decay_schedule(rate, steps, min_lr_rate)
    raise ValueError(
        "lr_scheduler_type='cosine_with_min_lr' needs just one of min_lr and min_lr_rate in "
        f"lr_scheduler_kwargs, got {min_lr} and {min_lr_rate}."
    )


def _cosine_with_restarts(rate: float, steps: int, /, num_cycles: int = 1) -> optax.Schedule:
    checks.positive(num_cycles=num_cycles)
    cycle = _cosine(rate, steps)
    return lambda count: jnp.where(count < steps, cycle(count * num_cycles % steps), 0.0)


def _polynomial(
    rate: float, steps: int, /, lr_end: float = 1e-7, power: float = 1.0
) -> optax.Schedule:
    checks.non_negative(lr_end=lr_end, power=power)
    if lr_end >= rate:
        raise ValueError(f"lr_end must be below learning_rate={rate}, got {lr_end}.")
    return optax.polynomial_schedule(rate, lr_end, power, steps)


def _constant(rate: float, warmup: int, /) -> optax.Schedule:
    return optax.constant_schedule(rate)


def _inverse_sqrt(rate: float, warmup: int, /, timescale: float | None = None) -> optax.Schedule:
    scale = (warmup or 10_000) if timescale is None else timescale
    checks.positive(timescale=scale)
    return lambda count: rate / jnp.sqrt(1 + count / scale)


# What follows the warmup. These take the steps that are left, and the endless ones the warmup's.
_ENDING: dict[str, Callable[..., optax.Schedule]] = {
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_with_restarts": _cosine_with_restarts,
    "polynomial": _polynomial,
}
_ENDLESS: dict[str, Callable[..., optax.Schedule]] = {
    "constant": _constant,
    "constant_with_warmup": _constant,
    "inverse_sqrt": _inverse_sqrt,
}
_SHAPES = _ENDING | _ENDLESS
_OWN = "pass an Optax schedule as learning_rate, with lr_scheduler_type='constant'"


def schedule(
    learning_rate: Rate = 5e-5,
    lr_scheduler_type: str = "linear",
    lr_scheduler_kwargs: Mapping[str, Any] | None = None,
    warmup_steps: float = 0,
    warmup_ratio: float | None = None,
    max_steps: int = -1,
) -> Rate:
    """Returns the rate that these TrainingArguments give. ``warmup_steps`` below 1 is a ratio."""
    kind = f"lr_scheduler_type={lr_scheduler_type!r}"
    if not isinstance(lr_scheduler_type, str) or lr_scheduler_type not in _SHAPES:
        raise ValueError(
            f"quantopt has no {kind}.{suggest(str(lr_scheduler_type), _SHAPES)} Choose one of "
            f"{list(_SHAPES)}, or {_OWN}."
        )
    warmup, ratio = _warmup(warmup_steps, warmup_ratio)
    asked = f"warmup_ratio={warmup_ratio}" if warmup_ratio else f"warmup_steps={warmup_steps:g}"
    if lr_scheduler_type == "constant" and (warmup or ratio):
        raise ValueError(
            f"The Trainer ignores {asked} with {kind}. Remove it for the same run, or choose "
            "'constant_with_warmup'."
        )
    if callable(learning_rate) and lr_scheduler_type != "constant":
        raise ValueError(
            f"learning_rate is a schedule, and so is {kind}. Give a number, or {_OWN}."
        )
    ends = lr_scheduler_type in _ENDING
    _check_length(max_steps, kind if ends else asked if ratio else None, kind)
    warmup = warmup or math.ceil(max_steps * ratio)

    shape, steps = _SHAPES[lr_scheduler_type], max(max_steps - warmup, 1) if ends else warmup
    build = offer(functools.partial(shape, learning_rate, steps), shape)
    if not callable(learning_rate):
        checks.non_negative(learning_rate=learning_rate)
    after = call(f"In lr_scheduler_kwargs, {kind}", build, lr_scheduler_kwargs or {})
    if lr_scheduler_type == "constant":
        return learning_rate
    if not warmup:
        return after
    return optax.join_schedules(
        [optax.linear_schedule(0.0, learning_rate, warmup), after], [warmup]
    )


def _warmup(warmup_steps: float, warmup_ratio: float | None) -> tuple[int, float]:
    """Returns the warmup in steps and as a share of training, of which one at least is zero."""
    checks.non_negative(warmup_steps=warmup_steps)
    checks.share_of_training(warmup_ratio=warmup_ratio or 0)
    if warmup_steps and warmup_ratio:
        raise ValueError(
            f"The Trainer ignores warmup_ratio={warmup_ratio} beside warmup_steps={warmup_steps:g}."
            " Keep one of them."
        )
    if warmup_steps < 1:
        return 0, warmup_ratio or warmup_steps
    checks.whole(warmup_steps=warmup_steps)
    return int(warmup_steps), 0.0


def _check_length(max_steps: int, needed_by: str | None, kind: str) -> None:
    if needed_by and max_steps < 1:
        raise ValueError(
            f"{needed_by} needs max_steps, the number of optimizer steps in the run, got "
            f"{max_steps}. From epochs, that is ceil(num_train_epochs * ceil(batches in an epoch / "
            "gradient_accumulation_steps))."
        )
    if not needed_by and max_steps != -1:
        raise ValueError(
            f"max_steps={max_steps} would have no effect with {kind}. Remove it, and end your "
            "loop there."
        )
