"""Says which kernel runs here."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from quantopt.ops import backends
from quantopt.ops.backends import cpu
from quantopt.ops.backends.base import Target
from quantopt.report import BackendInfo


def backend_info(device: Any = None) -> BackendInfo:
    """Says which kernel ``backend="auto"`` runs, and why. On an accelerator it first tries it.

    Args:
        device: The ``jax.Device`` to ask about; by default this process's first.
    """
    device = jax.local_devices()[0] if device is None else device
    if not hasattr(device, "platform"):
        raise TypeError(f"device must be one of jax.devices(), got {device!r}.")
    target = dataclasses.replace(Target.of(device), interpret="")
    choice, isas = backends.choose("auto", target, *backends.usual_step()), cpu.load().isas
    isa = (target.isa or isas[0]) if choice.backend is cpu.BACKEND else None
    return BackendInfo(device.platform, choice.backend.name, choice.reason, isa, isas)
