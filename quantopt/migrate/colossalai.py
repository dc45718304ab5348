"""ColossalAI's CPU Adam, with its option names, defaults and results."""

from __future__ import annotations

from typing import Any

from quantopt._engine import checks
from quantopt.migrate.options import (
    Betas,
    Optimizer,
    Rate,
    adam_direction,
    offer,
    our_options,
    rounding_of,
)
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.scaling import rate_and_decay
from quantopt.optimizers.stages import with_scaling


def _cpu_adam(
    lr: Rate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adamw_mode: bool = True,
    bias_correction: bool = True,
    loss_scale: float = -1.0,
    **ours: Any,
) -> Optimizer:
    scale = None if checks.known("loss_scale", loss_scale) == -1 else checks.loss_scale(loss_scale)
    options = AdamOptions(
        *betas,
        eps,
        bias_correction_mu=bias_correction,
        bias_correction_nu=bias_correction,
        precise=True,
    )
    scaling = rate_and_decay(lr, weight_decay, None, "decoupled" if adamw_mode else "coupled")
    return with_scaling(
        adam_direction(options, ours), scaling._replace(loss_scale=scale), rounding_of(ours)
    )


BUILDERS = {"CPUAdam": offer(_cpu_adam, _cpu_adam, our_options)}
