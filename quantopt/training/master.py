"""Keeps a byte beside each 16-bit weight, so that its steps add up as in 24 bits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from quantopt._engine import placement, wrapping
from quantopt._fusion.rounding import Rounder, Rounding
from quantopt._trees import Flat, leaf_name
from quantopt.rounding import is_half


class MasterWeightsState(NamedTuple):
    """State of :func:`~quantopt.master_weights`.

    Attributes:
        steps: The steps made, which seed the rounding of the last bit.
        correction: For each 16-bit weight, its next 8 bits as int8. A wider leaf has ``None``.
    """

    steps: jax.Array
    correction: optax.Params


def _init(params: optax.Params) -> MasterWeightsState:
    def zeros(path: KeyPath, param: Any) -> jax.Array | None:
        half = param is not None and is_half("master_weights", path, param)
        return placement.zeros(param, param.shape, jnp.int8) if half else None

    flat = Flat.of(params)
    corrections = flat.rebuild(list(map(zeros, flat.paths, flat.leaves)))
    return MasterWeightsState(jnp.zeros((), jnp.int32), corrections)


def _step_leaf(
    path: KeyPath, update: Any, param: Any, old: Any, count: jax.Array, rounder: Rounder
) -> tuple[Any, Any]:
    """Returns the update that lands on the nearest 16-bit value, and the new correction."""
    if update is None or (old is None and not is_half("master_weights", path, param)):
        return update, old
    found = None if old is None else (old.dtype, old.shape)
    if not is_half("master_weights", path, param) or found != (jnp.int8, param.shape):
        raise ValueError(
            f"{leaf_name(path)} is {param.dtype}{list(param.shape)}, but its correction is "
            f"{found}. Cast the weights first, and then call init."
        )
    new = rounder.round(path, Rounding.MASTER_WEIGHTS, update, param, count, old)
    return new.update, new.correction


def _update(
    updates: optax.Updates, state: MasterWeightsState, params: Any = None, **extra: Any
) -> tuple[optax.Updates, MasterWeightsState]:
    flat, leaves = wrapping.match_params("master_weights", updates, params)
    old = flat.match(state.correction, "the updates", "the state", "Call init on these weights.")
    step = functools.partial(_step_leaf, count=state.steps, rounder=Rounder())
    pairs = list(map(step, flat.paths, flat.leaves, leaves, old.leaves))
    new = MasterWeightsState(optax.safe_increment(state.steps), old.rebuild([c for _, c in pairs]))
    return flat.rebuild([update for update, _ in pairs]), new


def master_weights() -> optax.GradientTransformationExtraArgs:
    """At the end of a chain, keeps one more byte for each bfloat16 or float16 weight.

    Steps then add up as in 24 bits, and the model sees the nearest 16-bit value. Where
    :func:`round_stochastically` is right on average, this is right in each step, for a quarter of
    the memory of a float32 copy. It works after any optimizer. Under :func:`in_place`, a quantopt
    optimizer does it in its kernel, in place of its own rounding. Wider parameters are left alone.

    Examples:
        >>> tx = optax.chain(quantopt.sgd(1e-3), quantopt.master_weights())
        >>> params = jnp.ones(8192, jnp.bfloat16)
        >>> state, grads = tx.init(params), params
        >>> for _ in range(4):  # Each step is a quarter of the gap to the next bfloat16.
        ...     params, state = quantopt.apply_gradients(tx, grads, state, params)
        >>> float(params.min()), float(params.max())
        (0.99609375, 0.99609375)
    """
    return wrapping.named("master_weights", _init, _update)
