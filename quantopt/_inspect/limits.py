"""How much of a device's memory and of the host's JAX takes, and the variables that change that."""

from __future__ import annotations

import math
import os
from typing import Any

import jax

from quantopt._inspect.cards import Card

_USUAL_SHARE, _GREATEST_SHARE = 0.75, 0.95  # Of a GPU. CUDA itself needs the rest.
_SHARE, _OLD_SHARE = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PINNED, _USUAL_PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_GROWS = jax.__version_info__ >= (0, 12, 1)  # With no share set, JAX goes past the usual one.


def on_device(card: Card | None, device: Any, peak: int) -> tuple[int, dict[str, str], list[str]]:
    """Returns the bytes that JAX can have, any variable that it needs to get them, and notes."""
    if card is None and device.platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), {}, []
    if card is None and device.platform != "gpu":
        return device.memory_stats()["bytes_limit"], {}, []
    given = None if card else os.environ.get(_SHARE) or os.environ.get(_OLD_SHARE)
    share = float(given.rstrip("+")) if given else _USUAL_SHARE
    grows = given.endswith("+") if given else _GROWS and card is None
    memory = card.memory if card else getattr(device, "device_memory_bytes_limit", None)
    memory = memory or device.memory_stats()["bytes_limit"] / (1 if grows else share)
    limit = int(memory * max(share, _GREATEST_SHARE))
    if grows or not share * memory < peak <= limit:
        return limit, {}, []
    notes = [f"Unset {_OLD_SHARE}: JAX refuses the two together."] * (_OLD_SHARE in os.environ)
    return limit, {_SHARE: str(_GREATEST_SHARE)}, notes


def on_host(peak: int) -> tuple[dict[str, str], list[str]]:
    """Returns the variable that bounds a GPU's pinned memory, and a note on how much is pinned.

    XLA pins regions that double in size, and cuts the last one to its limit.
    """
    if not peak:
        return {}, []
    limit, doubled = math.ceil(1.03 * peak / 2**30), 1 << (peak - 1).bit_length()
    note = f"With that limit, XLA pins {min(limit << 30, doubled) / 1e9:.1f} GB of host memory."
    if peak > _USUAL_PINNED_GIB << 30:
        note += f" Without it, the step fails at {_USUAL_PINNED_GIB} GiB."
    elif doubled > limit << 30:
        note += f" Without it, that is up to {doubled / 1e9:.1f} GB."
    return {_PINNED: str(limit)}, [note]
