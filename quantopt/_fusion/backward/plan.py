"""Decides when each leaf's gradient can be used up during a backward pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core

from quantopt._fusion import facts, jaxprs, match, origins
from quantopt._fusion.backward.trace import BackwardPass, Loss
from quantopt._fusion.gradients import Scale, Totals, totals_of
from quantopt._fusion.jaxprs import Equation, Graph
from quantopt._fusion.primitive import as_operands, operation_of, results_of
from quantopt._fusion.reasons import Blocker, Reason
from quantopt._fusion.rewrite import Rewrite
from quantopt._fusion.step import Accumulate, Kernel
from quantopt._trees import Flat, as_float_array
from quantopt.ops import paging
from quantopt.ops.operands import Operands

IN_SCAN, WHEN_READY, AT_END = "layer by layer", "when its gradient is ready", "at the end"
NEVER = "never"


class Route(NamedTuple):
    """What becomes of one leaf's gradient.

    Attributes:
        when: When it is used up.
        first: The step that does so early. It moves the weight, or else adds to an accumulator.
        second: The step that then moves the weight, if it is to read that accumulator as stored.
        reason: Why it waits for the end.
    """

    when: str
    first: Equation | None = None
    second: Equation | None = None
    reason: Blocker | None = None

    @property
    def why(self) -> str:
        """The remark for a table."""
        if isinstance(operation_of(self.first), Accumulate):
            return "its gradient is added to the accumulator"
        return "it is frozen" if self.when == NEVER else self.reason.why if self.reason else ""


def operands_of(step: Equation) -> Operands:
    """Returns the variables that a step reads."""
    return as_operands(step, step.invars)[0]


class Schedule:
    """Traces a loss's gradient and an update apart, and sees where they can be interleaved.

    A leaf can go early if one step moves its weight or adds to its accumulator, and if nothing else
    reads its gradient but a sum of squares or a check of finiteness. If that step needs those
    totals, they take a backward pass of their own. Leaves are numbered as by ``jax.tree.leaves``.

    Args:
        loss: A function of the parameters.
        params: The parameters.
        rewrite_for: Plans the update, given the shapes of the gradients.
        measures: Whether to find the norm of the updates.

    Attributes:
        backward: The loss's backward pass.
        update: Takes the gradients and then the totals of each. It returns the leaves of the new
            parameters, those of the new state, and any norm.
        out_tree: The structure of those three.
        stacks: The leaves whose gradients a scan gives.
        routes: The decision for each leaf.
        averages: The steps that need no gradient, as those of ``ema_weights`` do not.
        passes: The number of backward passes.
    """

    def __init__(
        self, loss: Loss, params: Any, rewrite_for: Callable[[Any], Rewrite], measures: bool
    ) -> None:
        present = {path: p for path, p in Flat.of(params).by_path().items() if p is not None}
        for path, param in present.items():
            as_float_array(path, param, "parameter")
        self.backward = BackwardPass(loss, params)
        avals = [grad.aval for grad in self.backward.grads]
        rewrite = rewrite_for(jax.tree.unflatten(jax.tree.structure(params), avals))

        def apply(grads: Any, known: list[Totals]) -> Any:
            for grad, totals in zip(jax.tree.leaves(grads), known, strict=True):
                facts.add(grad, totals)
            given = dataclasses.replace(rewrite, arguments=(grads, *rewrite.arguments[1:]))
            return given.apply_and_measure() if measures else (*given.apply(), None)

        totals = [Totals(*totals_of.trace(aval).jaxpr.out_avals) for aval in avals]
        jaxpr, shapes = jax.make_jaxpr(apply, return_shape=True)(rewrite.arguments[0], totals)
        self.update, self.out_tree = Graph(jaxpr), jax.tree.structure(shapes)
        self.stacks = {n: found for n in range(len(avals)) if (found := self.backward.stack(n))}

        self._live = self.update.needed_for(jaxpr.outvars, _true_inputs)
        self._outputs = jaxprs.variables(jaxpr.outvars)
        self._late = self.update.dependent_on(jaxpr.invars[: len(avals)], _true_inputs)
        self._reduced = self.update.dependent_on(jaxpr.invars[len(avals) :], _true_inputs)
        steps = match.steps_by_leaf(rewrite.plan.traced)
        self.routes = [
            self._route(n, match.blocker_of(rewrite.plan, path, steps[path]))
            for n, path in enumerate(present)
        ]
        of_gradients = self._late | self._reduced
        self.averages = [
            eqn
            for eqn in filter(_is_step, jaxpr.eqns)
            if jaxprs.reads(eqn.outvars, self._live)
            and not eqn.params["op"].wanted
            and not jaxprs.reads(eqn.outvars, of_gradients)
        ]
        early = (route.first for route in self.routes if route.first)
        self.passes = 2 if any(_reads(step, self._reduced) for step in early) else 1

    def _route(self, leaf: int, blocker: Blocker | None) -> Route:
        grad, second = self.update.jaxpr.invars[leaf], None
        readers = self._live_readers(grad)
        if not readers and grad not in self._outputs:
            return Route(NEVER)
        last = self.update.source(self.update.jaxpr.outvars[leaf])
        first = next(filter(_gathers, readers), None)
        if first is None:
            first, reason = last, self._not_alone(grad, last, blocker)
        elif not (reason := self._not_alone(grad, first)) and _is_stored_away(first):
            second = last
            reason = self._not_alone(results_of(first).update, second, blocker)
            reason = reason and reason.inside_accumulate()
        if reason := reason or self._obstacle(leaf, first):
            return Route(AT_END, reason=reason)
        return Route(IN_SCAN if leaf in self.stacks else WHEN_READY, first, second)

    def _not_alone(self, grad: Any, step: Any, blocker: Blocker | None = None) -> Blocker | None:
        """Returns a reason, unless ``step`` is in place and is all that reads this gradient."""
        others = [eqn for eqn in self._live_readers(grad) if not _is_step(eqn)]
        if others and blocker != Blocker(Reason.NOT_OURS):
            return Blocker.read_by(origins.transformation_of(others[0]))
        if blocker:
            return blocker
        if others := [eqn for eqn in self._live_readers(grad) if eqn is not step]:
            return Blocker.read_by(origins.transformation_of(others[0]))
        is_alone = operands_of(step).grad is grad and grad not in self._outputs
        return None if is_alone else Blocker(Reason.REPLACED)

    def _live_readers(self, grad: Any) -> list[Equation]:
        """Looks past clipping, which is not the cause if its result is written out."""
        live = [
            eqn
            for eqn in self.update.readers(grad)
            if jaxprs.has_effects(eqn) or jaxprs.reads(eqn.outvars, self._live)
        ]
        return [
            reader
            for eqn in live
            for reader in (
                isinstance(operation_of(eqn), Scale) and self._live_readers(eqn.outvars[0])
            )
            or [eqn]
        ]

    def _obstacle(self, leaf: int, step: Any) -> Blocker | None:
        """Returns why the one step that reads a gradient cannot run as soon as that exists."""
        if _reads(step, self._late):
            return Blocker(Reason.AFTER_OTHERS)
        if _reads(step, self._reduced) and not self.backward.can_repeat:
            return Blocker(Reason.SIDE_EFFECT)
        if leaf not in self.stacks:
            return self.backward.obstacle(leaf)
        x, axis = _types_of(step), self.stacks[leaf].axis
        if x.metas and x.layout.axis <= axis:
            return Blocker(Reason.WIDE_BLOCKS)
        return Blocker(Reason.PAGED_ACROSS) if axis and step.params["op"].paged else None


def _true_inputs(eqn: Equation) -> list[Any]:
    """Leaves out the paged state that a step only waits for, since a backward pass reorders it."""
    return jax.tree.leaves(operands_of(eqn)) if _is_step(eqn) else list(eqn.invars)


def _is_step(eqn: Equation) -> bool:
    return isinstance(operation_of(eqn), Kernel)


def _gathers(eqn: Equation) -> bool:
    return isinstance(operation_of(eqn), Accumulate)


def _types_of(step: Equation) -> Any:
    return jax.tree.map(lambda atom: atom.aval, operands_of(step))


def _is_stored_away(gather: Equation) -> bool:
    """Whether it would take memory to see an accumulator as floats on the device."""
    x = _types_of(gather)
    return bool(x.metas) or x.moments[0].memory_space == paging.Space.Host


def _reads(step: Equation, among: set[core.Var]) -> bool:
    """Whether a step reads any of these, besides its gradient."""
    return jaxprs.reads(jax.tree.leaves(operands_of(step).without_grad()), among)
