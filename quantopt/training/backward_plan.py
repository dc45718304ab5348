"""Decides when each leaf can be stepped during a backward pass."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from quantopt._engine import totals
from quantopt._engine.recording import Call
from quantopt._engine.totals import Totals
from quantopt._trees import Flat, as_float_array, short_name
from quantopt.report import format_table
from quantopt.training import jaxprs
from quantopt.training.backward_scans import Gradients
from quantopt.training.explain import why_not_in_place
from quantopt.training.traced import TracedUpdate

IN_SCAN, WHEN_READY, AT_END = "layer by layer", "when its gradient is ready", "at the end"


class LeafPlan(NamedTuple):
    """When one parameter is stepped, and if that is at the end, why."""

    name: str
    shape: tuple[int, ...]
    when: str
    why: str


@dataclasses.dataclass(frozen=True, repr=False)
class BackwardPlan:
    """What the ``explain`` method of :func:`~quantopt.step_in_backward`'s result returns.

    Attributes:
        leaves: The ``name``, ``shape``, ``when`` and ``why`` of each parameter.
        passes: The number of backward passes: 2 if a step needs a norm or a check of finiteness.
    """

    leaves: tuple[LeafPlan, ...]
    passes: int

    def __repr__(self) -> str:
        rows = [(leaf.name, str(leaf.shape), leaf.when, leaf.why) for leaf in self.leaves]
        table = format_table([("leaf", "shape", "stepped", "why"), *rows])
        return "\n".join([*table, f"Backward passes: {self.passes}."])


class Planner:
    """Traces a loss's gradient and an update apart, and sees where they can be interleaved.

    Leaves are numbered as in ``jax.tree.leaves(params)``.

    Attributes:
        backward: Takes the parameters and the loss's cotangent. It returns the gradients, and then
            the leaves of the loss and its ``aux``.
        values: The structure of those last two.
        gradients: Looks into ``backward``.
        update: The update. Its inputs are the gradients, and then each one's ``Totals``.
        finals: The kernels that can finish a leaf's step by themselves.
        stacks: The leaves whose gradients a scan gives.
        plan: The decisions.
    """

    def __init__(
        self, loss: Callable[[Any], tuple[Any, Any]], tx: Any, params: Any, state: Any, extra: Any
    ) -> None:
        def differentiate(params: Any, seed: jax.Array) -> Any:
            value, pull_back, aux = jax.vjp(loss, params, has_aux=True)
            if not hasattr(value, "dtype") or value.shape:
                raise TypeError(
                    f"loss_fn must return a scalar, got {jax.tree.map(jnp.shape, value)}. If it "
                    "returns a pair of the loss and something else, pass has_aux=True."
                )
            return pull_back(jnp.ones_like(value) * seed.astype(value.dtype))[0], (value, aux)

        def noted(grads: Any, known: list[Totals]) -> Any:
            for grad, each in zip(jax.tree.leaves(grads), known, strict=True):
                totals.KNOWN.add(grad, each)
            return grads

        flat, seed = Flat.of(params), jnp.ones((), jnp.float32)
        present = [i for i, param in enumerate(flat.leaves) if param is not None]
        leaves = [as_float_array(flat.paths[i], flat.leaves[i], "parameter") for i in present]
        nested, (grads, values) = jax.make_jaxpr(differentiate, return_shape=True)(params, seed)
        self.backward = jax.make_jaxpr(functools.partial(jaxprs.with_scans_exposed, nested))(
            *leaves, seed
        )
        self.values, self.gradients = jax.tree.structure(values), Gradients(self.backward)
        known = [jax.eval_shape(Totals.of, grad) for grad in jax.tree.leaves(grads)]
        self.update = TracedUpdate.of(tx, noted, state, params, extra, (grads, known))
        self.finals = {
            n: self.update.final[i] for n, i in enumerate(present) if i in self.update.final
        }
        self.stacks = {n: found for n in range(len(leaves)) if (found := self.gradients.stack(n))}
        self.plan = self._decide(flat, present)

    def _decide(self, flat: Flat, present: list[int]) -> BackwardPlan:
        jaxpr, eqns = self.update.jaxpr.jaxpr, self.update.equations
        grads, known = jaxpr.invars[: len(present)], jaxpr.invars[len(present) :]
        late, reduced = (jaxprs.dependent_variables(jaxpr, inputs) for inputs in (grads, known))
        live = jaxprs.needed_variables(jaxpr, self.wanted())
        uses = collections.Counter(
            id(atom)
            for eqn in jaxpr.eqns
            if eqn.effects or not live.isdisjoint(eqn.outvars)
            for atom in eqn.invars
        )
        uses.update(id(jaxpr.outvars[n]) for n in self.update.wanted)
        calls = collections.defaultdict(list)
        for call in self.update.calls:
            calls[call.leaf.path].append(call)

        rows, passes = [], 1
        for n, i in enumerate(present):
            why = why_not_in_place(self.update, i, calls[flat.paths[i]])
            if not why:
                x = operands_of(self.finals[n].call, eqns)
                others = jax.tree.leaves(x._replace(grad=None))
                if x.grad is not grads[n]:
                    why = (
                        "an earlier transformation changes its gradient, as "
                        "optax.clip_by_global_norm does and quantopt's does not"
                    )
                elif uses[id(x.grad)] > 1 or jaxprs.depends_on(others, late):
                    why = "another transformation needs its whole gradient"
                else:
                    why = self._obstacle(n)
                    passes = 2 if not why and jaxprs.depends_on(others, reduced) else passes
            when = AT_END if why else IN_SCAN if n in self.stacks else WHEN_READY
            rows.append(LeafPlan(short_name(flat.paths[i]), jnp.shape(flat.leaves[i]), when, why))
        return BackwardPlan(tuple(rows), passes)

    def wanted(self) -> list[Any]:
        """Returns what the update must compute: some of its outputs, and every final kernel."""
        jaxpr, eqns = self.update.jaxpr.jaxpr, self.update.equations
        kernels = (eqns[final.call].outvars[0] for final in self.finals.values())
        return [*(jaxpr.outvars[n] for n in self.update.wanted), *kernels]

    def _obstacle(self, n: int) -> str:
        """Returns why a leaf that the update would let go early cannot."""
        if n not in self.stacks:
            return self.gradients.obstacle(n)
        call = self.finals[n].call
        if call.leaf.paged:
            return "its state is paged, a whole leaf at a time"
        if call.operands.metas and call.operands.layout.axis <= self.stacks[n].axis:
            return "its blocks of codes span several layers"
        return ""


def operands_of(call: Call, eqns: Mapping[Call, core.JaxprEqn]) -> Any:
    """Returns the variables that a call's placeholder reads, as ``Operands``."""
    return jax.tree.unflatten(jax.tree.structure(call.operands), eqns[call].invars)
