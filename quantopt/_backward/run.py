"""Evaluates a backward pass and an update together, as their schedule says."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from quantopt._backward.passes import LastPass, Pass, Update
from quantopt._backward.schedule import Schedule
from quantopt._fusion.history import WeightOrder
from quantopt._fusion.jaxprs import Evaluation
from quantopt._fusion.stepper import Stepper
from quantopt._host.fetcher import Fetcher
from quantopt.ops.ordering import hold_back
from quantopt.ops.sharding import varying_axes


class Outcome(NamedTuple):
    """The new parameters and state, the loss and its ``aux``, and two norms."""

    params: optax.Params
    state: optax.OptState
    values: tuple[jax.Array, Any]
    grad_norm: jax.Array
    update_norm: jax.Array | None


def run(schedule: Schedule, params: optax.Params, fetcher: Fetcher, measures: bool) -> Outcome:
    """Makes one train step, and finds the norm of its updates if it ``measures``.

    1. Any average of the weights is stepped, and the forward pass is run.
    2. If the first steps need the gradients' totals, a backward pass keeps nothing but those.
    3. The last backward pass steps each stack inside its scan, and each other leaf that can go
       early once its gradient exists. Under ``accumulate``, these steps add to the accumulator.
    4. The rest of the update is evaluated, with the steps that read an accumulator.
    """
    backward, routes = schedule.backward, schedule.routes
    model = Evaluation(backward.graph, fetcher.inputs, fetcher)
    plan, wanted = schedule.plan, frozenset({"param", "squares"} if measures else {"param"})
    update = Update(plan, wanted, Stepper(state=plan.traced.arguments[1]))
    known = jax.tree.leaves(list(plan.traced.totals.values()))

    averages = [update.step(e, update.get(plan.graph.inputs[e][0])) for e in schedule.averages]
    values = model.get(backward.values, [*backward.forward_effects, *fetcher.uses.forward])
    # If a step could come before any of these has read its weight, XLA would copy that weight.
    seed, totals = hold_back(fetcher.one(), (averages, values[0])), None
    if schedule.passes == 2:
        totals = Pass(schedule, model, fetcher, schedule.stacks).run(seed)[1]
        update.values.update(zip(known, jax.tree.leaves(totals), strict=True))
        # This is 1, but the compiler cannot tell, so it neither merges nor overlaps the passes.
        squares = jnp.asarray(sum(each.squares for each in totals))
        seed = jnp.where(lax.psum(squares, tuple(varying_axes(squares))) < 0, 0 * seed, seed)

    last = LastPass(schedule, model, fetcher, update)
    grads, found = last.run(seed)
    update.stepper.order = WeightOrder(jax.tree.unflatten(jax.tree.structure(params), grads))
    last.step_the_rest(grads)
    totals = totals or found
    update.values.update(zip(plan.traced.grads.values(), grads, strict=True))
    update.values.update(zip(known, jax.tree.leaves(totals), strict=True))
    for n, route in enumerate(routes):
        if route.second:
            update.step_on_sum(route.second, last.stepped[n])

    params, state, update_norm = update.as_params()
    grad_norm = jnp.sqrt(sum((each.squares for each in totals), jnp.float32(0)))
    return Outcome(
        params, state, jax.tree.unflatten(backward.values_tree, values), grad_norm, update_norm
    )
