"""Steps the parameters in the same pass as the state, from any trainer."""

from __future__ import annotations

from typing import Any

import jax
import optax

from quantopt._engine import checks, wrapping
from quantopt._fusion import origins
from quantopt._fusion.emit import emission
from quantopt._fusion.plan import Plan, find
from quantopt._fusion.rounding import usual_results
from quantopt._fusion.traced import TracedUpdate
from quantopt._trees import apply_updates, arrays_in
from quantopt.ops import paging
from quantopt.ops.stochastic import HALF_TYPES
from quantopt.training import loss_scale


def in_place(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Lets quantopt see a whole chain at once, so that its transformations work in any order.

    Most chains need no wrapper. For the others, wrap the outermost transformation. Then:

    - A 16-bit weight is rounded once, at the end, even in eager code or under ``optax.MultiSteps``.
    - :func:`round_stochastically` or :func:`master_weights` is done inside the optimizer's kernel.
    - A ``loss_scale`` argument to ``update`` is taken off first, so the chain sees true gradients.

    :func:`explain` says which leaves need it, and which cannot be stepped in place at all.

    Args:
        tx: Any transformation. The result has the same state, so checkpoints are interchangeable.

    Examples:
        >>> tx = quantopt.in_place(optax.chain(quantopt.lion8bit(1.0), optax.scale(0.5)))
        >>> def step(params, state):
        ...     updates, state = tx.update(params + 3, state, params)
        ...     return optax.apply_updates(params, updates), state
        >>> params = jnp.zeros(8192)
        >>> params, state = jax.jit(step, donate_argnums=(0, 1))(params, tx.init(params))
        >>> params[:2].tolist()
        [-0.5, -0.5]
    """
    checks.transformation("tx", tx)

    def update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        wrapping.require_params("in_place", params)
        if _changes_nothing((updates, state, params), extra):
            return wrapping.with_extra_args(tx).update(updates, state, params, **extra)
        plan = plan_of(tx, (updates, state, params), extra)
        emitted = emission(plan, usual_results(*plan.traced.inputs))
        return emitted.as_updates(emitted.outputs(), updates if plan.unscaled else None)

    return loss_scale.wrapper("in_place", tx.init, update)


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    **extra: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Does ``in_place(tx).update`` and ``optax.apply_updates``, for your own training step.

    Under ``jit``, with ``params`` and ``state`` donated, both change in place.

    Args:
        tx: Any transformation.
        grads: The gradients. A parameter whose gradient is ``None`` stays as it is.
        state: The optimizer's state.
        params: The parameters.
        **extra: Extra arguments for the transformations, or ``loss_scale``, which is taken off
            the gradients first.

    Returns:
        The new parameters and the new state.
    """
    checks.transformation("tx", tx)
    if params is None:
        raise ValueError("apply_gradients needs the parameters, but params is None.")
    if _changes_nothing((grads, state, params), extra):
        updates, state = wrapping.with_extra_args(tx).update(grads, state, params, **extra)
        return apply_updates(params, updates), state
    with origins.scope("apply_gradients"):
        return emission(
            plan_of(tx, (grads, state, params), extra), frozenset({"param"})
        ).as_params()[:2]


def plan_of(
    tx: Any, arguments: tuple[Any, Any, Any], extra: dict[str, Any], totals_of: Any = None
) -> Plan:
    """Traces and plans ``tx.update`` on the gradients, the state and the parameters."""
    scale, others = extra.get("loss_scale"), {k: v for k, v in extra.items() if k != "loss_scale"}
    update = loss_scale.on_true_gradients(wrapping.with_extra_args(tx), scale, others)
    return find(
        TracedUpdate.of(update, *arguments, totals_of), unscaled=scale is not None, is_whole=True
    )


def _changes_nothing(arguments: tuple[Any, Any, Any], extra: dict[str, Any]) -> bool:
    """Outside ``jit`` nothing can be donated, so the pass is needed only in a few cases."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments))
    half = any(param.dtype in HALF_TYPES for param in arrays_in(arguments[2]))
    return not (
        traced or half or paging.is_on_host(arguments[2]) or extra.get("loss_scale") is not None
    )
