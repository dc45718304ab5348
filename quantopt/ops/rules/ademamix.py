"""AdEMAMix's recurrence."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.adam import from_ratio, to_ratio
from quantopt.ops.rules.base import Moments, Rule, saved_state


@saved_state
class AdemamixState(NamedTuple):
    """State of AdEMAMix. Codes in ``m1`` and ``m2`` hold their ratios to the root of ``nu``."""

    count: chex.Array  # type: ignore[assignment]
    m1: chex.ArrayTree
    m2: chex.ArrayTree
    nu: chex.ArrayTree
    m1_meta: chex.ArrayTree | None
    m2_meta: chex.ArrayTree | None
    nu_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Ademamix(Rule):
    """``(m1_weight * m1 + alpha * m2) / (sqrt(v_weight * v + eps_root) + eps)``."""

    class Scalars(NamedTuple):
        b1: ArrayLike
        gain1: ArrayLike
        b2: ArrayLike
        gain2: ArrayLike
        b3: ArrayLike
        gain3: ArrayLike
        m1_weight: ArrayLike
        alpha: ArrayLike
        v_weight: ArrayLike
        eps_root: ArrayLike
        eps: ArrayLike

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {"m1": MomentKind.RATIO, "m2": MomentKind.RATIO, "nu": MomentKind.SQUARE}

    @property
    def state_class(self) -> type:
        return AdemamixState

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        fast, slow = s.b1 * old[0] + s.gain1 * g, s.b3 * old[1] + s.gain3 * g
        v = s.b2 * old[2] + s.gain2 * (g * g)
        mixture = s.m1_weight * fast + s.alpha * slow
        return mixture / (jnp.sqrt(s.v_weight * v + s.eps_root) + s.eps), (fast, slow, v)

    def to_coded(self, moments: Moments) -> Moments:
        fast, slow, v = moments
        return to_ratio(fast, v), to_ratio(slow, v), v

    def from_coded(self, values: Moments) -> Moments:
        fast, slow, v = values
        return from_ratio(fast, v), from_ratio(slow, v), v
