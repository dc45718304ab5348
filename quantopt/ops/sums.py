"""Adds a gradient to an accumulator of floats."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from quantopt.ops import stochastic
from quantopt.ops.operands import Operands, split_scalars
from quantopt.ops.rules import Average


def add(x: Operands) -> jax.Array:
    """Returns the new sum, in its own dtype. A part with no share in it may hold NaN."""
    (old,), (shared, own) = x.moments, split_scalars(list(x.scalars))
    keep, gain = Average.Scalars(*own)[:2]
    term = jnp.where(gain == 0, 0, x.grad.astype(jnp.float32) * (gain * shared.grad_scale))
    new = term + jnp.where(keep == 0, 0, keep * old.astype(jnp.float32))
    if old.dtype not in stochastic.HALF_TYPES:
        return jnp.where(shared.skip != 0, old, new)
    # Late terms are below the sum's spacing.
    key = stochastic.Key(stochastic.UPDATE_STRIDE, x.step_count, x.seed, term)
    new = stochastic.round_to(new, old.dtype, key)
    # Without the barrier, XLA keeps a float32 copy for the sum's readers.
    return jax.lax.optimization_barrier(jnp.where(shared.skip != 0, old, new.astype(old.dtype)))
