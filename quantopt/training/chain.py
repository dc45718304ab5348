"""``optax.chain``, with errors that explain a state of the wrong length."""

from __future__ import annotations

from typing import Any

import optax

from quantopt import rounding
from quantopt._engine import checks


def chain(*transformations: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """``optax.chain``, with the same state and results. Either works with :func:`in_place`.

    Args:
        *transformations: Applied in order.

    Examples:
        >>> tx = quantopt.chain(quantopt.clip_by_global_norm(1.0), quantopt.lion8bit(0.5))
        >>> params = jnp.zeros(8192)
        >>> params, state = quantopt.apply_gradients(tx, params + 3, tx.init(params), params)
        >>> params[:2].tolist()
        [-0.5, -0.5]
    """
    if not transformations:
        raise ValueError("chain needs at least one transformation.")
    for i, tx in enumerate(transformations):
        checks.transformation(f"Argument {i} of chain", tx)
    if len(transformations) > 1 and rounding.is_rounding(transformations[0]):
        raise ValueError("round_stochastically() has no effect on gradients. Put it last.")
    plain = optax.chain(*transformations)

    def update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if not isinstance(state, tuple | list) or len(state) != len(transformations):
            raise ValueError(
                f"The state must be a tuple of length {len(transformations)}, as init returns it, "
                f"got a {type(state).__name__}"
                + (f" of length {len(state)}" if isinstance(state, tuple | list) else "")
                + ". Pass another optimizer's state through quantopt.convert_state."
            )
        return plain.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(plain.init, update)
