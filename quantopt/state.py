"""The optimizers' states. Their names and fields are part of the saved format.

Each moment is two trees shaped like the parameters: values or codes under Optax's name for it,
and metadata under that name plus ``_meta``. With ``codec="float32"`` the second is ``None``.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import chex

FORMAT_VERSION = 1
"""``format`` holds this many bytes of this value: a shape can be checked while tracing."""


class DescentState(NamedTuple):
    """State of SGD without momentum."""

    count: chex.Array  # type: ignore[assignment]
    format: chex.Array


class TraceState(NamedTuple):
    """State of SGD with momentum."""

    count: chex.Array  # type: ignore[assignment]
    trace: chex.ArrayTree
    trace_meta: chex.ArrayTree | None
    format: chex.Array


class LionState(NamedTuple):
    """State of Lion."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    format: chex.Array


class AdamState(NamedTuple):
    """State of Adam and its variants. Codes in ``mu`` hold its ratio to the root of ``nu``."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    nu: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    nu_meta: chex.ArrayTree | None
    format: chex.Array


class AmsgradState(NamedTuple):
    """State of an Adam variant that keeps the maximum of its second moment."""

    count: chex.Array  # type: ignore[assignment]
    mu: chex.ArrayTree
    nu: chex.ArrayTree
    nu_max: chex.ArrayTree
    mu_meta: chex.ArrayTree | None
    nu_meta: chex.ArrayTree | None
    nu_max_meta: chex.ArrayTree | None
    format: chex.Array


BY_MOMENTS: dict[tuple[str, ...], Any] = {
    (): DescentState,
    ("trace",): TraceState,
    ("mu",): LionState,
    ("mu", "nu"): AdamState,
    ("mu", "nu", "nu_max"): AmsgradState,
}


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
