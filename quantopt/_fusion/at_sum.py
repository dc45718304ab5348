"""Rounds a 16-bit parameter at ``param + update``, whatever transformations came before that.

A step cannot know whether that addition will be in the same trace. So it returns a rounded update,
and overrides its parameter's ``+``. If a changed update is added in this trace, we round the sum,
and set a switch that makes the step return its exact update instead::

    update = step(grad, param)
    update = 0.6 * update
    param + update  # Sets the step's switch, and returns round(param + update).

Each step that returns a rounded update has a switch. Each call of one of our transformations has a
parent switch, which turns on the switches of all its steps.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from quantopt._fusion import facts, handover, history, jaxprs, origins
from quantopt._fusion.primitive import Switch, bind, results_of
from quantopt.ops.trials import trial


class _Step(NamedTuple):
    """Records one step of a parameter, with the function that rounds ``param + update``.

    ``counts`` are weak references to the step counters. They must be weak because this record is
    attached to the parameter, which may outlive the trace that made the counters.
    """

    switch: Switch
    rounded: Callable[..., jax.Array]
    counts: Sequence[Callable[..., Any]]


class _Steps(list[_Step]):
    """The steps of one parameter. The parameter's overridden ``+`` calls this object."""

    def behind(self, update: Any) -> list[_Step]:
        """Returns those steps whose transformation has contributed to ``update``."""
        calls = _calls_behind(update)
        return [step for step in self if step.switch.parent in calls]

    def __call__(self, param: jax.Array, update: Any) -> jax.Array | None:
        steps = self.behind(update) if jnp.shape(update) == param.shape else []
        counts = [count() for step in steps[-1:] for count in step.counts]
        if not counts or any(count is None for count in counts):
            return None
        try:
            new = steps[-1].rounded(update, param, *counts)
        except jax.errors.UnexpectedTracerError:  # The counters come from a trace that has ended.
            return None
        # If this + is not inside an Optax transformation, it is the final addition. Then switch
        # the steps of all the leaves, not only this one. A transformation between the steps
        # and this addition may take a global norm, and so must see every leaf's exact update.
        if not any(origins.optax_callers()):
            for step in steps:
                if step.switch.parent:
                    step.switch.parent.is_set = True
        return new


def expect(param: Any, switch: Switch, rounded: Any, counts: Sequence[Any]) -> None:
    """Records a step of ``param``, and makes a later ``param + update`` call ``rounded``."""
    if isinstance(param, jax.core.Tracer) and handover.works() and works():
        held = [weakref.ref(x) if isinstance(x, jax.core.Tracer) else lambda x=x: x for x in counts]
        steps = _Steps([*steps_of(param), _Step(switch, rounded, held)])
        handover.mark(param, handover.OnSum(steps))


def take_over(param: Any, update: Any) -> None:
    """Sets the switch of each step that contributed to ``update``. The caller will round."""
    for step in steps.behind(update) if (steps := steps_of(param)) else ():
        step.switch.is_set = True


def steps_of(param: Any) -> Any:
    """Returns the steps that :func:`expect` has recorded for a parameter."""
    return known.add if (known := facts.get(param, handover.OnSum)) else ()


class _Calls(NamedTuple):
    """The cached result of :func:`_calls_behind` for one equation."""

    switches: frozenset[Switch]


def _calls_behind(value: Any) -> frozenset[Switch]:
    """Returns the parent switch of each transformation whose updates went into ``value``.

    The result for each equation is cached, so the cost for all leaves together is linear.
    """

    def found(value: Any) -> frozenset[Switch] | None:
        eqn = history.equation_of(value)
        if eqn is None or (eqn.params.get("switch") and value.val is not results_of(eqn).update):
            return frozenset()
        return known.switches if (known := facts.get(eqn, _Calls)) else None

    while isinstance(getattr(value, "val", None), jax.core.Tracer):  # Under vmap.
        value = value.val
    stack = [value]
    while stack:
        if found(stack[-1]) is not None:
            stack.pop()
        elif missing := [x for x in stack[-1].parent.in_tracers if found(x) is None]:
            stack += missing
        else:
            eqn = stack.pop().parent
            parts = [frozenset(_calls_inside(eqn)), *filter(None, map(found, eqn.in_tracers))]
            most = max(parts, key=len)  # Reuse the largest set if it holds the others.
            rest = [part for part in parts if part is not most and not part <= most]
            facts.add(eqn, _Calls(most.union(*rest) if rest else most))
    return found(value) or frozenset()


def _calls_inside(eqn: Any) -> Iterator[Switch]:
    """Yields the parent switch of a step's equation. For a ``cond``, it searches the branches."""
    inner = jaxprs.nested_equations(eqn) if eqn.primitive.name == "cond" else ()
    return (switch.parent for each in (eqn, *inner) if (switch := each.params.get("switch")))


@trial(
    "round 16-bit weights in optax.apply_updates",
    "Upgrade quantopt, or wrap your chain in quantopt.in_place.",
)
def works() -> None:
    """Checks that we can tell from a tracer which updates it depends on."""

    def step(param: jax.Array) -> None:
        call = Switch()
        new = bind(handover.TRIAL, param, switch=Switch(call))
        if (_calls_behind(2 * new.update), _calls_behind(2 * new.param)) != ({call}, set()):
            raise RuntimeError("tracers have no history")

    jax.make_jaxpr(step)(jax.ShapeDtypeStruct((2,), jnp.float32))
