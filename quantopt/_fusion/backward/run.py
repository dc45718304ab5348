"""Evaluates a backward pass and an update together, as their schedule says."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from quantopt._fusion import jaxprs
from quantopt._fusion.backward.plan import IN_SCAN, WHEN_READY, Schedule
from quantopt._fusion.backward.scans import StackStep, run_scan
from quantopt._fusion.backward.trace import BackwardPass, Stack
from quantopt._fusion.gradients import Totals, totals_of
from quantopt._fusion.history import WeightOrder
from quantopt._fusion.jaxprs import Equation, Evaluation
from quantopt._fusion.primitive import as_operands, path_of
from quantopt._fusion.rounding import Stepped


class Outcome(NamedTuple):
    """The new parameters and state, the loss and its ``aux``, and the gradients' sum of squares."""

    params: optax.Params
    state: optax.OptState
    values: tuple[jax.Array, Any]
    squares: jax.Array


class _Gradients(NamedTuple):
    """One backward pass. ``grads`` has ``None`` for each stack that it did not keep."""

    grads: list[Any]
    totals: list[Totals]
    stepped: dict[int, Stepped]


def run(schedule: Schedule, params: optax.Params) -> Outcome:
    """Makes one train step.

    1. If steps need the gradients' totals, a first backward pass keeps nothing but those.
    2. The update is evaluated as far as the stacks' steps need it: their scalars, above all.
    3. The last backward pass steps each stack inside its scan, and keeps the other gradients.
    4. The rest of the update is evaluated. XLA starts each step once its gradient exists.
    """
    backward, count = schedule.backward, len(schedule.timings)
    model = Evaluation(backward.graph, jax.tree.leaves(params))
    update, inputs = Evaluation(schedule.update), schedule.update.jaxpr.invars

    seed, totals = jnp.ones((), jnp.float32), None
    if schedule.passes == 2:
        totals = _backward(backward, model, seed, schedule.stacks, {}).totals
        update.values.update(zip(inputs[count:], jax.tree.leaves(totals), strict=True))
        # This is 1, but the compiler cannot tell, so it neither merges nor overlaps the passes.
        seed = jnp.where(sum(each.squares for each in totals) < 0, 0 * seed, seed)

    def stack_step(eqn: Equation) -> StackStep:
        atoms, tree = jax.tree.flatten(as_operands(eqn, eqn.invars)[0]._replace(grad=None))
        return StackStep(eqn.params["op"], jax.tree.unflatten(tree, update.get(atoms)))

    scanned = [n for n, timing in enumerate(schedule.timings) if timing.when == IN_SCAN]
    steps = {n: stack_step(schedule.step_of(n)) for n in scanned}
    last = _backward(backward, model, seed, {n: schedule.stacks[n] for n in scanned}, steps)
    for n, new in last.stepped.items():
        update.values.update(zip(schedule.step_of(n).outvars, jax.tree.leaves(new), strict=True))

    totals = totals or last.totals
    update.values.update(zip(inputs, [*last.grads, *jax.tree.leaves(totals)], strict=True))
    update.run = _in_order(schedule, jax.tree.unflatten(jax.tree.structure(params), last.grads))
    params, state = jax.tree.unflatten(
        schedule.out_tree, update.finish(schedule.update.jaxpr.outvars)
    )
    values = jax.tree.unflatten(backward.values, model.get(backward.graph.jaxpr.outvars[count:]))
    return Outcome(params, state, values, sum((t.squares for t in totals), jnp.float32(0)))


def _backward(
    backward: BackwardPass,
    model: Evaluation,
    seed: jax.Array,
    stacks: dict[int, Stack],
    steps: dict[int, StackStep],
) -> _Gradients:
    """Runs a backward pass that keeps no gradient of ``stacks``. The forward pass is shared."""
    by_scan: dict[Equation, dict[int, Stack]] = collections.defaultdict(dict)
    for n, stack in stacks.items():
        by_scan[stack.scan][n] = stack
    found, stepped = {}, {}

    def apply(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn not in by_scan:
            return jaxprs.rebind(eqn, operands)
        scanned = run_scan(
            by_scan[eqn], {n: steps[n] for n in by_scan[eqn] if n in steps}, operands
        )
        found.update(scanned.totals)
        stepped.update(scanned.stepped)
        return scanned.results

    model.forget(backward.of_cotangent)
    model.values[backward.graph.jaxpr.invars[-1]], model.run = seed, apply
    grads = model.finish(
        [
            stacks[n].scan.outvars[stacks[n].result] if n in stacks else var
            for n, var in enumerate(backward.grads)
        ]
    )
    return _Gradients(grads, [found.get(n) or totals_of(g) for n, g in enumerate(grads)], stepped)


def _in_order(schedule: Schedule, grads: optax.Updates) -> jaxprs.Run:
    """Has each unrolled leaf's step wait for what reads its old weight, or XLA copies that."""
    ready = {
        schedule.step_of(n) for n, each in enumerate(schedule.timings) if each.when == WHEN_READY
    }
    order = WeightOrder(grads)

    def apply(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn in ready and eqn.params["op"].target.platform == "cpu":
            x, earlier = as_operands(eqn, operands)
            x = x._replace(scalars=order.after_readers(path_of(eqn), x.param, x.scalars))
            operands = jax.tree.leaves((x, earlier))
        return jaxprs.rebind(eqn, operands)

    return apply
