"""The first half of the pass: reads a traced update, and decides all that ``emit.py`` will do."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.tree_util import KeyPath

from quantopt._fusion import jaxprs
from quantopt._fusion.gradients import AllFinite, Scale, SumOfSquares, Totals
from quantopt._fusion.jaxprs import Atom, Equation, Graph, variable
from quantopt._fusion.primitive import as_operands, operands_of, operation_of, path_of, results_of
from quantopt._fusion.reasons import Blocker, Reason
from quantopt._fusion.rounding import AfterMaster, Moving, Round, Rounding, check_one_rounding
from quantopt._fusion.selective import TOTALS
from quantopt._fusion.step import KERNEL_DTYPES, Accumulate, Kernel, Step
from quantopt._fusion.traced import TracedUpdate
from quantopt.ops.stochastic import HALF_TYPES

_LOCAL = object()
"""Stands for an operand that is computed inside a branch, and so has no value outside it."""


class Gradient(NamedTuple):
    """An array that equals ``source`` times some scalars. A kernel can do that multiplication."""

    source: Atom
    factors: tuple[Atom, ...] = ()


class Request(NamedTuple):
    """A transformation's request to round a 16-bit parameter.

    Attributes:
        rounding: The kind of rounding.
        path: The leaf's path as that transformation saw it, which seeds the random bits.
        step_count: That transformation's count.
        correction: The variable in which ``master_weights`` keeps 8 more bits of this parameter.
        lands: Whether to return a rounded update. False if a learning rate may be applied after
            the traced chain, since that would rescale it.
    """

    rounding: Rounding
    path: KeyPath
    step_count: Atom
    correction: core.Var | None
    lands: bool


class LeafPlan(NamedTuple):
    """Which step writes one parameter, and how the result is rounded.

    Attributes:
        step: The step whose update is the final one, so that its kernel can move the parameter.
        request: The one rounding to make at the end of the chain.
    """

    step: Equation | None
    request: Request | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What :func:`find` returns. Its decisions refer to the jaxpr's equations and variables.

    Attributes:
        traced: The jaxpr of ``tx.update``, with the arguments that it was called with.
        leaves: A plan for each leaf.
        postponed: The equations whose rounding moves to the chain's end. Some may be inside a
            branch of a ``cond``.
        indirect: The 16-bit leaves whose update comes from a ``Step`` on a different array, as
            under ``optax.flatten`` or ``optax.lookahead``.
        corrections: ``master_weights`` keeps a *correction* with 8 more bits of each parameter.
            This maps each correction's index in the flattened state to its parameter's path.
        products: Maps each variable that is a scalar multiple of another to its ``Gradient``.
        totals: The arrays whose sum of squares and finiteness are already computed elsewhere.
        unscaled: Whether a wrapper has divided the gradients by a ``loss_scale``. If so, any
            constant loss scale that an optimizer was built with is ignored.
    """

    traced: TracedUpdate
    leaves: dict[KeyPath, LeafPlan]
    postponed: set[Equation]
    indirect: set[KeyPath]
    corrections: dict[int, KeyPath]
    products: dict[core.Var, Gradient]
    totals: dict[core.Var, Totals[core.Var]]
    unscaled: bool

    def gradient(self, atom: Atom) -> Gradient:
        """Returns where an array comes from, and the factors that scale it."""
        return self.products.get(variable(atom), Gradient(atom))

    def reduced(self, eqn: Equation) -> list[tuple[bool, Gradient]]:
        """For each input of a ``SumOfSquares`` or ``AllFinite``, returns what to read instead.

        Each item is ``(is_known, gradient)``. If ``is_known``, the reduction has been computed
        elsewhere, and ``gradient.source`` is its result rather than the array.
        """
        is_sum, (x,), found = isinstance(operation_of(eqn), SumOfSquares), operands_of(eqn), []
        for atom, factor in [x] if is_sum else x:
            source, factors = self.gradient(atom)
            if known := self.totals.get(variable(source)):
                source = known.squares if is_sum else known.finite
                factors += tuple(jax.tree.leaves(known.divisor))
            found.append((bool(known), Gradient(source, (*factors, *jax.tree.leaves(factor)))))
        return found

    def inputs_of(self, eqn: Equation) -> list[Atom]:
        """Returns the variables that an equation will read after the pass has rewritten it.

        It omits operands that exist only to sequence kernels. ``emit.py`` rebuilds that order.
        """
        match operation_of(eqn):
            case Kernel():
                x = operands_of(eqn)[0]
                return jax.tree.leaves((self.gradient(x.grad), x.without_grad()))
            case Scale():
                return jax.tree.leaves(self.gradient(eqn.outvars[0]))
            case SumOfSquares() | AllFinite():
                return jax.tree.leaves([gradient for _, gradient in self.reduced(eqn)])
        return list(eqn.invars)

    @functools.cached_property
    def graph(self) -> Graph:
        """The update's jaxpr, connected by :meth:`inputs_of`."""
        return Graph(self.traced.jaxpr, self.inputs_of)

    @functools.cached_property
    def finals(self) -> dict[Equation, KeyPath]:
        """The steps whose update is the chain's final one, each with its leaf."""
        return {leaf.step: path for path, leaf in self.leaves.items() if leaf.step}

    @functools.cached_property
    def outputs(self) -> list[Atom]:
        """All the jaxpr's outputs, except for the final steps' updates and the corrections."""
        updates = [atom for path, atom in self.traced.updates.items() if not self.leaves[path].step]
        return updates + [
            x for i, x in enumerate(self.traced.new_state) if i not in self.corrections
        ]

    @functools.cached_property
    def needed(self) -> set[core.Var]:
        """The variables, inside branches too, that ``outputs`` and the final steps depend on."""
        operands = (atom for step in self.finals for atom in self.inputs_of(step))
        sides = jaxprs.branches_in(self.traced.jaxpr)
        inside = (Graph(side, self.inputs_of).needed_for(side.outvars) for side in sides)
        return self.graph.needed_for([*self.outputs, *operands]).union(*inside)

    def read(self, eqn: Equation) -> frozenset[str]:
        """Returns the names of a step's results that are used, by an equation or as an output."""
        new = results_of(eqn)
        return frozenset(n for n in eqn.params["op"].wanted if getattr(new, n) in self.needed)

    @functools.cached_property
    def steps(self) -> dict[KeyPath, list[Equation]]:
        """Maps each leaf to its ``Step`` equations in order, including nested ones."""
        steps = collections.defaultdict(list)
        for top in self.traced.jaxpr.eqns:
            for eqn in top, *jaxprs.nested_equations(top):
                if isinstance(operation_of(eqn), Step):
                    steps[path_of(eqn)].append(eqn)
        return steps

    def blocker(self, path: KeyPath) -> Blocker | None:
        """Returns why a leaf cannot be stepped in place, if it cannot."""
        if path in self.leaves and (final := self.leaves[path].step):
            if self.read(final) - {"param"}:
                return Blocker(Reason.UPDATE_READ)
            dtype = jaxprs.dtype_of(self.traced.params[path])
            return None if dtype in KERNEL_DTYPES else Blocker(Reason.DTYPE, str(dtype))
        steps = [eqn for eqn in self.steps[path] if eqn.params["op"].wanted]
        if not steps:
            return Blocker(Reason.NOT_OURS)
        if self.graph.source(steps[-1].outvars[0]) is None:
            return Blocker(Reason.IN_A_BRANCH)
        return Blocker(Reason.UPDATE_CHANGED if self.read(steps[-1]) else Reason.UPDATE_DROPPED)


def find(
    traced: TracedUpdate, in_kernels: bool = True, unscaled: bool = False, is_whole: bool = False
) -> Plan:
    """Plans an update.

    1. It collects the requests to round each parameter, and keeps the highest :class:`Rounding`.
    2. It walks back from each update, past those roundings. If it comes to a step of the same
       parameter, that step's kernel can finish the leaf.
    3. It follows each scaled gradient to its source, and records which totals are known.

    Args:
        traced: The traced call of ``tx.update``.
        in_kernels: Pass ``False`` if the update will run inside a ``cond``. Kernels cannot write
            parameters there.
        unscaled: See :class:`Plan`.
        is_whole: Whether this is the whole chain, so that nothing later can rescale the updates.
    """
    graph = Graph(traced.jaxpr)
    requests, postponed, indirect = _roundings(traced, graph)
    requests = {path: r._replace(lands=r.lands or is_whole) for path, r in requests.items()}
    leaves = {
        path: LeafPlan(
            _last_step(graph, update, traced.params.get(path), postponed) if in_kernels else None,
            requests.get(path),
        )
        for path, update in traced.updates.items()
    }
    numbers = {var: i for i, var in enumerate(traced.old_state)}
    corrections = {numbers[r.correction]: path for path, r in requests.items() if r.correction}
    plan = Plan(traced, leaves, postponed, indirect, corrections, {}, dict(traced.totals), unscaled)
    for _, eqn, _ in _operations(traced.jaxpr):
        op, new = operation_of(eqn), results_of(eqn)
        if isinstance(op, Scale):
            source, factors = plan.gradient(eqn.invars[0])
            plan.products[new] = Gradient(source, (*factors, eqn.invars[1]))
        elif eqn in postponed and not isinstance(op, Step):
            # A postponed Round or AfterMaster is emitted as the identity, so look through it.
            plan.products[eqn.outvars[0]] = plan.gradient(eqn.invars[0])
        elif isinstance(op, Accumulate) and op.wanted > TOTALS:
            plan.totals[new.update] = Totals(new.squares, new.finite)
    return plan


def _roundings(
    traced: TracedUpdate, graph: Graph
) -> tuple[dict[KeyPath, Request], set[Equation], set[KeyPath]]:
    """Returns each leaf's request, the postponed equations and the indirectly stepped leaves."""
    paths = {var: path for path, var in traced.params.items()}
    stored = set(traced.old_state if len(traced.old_state) == len(traced.new_state) else ())
    requests: dict[KeyPath, Request] = {}
    postponed, rounded, of_others = set(), [], []
    for top, eqn, (x, *others) in _operations(traced.jaxpr):
        op = operation_of(eqn)
        if isinstance(op, AfterMaster) and paths.get(variable(others[0])) in requests:
            postponed.add(eqn)
        if not isinstance(op, Moving) or "update" not in op.wanted or x.step_count is _LOCAL:
            continue
        path = paths.get(variable(x.param))
        if isinstance(op, Step) and op.rounds and variable(x.param) and path not in traced.grads:
            of_others.append((top, eqn, x))
        is_stored = op.rounding is not Rounding.MASTER_WEIGHTS or x.correction in stored
        if op.rounding and path in traced.updates and is_stored:
            request = Request(op.rounding, path_of(eqn), x.step_count, x.correction, op.lands)
            requests[path] = _greater(requests.get(path), request)
            postponed.add(eqn)
            rounded += top.outvars

    # optax.flatten steps one array that is concatenated from all the leaves. optax.lookahead has
    # slow parameters with no gradient, whose updates come from the steps of the fast ones.
    joined = graph.needed_for(x.param for _, _, x in of_others)
    moved = graph.dependent_on(var for top, _, _ in of_others for var in top.outvars)
    indirect = {
        path
        for path, var in traced.params.items()
        if jaxprs.dtype_of(var) in HALF_TYPES
        and variable(traced.updates.get(path)) in moved
        and (var in joined or path not in traced.grads)
    }
    causes = graph.needed_for(traced.updates[path] for path in indirect)
    of_others = [each for each in of_others if jaxprs.reads(each[0].outvars, causes)]
    postponed |= {eqn for _, eqn, _ in of_others if eqn.params["op"].rounding}
    lands = any(eqn.params["op"].lands for _, eqn, _ in of_others)
    for path in indirect:
        count = of_others[0][2].step_count
        requests.setdefault(path, Request(Rounding.OPTIMIZER, path, count, None, lands))

    # Drop a request if a later transformation discards the update, as optax.freeze does.
    moved |= graph.dependent_on(rounded)
    kept = {path: r for path, r in requests.items() if variable(traced.updates[path]) in moved}
    return kept, postponed, indirect


def _operations(jaxpr: core.ClosedJaxpr) -> Iterator[tuple[Equation, Equation, Any]]:
    """Yields ``(top, eqn, operands)`` for each of our equations, inside branches too.

    ``top`` is the top-level equation that contains it. Each operand is a top-level variable, a
    literal or ``_LOCAL``.
    """

    def inside(eqn: Equation, atoms: list[Any]) -> Iterator[tuple[Equation, Any]]:
        if operation_of(eqn):
            yield eqn, as_operands(eqn, atoms)
        for side in eqn.params["branches"] if jaxprs.is_branch(eqn) else ():
            outer = dict(zip(side.invars, atoms[1:], strict=True))
            for inner in side.eqns:
                given = [outer.get(a, _LOCAL) if variable(a) else a for a in inner.invars]
                yield from inside(inner, given)

    for top in jaxpr.eqns:
        for eqn, operands in inside(top, list(top.invars)):
            yield top, eqn, operands


def _greater(earlier: Request | None, later: Request) -> Request:
    if earlier is None:
        return later
    if earlier.correction is not later.correction:
        check_one_rounding(later.path, earlier.rounding, later.rounding)
    greater = max(later, earlier, key=lambda request: request.rounding)
    return greater._replace(lands=earlier.lands or later.lands)


def _last_step(graph: Graph, update: Atom, param: Any, postponed: set[Equation]) -> Equation | None:
    def is_passed(eqn: Equation) -> bool:
        if eqn.primitive.name == "convert_element_type":  # apply_updates would cast anyway.
            return param is not None and eqn.params["new_dtype"] == param.aval.dtype
        return eqn in postponed and isinstance(operation_of(eqn), Round | AfterMaster)

    while (eqn := graph.source(update)) is not None and is_passed(eqn):
        update = eqn.invars[0]
    step = operation_of(eqn)
    if eqn is None or not isinstance(step, Step) or (step.rounding and eqn not in postponed):
        return None
    new = results_of(eqn)
    is_its_update = update is new.update or update is new.exact
    return (
        eqn if is_its_update and param is not None and operands_of(eqn)[0].param is param else None
    )
