"""Takes a ``loss_scale`` off once, in the outermost of the wrappers that know of it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from quantopt._engine import checks, placement, wrapping
from quantopt._engine.moments import widened
from quantopt._fusion import gradients, origins
from quantopt._fusion.traced import UpdateFunction
from quantopt._trees import Flat, arrays_in, as_float_array, with_dtype_of


def roomy_dtype(grad: jax.Array) -> jnp.dtype:
    """Returns a gradient's dtype, or float32 if a small gradient would underflow in that."""
    has_range = jnp.finfo(grad.dtype).minexp <= jnp.finfo(jnp.float32).minexp
    return grad.dtype if has_range else jnp.dtype(jnp.float32)


def unscaled(grads: optax.Updates, loss_scale: Any) -> optax.Updates:
    """Returns the true gradients. They are divided in float32."""
    if loss_scale is None:
        return grads
    flat, factor = Flat.of(grads), 1 / jnp.float32(checks.loss_scale(loss_scale))

    def divided(path: KeyPath, grad: Any) -> jax.Array | None:
        if grad is None:
            return None
        grad = as_float_array(path, grad, "gradient")
        return gradients.scale(grad, factor, roomy_dtype(grad))

    return flat.rebuild(list(map(divided, flat.paths, flat.leaves)))


def roomy_state(state: optax.OptState, params: Any) -> optax.OptState:
    """Widens what Optax keeps in float16 for float16 weights, where true gradients underflow."""
    half = any(param.dtype == jnp.float16 for param in arrays_in(params))
    return widened(state, [jnp.float16]) if half else state


def keeping_dtypes(tx: Any, extra: dict[str, Any]) -> UpdateFunction:
    """Returns ``tx.update``, for gradients that we may have widened.

    Optax's moments would take the gradients' dtype, which no loop or branch allows. So they keep
    those of :func:`roomy_state`.
    """

    def update(grads: optax.Updates, state: optax.OptState, params: Any) -> Any:
        state = roomy_state(state, params)
        updates, new = tx.update(grads, state, params, **extra)
        return updates, jax.tree.map(with_dtype_of, state, new)

    return update


def on_true_gradients(tx: Any, loss_scale: Any, extra: dict[str, Any]) -> UpdateFunction:
    """Returns ``tx.update`` with its extra arguments, behind the removal of any ``loss_scale``."""
    if loss_scale is None:
        return lambda grads, state, params: tx.update(grads, state, params, **extra)
    update = keeping_dtypes(tx, extra)
    return lambda grads, state, params: update(unscaled(grads, loss_scale), state, params)


def _check_is_first(name: str) -> None:
    """Raises if another transformation has had the scaled gradients, or has unscaled them.

    Optax tells a transformation nothing of those around it, so this looks at its callers.
    """
    for caller, frame in origins.optax_callers():
        # A chain collects the states of the transformations that it has run.
        is_later = caller.endswith("chain") and frame.f_locals.get("new_state", True)
        if is_later or caller == "optax.MultiSteps":
            raise wrapping.LossScaleError(
                f"loss_scale reached quantopt's {name}, but {caller} has already worked on the "
                "scaled gradients. Wrap the whole chain in quantopt.in_place."
            )


def wrapper(name: str, init: Any, update: wrapping.Update) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation whose ``update`` takes ``loss_scale`` off for all inside it."""
    update = wrapping.before_rounding(name, update)

    def once(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if extra.get("loss_scale") is not None:
            _check_is_first(name)
        with origins.scope(name):
            return update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(placement.committing(init), once)
