"""Keeps state in pinned host memory, and brings it to the device one leaf at a time."""

from __future__ import annotations

import collections
import warnings
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from quantopt.ops.operands import Arrays, Operands, Results, Step
from quantopt.ops.ordering import barrier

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


def is_on_host(x: Operands) -> bool:
    """Whether any of a leaf's state is in host memory."""
    return any(jax.typeof(array).memory_space == Space.Host for array in x.moments + x.metas)


def warn_if_left_on_device(x: Operands) -> None:
    """Warns if traced state that should rest on the host does not, since ``jit`` keeps it so."""
    if not x.moments or not isinstance(first := x.moments[0], jax.core.Tracer):
        return
    if _has_accelerator() and is_paged(first) and jax.typeof(first).memory_space != Space.Host:
        warnings.warn(_NOT_ON_HOST, RuntimeWarning, stacklevel=1)


class Pager:
    """Keeps only a few leaves' state on the device at once, by making each wait for another."""

    def __init__(self) -> None:
        self._sent: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)

    @property
    def earlier(self) -> Any:
        """The state that must be back on the host before the next leaf's is fetched."""
        return self._sent[0] if len(self._sent) == _IN_FLIGHT else ()

    def sent(self, state: Any) -> None:
        """Takes the new state of the leaf that has just been stepped."""
        self._sent.append(state)


def on_device(kernel: Step, x: Operands, earlier: Any) -> Results:
    """Fetches a leaf's state once ``earlier`` has left the device, steps it, and sends it back."""
    if not is_on_host(x):
        return kernel(x)
    # The state leaves as it came: scan, cond, MultiSteps and donation all demand that.
    state = x.moments, x.metas
    homes = jax.tree.map(lambda array: jax.typeof(array).memory_space, state)
    if earlier:
        # Nothing else keeps the scheduler from starting every leaf's copy at once.
        state, _ = barrier((state, earlier))
    new = kernel(_with_state(x, to_device(state)))
    return _with_state(new, jax.tree.map(jax.device_put, (new.moments, new.metas), homes))


def _with_state(arrays: _Arrays, state: tuple[Arrays, Arrays]) -> _Arrays:
    return arrays._replace(moments=state[0], metas=state[1])
