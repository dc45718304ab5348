"""Lets any transformation work with parameters in host memory, through copies on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from quantopt.ops import paging


def seen_by_update(arrays: list[Any], state: Any, params: Any) -> list[Any]:
    """Returns what to trace an update with. All but our own state is typed as if on the device.

    That includes Optax's state, which is on the host whenever the parameters are.
    """
    if not any(map(paging.is_away, jax.tree.leaves(params))):
        return arrays
    ours = set(map(id, _our_arrays(state, False)))
    return [x if id(x) in ours else paging.device_types(x) for x in arrays]


def _our_arrays(node: Any, is_ours: bool) -> Iterator[Any]:
    """Yields the arrays for which the nearest state around them is one of quantopt's."""
    library = type(node).__module__.partition(".")[0]
    if library in ("quantopt", "optax") or (
        type(node).__name__.endswith("State") and hasattr(node, "_fields")
    ):
        is_ours = library == "quantopt"
    if jax.tree_util.all_leaves([node]):
        yield from [node] * is_ours
    else:
        for child in jax.tree.leaves(node, is_leaf=lambda child: child is not node):
            yield from _our_arrays(child, is_ours)


class Copies:
    """Copies host arrays to the device where a jaxpr expects them there. XLA drops unread ones."""

    def __init__(self) -> None:
        self._sources: dict[int, tuple[Any, Any]] = {}

    def of(self, variables: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Returns the values, each in the memory that its variable has."""
        found = list(values)
        for i, (var, x) in enumerate(zip(variables, values, strict=False)):
            if paging.is_away(x, var.aval):
                found[i] = paging.to_device(x)
                self._sources[id(found[i])] = x, found[i]  # Keeps the copy's id in use.
        return found

    def source(self, x: Any) -> Any:
        """Returns the array on the host that ``x`` is a copy of, or else ``x``."""
        return self._sources.get(id(x), [x])[0]
