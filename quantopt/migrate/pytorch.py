"""The optimizers of ``torch.optim``, with their option names, defaults and results."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from quantopt._engine import checks
from quantopt._trees import Mask
from quantopt.migrate.bitsandbytes_rules import UNPAGED
from quantopt.migrate.options import (
    Betas,
    Optimizer,
    Rate,
    offer,
    our_options,
    rounding_of,
    storage_and_backend,
    torch_sgd,
)
from quantopt.optimizers.adam import adamw
from quantopt.optimizers.naming import Builder
from quantopt.optimizers.rms import RmsOptions
from quantopt.optimizers.scaling import rate_and_decay
from quantopt.optimizers.sgd import momentum_direction
from quantopt.optimizers.stages import in_stages


def _adam(
    lr: Rate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
    **ours: Any,
) -> Optimizer:
    is_coupled = not (decoupled_weight_decay or checks.is_zero(weight_decay))
    ours |= {"decay_mode": "coupled"} if is_coupled else {}
    return adamw(lr, *betas, eps, weight_decay=weight_decay, amsgrad=amsgrad, **ours)


def rmsprop(
    lr: Rate = 1e-2,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    mask: Mask = None,
    **ours: Any,
) -> Optimizer:
    """Its momentum comes before the rate, unlike Optax's."""
    checks.shares(alpha=alpha)
    checks.decays(momentum=momentum)
    options, stored = RmsOptions(alpha, eps, centered=centered), storage_and_backend(ours)
    if checks.is_zero(momentum):
        scaling = rate_and_decay(lr, weight_decay, mask, "coupled")
        return options.build(scaling, *stored, rounding_of(ours))
    scaling = rate_and_decay(-1.0, weight_decay, mask, "coupled")
    trace = momentum_direction(momentum, False, 0.0, *stored)
    step = dataclasses.replace(trace, scaling=rate_and_decay(lr))
    return in_stages(options.build(scaling, *stored, "nearest"), step, rounding=rounding_of(ours))


def _build(
    rule: Builder,
    /,
    maximize: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    **options: Any,
) -> Optimizer:
    """The last four flags choose among PyTorch's implementations, which all give one result."""
    if maximize:
        raise ValueError("maximize=True is not supported. Negate the loss, and leave it out.")
    return rule(**options)


_RULES: dict[str, Builder] = {
    "Adam": _adam,
    "AdamW": functools.partial(_adam, weight_decay=0.01, decoupled_weight_decay=True),
    "SGD": functools.partial(torch_sgd, lr=1e-3),
    "RMSprop": rmsprop,
    "Adagrad": UNPAGED["Adagrad"],
}
BUILDERS = {
    name: offer(
        functools.partial(_build, rule),
        rule,
        _build,
        our_options,
        hide=["mask", "decoupled_weight_decay"] if name == "AdamW" else ["mask"],
    )
    for name, rule in _RULES.items()
}
