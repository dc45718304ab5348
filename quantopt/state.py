"""The optimizers' states. Their names and fields are part of the saved format.

Each moment is two trees shaped like the parameters: values or codes under Optax's name for it,
and metadata under that name plus ``_meta``. With ``codec="float32"`` the second is ``None``.
Each class is defined beside its rule, and pickles name it through this module.
"""

from __future__ import annotations

from typing import Any

from quantopt.ops.rules.adam import AdamState, AmsgradState
from quantopt.ops.rules.lion import LionState
from quantopt.ops.rules.sgd import DescentState, TraceState

__all__ = ["FORMAT_VERSION", "AdamState", "AmsgradState", "DescentState", "LionState", "TraceState"]

FORMAT_VERSION = 1
"""``format`` holds this many bytes of this value: a shape can be checked while tracing."""


def check_format(state: Any) -> None:
    """Raises unless this release can read ``state``."""
    if state.format.shape != (FORMAT_VERSION,):
        raise ValueError(
            f"The state's format tag has shape {state.format.shape}, but this quantopt reads "
            f"version {FORMAT_VERSION}, of shape ({FORMAT_VERSION},). If a later release wrote "
            "it, upgrade quantopt."
        )
    if state.count.dtype != "int32":
        raise ValueError(
            f"The state's count is {state.count.dtype}, not int32. Do not cast the state: pass "
            "the original through quantopt.convert_state."
        )
