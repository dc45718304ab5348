"""Traces an update function, and names the inputs and outputs of its jaxpr."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax
from jax.extend import core
from jax.tree_util import KeyPath, PyTreeDef

from quantopt._fusion import gradients, jaxprs
from quantopt._fusion.host_copies import seen_by_update
from quantopt._fusion.jaxprs import Atom
from quantopt._fusion.primitive import quantopt_p
from quantopt._trees import Flat, arrays_in

UpdateFunction = Callable[
    [optax.Updates, optax.OptState, Any], tuple[optax.Updates, optax.OptState]
]


@dataclasses.dataclass(frozen=True)
class TracedUpdate:
    """One call of an update function, as a jaxpr in which no ``jit`` hides our operations.

    Attributes:
        arguments: The gradients, the state and the parameters that it was called with.
        jaxpr: Takes ``inputs``, and then any ``totals``. It returns the leaves of the updates, and
            then those of the new state.
        inputs: The arrays in ``arguments``. For a gradient from ``gradients.scale``, this is the
            unscaled array. The jaxpr repeats the scaling, so that the plan can fold it in.
        out_tree: The structure of the updates and the new state.
        grads: The input for each gradient.
        old_state: The input for each leaf of the state, or ``None`` if that is no array.
        params: The input for each parameter.
        totals: The inputs for the totals of each gradient, if the caller will supply those.
        updates: The output for each update.
        new_state: The output for each leaf of the new state.
    """

    arguments: tuple[optax.Updates, optax.OptState, Any]
    jaxpr: core.ClosedJaxpr
    inputs: list[Any]
    out_tree: PyTreeDef
    grads: dict[KeyPath, core.Var]
    old_state: list[core.Var | None]
    params: dict[KeyPath, core.Var]
    totals: dict[core.Var, gradients.Totals[core.Var]]
    updates: dict[KeyPath, Atom]
    new_state: list[Atom]

    @classmethod
    def of(
        cls, update: UpdateFunction, grads: Any, state: Any, params: Any, totals_of: Any = None
    ) -> TracedUpdate:
        """Traces ``update`` on arrays or shapes. ``totals_of`` gives the types of any totals."""
        leaves, tree = jax.tree.flatten((grads, state, params))

        def stand_in(leaf: Any, arrays: Iterator[jax.Array]) -> Any:
            if (factor := gradients.as_product(leaf).factor) is not None:
                return gradients.scale(next(arrays), factor, leaf.dtype)
            return next(arrays) if hasattr(leaf, "dtype") else leaf

        def flat_update(arrays: list[jax.Array], totals: Any) -> Any:
            given = iter(arrays)
            return update(*jax.tree.unflatten(tree, [stand_in(leaf, given) for leaf in leaves]))

        arrays = [gradients.as_product(leaf).source for leaf in arrays_in(leaves)]
        types = [] if totals_of is None else [totals_of(grad) for grad in arrays_in(grads)]
        seen = seen_by_update(arrays, state, params)
        jaxpr, shapes = jax.make_jaxpr(flat_update, return_shape=True)(seen, types)
        jaxpr = jaxprs.inlined(jaxpr, quantopt_p.name)
        inputs, outputs = iter(jaxpr.invars), iter(jaxpr.outvars)

        def by_path(tree: Any, atoms: Iterator[Any]) -> dict[KeyPath, Any]:
            pairs = Flat.of(tree).by_path().items()
            return {path: next(atoms) for path, leaf in pairs if hasattr(leaf, "dtype")}

        return cls(
            arguments=(grads, state, params),
            jaxpr=jaxpr,
            inputs=arrays,
            out_tree=jax.tree.structure(shapes),
            grads=by_path(grads, inputs),
            old_state=[next(inputs) if arrays_in(x) else None for x in jax.tree.leaves(state)],
            params=by_path(params, inputs),
            totals={
                grad: jax.tree.map(lambda _: next(inputs), each)
                for grad, each in zip(jaxpr.invars, types, strict=False)
            },
            updates=by_path(shapes[0], outputs),
            new_state=list(outputs),
        )
