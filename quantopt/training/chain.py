"""The one-pass step, and chains that keep it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import optax

from quantopt import rounding

STOCHASTIC = "quantopt_round_stochastically"
"""The extra argument by which a chain asks its optimizer to round in its own pass."""

Apply = Callable[..., tuple[optax.Params, optax.OptState]]


class Fused(optax.GradientTransformationExtraArgs):
    """An ``(init, update)`` pair that can also step the parameters itself."""

    apply: Apply

    @classmethod
    def of(cls, init: Callable[..., Any], update: Callable[..., Any], apply: Apply) -> Fused:
        """``apply`` takes what ``update`` does, and returns new parameters in place of updates."""
        fused = cls(init, update)
        fused.apply = apply
        return fused


def _apply_of(tx: object) -> Apply | None:
    # A copy made field by field, as by `_replace`, may have another update and has no apply.
    return getattr(tx, "apply", None) if isinstance(tx, Fused) else None


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """``optax.chain``, with the same state, that :func:`apply_gradients` also accepts.

    Args:
        *transformations: Applied in order. The one-pass step needs a quantopt optimizer last,
            or followed only by :func:`round_stochastically`.

    Examples:
        >>> tx = quantopt.chain(optax.clip_by_global_norm(1.0), quantopt.lion8bit(0.5))
        >>> params = jnp.zeros(8192)
        >>> params, state = quantopt.apply_gradients(tx, params + 3, tx.init(params), params)
        >>> params[:2].tolist()
        [-0.5, -0.5]
    """
    if not transformations:
        raise ValueError("chain needs at least one transformation.")
    for i, tx in enumerate(transformations):
        if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
            raise TypeError(
                f"Argument {i} of chain must be an optax.GradientTransformation, got {tx!r}. Call "
                "each optimizer, and pass them one by one."
            )
    plain = optax.chain(*transformations)
    rounds = len(transformations) > 1 and rounding.is_rounding(transformations[-1])
    *head, last = transformations[: len(transformations) - rounds]
    apply_last = _apply_of(last)
    if apply_last is None:
        return plain
    before = optax.chain(*head) if head else optax.with_extra_args_support(optax.identity())

    def check(state: Any) -> None:
        if not isinstance(state, tuple | list) or len(state) != len(transformations):
            raise ValueError(
                f"The state must be a tuple of length {len(transformations)}, as init returns it, "
                f"got a {type(state).__name__}"
                + (f" of length {len(state)}" if isinstance(state, tuple | list) else "")
                + ". Pass another optimizer's state through quantopt.convert_state."
            )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        check(state)
        return plain.update(updates, state, params, **extra)

    def apply(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        check(state)
        grads, head_state = before.update(grads, tuple(state[: len(head)]), params, **extra)
        if rounds:
            extra[STOCHASTIC] = True
        params, last_state = apply_last(grads, state[len(head)], params, **extra)
        return params, (*head_state, last_state, *map(rounding.advance, state[len(head) + 1 :]))

    return Fused.of(plain.init, update, apply)


def apply_gradients(
    tx: optax.GradientTransformation,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    **extra: Any,
) -> tuple[optax.Params, optax.OptState]:
    """Does ``tx.update`` and ``optax.apply_updates`` in one pass over memory.

    Under ``jit``, with ``params`` and ``state`` donated, both change in place and no update is
    ever stored.

    Args:
        tx: A quantopt optimizer, or a :func:`chain` that ends in one.
        grads: The gradients.
        state: The optimizer's state.
        params: The parameters.
        **extra: Extra arguments for the transformations, such as ``loss_scale``.

    Returns:
        The new parameters and the new state.
    """
    apply = _apply_of(tx)
    if apply is None:
        raise TypeError(
            f"tx must be a quantopt optimizer, or a quantopt.chain that ends in one, got a "
            f"{type(tx).__name__}. Replace optax.chain with quantopt.chain, or use tx.update and "
            "optax.apply_updates."
        )
    if params is None:
        raise ValueError("apply_gradients needs the parameters, but params is None.")
    return apply(grads, state, params, **extra)
