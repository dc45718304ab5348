"""Steps the parameters in the same pass as the state, from any trainer."""

from __future__ import annotations

from typing import Any

import jax
import optax

from quantopt._engine import checks, recording
from quantopt._trees import Flat
from quantopt.training import handover
from quantopt.training.traced import TracedUpdate


def in_place(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes quantopt's kernels step the parameters themselves, so that no update is ever stored.

    Wrap the whole transformation, and use it as before: with Flax's ``TrainState``, with
    ``nnx.Optimizer``, or with ``update`` and ``optax.apply_updates`` in one jitted function.
    Donate the parameters and the state. A leaf is stepped in place if nothing but
    :func:`round_stochastically` or :func:`master_weights` changes its update after a quantopt
    optimizer has made it. Other leaves get their usual updates, and :func:`explain` lists them.

    The updates are ordinary arrays with the right values. Reading one, to log its norm for
    example, costs a second pass over that leaf's state. ``optax.snapshot`` in the chain does not.

    Args:
        tx: Any transformation. The result has the same state, so checkpoints are interchangeable.

    Examples:
        >>> tx = optax.chain(quantopt.clip_by_global_norm(1.0), quantopt.lion8bit(0.5))
        >>> tx = quantopt.in_place(tx)
        >>> def step(params, state):
        ...     updates, state = tx.update(params + 3, state, params)
        ...     return optax.apply_updates(params, updates), state
        >>> params = jnp.zeros(8192)
        >>> params, state = jax.jit(step, donate_argnums=(0, 1))(params, tx.init(params))
        >>> params[:2].tolist()
        [-0.5, -0.5]
    """
    checks.transformation("tx", tx)
    tx = optax.with_extra_args_support(tx) if isinstance(tx, optax.GradientTransformation) else tx

    def update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if params is None:
            raise ValueError(
                "in_place needs the parameters, but params is None. Call "
                "update(grads, state, params)."
            )
        updates, state, stepped = _update(tx, updates, state, params, extra)
        new, old = Flat.of(updates).leaves, Flat.of(params).leaves
        for i, param in stepped.items():
            handover.attach(new[i], old[i], param)
        return updates, state

    return optax.GradientTransformationExtraArgs(tx.init, update)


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
        **extra: Extra arguments for the transformations, such as ``loss_scale``.

    Returns:
        The new parameters and the new state.
    """
    checks.transformation("tx", tx)
    if params is None:
        raise ValueError("apply_gradients needs the parameters, but params is None.")
    updates, state, stepped = _update(tx, grads, state, params, extra)
    return apply_remaining(params, updates, stepped), state


def apply_remaining(
    params: optax.Params, updates: optax.Updates, stepped: dict[int, jax.Array]
) -> optax.Params:
    """Adds the updates to the parameters, but for those that have been ``stepped`` already."""
    flat = Flat.of(params)
    fix = "Pass gradients with the structure of the parameters."
    for i, update in enumerate(flat.match(updates, "params", "the updates", fix).leaves):
        if i in stepped:
            flat.leaves[i] = stepped[i]
        elif update is not None:
            flat.leaves[i] = optax.apply_updates(flat.leaves[i], update)
    return flat.rebuild(flat.leaves)


def _update(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    extra: dict[str, Any],
) -> tuple[optax.Updates, optax.OptState, dict[int, jax.Array]]:
    """Outside ``jit`` nothing can be donated, and inside another ``in_place`` that one decides."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((grads, state, params)))
    if not traced or recording.current():
        updates, state = tx.update(grads, state, params, **extra)
        return updates, state, {}
    return TracedUpdate.of(tx, lambda: grads, state, params, extra).run()
