"""Traces a loss's backward pass, and finds the scans that give stacked layers their gradients."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from quantopt._backward import indexed
from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import VIEWS, Equation, Graph, counts_of
from quantopt._fusion.reasons import Blocker, Reason
from quantopt.ops import paging

Loss = Callable[[Any, list[Any]], tuple[jax.Array, Any]]
"""Takes the parameters and any frozen host arrays, and returns the loss and anything else."""

# This and the views may stand between a stack and its scan, since a layer can take them as well.
_CAST = "convert_element_type"


class Stack(NamedTuple):
    """A parameter whose gradient a scan gives a layer at a time.

    Attributes:
        scan: The backward scan.
        result: The gradient's number among its results.
        after: What is then done to the gradient.
        axis: The parameter's axis of layers.
        inputs: The numbers of the scan's operands that are the parameter, and their orders of axes.
    """

    scan: Equation
    result: int
    after: list[Equation]
    axis: int
    inputs: dict[int, list[int]]


class BackwardPass:
    """The jaxpr of a loss and its gradients. Leaves are numbered as by ``jax.tree.leaves``.

    Attributes:
        graph: Takes the parameters, the frozen arrays and the loss's cotangent, all on the device.
        grads: The output for each gradient.
        values: The outputs for the leaves of the loss and its ``aux``.
        values_tree: The structure of those two.
        forward_effects: The equations of the forward pass that have side effects.
        can_repeat: Whether the backward pass has none.
        unseeded: The variables that depend on the parameters, and not on the loss's cotangent.
        of_cotangent: The variables that belong to the backward pass alone.
    """

    def __init__(self, loss: Loss, params: Any, frozen: list[Any]) -> None:
        is_fetched = paging.is_on_host((params, frozen))
        params, frozen = paging.device_types((params, frozen))
        forward, shapes = jax.make_jaxpr(loss, return_shape=True)(params, frozen)
        if not hasattr(shapes[0], "dtype") or shapes[0].shape:
            raise TypeError(
                f"loss_fn must return a scalar, got {jax.tree.map(jnp.shape, shapes[0])}. If it "
                "returns a pair of the loss and something else, pass has_aux=True."
            )
        forward = jaxprs.inlined(forward, "scan")

        def differentiate(leaves: list[Any], frozen: list[Any], seed: jax.Array) -> Any:
            def flat_loss(leaves: list[Any]) -> tuple[jax.Array, list[Any]]:
                value, *aux = indexed.evaluate(forward, *leaves, *frozen)
                return value, aux

            value, pull_back, aux = jax.vjp(flat_loss, leaves, has_aux=True)
            cotangent = jnp.ones_like(value) * seed.astype(value.dtype)
            return pull_back(cotangent), cotangent, value, aux

        leaves = jax.tree.leaves(params)
        jaxpr = jax.make_jaxpr(differentiate)(leaves, frozen, jnp.ones((), jnp.float32))
        jaxpr = jaxprs.inlined(jaxpr, *() if is_fetched else ("scan", "dot_general"))
        self.graph, self.values_tree = Graph(jaxpr), jax.tree.structure(shapes)
        self.grads, self.values = jaxpr.outvars[: len(leaves)], jaxpr.outvars[len(leaves) + 1 :]
        self._places: dict[Any, int] = {eqn: i for i, eqn in enumerate(jaxpr.eqns)}
        start = self.place_of(self.graph.source(jaxpr.outvars[len(leaves)]))
        self.forward_effects = list(filter(jaxprs.has_effects, jaxpr.eqns[:start]))
        self.can_repeat = not any(map(jaxprs.has_effects, jaxpr.eqns[start:]))
        # A custom_vjp may ignore its cotangent, so some gradients may not depend on the loss's.
        self.unseeded = self.graph.dependent_on(jaxpr.invars[:-1]) - self.graph.dependent_on(
            jaxpr.invars[-1:]
        )
        later = {var for eqn in jaxpr.eqns[start:] for var in eqn.outvars}
        roots = later & self.graph.needed_for(jaxprs.variables(self.grads) & self.unseeded)
        self.of_cotangent = self.graph.dependent_on([jaxpr.invars[-1], *roots])
        self._outputs = collections.Counter(map(id, jaxpr.outvars))
        self._counts = functools.cache(counts_of)
        self._numbers = {var: i for eqn in jaxpr.eqns for i, var in enumerate(eqn.outvars)}
        # Who reads each variable, perhaps through views, and as which of its operands.
        self._viewers: dict[Any, list[tuple[Equation, int]]] = collections.defaultdict(list)
        for eqn in jaxpr.eqns:
            for i, atom in enumerate(eqn.invars if eqn.primitive.name not in VIEWS else ()):
                self._viewers[id(self._trace_back(atom, VIEWS)[0])].append((eqn, i))

    def _trace_back(self, atom: Any, through: Sequence[str]) -> tuple[Any, list[Equation]]:
        """Returns what ``atom`` is made from by these primitives, and their equations in order."""
        eqns: list[Equation] = []
        while (eqn := self.graph.source(atom)) and eqn.primitive.name in through:
            eqns.insert(0, eqn)
            atom = eqn.invars[0]
        return atom, eqns

    def _is_stacked(self, atom: Any) -> bool:
        eqn = self.graph.source(atom)
        if eqn is None or eqn.primitive.name != "scan" or eqn.params["length"] == 0:
            return False
        return self._numbers[atom] >= self._counts(eqn)[1]

    def stack(self, leaf: int) -> Stack | None:
        """Returns how a scan gives this leaf's gradient, if one does and nothing else reads it."""
        var, after = self._trace_back(self.grads[leaf], (*VIEWS, _CAST))
        chain = [var, *(eqn.outvars[0] for eqn in after)]
        uses = (len(self.graph.readers(each)) + self._outputs[id(each)] for each in chain)
        if not self._is_stacked(var) or any(count != 1 for count in uses):
            return None
        scan, rank = self.graph.source(var), var.aval.ndim
        assert scan is not None
        axis, inputs = order_of(after, rank).index(0), {}
        for eqn, i in self._viewers[id(self.graph.jaxpr.invars[leaf])]:
            if eqn is scan and i >= sum(self._counts(scan)):
                inputs[i] = order_of(self._trace_back(scan.invars[i], VIEWS)[1], rank)
        inputs = {i: order for i, order in inputs.items() if order[0] == axis}
        return Stack(scan, self._numbers[var], after, axis, inputs)

    def place_of(self, eqn: Equation | None) -> int:
        """Returns how many equations come before one."""
        return self._places.get(eqn, 0)

    def done_at(self, leaf: int) -> int:
        """Returns the place of the last equation that computes a leaf's gradient or reads it."""
        source = self.graph.source(self._trace_back(self.grads[leaf], (*VIEWS, _CAST))[0])
        readers = [eqn for eqn, _ in self._viewers[id(self.graph.jaxpr.invars[leaf])]]
        return max(map(self.place_of, [source, *readers]))

    def is_copied(self, leaf: int, stack: Stack) -> bool:
        """Whether a stack's backward scan reads a copy of it that the forward scan has saved."""
        shape, sources = (
            sorted(self.grads[leaf].aval.shape),
            filter(self._is_stacked, stack.scan.invars),
        )
        return not stack.inputs and any(sorted(jaxprs.shape_of(x)) == shape for x in sources)

    def call_behind(self, leaf: int) -> Equation | None:
        """Returns the loop or call that gives a leaf's gradient, if one does."""
        eqn = self.graph.source(self._trace_back(self.grads[leaf], (*VIEWS, _CAST))[0])
        return eqn if eqn and any(core.jaxprs_in_params(eqn.params)) else None

    def obstacle(self, leaf: int) -> Blocker | None:
        """For a leaf that is no :meth:`stack`, returns why its gradient comes late, if it does."""
        var = self._trace_back(self.grads[leaf], (*VIEWS, _CAST))[0]
        eqn = self.graph.source(var)
        if eqn is None or 0 in self.grads[leaf].aval.shape:
            return None
        name = eqn.primitive.name
        if name == "add_any" or any(
            (source := self.graph.source(atom)) and source.primitive.name == "add_any"
            for atom in eqn.invars[: name == "scatter-add"]
        ):
            return Blocker(Reason.SHARED)
        if name == "scan":  # Unless it is a sum over the iterations, as for a loss in chunks.
            return Blocker(Reason.SHARED) if self._is_stacked(var) else None
        if any(map(self._is_stacked, eqn.invars)):
            return Blocker(Reason.AFTER_SCAN, name)
        return (
            Blocker(Reason.SCAN_INSIDE, name)
            if jaxprs.holds(eqn, "scan") and _comes_from_a_stack(self.graph, var)
            else None
        )


def _comes_from_a_stack(graph: Graph, atom: Any) -> bool:
    """Whether a result is what a scan has stacked, at any depth of calls and branches."""
    while (eqn := graph.source(atom)) and eqn.primitive.name in (*VIEWS, _CAST):
        atom = eqn.invars[0]
    if eqn is None:
        return False
    number = eqn.outvars.index(atom)
    if eqn.primitive.name == "scan":
        return number >= counts_of(eqn)[1]
    bodies = (b for b in core.jaxprs_in_params(eqn.params) if len(b.outvars) == len(eqn.outvars))
    return any(_comes_from_a_stack(Graph(body), body.outvars[number]) for body in bodies)


def order_of(eqns: Sequence[Equation], rank: int) -> list[int]:
    """Returns the one transposition that these equations add up to."""
    order = list(range(rank))
    for eqn in eqns:
        order = [order[axis] for axis in eqn.params.get("permutation", range(rank))]
    return order
