"""Keeps state in pinned host memory, and brings it to the device one leaf at a time."""

from __future__ import annotations

import collections
import warnings
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from quantopt.ops.operands import Arrays, Operands, Results, Step

Space = jax.memory.Space
_Arrays = TypeVar("_Arrays", Operands, Results)

_MIN_VALUES = 4096
_IN_FLIGHT = 2  # Leaves on the device at once, so that copies can overlap a kernel.
_NOT_ON_HOST = (
    "paged=True, but this step was traced with state in device memory, where it will stay. Restore "
    "a checkpoint with the result of init as its target, or move it once with "
    "jax.device_put(state, jax.tree.map(lambda x: x.sharding, tx.init(params)))."
)


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def is_paged(array: Any) -> bool:
    """Whether an array of paged state rests on the host.

    ``jit`` gives a donated array to the first result of its shape and type, even one in another
    memory, and the process then aborts. A float moment looks like its parameter, so it is paged
    only where that saves something: when it is large, and there is an accelerator.
    """
    if array.dtype == jnp.uint32:  # Metadata goes with its codes.
        return True
    coded = jnp.issubdtype(array.dtype, jnp.integer)
    return array.size >= _MIN_VALUES and (coded or _has_accelerator())


def to_host(arrays: Any) -> Any:
    """Moves those of a tree's arrays that are paged to their devices' pinned host memory."""
    return jax.tree.map(lambda x: jax.device_put(x, Space.Host) if is_paged(x) else x, arrays)


def to_device(arrays: Any) -> Any:
    """Moves a tree of arrays to their devices' own memory."""
    return jax.device_put(arrays, Space.Device)


class Pager:
    """Runs the kernels of one step in turn. Each takes and returns state that is on the host."""

    def __init__(self) -> None:
        self._sent: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)

    def run(self, kernel: Step, x: Operands) -> Results:
        """Brings a leaf's state to the device, steps it, and sends it back."""
        state = x.moments, x.metas
        if not x.moments:
            return kernel(x)
        if not isinstance(x.moments[0], jax.core.Tracer):
            new = kernel(_with_state(x, to_device(state)))
            return _with_state(new, to_host((new.moments, new.metas)))

        # Traced state leaves as it came: scan, cond, MultiSteps and donation all demand that.
        homes = jax.tree.map(lambda array: jax.typeof(array).memory_space, state)
        if _has_accelerator() and is_paged(x.moments[0]) and homes[0][0] != Space.Host:
            warnings.warn(_NOT_ON_HOST, RuntimeWarning, stacklevel=1)
        if Space.Host not in jax.tree.leaves(homes):
            return kernel(x)
        if len(self._sent) == _IN_FLIGHT:
            # Nothing else keeps the scheduler from starting every leaf's copy at once.
            state, _ = lax.optimization_barrier((state, self._sent[0]))
        new = kernel(_with_state(x, to_device(state)))
        self._sent.append(jax.tree.map(jax.device_put, (new.moments, new.metas), homes))
        return _with_state(new, self._sent[-1])


def _with_state(arrays: _Arrays, state: tuple[Arrays, Arrays]) -> _Arrays:
    return arrays._replace(moments=state[0], metas=state[1])
