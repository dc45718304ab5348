"""Operations for which a GPU has shorter code than any compiler finds from their definitions.

Each is jitted so that it keeps its name in a jaxpr. ``backends/mosaic_maths.py`` has PTX under
those names, and every other back end runs what is written here.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.jit
def next_phase(x: jax.Array) -> jax.Array:
    """Returns ``x``. A GPU starts no later work before this point, which spares registers."""
    return x


@jax.jit
def abs_or_zero(x: jax.Array) -> jax.Array:
    """Returns ``|x|``, with zero for NaN."""
    return jnp.where(jnp.isnan(x), jnp.zeros_like(x), jnp.abs(x))


@jax.jit
def bits_of_result(x: jax.Array) -> jax.Array:
    """Returns the bits of an arithmetic result, with a NaN that adding 16 bits leaves a NaN."""
    return jnp.where(jnp.isnan(x), np.int32(0x7FC00000), lax.bitcast_convert_type(x, jnp.int32))


@jax.jit
def upper_halves(bits: jax.Array) -> jax.Array:
    """Returns the upper 16 bits of each int32 as a bfloat16."""
    return lax.bitcast_convert_type(bits & np.int32(-(2**16)), jnp.float32).astype(jnp.bfloat16)
