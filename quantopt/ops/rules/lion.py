"""Lion's recurrence."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import Moments, Rule, saved_state


@saved_state
class LionState(NamedTuple):
    """State of Lion."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Lion(Rule):
    """The sign of one average of the gradients, while a slower one is kept.

    Attributes:
        sign: ``False`` gives the average itself.
    """

    sign: bool = True

    class Scalars(NamedTuple):
        b1: ArrayLike
        gain1: ArrayLike
        b2: ArrayLike
        gain2: ArrayLike

    @property
    def name(self) -> str:
        return "lion" if self.sign else "lion_blend"

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {"mu": MomentKind.SIGN}

    @property
    def state_class(self) -> type:
        return LionState

    @property
    def direction_is_sign(self) -> bool:
        return self.sign

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        s, (m,) = self.Scalars(*scalars), old
        blend = s.b1 * m + s.gain1 * g
        # Triton's sign is 0 for NaN, which would hide it.
        direction = jnp.where(jnp.isnan(blend), blend, jnp.sign(blend))
        return (direction if self.sign else blend), (s.b2 * m + s.gain2 * g,)
