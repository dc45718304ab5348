"""The recurrences of RMSprop and Adagrad."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import Moments, Rule, saved_state


@saved_state
class RmsState(NamedTuple):
    """State of RMSprop."""

    count: chex.Array  # type: ignore[assignment]
    nu: chex.ArrayTree
    nu_meta: chex.ArrayTree | None
    format: chex.Array


@saved_state
class AdagradState(NamedTuple):
    """State of Adagrad."""

    count: chex.Array  # type: ignore[assignment]
    sum_of_squares: chex.ArrayTree
    sum_of_squares_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Rms(Rule):
    """``g / (sqrt(v_weight * v + eps_root) + eps)``, where ``v`` sums the squares of ``g``.

    Attributes:
        adagrad: The direction is zero wherever ``v`` is.
    """

    adagrad: bool = False

    class Scalars(NamedTuple):
        decay: ArrayLike
        gain: ArrayLike
        v_weight: ArrayLike
        eps_root: ArrayLike
        eps: ArrayLike
        initial: ArrayLike

    @property
    def name(self) -> str:
        return "adagrad" if self.adagrad else "rms"

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {"sum_of_squares" if self.adagrad else "nu": MomentKind.LONE_SQUARE}

    @property
    def state_class(self) -> type:
        return AdagradState if self.adagrad else RmsState

    def initial_values(self, scalars: Callable[[], Sequence[ArrayLike]]) -> tuple[ArrayLike, ...]:
        return (self.Scalars(*scalars()).initial,)

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        v = s.decay * old[0] + s.gain * (g * g)
        if self.adagrad:  # A GPU's root takes a denormal for zero, but its comparisons do not.
            v = jnp.where(v < 2.0**-126, jnp.zeros_like(v), v)
        direction = g / (jnp.sqrt(s.v_weight * v + s.eps_root) + s.eps)
        return jnp.where(v == 0, jnp.zeros_like(g), direction) if self.adagrad else direction, (v,)
