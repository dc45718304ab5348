"""labml's optimizers, with its option names, defaults and results."""

from __future__ import annotations

import functools
from typing import Any

from quantopt import schedules
from quantopt._engine import checks
from quantopt.migrate.options import (
    Betas,
    Optimizer,
    Rate,
    adam_direction,
    agree,
    offer,
    our_options,
    rounding_of,
    torch_sgd,
)
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.naming import Builder
from quantopt.optimizers.scaling import rate_and_decay
from quantopt.optimizers.stages import with_scaling

_READS = {
    "Adam": set(),
    "AdamW": {"warmup", "scheduled_decay"},
    "AdamWarmupCosineDecay": {"warmup", "total_steps", "scheduled_decay"},
    "Noam": {"warmup", "d_model", "scheduled_decay"},
    "RAdam": {"degenerate_to_sgd"},
    "AdaBelief": {"degenerate_to_sgd", "rectify"},
}


def _sgd(
    learning_rate: float = 0.01, momentum: float = 0.5, weight_decay: float = 0.0, **ours: Any
) -> Optimizer:
    return torch_sgd(learning_rate, momentum, weight_decay=weight_decay, **ours)


def _adam(
    name: str,
    /,
    learning_rate: float = 0.01,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decouple: bool = True,
    weight_decay_absolute: bool = False,
    optimized_adam_update: bool = True,
    amsgrad: bool = False,
    warmup: int = 2000,
    total_steps: int = 10**10,
    degenerate_to_sgd: bool = True,
    rectify: bool = True,
    d_model: int | None = None,
    scheduled_decay: bool = False,
    **ours: Any,
) -> Optimizer:
    checks.non_negative(learning_rate=learning_rate, weight_decay=weight_decay, warmup=warmup)
    checks.whole(warmup=warmup, total_steps=total_steps, d_model=d_model or 0)
    rate: Rate = learning_rate
    if name == "AdamW":
        rate = schedules.ramp(learning_rate, warmup)
    elif name == "AdamWarmupCosineDecay":
        rate = schedules.ramp_cosine(learning_rate, warmup, total_steps)
    elif name == "Noam":
        if d_model is None:
            raise ValueError("labml.Noam needs d_model, the model's width.")
        rate = schedules.noam(learning_rate, warmup, d_model)

    mode = agree(
        {
            "weight_decouple=False": None if weight_decouple else "coupled",
            "weight_decay_absolute=True": "absolute" if weight_decay_absolute else None,
            "scheduled_decay=True": "decoupled" if scheduled_decay else None,
        }
    )
    if mode is None:  # labml scales its decay by the base rate, whatever the schedule does.
        mode, weight_decay = "absolute", learning_rate * weight_decay
    options = AdamOptions(
        *betas,
        eps,
        eps_root=eps if name == "AdaBelief" else 0.0,
        eps_root_mode="raw",
        fold_eps=optimized_adam_update,
        belief=name == "AdaBelief",
        amsgrad=amsgrad,
        rectify=name in ("RAdam", "AdaBelief") and rectify,
        degenerate_to_sgd=degenerate_to_sgd,
        precise=True,
    )
    return with_scaling(
        adam_direction(options, ours),
        rate_and_decay(rate, weight_decay, None, mode),
        rounding_of(ours),
    )


def _builders() -> dict[str, Builder]:
    optional = set().union(*_READS.values())
    return {"SGD": offer(_sgd, _sgd, our_options)} | {
        name: offer(functools.partial(_adam, name), _adam, our_options, hide=optional - reads)
        for name, reads in _READS.items()
    }


BUILDERS = _builders()
