"""Finds what a bare ``update`` cannot see, and the pass would mend."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core
from jax.tree_util import KeyPath

from quantopt._fusion import jaxprs, origins
from quantopt._fusion.jaxprs import Equation, Graph
from quantopt._fusion.plan import find
from quantopt._fusion.primitive import operation_of, path_of, results_of
from quantopt._fusion.rounding import AfterMaster, Moving, Round, Rounding
from quantopt._fusion.traced import TracedUpdate


def shortcomings(traced: TracedUpdate, scaled: bool) -> dict[KeyPath, str]:
    """Returns, for each leaf that a bare update makes wrong or slow, the gravest reason.

    Args:
        traced: The bare update.
        scaled: It was given a ``loss_scale``.
    """
    plan = find(traced)
    reasons = {
        path: "a bare update rounds it outside its kernel, which takes a copy"
        for path, leaf in plan.leaves.items()
        if leaf.step and leaf.request and leaf.request.rounding != leaf.step.params["op"].rounding
    }
    for path in plan.indirect:
        if not plan.steps[path]:
            reasons[path] = "a wrapper moves it by the step of another array, after any rounding"
    for update, eqn in reversed(_readers_of_rounded(Graph(traced.jaxpr), {})):
        name = origins.transformation_of(eqn)
        if isinstance(operation_of(eqn), AfterMaster):
            reasons[update.path] = f"{eqn.params['op'].name} is refused after master_weights"
        elif update.hidden_by and name.startswith("quantopt."):
            reasons[update.path] = f"{update.hidden_by} hides its exact update from {name}"
        else:
            reasons[update.path] = f"{name} gets its update after rounding"
    if scaled and (first := next(_readers_of_scaled(traced), None)):
        name = origins.transformation_of(first)
        reasons = dict.fromkeys(traced.grads, f"{name} comes before loss_scale is taken off")
    return reasons


class _RoundedUpdate(NamedTuple):
    """A leaf's rounded update, and the link that has passed it on without the exact one, if any."""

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
    found = []

    def among(atoms: Any) -> dict[int, _RoundedUpdate]:
        return {
            i: rounded[a] for i, a in enumerate(atoms) if isinstance(a, core.Var) and a in rounded
        }

    def pass_on(update: _RoundedUpdate, eqn: Equation, var: core.Var) -> None:
        rounded[var] = update._replace(hidden_by=origins.transformation_of(eqn))

    for eqn in graph.jaxpr.eqns:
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
        cast.primitive.name == "convert_element_type" and cast.invars[0].aval.dtype == jnp.bool_  # type: ignore[attr-defined]
        for cast in casts
        if cast is not None
    )


def _readers_of_scaled(traced: TracedUpdate) -> Iterator[Equation]:
    """Yields others' equations that read a scaled gradient, or whose result is unscaled later."""
    graph, grads = Graph(traced.jaxpr), jaxprs.variables(traced.grads.values())
    ours = (eqn for eqn in graph.jaxpr.eqns if origins.is_inside_ours(eqn))
    early = graph.needed_for(atom for eqn in ours for atom in eqn.invars) & graph.dependent_on(
        grads
    )
    for eqn in graph.jaxpr.eqns:
        is_early = jaxprs.reads(eqn.invars, grads) or jaxprs.reads(eqn.outvars, early)
        if is_early and not origins.is_inside_ours(eqn):
            yield eqn
