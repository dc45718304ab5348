"""Keeps state in pinned host memory, and moves it to the device and back."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import Mesh, NamedSharding

from quantopt.ops.operands import Operands
from quantopt.ops.ordering import is_for_cpu

Space = jax.memory.Space
HOST_KIND = "pinned_host"  # The memory kind of a sharding in Space.Host.

PAGING_OPTIONS: dict[str, Any] = {
    # Without it, GPUs before the H100 overlap no copy with their other work.
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # This pass counts host memory against the GPU's, and so recomputes for nothing.
    "xla_disable_hlo_passes": "rematerialization",
}

_MIN_VALUES = 4096
_IN_FLIGHT = 2  # Leaves on the device at once, so that copies can overlap a kernel.
_NOT_ON_HOST = (
    "paged=True, but this step was traced with state in device memory, where it will stay. Restore "
    "a checkpoint with the result of init as its target, or move it once with "
    "jax.device_put(state, jax.tree.map(lambda x: x.sharding, tx.init(params)))."
)


def is_paged(array: Any) -> bool:
    """Whether an array of paged state goes to the host. With no accelerator, floats do not."""
    if array.dtype == jnp.uint32:  # Metadata goes with its codes.
        return True
    coded = jnp.issubdtype(array.dtype, jnp.integer)
    return array.size >= _MIN_VALUES and (coded or not is_for_cpu())


def host_sharding(placed: Any) -> NamedSharding:
    """Returns the host memory of the devices in a sharding, or of the default one for ``None``."""
    placed = placed or jnp.zeros(()).sharding
    if not isinstance(placed, NamedSharding):
        # With no mesh, an array that Orbax restores to the host is traced as one on the device. A
        # mesh with no axes mends that.
        (device,) = placed.device_set
        placed = NamedSharding(Mesh(np.array(device), ()), jax.P())
    return placed.with_memory_kind(HOST_KIND)


def to_host(arrays: Any) -> Any:
    """Moves those of a tree's arrays that are paged to their devices' pinned host memory."""
    return jax.tree.map(lambda x: jax.device_put(x, Space.Host) if is_paged(x) else x, arrays)


def to_device(arrays: Any) -> Any:
    """Moves those of a tree's arrays that are on the host to their devices' own memory."""
    return jax.tree.map(lambda x: jax.device_put(x, Space.Device) if is_on_host(x) else x, arrays)


def beside(arrays: Any, others: Any) -> Any:
    """Moves each array that is on the device to the host, if its counterpart is there."""
    return jax.tree.map(
        lambda x, other: jax.device_put(x, Space.Host) if is_away(other) and not is_away(x) else x,
        arrays,
        None if arrays is None else others,
    )


def on_device(function: Callable[..., Any], first: Any, *rest: Any) -> jax.Array:
    """Calls ``function`` on the device, and pages its result if ``first`` was paged."""
    return beside(function(*to_device((first, *rest))), first)


def is_on_host(arrays: Any) -> bool:
    """Whether any of a tree's arrays is in host memory."""
    present = (x for x in jax.tree.leaves(arrays) if hasattr(x, "dtype"))
    return any(jax.typeof(x).memory_space == Space.Host for x in present)


def is_away(x: Any, expected: Any = None) -> bool:
    """Whether ``x`` is an array on the host, and any type that is ``expected`` is not."""
    if getattr(expected, "memory_space", None) == Space.Host:
        return False
    return isinstance(x, jax.Array) and is_on_host(x)


def device_types(tree: Any) -> Any:
    """Replaces each array on the host by the type that it would have on the device."""
    return jax.tree.map(
        lambda x: jax.typeof(x).update(memory_space=Space.Device) if is_away(x) else x, tree
    )


def call_body(body: Any, inputs: Sequence[Any]) -> list[Any]:
    """Calls a jaxpr. It fetches and casts each input on the host that it expects on the device."""
    pairs = zip(inputs, body.in_avals, strict=True)
    fetched = (to_device(x).astype(aval.dtype) if is_away(x, aval) else x for x, aval in pairs)
    return core.jaxpr_as_fun(body)(*fetched)


def is_placed_on_host(array: Any) -> bool:
    """Whether the sharding of an array, or of a shape that stands for one, names host memory."""
    return getattr(getattr(array, "sharding", None), "memory_kind", None) == HOST_KIND


def part_of(arrays: Any, start: Any, length: int, axis: int = 0) -> Any:
    """Returns a slice of each array, on the device.

    From the host, that is an asynchronous copy only along axis 0, and only if ``start`` is a
    constant or comes from a loop's carry. Otherwise a kernel reads it over the bus.
    """

    def cut(x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, start, length, axis, allow_negative_indices=False)

    return to_device(jax.tree.map(cut, arrays))


def with_part(arrays: Any, parts: Any, start: Any, axis: int = 0) -> Any:
    """Writes back what :func:`part_of` has read, to whichever memory each array is in."""

    def put(x: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(x, part, start, axis, allow_negative_indices=False)

    return jax.tree.map(put, arrays, beside(parts, arrays))


def warn_if_left_on_device(x: Operands) -> None:
    """Warns if traced state that should be on the host is not, since ``jit`` keeps it so."""
    if not x.moments or not isinstance(first := x.moments[0], jax.core.Tracer):
        return
    if not is_for_cpu() and is_paged(first) and not is_on_host(first):
        warnings.warn(_NOT_ON_HOST, RuntimeWarning, stacklevel=1)


class Pager:
    """Keeps only a few leaves' state on the device at once, by ordering their steps."""

    def __init__(self) -> None:
        self._sent: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)

    @property
    def earlier(self) -> Any:
        """The state that must be back on the host before the next leaf's is fetched."""
        return self._sent[0] if len(self._sent) == _IN_FLIGHT else ()

    def sent(self, state: Any) -> None:
        """Takes the new state of the leaf that has just been stepped."""
        self._sent.append(state)
