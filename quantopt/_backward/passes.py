"""Runs one backward pass, with or without the steps that go inside it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from quantopt._backward.scans import Scanned, run_scan
from quantopt._backward.schedule import AT_END, WHEN_READY, Schedule
from quantopt._backward.trace import Stack
from quantopt._fusion import jaxprs
from quantopt._fusion.emit import Emission
from quantopt._fusion.gradients import Totals
from quantopt._fusion.jaxprs import Equation, Evaluation
from quantopt._fusion.primitive import operation_of
from quantopt._fusion.step import Accumulate
from quantopt._fusion.stepper import LeafStep
from quantopt._host.fetcher import Fetcher
from quantopt.ops import paging
from quantopt.ops.operands import Stepped, with_scalar
from quantopt.ops.ordering import hold_back, is_for_cpu
from quantopt.ops.streaming import Coded


class Update(Emission):
    """An evaluation of the update, some of whose steps are taken early."""

    def early(self, eqn: Any) -> LeafStep:
        """Returns a step with all of its operands but the gradient."""
        step, x, path = self.prepared(eqn)
        if isinstance(step, Accumulate):  # Its update would be the whole sum, a second time.
            step = dataclasses.replace(step, wanted=step.wanted - {"update"})
        return LeafStep(step, x, path)

    def took(self, eqn: Any, new: Stepped) -> Stepped:
        """Records and returns the results of such a step."""
        is_sum = isinstance(operation_of(eqn), Accumulate)  # Only a sum of floats has readers left.
        self.record(eqn, new._replace(update=new.moments[0]) if is_sum else new)
        return new

    def step(self, eqn: Any, grad: Any, factor: Any = None, copy: Any = None) -> Stepped:
        """Steps a leaf on ``grad`` times any ``factor``, from any ``copy`` of a host weight."""
        step, x, path = self.early(eqn)
        home = x.param
        x = x._replace(
            grad=self.copies.source(grad), param=home if home is None or copy is None else copy
        )
        if factor is not None:
            x = x._replace(scalars=with_scalar(x.scalars, "grad_scale", lambda s: s * factor))
        new = self.stepper(LeafStep(step, x, path))
        return self.took(eqn, new._replace(param=paging.beside(new.param, home)))

    def step_on_sum(self, eqn: Any, accumulated: Stepped) -> Stepped:
        """Takes a step whose gradient is an accumulator, as that is stored."""
        if not accumulated.metas:
            return self.step(eqn, accumulated.moments[0])
        # Codes have dropped any NaN in the last micro-batch, which a plain step would show.
        poison = jnp.where(jnp.isfinite(accumulated.squares), 1.0, jnp.nan)
        return self.step(eqn, Coded(*accumulated.moments, *accumulated.metas), poison)


class Pass:
    """A backward pass that keeps no gradient of ``stacks``, and only reduces them.

    The forward pass is shared, through ``model``.
    """

    def __init__(self, schedule: Schedule, model: Evaluation, fetch: Fetcher, stacks: Any) -> None:
        self._backward, self._model, self._stacks = schedule.backward, model, stacks
        self._totals_of, self._fetch = schedule.totals_of, fetch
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
        return grads, [self._totals.get(n) or self._totals_of(g) for n, g in enumerate(grads)]

    def _apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return self._fetch(eqn, operands, self._reduce if eqn in self._by_scan else None)

    def _reduce(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        scanned = self._scan(self._by_scan[eqn], operands)
        self._totals.update(scanned.totals)
        return scanned.results

    def _scan(self, stacks: dict[int, Stack], operands: list[Any]) -> Scanned:
        return run_scan(stacks, {}, operands, self._totals_of)


class LastPass(Pass):
    """A backward pass with the first step of every leaf that goes early.

    Attributes:
        stepped: The results of those steps, by leaf.
    """

    def __init__(
        self, schedule: Schedule, model: Evaluation, fetch: Fetcher, update: Update
    ) -> None:
        backward, routes = schedule.backward, schedule.routes
        early = {n: stack for n, stack in schedule.stacks.items() if routes[n].when != AT_END}
        super().__init__(schedule, model, fetch, early)
        self._routes, self._update = routes, update
        self._ready = collections.deque(
            sorted((backward.done_at(n), n) for n, r in enumerate(routes) if r.when == WHEN_READY)
        )
        self._sources = {place for place, _ in self._ready}
        self._overlapping: list[tuple[Stepped, jax.Array]] = []
        self.stepped: dict[int, Stepped] = {}

    def step_the_rest(self, grads: list[Any]) -> None:
        """Steps the leaves whose gradients came last. On a CPU that is all but the stacks."""
        for _, n in self._ready:
            self._step(n, grads[n])

    def _step(self, n: int, grad: Any) -> None:
        self.stepped[n] = self._update.step(
            self._routes[n].first, grad, None, self._fetch.last_copy(n)
        )

    def _apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        place = self._backward.place_of(eqn)
        if not is_for_cpu() and (eqn in self._by_scan or place in self._sources):
            operands = self._after_steps(eqn, operands)
        return super()._apply(eqn, operands)

    def _after_steps(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        """Keeps the pass from running ahead of the steps, which would pile up the gradients.

        An unrolled layer overlaps with the steps of the one just before. A scan overlaps with none.
        """
        earlier, self._overlapping = self._overlapping, []
        while self._ready and self._ready[0][0] < self._backward.place_of(eqn):
            _, n = self._ready.popleft()
            (grad,) = self._model.get([self._backward.grads[n]])
            self._step(n, grad)
            # Unless the pass depends on these, XLA keeps every gradient to reduce it at the end.
            self._totals[n] = self._totals_of(grad)
            done = self.stepped[n], self._totals[n].squares
            (earlier if eqn in self._by_scan else self._overlapping).append(done)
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
        steps = {n: self._update.early(eqn) for n, eqn in firsts.items()}
        scanned = run_scan(stacks, steps, operands, self._totals_of)
        for n, new in scanned.stepped.items():
            self.stepped[n] = self._update.took(firsts[n], new)
        return scanned
