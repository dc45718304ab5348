"""A moving average whose values matter, and not only their signs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import Moments, saved_state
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
    """Lion's two blends of an average and the gradient: one is returned, and the other kept.

    A gradient with no share in either is ignored, even if it holds NaN.
    """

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

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        is_ignored = (s.gain1 == 0) & (s.gain2 == 0)
        return super().step(scalars, jnp.where(is_ignored, jnp.zeros_like(g), g), old)
