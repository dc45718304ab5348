"""The optimizers' states. Their names and fields are part of the saved format.

Each moment is two trees shaped like the parameters: values or codes under Optax's name for it,
and metadata under that name plus ``_meta``. With ``codec="float32"`` the second is ``None``.
Each class is defined beside its rule, and pickles name it through this module.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from quantopt.ops.rules.adam import AdamState, AmsgradState
from quantopt.ops.rules.ademamix import AdemamixState
from quantopt.ops.rules.average import AverageState
from quantopt.ops.rules.lion import LionState
from quantopt.ops.rules.rms import AdagradState, RmsState
from quantopt.ops.rules.sgd import DescentState, TraceState, UpdateTraceState
from quantopt.ops.rules.store import PositiveField, SignedField

__all__ = [
    "FORMAT_VERSION",
    "AdagradState",
    "AdamState",
    "AdemamixState",
    "AmsgradState",
    "AverageState",
    "DescentState",
    "LionState",
    "PositiveField",
    "RmsState",
    "SignedField",
    "TraceState",
    "UpdateTraceState",
]

FORMAT_VERSION = 1
"""``format`` holds this many bytes of this value: a shape can be checked while tracing."""


def check_format(state: Any) -> None:
    """Raises unless this release can read ``state``."""
    (tag,) = jax.tree.leaves(state.format)
    if tag.shape[-1:] != (FORMAT_VERSION,):
        raise ValueError(
            f"The state's format tag has shape {tag.shape}, but this quantopt reads version "
            f"{FORMAT_VERSION}, of shape ({FORMAT_VERSION},). If a later release wrote it, upgrade "
            "quantopt."
        )
    if tag.ndim > 1:
        raise ValueError(
            f"The state is a batch of states, with the leading axes {tag.shape[:-1]} that vmap or "
            "pmap gave it. Call this under the same vmap or pmap, or take one state from the batch "
            "with jax.tree.map(lambda x: x[0], state)."
        )


def read_count(state: Any) -> jax.Array:
    """Returns the steps made as int32, whatever kind of integer the user has set them to."""
    count = jnp.asarray(*jax.tree.leaves(state.count))
    if not jnp.issubdtype(count.dtype, jnp.integer) or count.ndim:
        raise ValueError(
            f"The state's count is {count.dtype}{list(count.shape)}, not one integer. Do not cast "
            "the state: pass the original through quantopt.convert_state."
        )
    return count.astype(jnp.int32)
