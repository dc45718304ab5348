"""The recurrences, as float32 elementwise maths. ``csrc/rules.h`` is their twin.

A rule turns a gradient and its moments into a *direction* and new moments. Optimizers differ
only in the scalars that they feed to one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from quantopt.ops.codecs import HUGE, Kind, from_bits, to_bits

Moments = tuple[jax.Array, ...]


class Rule:
    """A recurrence.

    Attributes:
        name: What the C++ kernel calls it.
        moments: The name and kind of each moment, in order.
    """

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def moments(self) -> dict[str, Kind]:
        raise NotImplementedError

    def step(self, scalars: Sequence[Any], g: jax.Array, old: Moments) -> tuple[jax.Array, Moments]:
        """Returns the direction and the new moments."""
        raise NotImplementedError

    def to_coded(self, moments: Moments) -> Moments:
        """Returns the values to encode for these moments."""
        return moments

    def from_coded(self, values: Moments) -> Moments:
        """Undoes :meth:`to_coded`."""
        return values


@dataclasses.dataclass(frozen=True)
class Descent(Rule):
    """The gradient itself, with no state."""

    @property
    def moments(self) -> dict[str, Kind]:
        return {}

    def step(self, scalars: Sequence[Any], g: jax.Array, old: Moments) -> tuple[jax.Array, Moments]:
        return g, ()


@dataclasses.dataclass(frozen=True)
class Lion(Rule):
    """The sign of one average of the gradients, while a slower one is kept.

    Attributes:
        sign: ``False`` gives the average itself.
    """

    sign: bool = True

    class Scalars(NamedTuple):
        b1: Any
        gain1: Any
        b2: Any
        gain2: Any

    @property
    def name(self) -> str:
        return "lion" if self.sign else "lion_blend"

    @property
    def moments(self) -> dict[str, Kind]:
        return {"mu": Kind.SIGN}

    def step(self, scalars: Sequence[Any], g: jax.Array, old: Moments) -> tuple[jax.Array, Moments]:
        s, (m,) = self.Scalars(*scalars), old
        blend = s.b1 * m + s.gain1 * g
        # Triton's sign is 0 for NaN, which would hide it.
        direction = jnp.where(jnp.isnan(blend), blend, jnp.sign(blend))
        return (direction if self.sign else blend), (s.b2 * m + s.gain2 * g,)


@dataclasses.dataclass(frozen=True)
class Momentum(Rule):
    """A decaying sum of the gradients."""

    nesterov: bool = False

    class Scalars(NamedTuple):
        decay: Any
        gain: Any

    @property
    def name(self) -> str:
        return "nesterov" if self.nesterov else "momentum"

    @property
    def moments(self) -> dict[str, Kind]:
        return {"trace": Kind.VALUE}

    def step(self, scalars: Sequence[Any], g: jax.Array, old: Moments) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        m = s.decay * old[0] + s.gain * g
        return (s.decay * m + g if self.nesterov else m), (m,)


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    """``(m_weight * m + g_weight * g) / (sqrt(v_weight * v + eps_root) + eps)``.

    Attributes:
        belief: ``v`` follows ``(g - m)**2`` plus ``v_floor``, in place of ``g**2``.
        amsgrad: The denominator takes the running maximum of ``max_weight * v`` for ``v``.
    """

    belief: bool = False
    amsgrad: bool = False

    class Scalars(NamedTuple):
        b1: Any
        gain1: Any
        b2: Any
        gain2: Any
        m_weight: Any
        g_weight: Any
        v_weight: Any
        eps_root: Any
        eps: Any
        v_floor: Any
        max_weight: Any

    @property
    def name(self) -> str:
        return "adam" + "_belief" * self.belief + "_amsgrad" * self.amsgrad

    @property
    def moments(self) -> dict[str, Kind]:
        moments = {"mu": Kind.RATIO, "nu": Kind.SQUARE}
        return moments | {"nu_max": Kind.MAXIMUM} if self.amsgrad else moments

    def step(self, scalars: Sequence[Any], g: jax.Array, old: Moments) -> tuple[jax.Array, Moments]:
        s = self.Scalars(*scalars)
        m = s.b1 * old[0] + s.gain1 * g
        surprise = g - m if self.belief else g
        v = s.b2 * old[1] + s.gain2 * (surprise * surprise)
        if self.belief:
            v += s.v_floor
        new = (m, v, _maximum(old[2], s.max_weight * v)) if self.amsgrad else (m, v)
        # A weight of zero leaves v out even where it has overflowed.
        square = s.v_weight * jnp.where(s.v_weight == 0, jnp.zeros_like(v), new[-1])
        return (s.m_weight * m + s.g_weight * g) / (jnp.sqrt(square + s.eps_root) + s.eps), new

    def to_coded(self, moments: Moments) -> Moments:
        """Divides ``m`` by about ``sqrt(v)``. That is bounded: rounding cannot blow up a step."""
        m, v, *rest = moments
        return (jnp.where(v < HUGE, m / _rough_sqrt(v), jnp.zeros_like(m)), v, *rest)

    def from_coded(self, values: Moments) -> Moments:
        ratio, v, *rest = values
        return (ratio * _rough_sqrt(v), v, *rest)


ALL: tuple[Rule, ...] = (
    Descent(),
    Lion(),
    Lion(sign=False),
    Momentum(),
    Momentum(nesterov=True),
    *(Adam(belief, amsgrad) for belief in (False, True) for amsgrad in (False, True)),
)
"""Every rule, as ``QUANTOPT_RULES`` lists them in ``csrc/rules.h``."""


def _maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    """Keeps a NaN, as ``jnp.maximum`` does everywhere but in Triton."""
    return jnp.where((a < b) | jnp.isnan(b), b, a)


def _rough_sqrt(v: jax.Array) -> jax.Array:
    """Within 7% of the root, never zero, the same bits everywhere, and two integer operations."""
    return from_bits((to_bits(v) >> 1) + 0x1FC00000)
