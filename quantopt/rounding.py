"""Keeps low-precision parameters moving when their steps are below their spacing."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from quantopt._engine import misuse, recording
from quantopt._trees import Flat, leaf_name, leaf_seed
from quantopt.ops import stochastic


class RoundingState(NamedTuple):
    """State of :func:`round_stochastically`: the steps made, which seed its draws."""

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
    if params is None:
        raise ValueError(
            "round_stochastically needs the parameters, but params is None. Call "
            "update(grads, state, params)."
        )

    def rounded(path: KeyPath, update: Any, param: Any) -> Any:
        if update is None or not is_half("round_stochastically", path, param):
            return update
        misuse.check_rounded_once(path, update, "round_stochastically")
        old = param.astype(jnp.float32)
        exact = old + update.astype(jnp.float32)
        new = stochastic.round_to(
            exact, param.dtype, state.steps.astype(jnp.uint32), seed=leaf_seed(path)
        )
        result = jnp.where(jnp.isfinite(old), (new - old).astype(update.dtype), update)
        if (origin := recording.origin_of(update)) and origin.call.param is param:
            recording.pass_on(result, origin._replace(rounded=True))
        misuse.ROUNDED.add(result, "round_stochastically")
        return result

    flat = Flat.of(updates)
    fix = "Pass updates with the structure of the parameters."
    leaves = flat.match(params, "the updates", "params", fix).leaves
    return flat.rebuild(list(map(rounded, flat.paths, flat.leaves, leaves))), RoundingState(
        optax.safe_increment(state.steps)
    )


def is_rounding(tx: optax.GradientTransformation) -> bool:
    """Whether ``tx`` is what :func:`round_stochastically` returns."""
    return tx.update is _update


def round_stochastically() -> optax.GradientTransformationExtraArgs:
    """At the end of a chain, makes bfloat16 and float16 parameters round without bias.

    Rounding to nearest loses every step below half a parameter's spacing. This changes each update
    so that ``optax.apply_updates`` lands on one of the two nearest values, with the right mean.
    Under :func:`in_place`, a quantopt optimizer that comes just before does it in its kernel.
    It needs no key, and leaves wider parameters alone.

    Examples:
        >>> tx = optax.chain(quantopt.lion8bit(1e-3), quantopt.round_stochastically())
        >>> params = jnp.ones(8192, jnp.bfloat16)
        >>> params, _ = quantopt.apply_gradients(tx, params, tx.init(params), params)
        >>> round(float(params.mean(dtype=jnp.float32)), 3)
        0.999
    """
    return optax.GradientTransformationExtraArgs(_init, _update)
