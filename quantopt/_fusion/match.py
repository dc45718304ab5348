"""The first half of the pass: reads a traced update, and decides how each leaf is finished.

Nothing here emits any work. ``rewrite.py`` carries the plan out, and ``explain`` and
``step_in_backward`` read the same one.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import optax
from jax.extend import core
from jax.tree_util import KeyPath, PyTreeDef

from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import Atom, Equation, Graph
from quantopt._fusion.primitive import as_operands, operation_of, path_of, quantopt_p, results_of
from quantopt._fusion.reasons import Blocker, Reason
from quantopt._fusion.rounding import AfterMaster, Moving, Round, Rounding, check_one_rounding
from quantopt._fusion.step import KERNEL_DTYPES, Step
from quantopt._trees import Flat
from quantopt.ops.stochastic import HALF_TYPES

UpdateFunction = Callable[
    [optax.Updates, optax.OptState, Any], tuple[optax.Updates, optax.OptState]
]


def arrays_in(tree: Any) -> list[Any]:
    """Returns the leaves that become a traced update's inputs. An Equinox model has others too."""
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]


@dataclasses.dataclass(frozen=True)
class TracedUpdate:
    """One call of an update function, as a jaxpr in which no ``jit`` hides our operations.

    Attributes:
        graph: Takes :func:`arrays_in` the gradients, the state and the parameters. It returns the
            leaves of the updates, and then those of the new state.
        out_tree: The structure of those two.
        grads: The input for each gradient.
        params: The input for each parameter.
        updates: The output for each update.
        old_state: The input for each leaf of the state, or ``None`` if that is no array.
        new_state: The output for each leaf of the new state.
    """

    graph: Graph
    out_tree: PyTreeDef
    grads: dict[KeyPath, core.Var]
    params: dict[KeyPath, core.Var]
    updates: dict[KeyPath, Atom]
    old_state: list[core.Var | None]
    new_state: list[Atom]

    @classmethod
    def of(cls, update: UpdateFunction, grads: Any, state: Any, params: Any) -> TracedUpdate:
        """Traces ``update``. Shapes serve as well as arrays."""
        leaves, tree = jax.tree.flatten((grads, state, params))

        def flat_update(*arrays: jax.Array) -> Any:
            given = iter(arrays)
            traced = [next(given) if hasattr(leaf, "dtype") else leaf for leaf in leaves]
            return update(*jax.tree.unflatten(tree, traced))

        jaxpr, shapes = jax.make_jaxpr(flat_update, return_shape=True)(*arrays_in(leaves))
        jaxpr = jaxprs.inlined(jaxpr, quantopt_p.name)
        inputs, outputs = iter(jaxpr.invars), iter(jaxpr.outvars)

        def by_path(tree: Any, atoms: Iterator[Any]) -> dict[KeyPath, Any]:
            pairs = Flat.of(tree).by_path().items()
            return {path: next(atoms) for path, leaf in pairs if hasattr(leaf, "dtype")}

        return cls(
            graph=Graph(jaxpr),
            out_tree=jax.tree.structure(shapes),
            grads=by_path(grads, inputs),
            old_state=[
                next(inputs) if hasattr(x, "dtype") else None for x in jax.tree.leaves(state)
            ],
            params=by_path(params, inputs),
            updates=by_path(shapes[0], outputs),
            new_state=list(outputs),
        )


class Request(NamedTuple):
    """A link's wish that a 16-bit weight be rounded, in the update's outermost variables.

    Attributes:
        rounding: How.
        path: The leaf's path as that link saw it, which seeds the draws.
        step_count: That link's count.
        correction: For ``master_weights``, the leaf's correction in the old state.
    """

    rounding: Rounding
    path: KeyPath
    step_count: Atom
    correction: core.Var | None


class LeafPlan(NamedTuple):
    """How one parameter's step ends.

    Attributes:
        step: The step whose update is the final one, so that its kernel can move the weight.
        request: The one rounding to make at the end of the chain.
    """

    step: Equation | None
    request: Request | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What :func:`find` returns.

    Attributes:
        traced: The update.
        leaves: A plan for each update.
        postponed: The equations, inside branches too, whose rounding waits for the chain's end.
        corrections: The leaves of the state that this rounding writes, by number.
        outputs: The outputs that are still computed as they were traced.
        needed: The variables that those outputs and the final steps depend on.
        indirect: The 16-bit leaves that a wrapper moves by the step of another array.
    """

    traced: TracedUpdate
    leaves: dict[KeyPath, LeafPlan]
    postponed: frozenset[Equation]
    corrections: dict[int, KeyPath]
    outputs: list[Atom]
    needed: set[core.Var]
    indirect: set[KeyPath]

    def is_read(self, step: Equation) -> bool:
        """Whether a step's update is needed for anything but to be a final update."""
        new = results_of(step)
        return jaxprs.reads([new.update, new.exact], self.needed)


def find(traced: TracedUpdate, in_kernels: bool = True) -> Plan:
    """Plans an update.

    It collects the roundings of each parameter, wherever they stand in the chain, and keeps the
    greatest for the end. Then it walks back from each update, past those roundings. If it comes to
    a step of the same parameter, that step's kernel can finish the leaf.

    Args:
        traced: The update.
        in_kernels: ``False`` if it is to run in a branch, from which no weight can be handed over.
    """
    graph, paths = traced.graph, {var: path for path, var in traced.params.items()}
    same_state = len(traced.old_state) == len(traced.new_state)
    numbers = {var: i for i, var in enumerate(traced.old_state) if same_state}
    requests: dict[KeyPath, Request] = {}
    postponed, rounded, of_others, indirect = set(), [], [], set()
    for top, eqn, (x, *others) in _operations(graph.jaxpr):
        op = operation_of(eqn)
        if isinstance(op, AfterMaster) and paths.get(_variable(others[0])) in requests:
            postponed.add(eqn)
        if not isinstance(op, Moving) or "update" not in op.wanted:
            continue
        path = paths.get(_variable(x.param))
        is_step = isinstance(op, Step) and op.rounds and x.step_count is not _LOCAL
        if is_step and _variable(x.param) and path not in traced.grads:
            of_others.append((top, eqn, x))
        if op.rounding is None:
            continue
        is_stored = op.rounding is not Rounding.MASTER_WEIGHTS or x.correction in numbers
        if path in traced.updates and x.step_count is not _LOCAL and is_stored:
            request = Request(op.rounding, path_of(eqn), x.step_count, x.correction)
            requests[path] = _greater(requests.get(path), request)
            postponed.add(eqn)
            rounded += top.outvars

    for top, eqn, x in of_others:
        for path in _moved_indirectly(traced, top, x.param):
            indirect.add(path)
            requests.setdefault(path, Request(Rounding.OPTIMIZER, path, x.step_count, None))
            postponed |= {eqn} if eqn.params["op"].rounding else set()
            rounded += top.outvars

    moved = graph.dependent_on(rounded)
    leaves = {
        path: LeafPlan(
            _last_step(graph, update, traced.params.get(path), postponed) if in_kernels else None,
            requests.get(path) if _variable(update) in moved else None,
        )
        for path, update in traced.updates.items()
    }
    corrections = {
        numbers[leaf.request.correction]: path
        for path, leaf in leaves.items()
        if leaf.request and leaf.request.correction is not None
    }
    outputs = [update for path, update in traced.updates.items() if not leaves[path].step]
    outputs += [atom for i, atom in enumerate(traced.new_state) if i not in corrections]
    operands = (atom for leaf in leaves.values() if leaf.step for atom in leaf.step.invars)
    needed = graph.needed_for([*outputs, *operands])
    return Plan(traced, leaves, frozenset(postponed), corrections, outputs, needed, indirect)


_LOCAL = object()
"""Stands for an operand that is computed inside a branch, and so has no value outside it."""


def _operations(jaxpr: core.ClosedJaxpr) -> Iterator[tuple[Equation, Equation, Any]]:
    """Yields our equations, each after the outermost one round it and before its operands there."""

    def inside(eqn: Equation, atoms: list[Any]) -> Iterator[tuple[Equation, Any]]:
        if operation_of(eqn):
            yield eqn, as_operands(eqn, atoms)
        for side in eqn.params["branches"] if jaxprs.is_branch(eqn) else ():
            outer = dict(zip(side.invars, atoms[1:], strict=True))
            for inner in side.eqns:
                given = [outer.get(a, _LOCAL) if _variable(a) else a for a in inner.invars]
                yield from inside(inner, given)

    for top in jaxpr.eqns:
        for eqn, operands in inside(top, list(top.invars)):
            yield top, eqn, operands


def _moved_indirectly(traced: TracedUpdate, step: Equation, param: core.Var) -> list[KeyPath]:
    """Returns the 16-bit leaves that a wrapper moves by the step of another array.

    ``optax.flatten`` joins them into that array. ``optax.lookahead`` has leaves with no gradient,
    which follow the others.
    """
    halves = {path: var for path, var in traced.params.items() if var.aval.dtype in HALF_TYPES}  # type: ignore[attr-defined]
    if not halves:
        return []
    joined, moved = traced.graph.needed_for([param]), traced.graph.dependent_on(step.outvars)
    return [
        path
        for path, var in halves.items()
        if _variable(traced.updates.get(path)) in moved
        and (var in joined or path not in traced.grads)
    ]


def _variable(atom: Any) -> Any:
    """Makes a literal safe to look up."""
    return atom if isinstance(atom, core.Var) else None


def _greater(earlier: Request | None, later: Request) -> Request:
    if earlier is None:
        return later
    if earlier.correction is not later.correction:
        check_one_rounding(later.path, earlier.rounding, later.rounding)
    return max(later, earlier, key=lambda request: request.rounding)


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
    new, (x, _) = results_of(eqn), as_operands(eqn, eqn.invars)
    is_its_update = update is new.update or update is new.exact
    return eqn if is_its_update and param is not None and x.param is param else None


def steps_by_leaf(traced: TracedUpdate) -> dict[KeyPath, list[Equation]]:
    """Returns every optimizer's step, in a branch or a loop too, in order."""
    steps = collections.defaultdict(list)
    for top in traced.graph.jaxpr.eqns:
        for eqn in top, *jaxprs.nested_equations(top):
            if isinstance(operation_of(eqn), Step):
                steps[path_of(eqn)].append(eqn)
    return steps


def blocker_of(plan: Plan, path: KeyPath, steps: list[Equation]) -> Blocker | None:
    """Returns why the pass cannot step a leaf in place, if it cannot."""
    final = plan.leaves[path].step if path in plan.leaves else None
    if final is not None:
        dtype = plan.traced.params[path].aval.dtype  # type: ignore[attr-defined]
        if plan.is_read(final):
            return Blocker(Reason.UPDATE_READ)
        return None if dtype in KERNEL_DTYPES else Blocker(Reason.DTYPE, str(dtype))
    steps = [eqn for eqn in steps if eqn.params["op"].wanted]
    if not steps:
        return Blocker(Reason.NOT_OURS)
    if plan.traced.graph.source(steps[-1].outvars[0]) is None:
        return Blocker(Reason.IN_A_BRANCH)
    if plan.is_read(steps[-1]) or _variable(results_of(steps[-1]).param) in plan.needed:
        return Blocker(Reason.UPDATE_CHANGED)
    return Blocker(Reason.UPDATE_DROPPED)
