"""Finds what a bare ``update`` cannot see, and the pass would mend."""

from __future__ import annotations

from typing import Any, NamedTuple

from jax.extend import core
from jax.tree_util import KeyPath

from quantopt._fusion import jaxprs, origins
from quantopt._fusion.jaxprs import Equation, Graph
from quantopt._fusion.plan import find
from quantopt._fusion.primitive import operation_of, path_of, results_of
from quantopt._fusion.rounding import AfterMaster, Moving, Round, Rounding
from quantopt._fusion.traced import TracedUpdate, UpdateFunction
from quantopt._trees import apply_updates


def shortcomings(update: UpdateFunction, arguments: tuple[Any, Any, Any]) -> dict[KeyPath, str]:
    """Returns, for each leaf that a bare update makes wrong or slow, the gravest reason."""

    def with_the_sum(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = update(grads, state, params)
        apply_updates(params, updates)  # This sets the switches that a train step would.
        return updates, state

    traced = TracedUpdate.of(with_the_sum, *arguments)
    plan, reasons = find(traced), {}
    for path, (step, request) in plan.leaves.items():
        rounding = [eqn.params for eqn in plan.steps[path] if eqn.params["switch"]]
        if path in plan.indirect and not plan.steps[path]:
            reasons[path] = "a wrapper moves it by the step of another array, after any rounding"
        elif step and request and request.rounding != step.params["op"].rounding:
            reasons[path] = "a bare update rounds it outside its kernel, which takes a copy"
        elif rounding and not any(step or p["op"].lands or p["switch"].is_on for p in rounding):
            reasons[path] = "its sum is outside its update's trace, so it rounds to nearest"
    for rounded, eqn in reversed(_readers_of_rounded(Graph(traced.jaxpr), {})):
        name = origins.transformation_of(eqn)
        if isinstance(operation_of(eqn), AfterMaster):
            reasons[rounded.path] = f"{eqn.params['op'].name} is refused after master_weights"
        elif rounded.hidden_by and name.startswith("quantopt."):
            reasons[rounded.path] = f"{rounded.hidden_by} hides its exact update from {name}"
        else:
            reasons[rounded.path] = f"{name} gets its update after rounding"
    return reasons


class _RoundedUpdate(NamedTuple):
    """A leaf's rounded update, and any wrapper that has passed it on without the exact one."""

    path: KeyPath
    hidden_by: str = ""


def _readers_of_rounded(
    graph: Graph, rounded: dict[Any, _RoundedUpdate]
) -> list[tuple[_RoundedUpdate, Equation]]:
    """Returns, in order, the equations that do more to a rounded update than pass it on.

    Args:
        graph: A jaxpr.
        rounded: The variables that hold such updates. This adds those that it finds.
    """
    found, needed = [], graph.needed_for(graph.jaxpr.outvars)

    def among(atoms: Any) -> dict[int, _RoundedUpdate]:
        return {
            i: rounded[a] for i, a in enumerate(atoms) if isinstance(a, core.Var) and a in rounded
        }

    def pass_on(update: _RoundedUpdate, eqn: Equation, var: core.Var) -> None:
        rounded[var] = update._replace(hidden_by=origins.transformation_of(eqn))

    for eqn in (eqn for eqn in graph.jaxpr.eqns if jaxprs.reads(eqn.outvars, needed)):
        op, given = operation_of(eqn), among(eqn.invars)
        if jaxprs.is_branch(eqn):
            for side in eqn.params["branches"]:
                rounded |= {side.invars[i - 1]: update for i, update in given.items()}
                found += _readers_of_rounded(Graph(side), rounded)
                for i, update in among(side.outvars).items():
                    pass_on(update, eqn, eqn.outvars[i])
        elif given and _passes_on(graph, eqn):
            pass_on(next(iter(given.values())), eqn, eqn.outvars[0])
        elif not isinstance(op, Round) or op.rounding is Rounding.MASTER_WEIGHTS:
            found += [(update, eqn) for update in given.values()]  # Rounding it again is harmless.
        if isinstance(op, Moving) and op.rounding and op.lands and "update" in op.wanted:
            rounded[results_of(eqn).update] = _RoundedUpdate(path_of(eqn))
    return found


def _passes_on(graph: Graph, eqn: Equation) -> bool:
    """Whether this only casts, or multiplies by a boolean as ``optax.MultiSteps`` does."""
    if eqn.primitive.name == "convert_element_type":
        return True
    casts = (graph.source(atom) for atom in eqn.invars if eqn.primitive.name == "mul")
    return any(
        cast.primitive.name == "convert_element_type"
        and jaxprs.dtype_of(cast.invars[0]).kind == "b"
        for cast in casts
        if cast is not None
    )
