"""The vector of scalars that each leaf's kernel reads in one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt._engine import checks, notes
from quantopt._engine.leaf import Decay
from quantopt._engine.skipping import Skip
from quantopt._engine.totals import sum_of_squares
from quantopt._trees import Mask
from quantopt.ops.operands import SharedScalars


class Scaling(NamedTuple):
    """How the gradient is scaled before the rule, and the rule's direction after it.

    Attributes:
        scalars: Takes the number of steps made so far and whether a leaf decays.
        decay: The kind of weight decay, or ``None`` if no leaf decays.
        mask: The user's mask of the leaves that decay.
        max_norm: Each leaf's gradient is clipped to this norm, if it is positive.
        loss_scale: For a step that is given none.
    """

    scalars: Callable[[jax.Array, bool], SharedScalars] = lambda count, decays: SharedScalars()
    decay: Decay = None
    mask: Mask = None
    max_norm: ArrayLike | None = None
    loss_scale: ArrayLike | None = None


class StepScalars:
    """Makes one vector for all the leaves that are scaled alike.

    Args:
        own: The rule's scalars.
        scaling: Gives the shared ones.
        count: The number of steps made so far.
        loss_scale: What ``update`` was given.
        skips: The requests to skip this step.
    """

    def __init__(
        self,
        own: Sequence[ArrayLike],
        scaling: Scaling,
        count: jax.Array,
        loss_scale: ArrayLike | None,
        skips: list[Skip],
    ) -> None:
        self.step_count = count.astype(jnp.uint32)
        self._own, self._scaling, self._count = own, scaling, count
        self._unscale = 1 / checks.loss_scale(
            scaling.loss_scale if loss_scale is None else loss_scale
        )
        self._skip = jnp.array([skip.when for skip in skips]).any() if skips else False
        self._plain: dict[bool, jax.Array] = {}
        # Each entry also holds its factor, so that no other array can take that identity.
        self._scaled: dict[tuple[bool, int], tuple[jax.Array, jax.Array]] = {}

    def for_leaf(self, grad: jax.Array, decays: bool) -> tuple[jax.Array, jax.Array]:
        """Returns the array to read as the gradient, and scalars that include any clipping."""
        source, factor = notes.as_scaled(grad)
        if self._scaling.max_norm is not None:
            scale = self._unscale if factor is None else self._unscale * factor
            clipping = _norm_factor(source, scale, self._scaling.max_norm)
            factor = clipping if factor is None else factor * clipping
        plain = self._vector(decays)
        if factor is None:
            return source, plain
        key = decays, id(factor)
        if key not in self._scaled:
            self._scaled[key] = factor, jnp.concatenate([plain[:1] * factor, plain[1:]])
        return source, self._scaled[key][1]

    def _vector(self, decays: bool) -> jax.Array:
        if decays not in self._plain:
            shared = self._scaling.scalars(self._count, decays)
            numbers = *shared._replace(grad_scale=self._unscale, skip=self._skip), *self._own
            # Not jnp.stack, which fails when vmap maps over an explicit mesh axis.
            parts = [jnp.asarray(number, jnp.float32)[None] for number in numbers]
            self._plain[decays] = jnp.concatenate(parts)
        return self._plain[decays]


def _norm_factor(grad: jax.Array, scale: ArrayLike, max_norm: ArrayLike) -> jax.Array:
    """Returns what brings the norm of ``grad * scale`` down to ``max_norm``, if that is positive.

    A norm that is not finite gives 1, so that one bad value does not spread over its leaf.
    """
    norm = jnp.sqrt(sum_of_squares(grad, scale))
    limit = jnp.asarray(max_norm, jnp.float32)
    return jnp.where((limit > 0) & jnp.isfinite(norm), jnp.minimum(limit / (norm + 1e-6), 1), 1.0)
