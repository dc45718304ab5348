"""Evaluates a backward pass and an update together, as their schedule says."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from quantopt._fusion.backward.passes import LastPass, Pass, Update
from quantopt._fusion.backward.plan import Schedule, operands_of
from quantopt._fusion.history import WeightOrder
from quantopt._fusion.jaxprs import Evaluation
from quantopt.ops.ordering import hold_back


class Outcome(NamedTuple):
    """The new parameters and state, the loss and its ``aux``, and two norms."""

    params: optax.Params
    state: optax.OptState
    values: tuple[jax.Array, Any]
    grad_norm: jax.Array
    update_norm: jax.Array | None


def run(schedule: Schedule, params: optax.Params) -> Outcome:
    """Makes one train step.

    1. Any average of the weights is stepped, and the forward pass is run.
    2. If the first steps need the gradients' totals, a backward pass keeps nothing but those.
    3. The last backward pass steps each stack inside its scan, and each other leaf that can go
       early once its gradient exists. Under ``accumulate``, these steps add to the accumulator.
    4. The rest of the update is evaluated, with the steps that read an accumulator.
    """
    backward, routes, count = schedule.backward, schedule.routes, len(schedule.routes)
    model = Evaluation(backward.graph, jax.tree.leaves(params))
    update, inputs = Update(schedule), schedule.update.jaxpr.invars

    averages = [update.step(e, *update.get([operands_of(e).grad])) for e in schedule.averages]
    values = model.get(backward.graph.jaxpr.outvars[count:], backward.forward_effects)
    # If a step could come before any of these has read its weight, XLA would copy that weight.
    seed, totals = hold_back(jnp.ones((), jnp.float32), (averages, values[0])), None
    if schedule.passes == 2:
        totals = Pass(backward, model, schedule.stacks).run(seed)[1]
        update.values.update(zip(inputs[count:], jax.tree.leaves(totals), strict=True))
        # This is 1, but the compiler cannot tell, so it neither merges nor overlaps the passes.
        seed = jnp.where(sum(each.squares for each in totals) < 0, 0 * seed, seed)

    last = LastPass(schedule, model, update)
    grads, found = last.run(seed)
    last.step_the_rest(grads, WeightOrder(jax.tree.unflatten(jax.tree.structure(params), grads)))
    totals = totals or found
    update.values.update(zip(inputs, [*grads, *jax.tree.leaves(totals)], strict=True))
    for n, route in enumerate(routes):
        if route.second:
            update.step_on_sum(route.second, last.stepped[n])

    results = update.finish(schedule.update.jaxpr.outvars)
    params, state, update_norm = jax.tree.unflatten(schedule.out_tree, results)
    grad_norm = jnp.sqrt(sum((each.squares for each in totals), jnp.float32(0)))
    return Outcome(
        params, state, jax.tree.unflatten(backward.values, values), grad_norm, update_norm
    )
