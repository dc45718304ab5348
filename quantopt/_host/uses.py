"""Finds, from a jaxpr alone, where host weights are used, and what is worth sending there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.extend import core

from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import Equation, Graph, counts_of, variable
from quantopt.ops import paging

LEAST_SENT = 1 << 20
"""The bytes of the smallest residual that goes to the host."""


class Weight(NamedTuple):
    """An input on the host, or a cheap function of one such as a cast, which each use repeats."""

    number: int
    then: tuple[Equation, ...] = ()


def nbytes(array: Any) -> int:
    """Returns the size of an array, or of its type."""
    return array.size * array.dtype.itemsize


class Uses:
    """How a jaxpr that was traced for the device uses its inputs on the host.

    Args:
        graph: The jaxpr.
        on_host: The numbers of those inputs.
        backward: The variables that belong to its backward pass.

    Attributes:
        weights: The variables that are never computed by themselves, but anew for each use.
        eqns: The equations that a result depends on, if there are any weights.
        active: The variables that depend on the weights, or belong to the backward pass.
        forward: The equations of the forward pass, those that make residuals included.
        residuals: The large values that it keeps for the backward pass, before its last weight.
    """

    def __init__(self, graph: Graph, on_host: Iterable[int], backward: set[core.Var]) -> None:
        self.graph, self.backward = graph, backward
        self.weights = {graph.jaxpr.invars[number]: Weight(number) for number in on_host}
        self.active = graph.dependent_on(self.weights) | backward
        self._outputs = jaxprs.variables(graph.jaxpr.outvars)
        needed, self.forward = graph.needed_for(self._outputs), list[Equation]()
        self.eqns = [
            eqn for eqn in graph.jaxpr.eqns if self.weights and jaxprs.reads(eqn.outvars, needed)
        ]
        for eqn in filter(self._is_cheap, self.eqns):
            (var,) = jaxprs.variables(eqn.invars)
            if weight := self.weights.get(var):
                self.weights[eqn.outvars[0]] = Weight(weight.number, (*weight.then, eqn))
        for eqn in self.eqns:
            if jaxprs.reads(eqn.invars, backward):
                break
            self.forward.append(eqn)
        self.residuals = self._residuals()

    def _is_cheap(self, eqn: Equation) -> bool:
        """Whether an equation is a function of one array that makes it no smaller."""
        if len(jaxprs.variables(eqn.invars)) != 1 or len(eqn.outvars) != 1 or eqn.effects:
            return False
        sizes = [math.prod(jaxprs.shape_of(atom)) for atom in (*eqn.outvars, *eqn.invars)]
        grows = sizes[0] == max(sizes)
        return grows and not has_body(eqn) and eqn.outvars[0] not in self._outputs

    def read_by(self, eqn: Equation) -> dict[int, Weight]:
        """Returns the weights that an equation needs, by their places among its operands."""
        if eqn.outvars and eqn.outvars[0] in self.weights:
            return {}
        atoms = enumerate(map(variable, eqn.invars))
        return {i: self.weights[atom] for i, atom in atoms if atom in self.weights}

    def _residuals(self) -> set[core.Var]:
        """What follows the last weight is needed again at once, unless that is a scan of layers."""
        last = max((i for i, eqn in enumerate(self.forward) if self.read_by(eqn)), default=0)
        before, final = self.forward[:last], self.forward[last : last + 1]
        before += [eqn for eqn in final if any(is_scanned(eqn, i) for i in self.read_by(eqn))]
        forward = set(self.forward)
        return {
            var
            for eqn in before
            for var in eqn.outvars
            if var in self.active and var not in self.weights and nbytes(var.aval) >= LEAST_SENT
            if not forward.issuperset(self.graph.readers(var))
        }

    def stacked_residuals(self, eqn: Equation) -> set[int]:
        """Returns the places of a scan's results that each iteration can send to the host."""
        if not _is_loop(eqn):
            return set()
        return {
            i
            for i, var in enumerate(eqn.outvars)
            if var in self.residuals and i >= counts_of(eqn)[1] and var not in self._outputs
            if getattr(var.aval, "memory_space", None) != paging.Space.Host
            if all(jaxprs.reads(reader.invars, self.backward) for reader in self.graph.readers(var))
        }


def has_body(eqn: Equation) -> bool:
    """Whether an equation is a call, a loop or a branch."""
    return any(True for _ in core.jaxprs_in_params(eqn.params))


def _is_loop(eqn: Equation) -> bool:
    return eqn.primitive.name == "scan" and eqn.params["length"] > 1


def is_scanned(eqn: Equation, operand: int) -> bool:
    """Whether each iteration of a scan takes one slice of this operand."""
    return _is_loop(eqn) and operand >= sum(counts_of(eqn))


def comes_by_layer(eqn: Equation, operand: int, weight: Weight) -> bool:
    """Whether a scan can fetch this operand a slice at a time. It can repeat a cast on each."""
    names = [each.primitive.name for each in weight.then]
    return is_scanned(eqn, operand) and names in ([], ["convert_element_type"])
