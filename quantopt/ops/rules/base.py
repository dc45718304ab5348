"""What every update rule provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.typing import ArrayLike

from quantopt.ops.codec.grids import Grid
from quantopt.ops.codec.kinds import MomentKind

Moments = tuple[jax.Array, ...]
_Class = TypeVar("_Class", bound=type)


def saved_state(cls: _Class) -> _Class:
    """Makes pickles and exports name a state class by ``quantopt.state``, which never moves."""
    cls.__module__ = "quantopt.state"
    name = f"{cls.__module__}.{cls.__name__}"
    jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    return cls


class Rule:
    """A recurrence that turns a gradient and the old moments into a direction and new moments.

    Subclasses are frozen dataclasses whose fields choose between variants of the formula. Numbers
    that may change from step to step, such as betas, are not fields: they arrive as ``Scalars``.
    All the maths is elementwise and in float32, so every back end can run it.
    """

    class Scalars(NamedTuple):
        """The numbers that one step reads, in the order that the C++ kernel expects."""

    @property
    def name(self) -> str:
        """The name under which the C++ kernel lists this rule, if it has it."""
        return type(self).__name__.lower()

    @property
    def moments(self) -> dict[str, MomentKind]:
        """Each moment's field in the state, and its kind. The first cannot be a ``SQUARE``."""
        raise NotImplementedError

    @property
    def state_class(self) -> Any:
        """A named tuple of ``count``, the moments, a ``_meta`` field for each, and ``format``."""
        raise NotImplementedError

    @property
    def direction_is_sign(self) -> bool:
        """Whether the direction is always -1, 0, 1 or NaN, and so fits in a byte."""
        return False

    @property
    def keeps_zeros(self) -> bool:
        """Whether moments of zero stay zero with no gradient, so that padding needs no mask."""
        return True

    def initial_values(
        self, scalars: Callable[[], Sequence[ArrayLike]]
    ) -> tuple[ArrayLike, ...] | None:
        """Returns the value that each moment starts from, or ``None`` if all start from zero.

        Args:
            scalars: Returns the scalars of the first step.
        """
        return None

    def step(
        self, scalars: Sequence[jax.Array], g: jax.Array, old: Moments
    ) -> tuple[jax.Array, Moments]:
        """Returns the direction and the new moments."""
        raise NotImplementedError

    def allow_for_rounding(
        self, scalars: Sequence[jax.Array], values: Moments, grids: Sequence[Grid]
    ) -> Moments:
        """Returns decoded values as moments, less any bias that their noise would give a step."""
        return self.from_coded(values)

    def to_coded(self, moments: Moments) -> Moments:
        """Returns the values to encode for these moments."""
        return moments

    def from_coded(self, values: Moments) -> Moments:
        """Undoes :meth:`to_coded`."""
        return values
