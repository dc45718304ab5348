"""``optax.chain``, with an error for an optimizer that has not been called."""

from __future__ import annotations

import optax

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
    return optax.chain(*transformations)
