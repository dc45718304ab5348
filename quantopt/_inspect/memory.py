"""Counts what a state costs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath

from quantopt._engine.moments import is_ours, map_our_states
from quantopt._trees import Flat, leaf_name, short_name
from quantopt.ops import paging, rules
from quantopt.report import LARGE, LeafMemory, MemoryReport


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0


def _leaves(state: Any) -> Iterator[tuple[KeyPath, LeafMemory]]:
    names = rules.BY_STATE_CLASS[type(state)].moments
    fields = [getattr(state, name + suffix) for suffix in ("", "_meta") for name in names]
    trees = [Flat.of(field) for field in fields if field is not None]
    for i, path in enumerate(trees[0].paths if trees else ()):
        first = trees[0].leaves[i]
        if first is None:
            continue
        # A first moment's dtype is unsigned only where two codes share a byte.
        storage = {"int8": "8bit", "uint8": "4bit"}.get(first.dtype.name, first.dtype.name)
        values = len(names) * math.prod(first.shape) * (2 if storage == "4bit" else 1)
        nbytes = sum(_nbytes(tree.leaves[i]) for tree in trees)
        yield path, LeafMemory(short_name(path), first.shape, storage, values, nbytes)


def _moments(state: optax.OptState) -> Iterator[tuple[Any, KeyPath, LeafMemory]]:
    """Yields each of our states with each of its leaves, named by both if two share a parameter."""
    found = [
        (place, each, path, leaf)
        for place, each in jax.tree.leaves_with_path(state, is_leaf=is_ours)
        if is_ours(each)
        for path, leaf in _leaves(each)
    ]
    holders = Counter(path for _, _, path, _ in found)
    for place, each, path, leaf in found:
        name = short_name(place + path) if holders[path] > 1 else leaf.name
        yield each, path, leaf._replace(name=name)


def _others(state: optax.OptState) -> Iterator[LeafMemory]:
    flat = Flat.of(map_our_states(lambda _: None, state))
    for path, array in zip(flat.paths, flat.leaves, strict=True):
        if _nbytes(array) and array.size >= LARGE:
            yield LeafMemory(
                short_name(path), array.shape, str(array.dtype), array.size, _nbytes(array)
            )


def memory_report(state: optax.OptState, params: optax.Params | None = None) -> MemoryReport:
    """Counts a state's bytes, leaf by leaf. Print the result for a table.

    Args:
        state: Any Optax state. ``jax.eval_shape(tx.init, params)`` gives one without allocating it.
        params: The parameters, or their shapes. With them, the total is compared with what Optax
            would hold, which for bfloat16 weights is half of what float32 takes.

    Examples:
        >>> params = {"w": jnp.ones((64, 1024), jnp.bfloat16)}
        >>> print(quantopt.memory_report(quantopt.lion8bit(1e-4).init(params), params))
        leaf  shape       storage   bytes
        w     (64, 1024)  8bit     67,584
        State: 67,589 bytes, 51.6% of the 131,077 that Optax takes; 100.0% of the moments' ...
    """
    if isinstance(state, optax.GradientTransformation):
        raise TypeError("memory_report takes a state, got an optimizer. Pass tx.init(params).")
    found = list(_moments(state))
    nbytes, optax_nbytes = sum(map(_nbytes, jax.tree.leaves(state))), None
    if params is not None:
        by_path, optax_nbytes = Flat.of(params).by_path(), nbytes
        for each, path, leaf in found:
            if path not in by_path:
                raise ValueError(
                    f"The state has {leaf_name(path)}, but params does not. Pass its own."
                )
            moments = len(rules.BY_STATE_CLASS[type(each)].moments)
            optax_nbytes += moments * _nbytes(by_path[path]) - leaf.nbytes
    leaves = tuple(leaf for _, _, leaf in found)
    on_host = sum(map(_nbytes, filter(paging.is_placed_on_host, jax.tree.leaves(state))))
    return MemoryReport(leaves, nbytes, tuple(_others(state)), optax_nbytes, on_host)
