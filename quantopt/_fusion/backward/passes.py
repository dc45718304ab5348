"""Runs one backward pass, with or without the steps that go inside it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from quantopt._fusion import jaxprs
from quantopt._fusion.backward.plan import AT_END, WHEN_READY, Schedule, operands_of
from quantopt._fusion.backward.scans import LeafStep, Scanned, run_scan
from quantopt._fusion.backward.trace import BackwardPass, Stack
from quantopt._fusion.gradients import Totals, totals_of
from quantopt._fusion.history import WeightOrder
from quantopt._fusion.jaxprs import Equation, Evaluation
from quantopt._fusion.primitive import bind, path_of, results_of
from quantopt._fusion.step import Accumulate
from quantopt._fusion.stepped import Stepped
from quantopt._fusion.stepper import with_scalar
from quantopt._fusion.streaming import Coded
from quantopt.ops import paging
from quantopt.ops.ordering import hold_back, is_for_cpu


class Update(Evaluation):
    """An evaluation of the update, some of whose steps are taken out of turn."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.update)
        self._pager = paging.Pager()

    def prepared(self, eqn: Any) -> LeafStep:
        """Returns a step with all of its operands but the gradient."""
        atoms, tree = jax.tree.flatten(operands_of(eqn).without_grad())
        step = eqn.params["op"]
        if isinstance(step, Accumulate):  # Its update would be the whole sum, a second time.
            step = dataclasses.replace(step, wanted=step.wanted - {"update"})
        return LeafStep(step, jax.tree.unflatten(tree, self.get(atoms)), path_of(eqn))

    def step(self, eqn: Any, grad: Any, order: WeightOrder | None = None) -> Stepped:
        """Takes a step on a whole leaf."""
        step, x, path = self.prepared(eqn)
        if order and "param" in step.wanted and step.target.platform == "cpu":
            # It waits for what reads the old weight, or XLA copies that.
            x = x._replace(scalars=order.after_readers(path, x.param, x.scalars))
        return self._bind(eqn, LeafStep(step, x._replace(grad=grad), path))

    def step_on_sum(self, eqn: Any, gathered: Stepped) -> Stepped:
        """Takes a step whose gradient is an accumulator, as that is stored."""
        step, x, path = self.prepared(eqn)
        total: Any = gathered.moments[0]
        if gathered.metas:
            # Codes have dropped any NaN in the last micro-batch, which a plain step would show.
            poison = jnp.where(jnp.isfinite(gathered.squares), 1.0, jnp.nan)
            x = x._replace(scalars=with_scalar(x.scalars, "grad_scale", lambda s: s * poison))
            total = Coded(total, *gathered.metas)
        return self._bind(eqn, LeafStep(step, x._replace(grad=total), path))

    def _bind(self, eqn: Any, leaf: LeafStep) -> Stepped:
        step, x, path = leaf
        waits = paging.is_on_host(x.without_grad())
        new: Stepped = bind(step, x, self._pager.earlier if waits else (), path=path)
        if waits:
            self._pager.sent((new.moments, new.metas))
        self.record(eqn, new)
        return new

    def record(self, eqn: Any, new: Stepped) -> None:
        """Takes the results of a step that has been made elsewhere."""
        if isinstance(
            eqn.params["op"], Accumulate
        ):  # Only a sum of floats on the device has any readers left.
            new = new._replace(update=new.moments[0])
        for variables, values in zip(results_of(eqn), new, strict=True):
            pairs = zip(jax.tree.leaves(variables), jax.tree.leaves(values), strict=False)
            self.values.update(pairs)


class Pass:
    """A backward pass that keeps no gradient of ``stacks``, and only reduces them.

    The forward pass is shared, through ``model``.
    """

    def __init__(self, backward: BackwardPass, model: Evaluation, stacks: dict[int, Stack]) -> None:
        self._backward, self._model, self._stacks = backward, model, stacks
        self._by_scan: dict[Equation, dict[int, Stack]] = collections.defaultdict(dict)
        for n, stack in stacks.items():
            self._by_scan[stack.scan][n] = stack
        self._totals: dict[int, Totals] = {}

    def run(self, seed: jax.Array) -> tuple[list[Any], list[Totals]]:
        """Returns the gradients, with ``None`` for the stacks', and the totals of each."""
        backward, model, stacks = self._backward, self._model, self._stacks
        model.forget(backward.of_cotangent)
        model.values[backward.graph.jaxpr.invars[-1]], model.run = seed, self._apply
        grads = model.finish(
            [
                stacks[n].scan.outvars[stacks[n].result] if n in stacks else var
                for n, var in enumerate(backward.grads)
            ]
        )
        return grads, [self._totals.get(n) or totals_of(g) for n, g in enumerate(grads)]

    def _apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if eqn not in self._by_scan:
            return jaxprs.rebind(eqn, operands)
        scanned = self._scan(self._by_scan[eqn], operands)
        self._totals.update(scanned.totals)
        return scanned.results

    def _scan(self, stacks: dict[int, Stack], operands: list[Any]) -> Scanned:
        return run_scan(stacks, {}, operands)


class LastPass(Pass):
    """A backward pass with the first step of every leaf that goes early.

    Attributes:
        stepped: The results of those steps, by leaf.
    """

    def __init__(self, schedule: Schedule, model: Evaluation, update: Update) -> None:
        backward, routes = schedule.backward, schedule.routes
        early = {n: stack for n, stack in schedule.stacks.items() if routes[n].when != AT_END}
        super().__init__(backward, model, early)
        self._routes, self._update = routes, update
        self._due = collections.deque(
            sorted((backward.done_at(n), n) for n, r in enumerate(routes) if r.when == WHEN_READY)
        )
        self._sources = {place for place, _ in self._due}
        self._unawaited: list[Stepped] = []
        self.stepped: dict[int, Stepped] = {}

    def step_the_rest(self, grads: list[Any], order: WeightOrder) -> None:
        """Steps the leaves whose gradients came last. On a CPU that is all but the stacks."""
        for _, n in self._due:
            self.stepped[n] = self._update.step(self._routes[n].first, grads[n], order)

    def _apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        place = self._backward.place_of(eqn)
        if not is_for_cpu() and (eqn in self._by_scan or place in self._sources):
            operands = self._after_steps(eqn, operands)
        return super()._apply(eqn, operands)

    def _after_steps(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        """Keeps the pass from running ahead of the steps, which would pile up the gradients.

        An unrolled layer overlaps with the steps of the one just before. A scan overlaps with none.
        """
        earlier, self._unawaited = self._unawaited, []
        while self._due and self._due[0][0] < self._backward.place_of(eqn):
            _, n = self._due.popleft()
            (grad,) = self._model.get([self._backward.grads[n]])
            self.stepped[n] = self._update.step(self._routes[n].first, grad)
            (earlier if eqn in self._by_scan else self._unawaited).append(self.stepped[n])
        cotangents = {
            i: operands[i]
            for i, atom in enumerate(eqn.invars)
            if jaxprs.reads([atom], self._backward.of_cotangent)
            and isinstance(operands[i], jax.Array)
        }
        held = hold_back(cotangents, earlier)
        return [held.get(i, operand) for i, operand in enumerate(operands)]

    def _scan(self, stacks: dict[int, Stack], operands: list[Any]) -> Scanned:
        firsts = {n: self._routes[n].first for n in stacks if self._routes[n].first}
        scanned = run_scan(
            stacks, {n: self._update.prepared(e) for n, e in firsts.items()}, operands
        )
        for n, new in scanned.stepped.items():
            self.stepped[n] = new
            self._update.record(firsts[n], new)
        return scanned
