"""The updates that the Trainer's ``optim`` names. Keyword-only options are its ``optim_args``."""

from __future__ import annotations

from typing import Any, NamedTuple

from quantopt.migrate import pytorch
from quantopt.migrate.bitsandbytes_rules import PAGED, UNPAGED
from quantopt.migrate.options import Optimizer, Rate, torch_sgd


class Shared(NamedTuple):
    """What any rule is given. ``options`` are ``weight_decay``, ``mask`` and quantopt's own."""

    rate: Rate
    b1: float
    b2: float
    eps: float
    options: dict[str, Any]


def adamw(given: Shared, /) -> Optimizer:
    """PyTorch's, torchao's and bitsandbytes' are one rule."""
    return PAGED["AdamW"](given.rate, (given.b1, given.b2), given.eps, **given.options)


def lion(given: Shared, /) -> Optimizer:
    """It gets Adam's betas, so the second is 0.999 by default and not Lion's 0.99."""
    return PAGED["Lion"](given.rate, (given.b1, given.b2), **given.options)


def ademamix(
    given: Shared,
    /,
    *,
    beta1: float | None = None,
    beta2: float | None = None,
    beta3: float = 0.9999,
    alpha: float = 5.0,
    eps: float | None = None,
    t_alpha: int | None = None,
    t_beta3: int | None = None,
) -> Optimizer:
    """``optim_args`` may stand in for Adam's betas and epsilon."""
    b1 = _either("adam_beta1", given.b1, 0.9, beta1)
    b2 = _either("adam_beta2", given.b2, 0.999, beta2)
    eps = _either("adam_epsilon", given.eps, 1e-8, eps)
    build = PAGED["AdEMAMix"]
    return build(given.rate, (b1, b2, beta3), alpha, t_alpha, t_beta3, eps, **given.options)


def _either(name: str, value: float, default: float, from_args: float | None) -> float:
    if from_args is None:
        return value
    if value not in (default, from_args):
        raise ValueError(f"optim_args replaces {name}={value} with {from_args}. Keep one of them.")
    return from_args


def sgd(
    given: Shared, /, *, momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False
) -> Optimizer:
    """PyTorch's."""
    return torch_sgd(given.rate, momentum, dampening, nesterov=nesterov, **given.options)


def adagrad(given: Shared, /, *, lr_decay: float = 0.0, eps: float = 1e-10) -> Optimizer:
    """PyTorch's, which is also bitsandbytes'."""
    return UNPAGED["Adagrad"](given.rate, lr_decay, eps=eps, **given.options)


def rmsprop(
    given: Shared,
    /,
    *,
    alpha: float = 0.99,
    eps: float = 1e-8,
    momentum: float = 0.0,
    centered: bool = False,
) -> Optimizer:
    """PyTorch's."""
    return pytorch.rmsprop(
        given.rate, alpha, eps, momentum=momentum, centered=centered, **given.options
    )
