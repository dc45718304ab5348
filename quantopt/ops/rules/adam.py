"""Adam's recurrence, which also serves AMSGrad, RAdam and AdaBelief."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt.ops.codec.grids import HUGE, Grid, from_bits, gap, to_bits
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.rules.base import Moments, Rule, saved_state

_MOST_NOISE = 3.0
_DITHERED = 0.85  # The dither's errors partly cancel from step to step. This is measured.
_TINY = 2.0**-126


@saved_state
class AdamState(NamedTuple):
    """State of Adam and its variants. Codes in ``mu`` hold its ratio to the root of ``nu``."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    nu: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    nu_meta: chex.ArrayTree | None
    format: chex.Array


@saved_state
class AmsgradState(NamedTuple):
    """State of an Adam variant that keeps the maximum of its second moment."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    nu: chex.ArrayTree
    nu_max: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    nu_meta: chex.ArrayTree | None
    nu_max_meta: chex.ArrayTree | None
    format: chex.Array


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    """``(m_weight * m + g_weight * g) / (sqrt(v_weight * v + eps_root) + eps)``.

    Attributes:
        belief: ``v`` follows ``(g - m)**2`` plus ``v_floor``, in place of ``g**2``.
        amsgrad: The denominator takes the running maximum of ``max_weight * v`` for ``v``.
        plain: Promises that ``g_weight`` is zero and ``v_weight`` is not, which saves instructions.
    """

    belief: bool = False
    amsgrad: bool = False
    plain: bool = False

    class Scalars(NamedTuple):
        b1: ArrayLike
        gain1: ArrayLike
        b2: ArrayLike
        gain2: ArrayLike
        m_weight: ArrayLike
        g_weight: ArrayLike
        v_weight: ArrayLike
        eps_root: ArrayLike
        eps: ArrayLike
        v_floor: ArrayLike
        max_weight: ArrayLike

    @property
    def name(self) -> str:
        return "adam" + "_belief" * self.belief + "_amsgrad" * self.amsgrad

    @property
    def state_class(self) -> type:
        return AmsgradState if self.amsgrad else AdamState

    @property
    def moments(self) -> dict[str, MomentKind]:
        # AdaBelief's ratio has no bound: it is large wherever gradients hardly vary.
        first = MomentKind.VALUE if self.belief else MomentKind.RATIO
        moments = {"mu": first, "nu": MomentKind.SQUARE}
        return moments | {"nu_max": MomentKind.MAXIMUM} if self.amsgrad else moments

    @property
    def keeps_zeros(self) -> bool:
        return not self.belief

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        m = s.b1 * old[0] + s.gain1 * g
        surprise = g - m if self.belief else g
        v = s.b2 * old[1] + s.gain2 * (surprise * surprise)
        if self.belief:
            v += s.v_floor
        new = (m, v, _maximum(old[2], v * s.max_weight)) if self.amsgrad else (m, v)
        mean, square = s.m_weight * m, new[-1]
        if not self.plain:
            mean += s.g_weight * g
            # A weight of zero leaves v out even where it has overflowed.
            square = jnp.where(s.v_weight == 0, jnp.zeros_like(v), square)
        return mean / (jnp.sqrt(s.v_weight * square + s.eps_root) + s.eps), new

    def allow_for_rounding(
        self, scalars: Sequence[jax.Array], values: Moments, grids: Sequence[Grid]
    ) -> Moments:
        """AdaBelief would take the rounding of ``mu`` for surprise, so this takes it off ``nu``.

        Rounding the ratio adds a sixth of its gap squared to the variance of ``mu``. A slow ``nu``
        jumps a gap now and then, and ``mu`` by half as much. The surprise remembers both for as
        long as ``mu`` does. At most ``_MOST_NOISE`` times ``nu`` is put down to them, so that an
        error in this estimate cannot blow up a step.
        """
        m, v, *rest = self.from_coded(values)
        if not self.belief:
            return (m, v, *rest)
        s, ratio = self.Scalars(*scalars), values[0]
        own, jump = gap(ratio, grids[0]), gap(v, grids[1])
        # At most a sixth of a gap squared, however fast nu moves.
        of_nu = jump * jnp.minimum(s.gain2, jump * (1 / 6) / jnp.maximum(v, _TINY))
        variance = own * own * v * (1 / 6) + ratio * ratio * of_nu * 0.25
        memory = s.b1 * s.b1 / (1 - s.b1 * s.b1) * _DITHERED
        most = v * _MOST_NOISE
        noise = jnp.where(variance * memory < most, variance * memory, most)  # Never NaN.
        return (m, jnp.maximum(v - s.gain2 * noise, v * 0.5), *rest)

    def to_coded(self, moments: Moments) -> Moments:
        m, v, *rest = moments
        return (to_ratio(m, v), v, *rest)

    def from_coded(self, values: Moments) -> Moments:
        ratio, v, *rest = values
        return (from_ratio(ratio, v), v, *rest)


def to_ratio(m: jax.Array, v: jax.Array) -> jax.Array:
    """Divides ``m`` by about ``sqrt(v)``. That is bounded, so rounding cannot blow up a step."""
    return jnp.where(v < HUGE, m / _rough_sqrt(v), jnp.zeros_like(m))


def from_ratio(ratio: jax.Array, v: jax.Array) -> jax.Array:
    """Undoes :func:`to_ratio`."""
    return ratio * _rough_sqrt(v)


def _maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    """Keeps a NaN, as ``jnp.maximum`` does everywhere but in Triton."""
    return jnp.where((a < b) | jnp.isnan(b), b, a)


def _rough_sqrt(v: jax.Array) -> jax.Array:
    """Within 7% of the root, never zero, the same bits everywhere, and two integer operations."""
    return from_bits((to_bits(v) >> 1) + 0x1FC00000)
