"""Keeps values that another transformation has computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax

from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import Moments, Rule, saved_state


@saved_state
class SignedField(NamedTuple):
    """A field of another transformation's state, as :func:`~quantopt.quantize_state` keeps it."""

    count: chex.Array  # type: ignore[assignment]
    values: chex.ArrayTree
    values_meta: chex.ArrayTree | None
    format: chex.Array


@saved_state
class PositiveField(NamedTuple):
    """The same for a field that is never negative."""

    count: chex.Array  # type: ignore[assignment]
    values: chex.ArrayTree
    values_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Store(Rule):
    """The moment becomes the gradient, so that a kernel does nothing but encode."""

    signed: bool = True

    @property
    def name(self) -> str:
        return "store_signed" if self.signed else "store_positive"

    @property
    def moments(self) -> dict[str, MomentKind]:
        return {"values": MomentKind.SIGN if self.signed else MomentKind.LONE_SQUARE}

    @property
    def state_class(self) -> type:
        return SignedField if self.signed else PositiveField

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        return g, (g,)
