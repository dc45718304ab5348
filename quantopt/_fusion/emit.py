"""The second half of the pass: evaluates a traced update as its plan says.

Its output is made of our operations too, so an outer wrapper can run the pass again on that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.tree_util import KeyPath

from quantopt._fusion import gradients, jaxprs
from quantopt._fusion.host_copies import Copies
from quantopt._fusion.jaxprs import Equation, Evaluation, Graph
from quantopt._fusion.plan import Plan
from quantopt._fusion.primitive import bind, operands_of, operation_of, path_of, results_of
from quantopt._fusion.rounding import AfterMaster, Round, with_update_dtype
from quantopt._fusion.step import Kernel
from quantopt._fusion.stepper import LeafStep, Stepper
from quantopt._trees import Flat, apply_updates
from quantopt.ops import paging
from quantopt.ops.operands import Stepped
from quantopt.ops.outputs import update_dtype
from quantopt.ops.reductions import Product

_ONE: Any = np.float32(1)


class Emission(Evaluation):
    """Evaluates a traced update lazily. It rounds each parameter once, at the chain's end.

    Args:
        plan: The plan.
        wanted: Which results to compute for each leaf, such as ``"update"`` or ``"param"``.
        stepper: Emits the kernels.
        side: ``(jaxpr, *inputs)`` for one branch of a ``cond``, to evaluate only that branch.
    """

    def __init__(
        self, plan: Plan, wanted: frozenset[str], stepper: Stepper, side: Sequence[Any] = ()
    ) -> None:
        graph = Graph(side[0], plan.inputs_of) if side else plan.graph
        self.copies, inputs = Copies(), side[1:] if side else plan.traced.inputs
        super().__init__(graph, self.copies.of(graph.jaxpr.invars, inputs), self._apply)
        self.plan, self.stepper, self._wanted = plan, stepper, wanted
        self._finished: dict[KeyPath, Stepped] = {}

    def outputs(self) -> list[Any]:
        """Runs the whole chain, and returns the values of ``plan.outputs``."""
        return self.finish(self.plan.outputs, self.plan.finals)

    def as_updates(self, outputs: list[Any], original: Any = None) -> tuple[optax.Updates, Any]:
        """Returns the updates and the new state.

        Args:
            outputs: What :meth:`outputs` has returned.
            original: The gradients as they were before a wrapper cast them to float32, if one did.
                Each update then gets the dtype that it would have had without the cast. An outer
                ``optax.apply_if_finite`` needs this, since its branches must agree in dtype.
        """
        traced, (leaves, state) = self.plan.traced, self._rounded(outputs)
        grads, params = (Flat.of(tree).by_path() for tree in (original, traced.arguments[2]))

        def cast(path: KeyPath, new: Stepped) -> jax.Array:
            dtype = jaxprs.dtype_of(traced.updates[path])
            if hasattr(grads.get(path), "dtype") and hasattr(params.get(path), "dtype"):
                dtype = update_dtype(*map(jax.typeof, (grads[path], params[path])))
            return with_update_dtype(new, dtype, params.get(path))

        return traced.out_tree.children()[0].unflatten(map(cast, leaves, leaves.values())), state

    def as_params(self) -> tuple[optax.Params, optax.OptState, jax.Array | None]:
        """Returns the new parameters, the new state and, if wanted, the exact updates' norm."""
        traced, (leaves, state) = self.plan.traced, self._rounded(self.outputs())
        stepped = {path: new.param for path, new in leaves.items() if new.param is not None}
        updates = (0 if new.update is None else new.update for new in leaves.values())
        updates = traced.out_tree.children()[0].unflatten(updates)
        squares = (
            gradients.sum_of_squares(new.update) if new.squares is None else new.squares
            for new in leaves.values()
        )
        norm = jnp.sqrt(sum(squares, jnp.float32(0))) if "squares" in self._wanted else None
        _, old_state, params = traced.arguments
        new = apply_updates(paging.to_device(params), updates, stepped)
        if paging.is_on_host(params):
            new, state = paging.beside((new, state), (params, old_state))
        return new, state, norm

    def prepared(self, eqn: Equation, grad: Any = None) -> LeafStep:
        """Returns a kernel's operation and operands with the plan's changes, but does not run it.

        ``grad`` is the gradient before the plan's factors multiply it. A caller that does not have
        it yet fills it in later.
        """
        plan, step, x = self.plan, operation_of(eqn), operands_of(eqn)[0]
        assert isinstance(step, Kernel)
        wanted, changes = plan.read(eqn), dict[str, Any]()
        if eqn in plan.finals:
            # The step's "update" becomes the chain's output, and may be rounded. An equation inside
            # the chain that reads it needs it unrounded, which the step returns as "exact".
            wanted = self._wanted | {"exact" if name == "update" else name for name in wanted}
            x, changes = x._replace(correction=None), {"rounding": None}
            if request := plan.leaves[plan.finals[eqn]].request:
                x = x._replace(correction=request.correction)
                changes = {"rounding": request.rounding, "lands": request.lands}
                wanted |= {"exact"} if "update" in wanted and request.lands else set()
        elif eqn in plan.postponed and "param" in wanted:
            # A later transformation computes param + update. Round that sum, but not the update.
            changes = {"lands": False}
        elif eqn in plan.postponed:
            x, changes = x._replace(correction=None), {"rounding": None}
        step = dataclasses.replace(step, wanted=wanted, **changes)
        factors, x = self.get((plan.gradient(x.grad).factors, x.without_grad()))
        x = x._replace(grad=self.copies.source(grad), param=self.copies.source(x.param))
        return self.stepper.prepared(path_of(eqn), step, x, factors)

    def record(self, eqn: Equation, new: Stepped) -> list[Any]:
        """Takes a step's results, and returns a value for each output of its equation."""
        if eqn in self.plan.finals:
            self._finished[self.plan.finals[eqn]], new = new, new._replace(update=new.exact)
        if eqn in self.plan.postponed:  # Only the final rounding writes a correction.
            new = new._replace(correction=self.get(operands_of(eqn)[0].correction))
        pairs = zip(new[2:], results_of(eqn)[2:], strict=True)
        values = [*new.moments, *new.metas, *(value for value, var in pairs if var is not None)]
        values = self.copies.of(eqn.outvars, values)
        self.values.update(zip(eqn.outvars, values, strict=True))
        self.done.add(eqn)
        return values

    def _apply(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        """Emits one equation. ``inputs`` are the values of ``plan.inputs_of(eqn)``."""
        plan = self.plan
        match operation_of(eqn):
            case Kernel():
                return self.record(eqn, self.stepper(self.prepared(eqn, grad=inputs[0])))
            case gradients.Scale(dtype):
                return [gradients.scale(inputs[0], math.prod(inputs[2:], start=inputs[1]), dtype)]
            case gradients.SumOfSquares() as op:
                ((is_known, x),) = self._reduced(eqn)
                return [x.source * x.factor**2 if is_known else bind(op, x)]
            case gradients.AllFinite() as op:
                pairs = self._reduced(eqn)
                rest = [x._replace(source=jnp.ones(())) if known else x for known, x in pairs]
                return [
                    jnp.stack([bind(op, rest), *(x.source for known, x in pairs if known)]).all()
                ]
            case gradients.OwnLossScale() if plan.unscaled:
                return [jnp.ones_like(inputs[0])]
            case AfterMaster() if eqn in plan.postponed:
                return inputs[:1]
            case Round() as op if eqn in plan.postponed:
                (x,), new = self.get(operands_of(eqn)), Stepped()
                if "param" in plan.read(eqn):
                    new = bind(dataclasses.replace(op, wanted=frozenset({"param"})), x)
                return self.record(eqn, new._replace(update=x.update))
        if jaxprs.is_branch(eqn) and jaxprs.holds(eqn, "quantopt"):
            return jaxprs.run_branch(eqn, inputs, self._side)
        return jaxprs.rebind(eqn, inputs)

    def _reduced(self, eqn: Equation) -> list[tuple[bool, Any]]:
        pairs: Any = [(known, self.get(gradient)) for known, gradient in self.plan.reduced(eqn)]
        return [(known, Product(x, math.prod(rest, start=_ONE))) for known, (x, rest) in pairs]

    def _side(self, jaxpr: core.ClosedJaxpr, *inputs: Any) -> list[Any]:
        return Emission(self.plan, self._wanted, Stepper(), (jaxpr, *inputs)).finish(jaxpr.outvars)

    def _rounded(self, outputs: list[Any]) -> tuple[dict[KeyPath, Stepped], optax.OptState]:
        """Rounds each leaf that no kernel has rounded. Returns every leaf, and the new state."""
        plan, traced, values, leaves = self.plan, self.plan.traced, iter(outputs), {}
        for path, (step, request) in plan.leaves.items():
            leaves[path] = self._finished[path] if step else Stepped(update=next(values))
            if request and not step:
                x = self.get((traced.params[path], request.step_count, request.correction))
                op = Round(rounding=request.rounding, lands=request.lands, wanted=self._wanted)
                leaves[path] = self.stepper.rounder.apply(request.path, op, leaves[path].update, *x)
        state = [
            leaves[plan.corrections[i]].correction if i in plan.corrections else next(values)
            for i in range(len(traced.new_state))
        ]
        return leaves, traced.out_tree.children()[1].unflatten(state)


def emission(plan: Plan, wanted: frozenset[str], skip: Any = None, state: Any = None) -> Emission:
    """Starts to evaluate a plan. See :class:`Stepper` for ``skip`` and ``state``."""
    grads, own_state, _ = plan.traced.arguments
    return Emission(plan, wanted, Stepper(grads, skip, own_state if state is None else state))
