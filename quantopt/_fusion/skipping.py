"""Runs an update that may be skipped, as ``accumulate`` and ``apply_if_finite`` do."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad

from quantopt._fusion import jaxprs
from quantopt._fusion.emit import emission
from quantopt._fusion.jaxprs import Equation, Graph
from quantopt._fusion.plan import Plan
from quantopt._fusion.primitive import operands_of, operation_of, results_of
from quantopt._fusion.rounding import usual_results
from quantopt._fusion.step import Kernel
from quantopt._fusion.traced import TracedUpdate
from quantopt.ops import paging


def suits_kernels(traced: TracedUpdate, often: bool) -> bool:
    """Whether to skip a step by passing its kernels a flag, rather than with ``lax.cond``.

    The flag keeps the step in place. But the rest of the chain still runs, and its results are
    discarded. That is wrong if the chain has side effects, and slow if it multiplies matrices and
    is skipped ``often``. Those chains go inside a ``lax.cond``.
    """

    def needs_branch(eqn: Equation) -> bool:
        multiplies = eqn.primitive.name == "dot_general" or jaxprs.holds(eqn, "dot_general")
        return jaxprs.has_effects(eqn) or (often and multiplies)

    return not any(map(needs_branch, traced.jaxpr.eqns))


def unless(skip: Any, plan: Plan, outer_state: Any, original: Any = None) -> tuple[Any, Any]:
    """Returns the updates and the new state: zeros and the old state if ``skip`` is true."""
    traced, state = plan.traced, jax.tree.leaves(plan.traced.arguments[1])
    if len(state) != len(traced.new_state):
        raise ValueError(
            f"A step turns a state of {len(state)} arrays into one of {len(traced.new_state)}, "
            "so it cannot be skipped. Pass the state that init returns."
        )
    kept = [i for i in range(len(state)) if i not in plan.corrections]
    updates = plan.outputs[: len(plan.outputs) - len(kept)]

    def idle() -> list[Any]:
        zeros = [ad.zeros_like_aval(atom.aval) for atom in updates]
        return [*zeros, *(_like(traced.new_state[i], state[i]) for i in kept)]

    wanted = usual_results(skip, *traced.inputs)
    emitted, in_a_branch = emission(plan, wanted, skip, outer_state), emission(plan, wanted)
    if plan.finals:
        # A kernel that is told to skip leaves its state as it was, so that needs no second copy.
        right = [False] * len(updates)
        right += [_is_kept(plan.graph, traced.old_state[i], traced.new_state[i]) for i in kept]
        outputs = [
            new if is_right else paging.on_device(functools.partial(jnp.where, skip), old, new)
            for is_right, old, new in zip(right, idle(), emitted.outputs(), strict=True)
        ]
    elif isinstance(skip, jax.core.Tracer):
        outputs = lax.cond(skip, idle, in_a_branch.outputs)
    else:
        outputs = idle() if skip else in_a_branch.outputs()
    return emitted.as_updates(outputs, original)


def _like(atom: Any, value: Any) -> Any:
    same = jax.typeof(value).dtype == atom.aval.dtype
    return value if same else jnp.asarray(value, atom.aval.dtype)


def _is_kept(graph: Graph, old: core.Var | None, new: Any) -> bool:
    """Whether ``new`` equals ``old`` after a skipped step, with no need for a ``where``."""
    eqn = graph.source(new)
    if eqn is None or not isinstance(operation_of(eqn), Kernel):
        return new is old
    x, results = operands_of(eqn)[0], results_of(eqn)
    pairs = zip(x.moments + x.metas, results.moments + results.metas, strict=True)
    return any(was is old and now is new for was, now in pairs)
