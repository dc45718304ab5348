"""OpenAI's Adam, with its option names."""

from __future__ import annotations

from typing import Any

from quantopt.migrate.options import (
    Optimizer,
    offer,
)
from quantopt.optimizers.adam_variants import openai_adam


def _openai_adam(lr: float, **options: Any) -> Optimizer:
    return openai_adam(lr, **options)


BUILDERS = {"OpenAIAdam": offer(_openai_adam, _openai_adam, openai_adam, hide=["learning_rate"])}
