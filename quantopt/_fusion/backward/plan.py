"""Decides when each leaf can be stepped during a backward pass."""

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
from quantopt._fusion.primitive import as_operands, operation_of
from quantopt._fusion.rewrite import Rewrite
from quantopt._trees import Flat, as_float_array

IN_SCAN, WHEN_READY, AT_END = "layer by layer", "when its gradient is ready", "at the end"

_NEEDS_ALL = {
    "optax.clip_by_global_norm": "optax.clip_by_global_norm needs every gradient first; "
    "quantopt's does not",
    "quantopt.optimizer": "its optimizer takes several passes over its whole gradient",
}


class Timing(NamedTuple):
    """When a parameter is stepped, and if that is at the end, why."""

    when: str
    why: str = ""


class Schedule:
    """Traces a loss's gradient and an update apart, and sees where they can be interleaved.

    A leaf can go early if its kernel moves the weight, and if nothing else reads its gradient but
    a sum of squares or a check of finiteness. Those totals then take a backward pass of their own.
    Leaves are numbered as by ``jax.tree.leaves``.

    Args:
        loss: A function of the parameters.
        params: The parameters.
        rewrite_for: Plans the update, given the shapes of the gradients.

    Attributes:
        backward: The loss's backward pass.
        update: Takes the gradients and then the totals of each. It returns the leaves of the new
            parameters and of the new state.
        out_tree: The structure of those two.
        stacks: The leaves whose gradients a scan gives.
        timings: The decision for each leaf.
        passes: The number of backward passes.
    """

    def __init__(self, loss: Loss, params: Any, rewrite_for: Callable[[Any], Rewrite]) -> None:
        present = {path: p for path, p in Flat.of(params).by_path().items() if p is not None}
        for path, param in present.items():
            as_float_array(path, param, "parameter")
        self.backward = BackwardPass(loss, params)
        avals = [grad.aval for grad in self.backward.grads]
        rewrite = rewrite_for(jax.tree.unflatten(jax.tree.structure(params), avals))

        def apply(grads: Any, known: list[Totals]) -> Any:
            for grad, totals in zip(jax.tree.leaves(grads), known, strict=True):
                facts.add(grad, totals)
            return dataclasses.replace(rewrite, arguments=(grads, *rewrite.arguments[1:])).apply()

        totals = [Totals(*totals_of.trace(aval).jaxpr.out_avals) for aval in avals]
        jaxpr, shapes = jax.make_jaxpr(apply, return_shape=True)(rewrite.arguments[0], totals)
        self.update, self.out_tree = Graph(jaxpr), jax.tree.structure(shapes)
        self.stacks = {n: found for n in range(len(avals)) if (found := self.backward.stack(n))}

        self._live = self.update.needed_for(jaxpr.outvars)
        self._outputs = jaxprs.variables(jaxpr.outvars)
        self._late = self.update.dependent_on(jaxpr.invars[: len(avals)])
        self._reduced = self.update.dependent_on(jaxpr.invars[len(avals) :])
        steps = match.steps_by_leaf(rewrite.plan.traced)
        self.timings = [
            self._timing(n, match.why_not_in_place(rewrite.plan, path, steps[path]))
            for n, path in enumerate(present)
        ]
        early = (n for n, timing in enumerate(self.timings) if timing.when != AT_END)
        self.passes = 2 if any(self._reads(n, self._reduced) for n in early) else 1

    def step_of(self, leaf: int) -> Equation:
        """Returns the step of a leaf that goes early."""
        eqn = self.update.source(self.update.jaxpr.outvars[leaf])
        assert eqn is not None
        return eqn

    def _reads(self, leaf: int, among: set[core.Var]) -> bool:
        """Whether a leaf's step reads any of these, besides its gradient."""
        x, _ = as_operands(self.step_of(leaf), self.step_of(leaf).invars)
        return jaxprs.reads(jax.tree.leaves(x._replace(grad=None)), among)

    def _timing(self, leaf: int, why_not_in_place: str) -> Timing:
        if why := why_not_in_place or self._obstacle_in_update(leaf) or self._obstacle(leaf):
            return Timing(AT_END, why)
        return Timing(IN_SCAN if leaf in self.stacks else WHEN_READY)

    def _obstacle_in_update(self, leaf: int) -> str:
        step, grad = self.step_of(leaf), self.update.jaxpr.invars[leaf]
        if readers := [eqn for eqn in self._live_readers(grad) if eqn is not step]:
            name = origins.transformation_of(readers[0])
            return _NEEDS_ALL.get(name, f"{name} needs its whole gradient")
        if grad in self._outputs or as_operands(step, step.invars)[0].grad is not grad:
            return "another transformation keeps or replaces its whole gradient"
        if self._reads(leaf, self._late):
            return "its step depends on the whole gradients of other leaves"
        if self._reads(leaf, self._reduced) and not self.backward.can_repeat:
            return (
                "clipping or apply_if_finite needs a second backward pass, which would repeat a "
                "side effect of the loss, such as a callback or a write to a ref"
            )
        return ""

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

    def _obstacle(self, leaf: int) -> str:
        """Returns why a leaf that the update would let go early cannot."""
        if leaf not in self.stacks:
            return self.backward.obstacle(leaf)
        step = self.step_of(leaf)
        x, _ = as_operands(step, [atom.aval for atom in step.invars])
        if step.params["op"].paged:
            return "its state is paged, a whole leaf at a time"
        if x.metas and x.layout.axis <= self.stacks[leaf].axis:
            return "its blocks of codes span several layers"
        return ""
