"""What torchtune's recipes put around an optimizer: a schedule, clipping and accumulation."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

from quantopt._engine import checks
from quantopt.migrate.options import Optimizer, Rate, offer
from quantopt.migrate.parsing import call, with_our_spelling
from quantopt.migrate.transformers import with_clipping_and_accumulation
from quantopt.migrate.transformers_schedules import schedule
from quantopt.optimizers.naming import Builder

_COSINE = "get_cosine_schedule_with_warmup"


def recipe(optimizer: Builder) -> Builder:
    """Returns a builder with the options of ``optimizer``, and those of a file beside them."""

    def build(
        lr_scheduler: Mapping[str, Any] | None = None,
        clip_grad_norm: float | None = None,
        gradient_accumulation_steps: int = 1,
        max_steps: int = -1,
        weighted: bool = False,
        **options: Any,
    ) -> Optimizer:
        if lr_scheduler:
            own = inspect.signature(optimizer).parameters
            key = "lr" if "lr" in own else "learning_rate"
            rate = options.get(key, own[key].default)
            options[key] = _scheduled(rate, with_our_spelling(lr_scheduler), max_steps)
        limit = 0 if clip_grad_norm in (None, math.inf) else clip_grad_norm  # 'inf' only logs.
        checks.non_negative(clip_grad_norm=limit)
        tx = optimizer(**options)
        return with_clipping_and_accumulation(tx, limit, gradient_accumulation_steps, weighted)

    return offer(build, optimizer, build)


def _scheduled(rate: float, block: dict[str, Any], max_steps: int) -> Rate:
    if not str(component := block.pop("_component_", None)).strip().endswith(_COSINE):
        raise ValueError(
            f"lr_scheduler is {component!r}, and quantopt has only torchtune's {_COSINE}. Pass an "
            "Optax schedule as lr, with lr_scheduler=None."
        )
    if max_steps < 1:
        raise ValueError(
            "lr_scheduler needs max_steps, the number of optimizer steps in the run. In torchtune "
            "that is epochs * min(batches in an epoch // gradient_accumulation_steps, "
            "max_steps_per_epoch)."
        )

    def cosine(num_warmup_steps: int, num_cycles: float = 0.5) -> Rate:
        checks.steps(num_warmup_steps=num_warmup_steps)
        return schedule(
            rate, "cosine", {"num_cycles": num_cycles}, num_warmup_steps, None, max_steps
        )

    return call("lr_scheduler", cosine, block)
