"""Emits the kernels of one update, in an order that bounds their memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._fusion import history
from quantopt._fusion.primitive import bind
from quantopt._fusion.rounding import Rounder
from quantopt._fusion.step import Kernel, Step
from quantopt._trees import leaf_seed
from quantopt.ops import paging
from quantopt.ops.operands import Operands, Stepped, with_scalar

# Only an update this large overwrites its gradient. For smaller ones that can raise the peak.
_LARGE = 1 << 20


class LeafStep(NamedTuple):
    """A kernel's operation, its operands, and the path of its leaf."""

    step: Kernel
    x: Operands
    path: KeyPath


class Stepper:
    """Emits the kernels of one update, one after another.

    Args:
        grads: All the gradients.
        skip: A boolean scalar that is true to skip every step.
        state: See :class:`Rounder`.
    """

    def __init__(self, grads: Any = (), skip: jax.Array | None = None, state: Any = ()) -> None:
        self.order, self.rounder = history.WeightOrder(grads, skip), Rounder(state)
        self._skip, self._pager = skip, paging.Pager()
        # The keys are ids. Each entry keeps those arrays alive, so that the ids are not reused.
        self._folded: dict[tuple[int, ...], tuple[jax.Array, Any]] = {}

    def prepared(self, path: KeyPath, step: Kernel, x: Operands, factors: Any) -> LeafStep:
        """Returns the step for the gradient ``x.grad`` times a tree of scalar ``factors``."""
        step = dataclasses.replace(
            step,
            skippable=step.skippable or self._skip is not None,
            over_gradient=history.is_computed(x.grad) and x.grad.size >= _LARGE,
        )
        scalars = self._fold(x.scalars, *jax.tree.leaves(factors))
        return LeafStep(step, x._replace(scalars=scalars, seed=cast(Any, leaf_seed(path))), path)

    def __call__(self, leaf: LeafStep) -> Stepped:
        """Emits a step."""
        step, x, path = leaf
        if "param" in step.wanted and step.target.platform == "cpu":
            x = x._replace(scalars=self.order.after_readers(path, x.param, x.scalars))
        on_host = paging.is_on_host(x.without_grad())
        earlier = self._pager.earlier if on_host else ()
        if isinstance(step, Step):
            new = self.rounder.bind(path, step, x, earlier)
        else:
            new = bind(step, x, earlier, path=path)
        if step.paged and new.moments and not isinstance(new.moments[0], jax.core.Tracer):
            # Outside jit, state that was restored to the device can go back to the host.
            moments, metas = paging.to_host((new.moments, new.metas))
            new = new._replace(moments=moments, metas=metas)
        elif on_host:
            self._pager.sent((new.moments, new.metas, new.param if paging.is_away(x.param) else ()))
        return new

    def _fold(self, scalars: jax.Array, *factors: jax.Array) -> jax.Array:
        """Folds the factors and the skip flag into the scalars. Leaves share the result."""
        key = id(scalars), *map(id, factors)
        if key not in self._folded:
            folded = scalars
            if factors:
                wide = (jnp.astype(factor, jnp.float32) for factor in factors)
                folded = with_scalar(folded, "grad_scale", lambda s: math.prod(wide, start=s))
            if self._skip is not None:
                folded = with_scalar(folded, "skip", lambda skip: jnp.where(self._skip, 1.0, skip))
            self._folded[key] = folded, (scalars, factors)
        return self._folded[key][0]
