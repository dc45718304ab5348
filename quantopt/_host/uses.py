"""Finds, from a jaxpr alone, where host weights are used, and what is worth sending there."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import Equation, Graph, counts_of, variable
from quantopt.ops import paging
from quantopt.report import unit_for

LEAST_SENT = 1 << 20
"""The bytes of the smallest residual that goes to the host."""

_SLICES = ("slice", "dynamic_slice", "split", "unstack", "gather")
_TOLERATED_SHARE = 0.1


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
        self._eqns = [
            eqn for eqn in graph.jaxpr.eqns if self.weights and jaxprs.reads(eqn.outvars, needed)
        ]
        for eqn in filter(self._is_cheap, self._eqns):
            (var,) = jaxprs.variables(eqn.invars)
            if weight := self.weights.get(var):
                self.weights[eqn.outvars[0]] = Weight(weight.number, (*weight.then, eqn))
        for eqn in self._eqns:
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
        before = self.forward[:last]
        before += [
            e
            for e in self.forward[last : last + 1]
            if any(is_scanned(e, i) for i in self.read_by(e))
        ]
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

    def fetched_whole(self) -> dict[int, str]:
        """Says, by input, why a whole stack or most of the model comes to the device at once."""
        sizes = {w.number: nbytes(var.aval) for var, w in self.weights.items() if not w.then}
        inputs, found = self.graph.jaxpr.invars, dict[int, str]()
        for eqn in self._eqns:
            name = eqn.primitive.name.replace("remat2", "checkpoint")
            whole = {i: w for i, w in self.read_by(eqn).items() if not comes_by_layer(eqn, i, w)}
            numbers = {weight.number for weight in whole.values()}
            # One matrix is an embedding or an output layer, which could come in no smaller part.
            head = max((sizes[n] for n in numbers if inputs[n].aval.ndim == 2), default=0)
            is_most = (
                has_body(eqn) and sum(sizes[n] for n in numbers) - head > sum(sizes.values()) / 2
            )
            for i, weight in whole.items():
                is_stack = inputs[weight.number].aval.ndim > 2 and (
                    name in _SLICES or is_scanned(eqn, i)
                )
                if is_stack or is_most:
                    what = "all its layers" if is_stack else "most of the model"
                    found.setdefault(
                        weight.number, f"one {name} fetches {what} from the host at once"
                    )
        return found

    def warn_of_whole_fetches(self, names: Sequence[str]) -> None:
        """Warns if :meth:`fetched_whole` has so much that the saving is in doubt."""
        inputs, found = self.graph.jaxpr.invars, self.fetched_whole()
        total = sum(nbytes(var.aval) for var, weight in self.weights.items() if not weight.then)
        if (
            size := sum(nbytes(inputs[number].aval) for number in found)
        ) > _TOLERATED_SHARE * total:
            number = max(found, key=lambda number: nbytes(inputs[number].aval))
            unit, scale = unit_for(total)
            warnings.warn(
                f"quantopt must fetch {size / scale:.2f} of the {total / scale:.2f} {unit} of host "
                f"weights whole. For {names[number]}, {found[number]}. Scan over the first axis of "
                "stacked layers, and put any checkpoint, cond or loop around one layer only.",
                RuntimeWarning,
                stacklevel=4,
            )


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
