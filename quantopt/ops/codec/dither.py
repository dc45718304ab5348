"""The offsets that are added to values before they are rounded to codes."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.codec.kinds import MomentKind

GOLDEN = np.uint32(0x9E3779B9)
WEYL = np.uint32(0xC13FA9A9)


def dither(kind: MomentKind, block: jax.Array, position: jax.Array, count: jax.Array) -> jax.Array:
    """Returns offsets in (0, 1) that make rounding unbiased, so that slow averages never stall.

    They form a Weyl sequence in the step count, which beats white noise, needs no key and lets a
    resumed run repeat exactly. Blocks share 16 shifts of one sequence, so a CPU can tabulate it.
    All three arguments are uint32.
    """
    if kind is MomentKind.MAXIMUM:
        return jnp.float32(0.5)
    salt = GOLDEN if kind.signed else np.uint32(0x6A09E667)
    index = ((block * GOLDEN) >> np.uint32(28)) * np.uint32(16) + position
    top = ((index * WEYL + count * salt) >> np.uint32(16)).astype(jnp.int32)
    return (top.astype(jnp.float32) + 0.5) * 2.0**-16
