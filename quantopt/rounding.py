"""Keeps low-precision parameters moving when their steps are below their spacing."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from quantopt._engine import wrapping
from quantopt._fusion.rounding import Rounder, Rounding
from quantopt._trees import leaf_name
from quantopt.ops import stochastic


class RoundingState(NamedTuple):
    """State of :func:`round_stochastically`: the steps made, which seed its random bits."""

    steps: jax.Array


def is_half(name: str, path: KeyPath, param: Any) -> bool:
    """Whether a parameter has 16 bits. If it has fewer, this raises on behalf of ``name``."""
    dtype = getattr(param, "dtype", jnp.float32)
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 16:
        raise TypeError(
            f"{name} rounds bfloat16 and float16, but {leaf_name(path)} is {dtype}. Keep the "
            "weights in 16 bits or more, and cast them for the forward pass."
        )
    return dtype in stochastic.HALF_TYPES


def _init(params: optax.Params) -> RoundingState:
    return RoundingState(jnp.zeros((), jnp.int32))


def _update(
    updates: optax.Updates, state: RoundingState, params: optax.Params | None = None, **extra: Any
) -> tuple[optax.Updates, RoundingState]:
    flat, weights = wrapping.match_params("round_stochastically", updates, params)
    rounder, rounding = Rounder(), Rounding.ROUND_STOCHASTICALLY

    def rounded(path: KeyPath, update: Any, param: Any) -> Any:
        if update is None or not is_half("round_stochastically", path, param):
            return update
        return rounder.round(path, rounding, update, param, state.steps).update

    new = RoundingState(optax.safe_increment(state.steps))
    return flat.rebuild(list(map(rounded, flat.paths, flat.leaves, weights))), new


def round_stochastically() -> optax.GradientTransformationExtraArgs:
    """At the end of a chain, makes bfloat16 and float16 parameters round without bias.

    Rounding to nearest loses every step below half a parameter's spacing. This changes each update
    so that ``optax.apply_updates`` lands on one of the two nearest values, with the right mean.
    quantopt's optimizers do that by themselves, so it is for chains that have none, such as
    ``optax.adamw``. It needs no key, and leaves wider parameters alone.

    Examples:
        >>> tx = optax.chain(optax.lion(1e-3), quantopt.round_stochastically())
        >>> params = jnp.ones(8192, jnp.bfloat16)
        >>> params, _ = quantopt.apply_gradients(tx, params, tx.init(params), params)
        >>> round(float(params.mean(dtype=jnp.float32)), 3)
        0.999
    """
    return wrapping.named("round_stochastically", _init, _update)
