"""The optimizers' states. Their names and fields are part of the saved format.

Each moment is two trees shaped like the parameters: values or codes under Optax's name for it,
and metadata under that name plus ``_meta``. With ``codec="float32"`` the second is ``None``.
Each class is defined beside its rule, and pickles name it through this module.
"""

from __future__ import annotations

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
"""``format`` holds this many bytes: a shape can be checked while tracing."""


class Variant(enum.IntEnum):
    """The first byte of ``format``, which tells apart the optimizers that share Adam's fields."""

    UNSAID = 1
    ADAM = 2
    ADABELIEF = 3
    CORRECTED_MAXIMUM = 4
    ADABELIEF_WITH_CORRECTED_MAXIMUM = 5

    @property
    def has_belief(self) -> bool:
        """Whether ``nu`` is of the gradient's distance from ``mu``."""
        return self in (Variant.ADABELIEF, Variant.ADABELIEF_WITH_CORRECTED_MAXIMUM)

    def check(self, found: Variant) -> None:
        """Raises if this optimizer would misread a state that says ``found``."""
        if found in (Variant.UNSAID, self):
            return
        if found.has_belief != self.has_belief:
            names = ["Adam", "AdaBelief"][:: -1 if found.has_belief else 1]
            difference = "The state is {}'s, but tx is {}, whose nu".format(*names)
        else:
            difference = (
                "quantopt.amsgrad takes its maximum after bias correction, and other optimizers "
                "with amsgrad=True take it before. So the state's nu_max"
            )
        raise ValueError(
            f"{difference} means something else. Continue with the optimizer that saved the state."
        )


def variant_of(state: Any) -> Variant:
    """Reads a state's tag, outside ``jit``. A state that has been zeroed says nothing."""
    (tag,) = jax.tree.leaves(state.format)
    value = int(np.asarray(tag)[0])
    return Variant(value) if value in set(Variant) else Variant.UNSAID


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


def saturated(count: Any) -> jax.Array:
    """Returns any kind of integer as int32. It stops at the greatest, as Optax's counts do."""
    most = np.iinfo(np.int32).max
    if isinstance(count, int | np.ndarray | np.integer):  # JAX would cut these to 32 bits first.
        count = np.minimum(np.asarray(count, np.int64), most)
    count = jnp.asarray(count)
    is_wider = jnp.issubdtype(count.dtype, jnp.integer) and jnp.iinfo(count.dtype).max > most
    return (jnp.minimum(count, most) if is_wider else count).astype(jnp.int32)


def read_count(state: Any) -> jax.Array:
    """Returns the steps made as int32, whatever kind of integer the user has set them to."""
    (count,) = jax.tree.leaves(state.count)
    dtype, shape = np.dtype(getattr(count, "dtype", type(count))), np.shape(count)
    if not jnp.issubdtype(dtype, jnp.integer) or shape:
        raise ValueError(
            f"The state's count is {dtype}{list(shape)}, not one integer. Do not cast the state: "
            "pass the original through quantopt.convert_state."
        )
    return saturated(count)


def float_average(count: jax.Array, values: Any) -> AverageState:
    """Wraps a plain tree of floats as the state that the kernel of an average takes."""
    return AverageState(count, values, None, jnp.ones(FORMAT_VERSION, jnp.uint8))
