"""Emits the kernels of one update, in an order that bounds their memory."""

from __future__ import annotations

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._fusion import facts, gradients, history
from quantopt._fusion.primitive import bind
from quantopt._fusion.rounding import announce
from quantopt._fusion.step import Accumulate, Kernel, Step
from quantopt._fusion.stepped import TOTALS, Stepped
from quantopt._trees import leaf_seed
from quantopt.ops import paging
from quantopt.ops.operands import Operands, SharedScalars

# XLA fits smaller updates into gaps. Tying one to its gradient's memory can raise the peak.
_LARGE = 1 << 20


class Stepper:
    """Emits the steps of one update in turn, with any scaling of a gradient folded into each."""

    def __init__(self, grads: Any = (), skip: jax.Array | None = None) -> None:
        """Takes all the gradients, and a boolean scalar that is true to skip every step."""
        self._skip, self._pager, self._order = (
            skip,
            paging.Pager(),
            history.WeightOrder(grads, skip),
        )
        # Each entry also holds the arrays that key it, so that no other can take their identities.
        self._folded: dict[tuple[int, int], tuple[jax.Array, Any, Any]] = {}

    def __call__(
        self, path: KeyPath, step: Kernel, x: Operands, factor: jax.Array | None = None
    ) -> Stepped:
        """Steps the leaf at ``path``, whose gradient is ``x.grad`` times any ``factor``."""
        source, earlier = gradients.as_product(x.grad)
        if earlier is not None:
            factor = earlier if factor is None else earlier * factor
        step = dataclasses.replace(
            step,
            skippable=step.skippable or self._skip is not None,
            over_gradient=history.is_computed(source) and source.size >= _LARGE,
        )
        scalars = self._fold(x.scalars, factor)
        if "param" in step.wanted and step.target.platform == "cpu":
            scalars = self._order.after_readers(path, x.param, scalars)
        x = x._replace(grad=source, scalars=scalars, seed=cast(jax.Array, leaf_seed(path)))
        waits = step.paged and paging.is_on_host(x)
        new = bind(step, x, self._pager.earlier if waits else (), path=path)
        if step.paged and new.moments and not isinstance(new.moments[0], jax.core.Tracer):
            # Outside jit, state that was restored to the device can go back to the host.
            moments, metas = paging.to_host((new.moments, new.metas))
            new = new._replace(moments=moments, metas=metas)
        elif waits:
            self._pager.sent((new.moments, new.metas))
        if isinstance(step, Accumulate) and step.wanted >= TOTALS | {"update"}:
            facts.add(new.update, gradients.Totals(new.squares, new.finite))
        if isinstance(step, Step):
            announce(new, new.exact, step.rounding, x)
        return new

    def _fold(self, scalars: jax.Array, factor: jax.Array | None) -> jax.Array:
        """Returns one new vector for all the leaves that share these scalars and this factor."""
        if factor is None and self._skip is None:
            return scalars
        key = id(scalars), id(factor)
        if key not in self._folded:
            folded = scalars
            if factor is not None:
                folded = with_scalar(folded, "grad_scale", lambda scale: scale * factor)
            if self._skip is not None:
                folded = with_scalar(folded, "skip", lambda skip: jnp.where(self._skip, 1.0, skip))
            self._folded[key] = folded, scalars, factor
        return self._folded[key][0]


def with_scalar(scalars: jax.Array, name: str, change: Any) -> jax.Array:
    """Returns a step's scalars, with ``change`` applied to the shared one of this name."""
    i = SharedScalars._fields.index(name)
    return jnp.concatenate([scalars[:i], change(scalars[i : i + 1]), scalars[i + 1 :]])
