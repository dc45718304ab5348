"""The numbers that each leaf's kernel reads in one step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt._fusion import gradients
from quantopt._fusion.primitive import bind
from quantopt._fusion.step import Decay
from quantopt._trees import Mask
from quantopt.ops.operands import SharedScalars


class RateAndDecay(NamedTuple):
    """What makes an optimizer of a rule. By default the update is the rule's direction.

    Attributes:
        scalars: Takes the number of steps made so far and whether a leaf decays.
        decay: The kind of weight decay, or ``None`` if no leaf decays.
        mask: The user's mask of the leaves that decay.
        max_norm: Each leaf's gradient is clipped to this norm, if it is positive.
        loss_scale: A constant that the gradients have been multiplied by.
    """

    scalars: Callable[[jax.Array, bool], SharedScalars] = lambda count, decays: SharedScalars()
    decay: Decay = None
    mask: Mask = None
    max_norm: ArrayLike | None = None
    loss_scale: ArrayLike | None = None

    def vector(
        self, own: Sequence[ArrayLike], count: jax.Array, factor: jax.Array | None, decays: bool
    ) -> jax.Array:
        """Returns the shared scalars and then the rule's ``own``, as one float32 vector.

        Every gradient is multiplied by any ``factor``.
        """
        shared = self.scalars(count, decays)
        if self.loss_scale is not None:
            scale = bind(gradients.OwnLossScale(), jnp.asarray(self.loss_scale, jnp.float32))
            shared = shared._replace(grad_scale=1 / scale)
        if factor is not None:
            shared = shared._replace(grad_scale=shared.grad_scale * factor)
        # Not jnp.stack, which fails when vmap maps over an explicit mesh axis.
        return jnp.concatenate([jnp.asarray(x, jnp.float32)[None] for x in (*shared, *own)])

    def clipping(self, grad: jax.Array) -> jax.Array | None:
        """Returns what brings a leaf's norm down to ``max_norm``, if it is to be clipped.

        A norm that is not finite gives 1, so that one bad value does not spread over its leaf.
        """
        if self.max_norm is None:
            return None
        norm = jnp.sqrt(gradients.sum_of_squares(grad)) + 1e-6  # As in PyTorch.
        limit = jnp.asarray(self.max_norm, jnp.float32)
        return jnp.where((limit > 0) & jnp.isfinite(norm), clip_factor(norm * norm, limit), 1.0)


def clip_factor(square: jax.Array, limit: ArrayLike) -> jax.Array:
    """Returns what brings a norm, of which this is the ``square``, down to ``limit`` at most."""
    within = jnp.sqrt(square) <= limit
    # The inner `where` keeps the derivative finite when the norm is zero.
    return jnp.where(within, 1.0, limit / jnp.sqrt(jnp.where(within, 1.0, square)))
