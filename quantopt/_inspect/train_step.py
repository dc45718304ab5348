"""Traces and lowers a user's train step from shapes, however it is jitted or wrapped."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from quantopt._inspect.paged_inputs import paged_inputs

_JAX_JIT = type(jax.jit(abs))


class Findings(NamedTuple):
    """What a trace shows. Arrays are numbered as in ``TrainStep.arrays``.

    Attributes:
        paged: The arrays that are the state of a paged step.
        donated: Those to donate, unless ``jax.jit`` is the step's outermost wrapper.
        returned: The shape and dtype of each result.
        constant_bytes: The size of the arrays that the step closes over.
    """

    paged: set[int]
    donated: list[int]
    returned: set[Any]
    constant_bytes: int


class TrainStep:
    """A step and its arguments. Whatever is no array, such as a flag, is passed as it is.

    Attributes:
        arrays: The arrays among the arguments, or their shapes, by path.
    """

    def __init__(self, step: Callable[..., Any], args: Sequence[Any]) -> None:
        keywords: dict[str, Any] = {}
        while isinstance(step, functools.partial):
            args, keywords, step = (*step.args, *args), step.keywords | keywords, step.func
        self._step, self._given = step, (args, keywords)
        pairs, self._tree = jax.tree.flatten_with_path(self._given)
        self._leaves = [leaf for _, leaf in pairs]
        self.arrays = {path: leaf for path, leaf in pairs if _is_array(leaf)}

    def findings(self, shapes: Sequence[Any]) -> Findings:
        """Traces the step, with these shapes for its arrays."""
        with warnings.catch_warnings(action="ignore"):  # Lowering gives them again.
            jaxpr = self._traced(shapes, ()).jaxpr
        # jax.jit also takes Python's numbers as inputs, so only what has axes can be matched.
        inputs = (i for i, var in enumerate(jaxpr.invars) if var.aval.ndim)
        numbers = dict(zip(inputs, (n for n, x in enumerate(shapes) if x.ndim), strict=True))
        calls = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "jit"]
        donated = list(range(len(shapes)))
        if hasattr(self._step, "lower") or len(calls) == len(jaxpr.eqns) == 1:
            pairs = (zip(e.invars, e.params["donated_invars"], strict=True) for e in calls)
            given = {id(atom) for pair in pairs for atom, is_donated in pair if is_donated}
            donated = [n for n, var in enumerate(jaxpr.invars) if id(var) in given]
        paged = {numbers[i] for i in paged_inputs(jaxpr) if i in numbers}
        constants = {id(x): x.size * x.dtype.itemsize for x in _constants(jaxpr) if _is_array(x)}
        returned = {(aval.shape, aval.dtype) for aval in jaxpr.out_avals}
        return Findings(paged, donated, returned, sum(constants.values()))

    def lowered(self, shapes: Sequence[Any], donated: Sequence[int]) -> Any:
        """Lowers the step."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")
            return self._traced(shapes, donated).lower()

    def are_state(self) -> list[bool]:
        """Tells for each array whether it is inside a state of Optax's, ours or NNX's optimizer."""

        def is_state(node: Any) -> bool:
            library = type(node).__module__.partition(".")[0]
            is_ours = library in ("optax", "quantopt") and type(node).__name__.endswith("State")
            return is_ours or (library, type(node).__name__) == ("flax", "Optimizer")

        nodes = jax.tree.leaves(self._given, is_leaf=is_state)
        return [is_state(node) for node in nodes for x in jax.tree.leaves(node) if _is_array(x)]

    def _traced(self, shapes: Sequence[Any], donated: Sequence[int]) -> Any:
        if isinstance(self._step, _JAX_JIT):  # It may have options that only the outermost can.
            args, keywords = self._with(shapes)
            return self._step.trace(*args, **keywords)
        return jax.jit(lambda *arrays: self._call(arrays), donate_argnums=donated).trace(*shapes)

    def _call(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Also returns what NNX changes in place."""
        args, keywords = given = self._with(arrays)
        results = list(filter(_is_array, jax.tree.leaves(self._step(*args, **keywords))))
        known = set(map(id, [*arrays, *results]))
        return results + [x for x in jax.tree.leaves(given) if _is_array(x) and id(x) not in known]

    def _with(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = [next(given) if _is_array(leaf) else leaf for leaf in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for eqn in jaxpr.eqns:
        yield from (atom.val for atom in eqn.invars if isinstance(atom, core.Literal))
        for value in jax.tree.leaves(list(eqn.params.values())):
            yield from _constants(value) if hasattr(value, "eqns") else ()


def _is_array(leaf: Any) -> bool:
    return (
        hasattr(leaf, "shape")
        and hasattr(leaf, "dtype")
        and not isinstance(leaf, np.generic | type)
    )
