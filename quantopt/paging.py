"""Keeps state in pinned host memory, and brings it to the device one leaf at a time."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax

from quantopt.ops.step import Kernel, Operands, Plan, Results


def to_host(arrays: Any) -> Any:
    """Moves a tree of arrays to their devices' pinned host memory."""
    return jax.device_put(arrays, jax.memory.Space.Host)


def to_device(arrays: Any) -> Any:
    """Moves a tree of arrays to their devices' own memory."""
    return jax.device_put(arrays, jax.memory.Space.Device)


class Pager:
    """Wraps the kernel calls of one step, each of which takes and returns state on the host."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __call__(self, plan: Plan, x: Operands) -> Results:
        moments, metas = to_device((x.moments, x.metas))
        new = self._kernel(plan, x._replace(moments=moments, metas=metas))
        return Results(new.out, *to_host((new.moments, new.metas)))
