"""A moving average whose values matter, and not only their signs."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import chex

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import saved_state
from quantopt.ops.rules.lion import Lion


@saved_state
class AverageState(NamedTuple):
    """Muon's momentum, or an accumulator of gradients."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Average(Lion):
    """Lion's two blends of an average and the gradient: one is returned, and the other kept."""

    sign: bool = False

    @property
    def name(self) -> str:
        return "average"

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {"mu": MomentKind.VALUE}

    @property
    def state_class(self) -> type:
        return AverageState
