"""Decides when each leaf's gradient can be used up during a backward pass."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.tree_util import KeyPath

from quantopt._backward.trace import BackwardPass
from quantopt._fusion import jaxprs, origins
from quantopt._fusion.gradients import Totals, totals_of
from quantopt._fusion.jaxprs import Equation
from quantopt._fusion.plan import Plan
from quantopt._fusion.primitive import operands_of, operation_of, results_of
from quantopt._fusion.reasons import Blocker, Reason
from quantopt._fusion.step import Accumulate, Kernel
from quantopt.ops import paging

IN_SCAN, WHEN_READY, AT_END = "layer by layer", "when its gradient is ready", "at the end"
NEVER = "never"


class Route(NamedTuple):
    """What becomes of one leaf's gradient.

    Attributes:
        when: When it is used up.
        first: The step that does so early. It moves the weight, or else adds to an accumulator.
        second: The step that then moves the weight, if it is to read that accumulator as stored.
        blocker: Why as much memory as the whole gradient is held anyway.
    """

    when: str
    first: Equation | None = None
    second: Equation | None = None
    blocker: Blocker | None = None

    @property
    def why(self) -> str:
        """The remark for a table."""
        if self.blocker or self.when == NEVER:
            return self.blocker.why if self.blocker else "it is frozen"
        adds = isinstance(operation_of(self.first), Accumulate)
        return "its gradient is added to the accumulator" if adds else ""


class Schedule:
    """Traces a loss's gradient and an update apart, and sees where they can be interleaved.

    A leaf can go early if one step moves its weight or adds to its accumulator, and if nothing else
    reads its gradient but a sum of squares or a check of finiteness. If that step needs those
    totals, they take a backward pass of their own. Leaves are numbered as by ``jax.tree.leaves``.

    Args:
        backward: The loss's backward pass.
        params: The parameters.
        plan_for: Plans the update, given the gradients' shapes and the way to their totals' types.
        loss_scale: What the gradients have been multiplied by, as a float32 array, or ``None``.

    Attributes:
        plan: The update's plan.
        totals_of: Reduces a gradient.
        stacks: The leaves whose gradients a scan gives.
        routes: The decision for each leaf.
        averages: The steps that need no gradient, as those of ``ema_weights`` do not.
        passes: The number of backward passes.
    """

    def __init__(
        self, backward: BackwardPass, params: Any, plan_for: Callable[..., Plan], loss_scale: Any
    ) -> None:
        self.backward, avals = backward, [grad.aval for grad in backward.grads]
        self.totals_of = functools.partial(totals_of, divisor=loss_scale)

        def types(grad: Any) -> Totals[Any]:
            return Totals(*totals_of.trace(grad, loss_scale).jaxpr.out_avals)

        self.plan = plan = plan_for(jax.tree.unflatten(jax.tree.structure(params), avals), types)
        self.stacks = {n: found for n in range(len(avals)) if (found := self.backward.stack(n))}

        self._outputs = jaxprs.variables(plan.outputs)
        self._late = plan.graph.dependent_on(plan.traced.grads.values())
        self._reduced = plan.graph.dependent_on(jax.tree.leaves(list(plan.traced.totals.values())))
        self.routes = [self._route(n, path) for n, path in enumerate(plan.traced.grads)]
        self._note_gradients_that_come_together(avals)
        of_gradients = self._late | self._reduced
        self.averages = [
            eqn
            for eqn in filter(_is_kernel, plan.traced.jaxpr.eqns)
            if jaxprs.reads(eqn.outvars, plan.needed)
            and not (
                plan.read(eqn) or eqn in plan.finals or jaxprs.reads(eqn.outvars, of_gradients)
            )
        ]
        early = (route.first for route in self.routes if route.first)
        self.passes = 2 if any(self._reads(step, self._reduced) for step in early) else 1

    def _route(self, leaf: int, path: KeyPath) -> Route:
        grad, second = self.plan.traced.grads[path], None
        readers = self._live_readers(grad)
        if not readers and grad not in self._outputs:
            return Route(NEVER)
        last = self.plan.leaves[path].step if path in self.plan.leaves else None
        first = next((eqn for eqn in readers if isinstance(operation_of(eqn), Accumulate)), None)
        if first is None:
            first, blocker = last, self._not_alone(grad, last, self.plan.blocker(path))
        elif not (blocker := self._not_alone(grad, first)) and _is_stored_away(first):
            second = last
            blocker = self._not_alone(results_of(first).update, second, self.plan.blocker(path))
            blocker = blocker and blocker.inside_accumulate()
        if blocker := blocker or self._obstacle(leaf, first):
            return Route(AT_END, blocker=blocker)
        if leaf not in self.stacks:
            return Route(WHEN_READY, first, second)
        is_copied = self.backward.is_copied(leaf, self.stacks[leaf])
        return Route(IN_SCAN, first, second, Blocker(Reason.COPIED) if is_copied else None)

    def _note_gradients_that_come_together(self, grads: list[Any]) -> None:
        """Stepping early saves little if one loop or call gives over half of the gradients."""
        groups, sizes = collections.defaultdict(list), [g.size * g.dtype.itemsize for g in grads]
        for n, route in enumerate(self.routes):
            if route.when == WHEN_READY and (call := self.backward.call_behind(n)):
                groups[call].append(n)
        for call, leaves in groups.items():
            # One matrix is an output layer under a loss in chunks, which could come no sooner.
            head = max((sizes[n] for n in leaves if grads[n].ndim == 2), default=0)
            for n in leaves if sum(sizes[n] for n in leaves) - head > sum(sizes) / 2 else ():
                blocker = Blocker(Reason.ALL_AT_ONCE, call.primitive.name)
                self.routes[n] = self.routes[n]._replace(blocker=blocker)

    def _not_alone(self, grad: Any, step: Any, blocker: Blocker | None = None) -> Blocker | None:
        """Returns a blocker, unless ``step`` is in place and is all that reads this gradient."""
        others = [eqn for eqn in self._live_readers(grad) if eqn is not step]
        foreign = [eqn for eqn in others if not _is_kernel(eqn)]
        if blocker and (not foreign or blocker.reason is Reason.NOT_OURS):
            return blocker
        if others:
            return Blocker.read_by(origins.transformation_of((foreign or others)[0]))
        is_alone = self.plan.graph.inputs[step][0] is grad and grad not in self._outputs
        return None if is_alone else Blocker(Reason.REPLACED)

    def _live_readers(self, grad: Any) -> list[Equation]:
        """Looks past clipping, which is not the cause if its result is written out."""
        plan, live = self.plan, []
        for eqn in plan.graph.readers(grad):
            if (
                jaxprs.has_effects(eqn)
                or eqn in plan.finals
                or jaxprs.reads(eqn.outvars, plan.needed)
            ):
                is_scale = not plan.products.keys().isdisjoint(eqn.outvars[:1])
                live += (is_scale and self._live_readers(eqn.outvars[0])) or [eqn]
        return live

    def _obstacle(self, leaf: int, step: Any) -> Blocker | None:
        """Returns why the one step that reads a gradient cannot run as soon as that exists."""
        if self._reads(step, self._late):
            return Blocker(Reason.AFTER_OTHERS)
        if self._reads(step, self._reduced) and not self.backward.can_repeat:
            return Blocker(Reason.SIDE_EFFECT)
        if leaf not in self.stacks:
            grad = jaxprs.variable(self.backward.grads[leaf])
            if grad in self.backward.unseeded and self._reads(step, self._reduced):
                return Blocker(Reason.UNSEEDED)
            return self.backward.obstacle(leaf)
        x, axis = _types_of(step), self.stacks[leaf].axis
        if x.metas and x.layout.axis <= axis:
            return Blocker(Reason.WIDE_BLOCKS)
        return Blocker(Reason.PAGED_ACROSS) if axis and step.params["op"].paged else None

    def _reads(self, step: Equation, among: set[core.Var]) -> bool:
        """Whether a step reads any of these, besides its gradient."""
        return jaxprs.reads(self.plan.graph.inputs[step][1:], among)


def _is_kernel(eqn: Equation) -> bool:
    return isinstance(operation_of(eqn), Kernel)


def _types_of(step: Equation) -> Any:
    return jax.tree.map(lambda atom: atom.aval, operands_of(step)[0])


def _is_stored_away(accumulate: Equation) -> bool:
    """Whether it would take memory to see an accumulator as floats on the device."""
    x = _types_of(accumulate)
    return bool(x.metas) or x.moments[0].memory_space == paging.Space.Host
