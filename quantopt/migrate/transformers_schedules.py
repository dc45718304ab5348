"""The schedules that the Trainer's ``lr_scheduler_type`` names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from quantopt._engine import checks
from quantopt.migrate.hints import suggest
from quantopt.migrate.options import Rate, offer
from quantopt.migrate.parsing import call


class _Run(NamedTuple):
    """The peak rate, and the steps of the warmup and of the whole run."""

    rate: float
    warmup: int
    length: int

    @property
    def rest(self) -> int:
        return max(self.length - self.warmup, 1)

    def after_warmup(self, later: optax.Schedule, start: optax.Schedule | None = None) -> Rate:
        """Puts a warmup, by default a line from zero, before a schedule."""
        if not self.warmup:
            return later
        start = start or optax.linear_schedule(0.0, self.rate, self.warmup)
        return optax.join_schedules([start, later], [self.warmup])


def _wave(rate: float, steps: int, cycles: float, floor: float = 0.0) -> optax.Schedule:
    """A cosine from ``rate`` down to the share ``floor`` of it. It stays where ``steps`` end."""
    checks.non_negative(num_cycles=cycles)

    def at(count: Any) -> Any:
        angle = 2 * cycles * jnp.pi * jnp.minimum(count, steps) / steps
        return rate * (floor + (1 - floor) * 0.5 * (1 + jnp.cos(angle)))

    return at


def _floor(rate: float, min_lr: float | None, min_lr_rate: float | None) -> float:
    if min_lr is not None and min_lr_rate is None:
        checks.non_negative(min_lr=min_lr)
        checks.positive(learning_rate=rate)
        return min_lr / rate
    if min_lr_rate is not None and min_lr is None:
        checks.shares(min_lr_rate=min_lr_rate)
        return min_lr_rate
    raise ValueError(
        "This lr_scheduler_type needs just one of min_lr and min_lr_rate in lr_scheduler_kwargs, "
        f"got {min_lr} and {min_lr_rate}."
    )


def _linear(run: _Run, /) -> Rate:
    return run.after_warmup(optax.linear_schedule(run.rate, 0.0, run.rest))


def _cosine(run: _Run, /, num_cycles: float = 0.5) -> Rate:
    return run.after_warmup(_wave(run.rate, run.rest, num_cycles))


def _cosine_with_min_lr(
    run: _Run,
    /,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
) -> Rate:
    floor = _floor(run.rate, min_lr, min_lr_rate)
    return run.after_warmup(_wave(run.rate, run.rest, num_cycles, floor))


def _cosine_warmup_with_min_lr(
    run: _Run,
    /,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
) -> Rate:
    """It is one step ahead of ``cosine_with_min_lr``, so that its first rate is not zero."""
    wave = _wave(run.rate, run.rest, num_cycles, _floor(run.rate, min_lr, min_lr_rate))
    first = 1 / max(run.warmup, 1) if warmup_lr_rate is None else warmup_lr_rate
    checks.shares(warmup_lr_rate=first)
    start = optax.linear_schedule(first * run.rate, run.rate, max(run.warmup - 1, 1))
    return run.after_warmup(lambda count: wave(count + 1), start)


def _cosine_with_restarts(run: _Run, /, num_cycles: int = 1) -> Rate:
    checks.positive(num_cycles=num_cycles)
    checks.whole(num_cycles=num_cycles)
    cycle, steps = _wave(run.rate, run.rest, 0.5), run.rest
    return run.after_warmup(
        lambda count: jnp.where(count < steps, cycle(count * int(num_cycles) % steps), 0.0)
    )


def _polynomial(run: _Run, /, lr_end: float = 1e-7, power: float = 1.0) -> Rate:
    checks.non_negative(lr_end=lr_end, power=power)
    if lr_end >= run.rate:
        raise ValueError(f"lr_end must be below learning_rate={run.rate}, got {lr_end}.")
    return run.after_warmup(optax.polynomial_schedule(run.rate, lr_end, power, run.rest))


def _warmup_stable_decay(
    run: _Run,
    /,
    num_decay_steps: int,
    num_stable_steps: int | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0.0,
    num_cycles: float = 0.5,
) -> Rate:
    rises = {
        "linear": lambda done: done,
        "cosine": lambda done: (1 - jnp.cos(jnp.pi * done)) / 2,
        "1-sqrt": lambda done: 1 - jnp.sqrt(1 - done),
    }
    falls = {
        "linear": lambda done: 1 - done,
        "cosine": _wave(1.0, 1, num_cycles),
        "1-sqrt": lambda done: 1 - jnp.sqrt(done),
    }
    for key, value in ("warmup_type", warmup_type), ("decay_type", decay_type):
        if value not in rises:
            raise ValueError(f"{key} must be one of {list(rises)}, got {value!r}.")
    checks.steps(num_decay_steps=num_decay_steps, num_stable_steps=num_stable_steps or 0)
    checks.shares(min_lr_ratio=min_lr_ratio)
    end = (
        run.length if num_stable_steps is None else run.warmup + num_stable_steps + num_decay_steps
    )

    def at(count: Any) -> Any:
        rise = rises[warmup_type](jnp.minimum(count / max(run.warmup, 1), 1))
        fall = falls[decay_type](jnp.clip(1 - (end - count) / max(num_decay_steps, 1), 0, 1))
        share = jnp.where(count < run.warmup, rise, jnp.where(count < end, fall, 0))
        return run.rate * (min_lr_ratio + (1 - min_lr_ratio) * share)

    return at


def _constant(run: _Run, /) -> Rate:
    return run.rate


def _constant_with_warmup(run: _Run, /) -> Rate:
    return run.after_warmup(optax.constant_schedule(run.rate))


def _inverse_sqrt(run: _Run, /, timescale: float | None = None) -> Rate:
    scale = (run.warmup or 10_000) if timescale is None else timescale
    checks.positive(timescale=scale)
    return run.after_warmup(lambda count: run.rate / jnp.sqrt(1 + count / scale))


ENDLESS: dict[str, Callable[..., Rate]] = {
    "constant": _constant,
    "constant_with_warmup": _constant_with_warmup,
    "inverse_sqrt": _inverse_sqrt,
}
"""The schedules that do not depend on the length of the run."""

_SHAPES: dict[str, Callable[..., Rate]] = {
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "cosine_with_restarts": _cosine_with_restarts,
    "polynomial": _polynomial,
    "warmup_stable_decay": _warmup_stable_decay,
    **ENDLESS,
}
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
    warmup, ratio = warmup_of(warmup_steps, warmup_ratio)
    asked = f"warmup_ratio={warmup_ratio}" if warmup_ratio else f"warmup_steps={warmup_steps:g}"
    if lr_scheduler_type == "constant" and (warmup or ratio):
        raise ValueError(
            f"The Trainer ignores {asked} with {kind}. Remove it for the same run, or choose "
            "'constant_with_warmup'."
        )
    if not callable(learning_rate):
        checks.non_negative(learning_rate=learning_rate)
    elif lr_scheduler_type != "constant":
        raise ValueError(
            f"learning_rate is a schedule, and so is {kind}. Give a number, or {_OWN}."
        )
    if lr_scheduler_type not in ENDLESS or ratio:
        check_length(max_steps, asked if lr_scheduler_type in ENDLESS else kind)
    elif max_steps != -1:
        raise ValueError(
            f"max_steps={max_steps} would have no effect with {kind}. Remove it, and end your "
            "loop there."
        )
    run = _Run(learning_rate, warmup or math.ceil(max_steps * ratio), max_steps)  # type: ignore[arg-type]
    shape = _SHAPES[lr_scheduler_type]
    build = offer(functools.partial(shape, run), shape)
    return call(f"In lr_scheduler_kwargs, {kind}", build, lr_scheduler_kwargs or {})


def warmup_of(warmup_steps: float, warmup_ratio: float | None) -> tuple[int, float]:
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


def check_length(max_steps: int, needed_by: str) -> None:
    """Raises, with the formula from epochs, if the length of the run has not been given."""
    if max_steps < 1:
        raise ValueError(
            f"{needed_by} needs max_steps, the number of optimizer steps in the run, got "
            f"{max_steps}. From epochs, that is ceil(num_train_epochs * ceil(batches in an epoch / "
            "gradient_accumulation_steps))."
        )
