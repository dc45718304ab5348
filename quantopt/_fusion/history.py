"""Looks at how the gradients were computed, to spare XLA some copies.

An optimizer is not shown the train step around it, so this follows a private attribute of JAX's
tracers. It gives only hints: if JAX drops the attribute, steps cost more and no result changes.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath

from quantopt._fusion.gradients import as_product
from quantopt._fusion.jaxprs import VIEWS
from quantopt._trees import Flat
from quantopt.ops import paging
from quantopt.ops.ordering import after, after_alike, is_for_cpu
from quantopt.ops.sharding import varying_axes

_SMALL = 1 << 14  # Copying a smaller weight costs less than ordering its step.
_VIEWS = (*VIEWS, "reshape", "convert_element_type")
_INDIVISIBLE = ("scan", "while", "cond")  # XLA gives all their results at once.


def is_computed(grad: jax.Array) -> bool:
    """Whether a gradient is computed in this trace, so that its memory is free after its step."""
    return equation_of(grad) is not None


def equation_of(value: Any) -> Any:
    """Returns the equation that has computed a tracer, or ``None``."""
    eqn = getattr(value, "parent", None)
    return eqn if hasattr(eqn, "in_tracers") and hasattr(eqn, "primitive") else None


def after_all(earlier: Sequence[Any]) -> jax.Array | None:
    """Returns a 1 that XLA can compute only after the large arrays in ``earlier``. CPU only."""
    signals = [
        _sample(x)
        for x in earlier
        if isinstance(x, jax.core.Tracer) and x.size >= _SMALL and not varying_axes(x)
    ]
    if not signals or not is_for_cpu():
        return None
    total = jnp.stack(signals)
    return after([total], jnp.ones_like(total, shape=()))


class WeightOrder:
    """Makes a step that overwrites a weight run after all other work that reads that weight.

    A backward pass multiplies by each layer's weight to get the gradient of the layer before. XLA's
    CPU compiler copies a weight twice unless it can prove that this is done before the step.

    Args:
        grads: The tree of gradients.
        shared: An array that every step already depends on, or ``None``.
    """

    def __init__(self, grads: Any, shared: Any = None) -> None:
        self._grads, self._shared = grads, shared

    @functools.cached_property
    def _found(self) -> tuple[dict[KeyPath, int], _Readers]:
        flat = Flat.of(self._grads)
        needs = [(*as_product(grad), self._shared) for grad in flat.leaves]
        needs = needs if len(needs) > 1 else []  # A lone step depends on all that we could find.
        return {path: i for i, path in enumerate(flat.paths)}, _Readers(needs)

    def after_readers(self, path: KeyPath, weight: Any, operand: jax.Array) -> jax.Array:
        """Returns ``operand``, made to depend on all else that reads ``weight``."""
        if weight.size < _SMALL or not isinstance(weight, jax.core.Tracer):
            return operand
        numbers, readers = self._found
        signals = readers.of(numbers[path], weight) if path in numbers else []
        return after_alike(signals, weight, operand)


class _Readers:
    """Finds the work that reads a weight, but that the weight's step does not depend on yet.

    Args:
        needs: For each step, the arrays that it already depends on, such as its gradient.
    """

    def __init__(self, needs: Sequence[Sequence[Any]]) -> None:
        # For each value and equation, a bit for each step that already depends on it.
        self._dependents: dict[int, int] = collections.defaultdict(int)
        self._results: dict[int, dict[int, Any]] = collections.defaultdict(dict)
        self._readers: dict[int, list[Any]] = collections.defaultdict(list)
        self._signals: dict[int, list[jax.Array]] = {}
        self._smallest = functools.cache(
            lambda eqn: min(x.size for x in self._results[eqn].values())
        )
        for step, arrays in enumerate(needs):
            for array in arrays:
                self._reach(array, 1 << step)
        for eqn in _latest_first([array for arrays in needs for array in arrays]):
            for operand in eqn.in_tracers:
                self._reach(operand, self._dependents[id(eqn)])
                if eqn.primitive.name not in _VIEWS:
                    self._readers[id(_behind_views(operand))].append(eqn)

    def _reach(self, value: Any, steps: int) -> None:
        if (eqn := equation_of(value)) is not None:
            self._dependents[id(value)] |= steps
            self._dependents[id(eqn)] |= steps
            self._results[id(eqn)][id(value)] = value

    def of(self, step: int, weight: jax.Array) -> list[jax.Array]:
        """Returns small arrays that exist only once those readers of a step's weight have run."""

        def is_ordered(eqn: Any) -> bool:
            parts = [id(eqn)] if eqn.primitive.name in _INDIVISIBLE else self._results[id(eqn)]
            return all(self._dependents[part] >> step & 1 for part in parts)

        def is_cheap(eqn: Any) -> bool:
            """A dependency may make XLA copy a result. That pays only if the result is small."""
            return self._smallest(id(eqn)) <= 2 * weight.size

        readers = filter(is_cheap, self._readers[id(weight)])
        return [signal for eqn in readers if not is_ordered(eqn) for signal in self._signal(eqn)]

    def _signal(self, eqn: Any) -> list[jax.Array]:
        """Returns one scalar for each set of devices that an equation's results differ over."""
        if id(eqn) not in self._signals:
            groups = collections.defaultdict(list)
            for value in self._results[id(eqn)].values():
                if value.size and jnp.issubdtype(value.dtype, jnp.floating):
                    groups[jax.typeof(value).manual_axis_type].append(_sample(value))
            self._signals[id(eqn)] = [sum(group[1:], group[0]) for group in groups.values()]
        return self._signals[id(eqn)]


@jax.jit
def _sample(value: jax.Array) -> jax.Array:
    if not jax.typeof(value).sharding.mesh.explicit_axes:  # Those cannot be sliced.
        value = lax.slice(value, [0] * value.ndim, [1] * value.ndim)
    return paging.to_device(value).max().astype(jnp.float32)


def _behind_views(value: Any) -> Any:
    while (eqn := equation_of(value)) is not None and eqn.primitive.name in _VIEWS:
        value = eqn.in_tracers[0]
    return value


def _latest_first(values: Sequence[Any]) -> list[Any]:
    """Returns the equations that ``values`` come from, each before those that it reads from."""
    order, seen, stack = [], set(), [(equation_of(value), False) for value in values]
    while stack:
        eqn, is_done = stack.pop()
        if is_done:
            order.append(eqn)
        elif eqn is not None and id(eqn) not in seen:
            seen.add(id(eqn))
            stack += [(eqn, True), *((equation_of(operand), False) for operand in eqn.in_tracers)]
    return order[::-1]
