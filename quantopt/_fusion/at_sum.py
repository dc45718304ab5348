"""Rounds a 16-bit parameter at ``param + update``, whatever transformations came before that.

A step cannot know whether we will see that sum, so it first gives a rounded update, and marks its
parameter. If something that depends on the update is then added to the parameter, the sum is
rounded without bias, and a switch tells the step's equation to give the exact update after all::

    update = step(grad, param)  # 0 or one unit in the last place, until the switch is set.
    update = 0.6 * update
    param + update  # Sets the switch, and returns round(param + update).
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
    """A step of a parameter, and the function that rounds its sum.

    The parameter may outlive the trace that the ``counts`` belong to, so they are held weakly.
    """

    switch: Switch
    rounded: Callable[..., jax.Array]
    counts: Sequence[Callable[..., Any]]
    can_switch: bool


class _Steps(list[_Step]):
    """The steps of one parameter, and what its ``+`` does about them."""

    def behind(self, update: Any) -> list[_Step]:
        """Returns those of the calls of ``update`` that a value depends on."""
        calls = _calls_behind(update)
        return [step for step in self if step.switch.parent in calls]

    def __call__(self, param: jax.Array, update: Any) -> jax.Array | None:
        steps = self.behind(update) if jnp.shape(update) == param.shape else []
        counts = [count() for step in steps[-1:] for count in step.counts]
        if not counts or any(count is None for count in counts):
            return None
        try:
            new = steps[-1].rounded(update, param, *counts)
        except jax.errors.UnexpectedTracerError:  # Their trace has ended.
            return None
        # A sum inside a transformation is a trial, and says nothing of the one that counts.
        if not any(origins.optax_callers()):
            for step in steps:
                if step.can_switch and step.switch.parent:
                    step.switch.parent.is_set = True  # A later norm may mix all of a call's leaves.
        return new


def expect(
    param: Any, switch: Switch, rounded: Any, counts: Sequence[Any], can_switch: bool
) -> None:
    """Has a later ``param + update`` give ``rounded(update, param, *counts)``, and set a switch."""
    if isinstance(param, jax.core.Tracer) and handover.works() and works():
        held = [weakref.ref(x) if isinstance(x, jax.core.Tracer) else lambda x=x: x for x in counts]
        steps = _Steps([*steps_of(param), _Step(switch, rounded, held, can_switch)])
        handover.mark(param, handover.OnSum(steps))


def take_over(param: Any, update: Any) -> None:
    """Switches the earlier steps behind ``update``, since a later one will round ``param``."""
    for step in steps.behind(update) if (steps := steps_of(param)) else ():
        step.switch.is_set |= step.can_switch


def steps_of(param: Any) -> Any:
    """Returns the steps that expect this parameter's sum."""
    return known.add if (known := facts.get(param, handover.OnSum)) else ()


class _Calls(NamedTuple):
    """The fact that an equation's results depend on the updates of these calls."""

    switches: frozenset[Switch]


def _calls_behind(value: Any) -> frozenset[Switch]:
    """Looks at each equation once, however many sums ask, so all of them take linear time."""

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
            most = max(parts, key=len)  # Sharing this one spares a copy for every leaf.
            rest = [part for part in parts if part is not most and not part <= most]
            facts.add(eqn, _Calls(most.union(*rest) if rest else most))
    return found(value) or frozenset()


def _calls_inside(eqn: Any) -> Iterator[Switch]:
    """A branch, such as that of ``optax.apply_if_finite``, may close over the parameters."""
    inner = jaxprs.nested_equations(eqn) if eqn.primitive.name == "cond" else ()
    return (switch.parent for each in (eqn, *inner) if (switch := each.params.get("switch")))


@trial(
    "round 16-bit weights in optax.apply_updates",
    "Upgrade quantopt, or wrap your chain in quantopt.in_place.",
)
def works() -> None:
    """Raises unless a tracer tells which updates it depends on."""

    def step(param: jax.Array) -> None:
        call = Switch()
        new = bind(handover.TRIAL, param, switch=Switch(call))
        if (_calls_behind(2 * new.update), _calls_behind(2 * new.param)) != ({call}, set()):
            raise RuntimeError("tracers have no history")

    jax.make_jaxpr(step)(jax.ShapeDtypeStruct((2,), jnp.float32))
