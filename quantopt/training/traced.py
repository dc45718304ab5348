"""Traces any transformation's update, and finds the leaves that can be stepped in place."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from quantopt._engine import recording
from quantopt._engine.paging import Pager
from quantopt._engine.recording import Call, Origin, Recording
from quantopt._engine.trees import Flat
from quantopt.ops.operands import Operands, Results


@dataclasses.dataclass(frozen=True)
class TracedUpdate:
    """One call of ``tx.update``, with a placeholder for each kernel.

    Attributes:
        jaxpr: Computes the leaves of the updates and then those of the state, from no arguments.
        tree: The structure of those two.
        calls: The calls of kernels, in order.
        final: The origins of the updates that reach the end as their kernels gave them, by their
            places in ``Flat.of(params)``.
        read: The calls whose updates are needed for anything else.
    """

    jaxpr: core.ClosedJaxpr
    tree: Any
    calls: list[Call]
    final: dict[int, Origin]
    read: set[Call]

    @classmethod
    def of(
        cls,
        tx: optax.GradientTransformation,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        extra: dict[str, Any],
    ) -> TracedUpdate:
        """Traces ``tx.update``, which is called once."""
        calls: list[Call] = []
        final: dict[int, Origin] = {}
        is_final: list[bool] = []

        def record() -> tuple[optax.Updates, optax.OptState]:
            recorder = Recording()
            with recorder.started():
                updates, new_state = tx.update(grads, state, params, **extra)
            calls.extend(recorder.calls)
            flat, flat_params = Flat.of(updates), Flat.of(params)
            lined_up = flat.paths == flat_params.paths
            for i, update in enumerate(flat.leaves):
                origin = recorder.origins.get(update) if lined_up else None
                if origin and origin.call.param is flat_params.leaves[i]:
                    final[i] = origin
                if update is not None:
                    is_final.append(i in final)
            return updates, new_state

        jaxpr, shapes = jax.make_jaxpr(record, return_shape=True)()
        outputs = jaxpr.jaxpr.outvars
        others = [var for var, done in zip(outputs, is_final, strict=False) if not done]
        needed = needed_variables(jaxpr.jaxpr, [*others, *outputs[len(is_final) :]])
        read = {
            eqn.params["call"]
            for eqn in jaxpr.jaxpr.eqns
            if eqn.primitive is recording.placeholder and eqn.outvars[-1] in needed
        }
        return cls(jaxpr, jax.tree.structure(shapes), calls, final, read)

    def run(self) -> tuple[optax.Updates, optax.OptState, dict[int, jax.Array]]:
        """Returns the updates, the new state, and the parameter for each place in ``final``."""
        pager, stepped = Pager(), {}
        rounded = {origin.call: origin.rounded for origin in self.final.values()}

        def run_call(call: Call, x: Operands) -> Results:
            if call in rounded:
                new = call.leaf.parameter(x, pager, rounded[call], call in self.read)
                stepped[call] = new.param
                return new._replace(param=None)
            if call in self.read:
                return call.leaf.update(x, pager)
            unread = jnp.zeros_like(x.grad, call.leaf.update_output(x).dtype)
            return call.leaf.moments(x, pager)._replace(update=unread)

        for call in self.calls:
            call.run = functools.partial(run_call, call)
        updates, state = jax.tree.unflatten(self.tree, core.jaxpr_as_fun(self.jaxpr)())
        params = {i: stepped[origin.call] for i, origin in self.final.items()}
        self.forget_arrays()
        return updates, state, params

    def forget_arrays(self) -> None:
        """JAX may cache the jaxpr, and with it the calls, which must then hold no tracer."""
        for call in self.calls:
            call.param, call.skips, call.run = None, [], None


def needed_variables(jaxpr: core.Jaxpr, outputs: Iterable[Any]) -> set[core.Var]:
    """Returns the variables that ``outputs`` or a side effect depend on."""
    needed = {var for var in outputs if isinstance(var, core.Var)}
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(var for var in eqn.invars if isinstance(var, core.Var))
    return needed
