"""The recurrences of SGD, with momentum and without."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
from jax.typing import ArrayLike

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import Moments, Rule, saved_state


@saved_state
class DescentState(NamedTuple):
    """State of SGD without momentum."""

    count: chex.Array  # type: ignore[assignment]
    format: chex.Array


@saved_state
class TraceState(NamedTuple):
    """State of SGD with momentum."""

    count: chex.Array  # type: ignore[assignment]
    trace: chex.ArrayTree
    trace_meta: chex.ArrayTree | None
    format: chex.Array


@saved_state
class UpdateTraceState(NamedTuple):
    """Momentum that comes after the learning rate, as in Optax's RMSprop and LARS."""

    count: chex.Array  # type: ignore[assignment]
    trace: chex.ArrayTree
    trace_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Descent(Rule):
    """The gradient itself, with no moments."""

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {}

    @property
    def state_class(self) -> type:
        return DescentState

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        return g, ()


@dataclasses.dataclass(frozen=True)
class Momentum(Rule):
    """A decaying sum of the gradients."""

    nesterov: bool = False

    class Scalars(NamedTuple):
        decay: ArrayLike
        gain: ArrayLike

    @property
    def name(self) -> str:
        return "nesterov" if self.nesterov else "momentum"

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {"trace": MomentKind.VALUE}

    @property
    def state_class(self) -> type:
        return TraceState

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        m = s.decay * old[0] + s.gain * g
        return (s.decay * m + g if self.nesterov else m), (m,)


@dataclasses.dataclass(frozen=True)
class UpdateMomentum(Momentum):
    """The same sum, of finished updates. Its own state class keeps the two from being mixed up."""

    @property
    def state_class(self) -> type:
        return UpdateTraceState
