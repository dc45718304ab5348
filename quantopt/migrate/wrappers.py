"""Converts what the wrappers of a train step keep beside the state that they wrap."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine.moments import decoded, is_ours
from quantopt._engine.optax_states import optax_class
from quantopt._trees import Flat
from quantopt.migrate import parts
from quantopt.migrate.parts import Shapes
from quantopt.ops import paging
from quantopt.state import saturated
from quantopt.training.accumulation import AccumulateState, WeightedAccumulateState
from quantopt.training.ema import EmaWeightsState, WeightAverageState

INNER_FIELDS = {
    WeightAverageState: "inner_state",
    optax_class("ApplyIfFiniteState"): "inner_state",
    AccumulateState: "inner_opt_state",
    WeightedAccumulateState: "inner_opt_state",
    optax_class("MultiStepsState"): "inner_opt_state",
}
"""Where each keeps the state that it wraps. These can be added to a running job."""

_ACCUMULATORS = AccumulateState, WeightedAccumulateState, optax_class("MultiStepsState")


def are_alike(old: Any, new: Any) -> bool:
    """Whether two states belong to wrappers that do the same job."""
    return type(old) is type(new) or all(isinstance(x, _ACCUMULATORS) for x in (old, new))


def with_own_fields(old: Any, new: Any, shapes: Shapes) -> Any:
    """Fills a wrapper's new state from ``old``, but for the state that it wraps."""
    if isinstance(new, _ACCUMULATORS):
        return _with_accumulator(old, new, shapes)
    inner = INNER_FIELDS[type(new)]
    filled = parts.refilled(old._replace(**{inner: ()}), new._replace(**{inner: ()}))
    return filled._replace(**{inner: getattr(new, inner)})


def _with_accumulator(old: Any, new: Any, shapes: Shapes) -> Any:
    new = new._replace(gradient_step=parts.like(saturated(old.gradient_step), new.gradient_step))
    if Flat.of(old.skip_state).paths == Flat.of(new.skip_state).paths:
        new = new._replace(skip_state=parts.refilled(old.skip_state, new.skip_state))
    if not getattr(old, "all_finite", True):  # These codes would make no step, so none is lost.
        return new
    weight = getattr(old, "total_weight", old.mini_step)
    if isinstance(new, WeightedAccumulateState):
        new = new._replace(total_weight=parts.like(weight, new.total_weight))
    elif not weight:  # Without weights, empty micro-batches would count as gradients of zero.
        return new
    if not old.mini_step:  # Just after a step, the sum is stale.
        return new
    new = new._replace(mini_step=parts.like(old.mini_step, new.mini_step))
    sums = decoded(old.acc_grads, shapes).mu if is_ours(old.acc_grads) else old.acc_grads
    if not is_ours(new.acc_grads):
        return new._replace(acc_grads=parts.refilled(sums, new.acc_grads))
    fix = "Convert the state of these parameters."
    by_path = Flat.of(new.acc_grads.mu).match(sums, "params", "the accumulator", fix).by_path()
    finite = all(jnp.isfinite(paging.to_device(x)).all() for x in jax.tree.leaves(sums))
    return new._replace(
        acc_grads=parts.written(new.acc_grads, lambda path: [by_path[path]], shapes),
        all_finite=parts.like(finite, new.all_finite),
    )


def with_new_averages(state: optax.OptState, params: optax.Params, shapes: Shapes) -> Any:
    """Replaces each average that is stored as its distance from the weights by the average."""
    weights = Flat.of(params).by_path()

    def average(path: Any, distance: Any) -> Any:
        if distance is not None and isinstance(weights[path], jax.ShapeDtypeStruct):
            raise TypeError(
                "This average is stored as its distance from the weights. Pass the weights that "
                "were saved with it as params, and not their shapes."
            )
        return None if distance is None else jnp.float32(weights[path]) + distance

    def upgraded(node: Any) -> Any:
        if not isinstance(node, EmaWeightsState):
            return node
        flat = Flat.of(decoded(node.distance, shapes).mu)
        averages = flat.rebuild(list(map(average, flat.paths, flat.leaves)))
        inner = with_new_averages(node.inner_state, params, shapes)
        return WeightAverageState(inner, averages, jnp.float32(1), node.distance.count)

    return jax.tree.map(upgraded, state, is_leaf=lambda node: isinstance(node, EmaWeightsState))
