"""The offsets that are added to values before they are rounded to codes."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.codec.kinds import MomentKind

ONE_CODE = np.float32(2.0**32)
"""The distance between two codes, in the offsets' units. Leaving those unscaled saves a product."""

GOLDEN = np.uint32(0x9E3779B9)
WEYL = np.uint32(0xC13FA9A9)
# With GOLDEN, the fractional parts of (1 + sqrt(5)) / 2, sqrt(2) and (3 + sqrt(13)) / 2. Each is
# far from simple fractions, and no sum of their multiples is whole: moments round independently.
_UNSIGNED_STRIDE, _LATER_STRIDE = np.uint32(0x6A09E667), np.uint32(0x4D82B446)


def dither(
    kind: MomentKind,
    moment: int,
    block: jax.Array,
    position: jax.Array,
    count: jax.Array,
    slow: jax.Array | None = None,
) -> jax.Array:
    """Returns offsets of up to half a code. They make rounding unbiased, so averages never stall.

    They form a Weyl sequence in the step count, which beats white noise, needs no key and lets a
    resumed run repeat exactly. Blocks share shifts of one sequence, so a CPU can tabulate it.

    Args:
        kind: The moment's kind.
        moment: Its place among its rule's moments.
        block: The block's number, as uint32.
        position: Each value's place in the block, as uint32.
        count: The number of steps made so far, as uint32.
        slow: The blocks that have hardly moved in this step. Their grids move only when their
            peaks' rounding makes them, and so would meet the same phase of the sequence each time.
            These blocks take a hashed shift instead.
    """
    if kind is MomentKind.MAXIMUM:
        return jnp.float32(0)
    shift = ((block * GOLDEN) >> np.uint32(28)) * np.uint32(16)
    if slow is not None:
        mixed = (block * GOLDEN + count) * WEYL
        hashed = ((mixed ^ (mixed >> np.uint32(15))) * GOLDEN) >> np.uint32(24)
        shift = jnp.where(slow, hashed, shift)
    stride = (_LATER_STRIDE if moment else GOLDEN) if kind.signed else _UNSIGNED_STRIDE
    turn = position * WEYL + (shift * WEYL + count * stride)
    # A cast and not a bitcast, which Mosaic GPU would leave unsigned.
    return turn.astype(jnp.int32).astype(jnp.float32)
