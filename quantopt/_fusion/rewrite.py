"""The second half of the pass: evaluates a traced update as its plan says.

What it emits are the same operations again, so passes nest: a wrapper's result is a chain that
has been put in order, and the next pass out can go on from there.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core
from jax.interpreters import ad
from jax.tree_util import KeyPath

from quantopt._fusion import gradients, jaxprs, match
from quantopt._fusion.jaxprs import Equation, Evaluation, Graph
from quantopt._fusion.match import Plan, TracedUpdate
from quantopt._fusion.primitive import as_operands, bind, operation_of, path_of, results_of
from quantopt._fusion.rounding import (
    AfterMaster,
    Round,
    Shifts,
    round_update,
    usual_results,
    with_update_dtype,
)
from quantopt._fusion.step import Accumulate, Kernel, Step, update_dtype
from quantopt._fusion.stepped import Stepped
from quantopt._fusion.stepper import Stepper
from quantopt._trees import Flat
from quantopt.ops import paging


class Finished(NamedTuple):
    """Each leaf's update or new parameter, or both, and the new state."""

    leaves: dict[KeyPath, Stepped]
    state: optax.OptState


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """One evaluation of a plan.

    Attributes:
        plan: The plan.
        arguments: The gradients, the state and the parameters.
        unscaled: A ``loss_scale`` has been taken off, which replaces any optimizer's own.
        narrow: The gradients as they were before a wrapper widened them, if it did. The updates
            get the dtypes that go with these, since ``optax.apply_if_finite`` demands that.
    """

    plan: Plan
    arguments: tuple[optax.Updates, optax.OptState, Any]
    unscaled: bool = False
    narrow: optax.Updates = None

    def update(self, skip: Any = None) -> tuple[optax.Updates, optax.OptState]:
        """Returns the updates and the new state: zeros and the old state if ``skip`` is true."""
        leaves, state = self._finish(None, skip)
        grads, params = (Flat.of(tree).by_path() for tree in (self.narrow, self.arguments[2]))

        def cast(path: KeyPath, new: Stepped) -> jax.Array:
            dtype = self.plan.traced.updates[path].aval.dtype  # type: ignore[attr-defined]
            if hasattr(grads.get(path), "dtype") and hasattr(params.get(path), "dtype"):
                dtype = update_dtype(*map(jax.typeof, (grads[path], params[path])))
            return with_update_dtype(new, dtype, params.get(path)).update

        updates = list(map(cast, leaves, leaves.values()))
        return self.plan.traced.out_tree.children()[0].unflatten(updates), state

    def apply(self) -> tuple[optax.Params, optax.OptState]:
        """Returns the new parameters and state. It does not rest on the handover."""
        leaves, state = self._finish(frozenset({"param"}), None)
        return self._moved(leaves), state

    def apply_and_measure(self) -> tuple[optax.Params, optax.OptState, jax.Array]:
        """Like :meth:`apply`. It also returns the norm of the updates before any rounding."""
        leaves, state = self._finish(frozenset({"param", "squares"}), None)
        squares = (
            gradients.sum_of_squares(new.update) if new.squares is None else new.squares
            for new in leaves.values()
        )
        return self._moved(leaves), state, jnp.sqrt(sum(squares, jnp.float32(0)))

    def _moved(self, leaves: dict[KeyPath, Stepped]) -> optax.Params:
        tree = self.plan.traced.out_tree.children()[0]
        stepped = {path: new.param for path, new in leaves.items() if new.param is not None}
        updates = tree.unflatten(
            [0 if new.update is None else new.update for new in leaves.values()]
        )
        return apply_updates(self.arguments[2], updates, stepped)

    def _finish(self, wanted: frozenset[str] | None, skip: Any) -> Finished:
        """Runs the chain with its roundings left out, and then makes the one for each leaf."""
        plan, traced = self.plan, self.plan.traced
        inputs = match.arrays_in(self.arguments)
        given = Evaluation(traced.graph, inputs)
        finished: dict[KeyPath, Stepped] = {}

        def run(skip: Any) -> list[Any]:
            chain = _Chain(
                self, given, wanted, Stepper(self.arguments[0], skip), plan.needed, finished
            )
            finals = [leaf.step for leaf in plan.leaves.values() if leaf.step]
            return Evaluation(traced.graph, inputs, chain).finish(plan.outputs, finals)

        shifts = Shifts(self.arguments[1])
        values = iter(run(None) if skip is None else self._unless(skip, run))
        for path, (step, request) in plan.leaves.items():
            if step is None:
                finished[path] = Stepped(update=next(values))
            if step is None and request is not None:
                param, count = given.get([traced.params[path], request.step_count])
                operands = finished[path].update, param, count, _correction(given, request)
                finished[path] = round_update(
                    request.path, request.rounding, *operands, wanted, shifts.of(count)
                )
        state = [
            finished[plan.corrections[i]].correction if i in plan.corrections else next(values)
            for i in range(len(traced.new_state))
        ]
        leaves = {path: finished[path] for path in plan.leaves}
        return Finished(leaves, traced.out_tree.children()[1].unflatten(state))

    def _unless(self, skip: Any, run: Any) -> list[Any]:
        """Returns the plan's outputs for a step that may be skipped."""
        plan, traced = self.plan, self.plan.traced
        state = jax.tree.leaves(self.arguments[1])
        if len(state) != len(traced.new_state):
            raise ValueError(
                f"A step turns a state of {len(state)} arrays into one of {len(traced.new_state)}, "
                "so it cannot be skipped. Pass the state that init returns."
            )
        kept = [i for i in range(len(state)) if i not in plan.corrections]
        updates = plan.outputs[: len(plan.outputs) - len(kept)]

        def idle() -> list[Any]:
            zeros = [ad.zeros_like_aval(atom.aval) for atom in updates]
            return [*zeros, *(_like(traced.new_state[i], state[i]) for i in kept)]

        if not any(leaf.step for leaf in plan.leaves.values()):
            if isinstance(skip, jax.core.Tracer):
                return lax.cond(skip, idle, lambda: run(None))
            return idle() if skip else run(None)
        # A kernel that is told to skip leaves its state as it was, so that needs no second copy.
        right = [False] * len(updates)
        right += [_is_kept(traced.graph, traced.old_state[i], traced.new_state[i]) for i in kept]
        return [
            new if is_right else paging.on_device(functools.partial(jnp.where, skip), old, new)
            for is_right, old, new in zip(right, idle(), run(skip), strict=True)
        ]


def apply_updates(
    params: optax.Params, updates: optax.Updates, stepped: Mapping[KeyPath, jax.Array] = {}
) -> optax.Params:
    """``optax.apply_updates``, but for the leaves that are ``stepped`` or have no update."""
    flat, fix = Flat.of(params), "Pass gradients with the structure of the parameters."

    def moved(path: KeyPath, param: Any, update: Any) -> Any:
        if path in stepped:
            return stepped[path]
        return param if update is None else optax.apply_updates(param, update)

    changes = flat.match(updates, "params", "the updates", fix).leaves
    return flat.rebuild(list(map(moved, flat.paths, flat.leaves, changes)))


def plan_with_skip(traced: TracedUpdate, often: bool) -> Plan:
    """Plans a step that may be skipped, in its kernels or else in a branch.

    Kernels that skip stay in place, but all else in the chain runs and is thrown away. So a chain
    goes in a branch if it has side effects, or if it is skipped ``often`` and multiplies matrices.
    """

    def needs_branch(eqn: Equation) -> bool:
        multiplies = eqn.primitive.name == "dot_general" or jaxprs.holds(eqn, "dot_general")
        return jaxprs.has_effects(eqn) or (often and multiplies)

    return match.find(traced, in_kernels=not any(map(needs_branch, traced.graph.jaxpr.eqns)))


def _like(atom: Any, value: Any) -> Any:
    same = jax.typeof(value).dtype == atom.aval.dtype
    return value if same else jnp.asarray(value, atom.aval.dtype)


def _is_kept(graph: Graph, old: core.Var | None, new: Any) -> bool:
    """Whether an array of the new state is the old one, or what a kernel wrote over that."""
    eqn = graph.source(new)
    if eqn is None or not isinstance(operation_of(eqn), Kernel):
        return new is old
    (x, _), results = as_operands(eqn, eqn.invars), results_of(eqn)
    pairs = zip(x.moments + x.metas, results.moments + results.metas, strict=True)
    return any(was is old and now is new for was, now in pairs)


def _correction(given: Evaluation, request: match.Request | None) -> Any:
    if request is None or request.correction is None:
        return None
    return given.values[request.correction]


@dataclasses.dataclass(frozen=True)
class _Chain:
    """Applies the equations of a traced update, or of one side of a branch in it.

    Attributes:
        rewrite: The evaluation that this is a part of.
        given: The update's inputs.
        wanted: The results to ask of a final step, or ``None`` for the usual ones.
        stepper: Emits the steps.
        needed: The variables of this jaxpr that anything reads.
        finished: Takes the results of the final steps.
    """

    rewrite: Rewrite
    given: Evaluation
    wanted: frozenset[str] | None
    stepper: Stepper
    needed: set[core.Var]
    finished: dict[KeyPath, Stepped]

    def __call__(self, eqn: Equation, values: list[Any]) -> Sequence[Any]:
        op = operation_of(eqn)
        if op is None:
            if jaxprs.is_branch(eqn) and jaxprs.holds(eqn, "quantopt"):
                return jaxprs.run_branch(eqn, values, self._side)
            return jaxprs.rebind(eqn, values)
        operands, postponed = as_operands(eqn, values), eqn in self.rewrite.plan.postponed
        # Emitting an operation afresh lets it use what is known about its real operands.
        match op:
            case gradients.Scale():
                return [gradients.scale(values[0], values[1], op.dtype)]
            case gradients.SumOfSquares():
                return [gradients.sum_of_squares(*operands)]
            case gradients.AllFinite():
                return [gradients.all_finite(*operands)]
            case gradients.OwnLossScale() if self.rewrite.unscaled:
                return [jnp.ones_like(*operands)]
            case AfterMaster() if postponed:
                return values[:1]
            case Round() if postponed:
                return self._without_rounding(eqn, op, *operands)
            case Accumulate():
                op = dataclasses.replace(op, wanted=frozenset(self._read(eqn)))
                return _in_order(eqn, self.stepper(path_of(eqn), op, operands[0]))
            case Step():
                return self._step(eqn, op, operands[0])
        return jaxprs.rebind(eqn, values)

    @functools.cached_property
    def _finals(self) -> dict[Equation | None, KeyPath]:
        return {leaf.step: path for path, leaf in self.rewrite.plan.leaves.items()}

    def _side(self, jaxpr: core.ClosedJaxpr, *inputs: Any) -> list[Any]:
        graph = Graph(jaxpr)
        chain = dataclasses.replace(self, stepper=Stepper(), needed=graph.needed_for(jaxpr.outvars))
        return Evaluation(graph, inputs, chain).finish(jaxpr.outvars)

    def _read(self, eqn: Equation) -> set[str]:
        """Returns which of an equation's optional results are needed."""
        results = results_of(eqn)
        return {name for name in eqn.params["op"].wanted if getattr(results, name) in self.needed}

    def _without_rounding(self, eqn: Equation, op: Round, x: Any) -> list[Any]:
        """A link that adds the update to its weight itself still gets the rounded sum."""
        param = None
        if "param" in self._read(eqn):
            param = bind(dataclasses.replace(op, wanted=frozenset({"param"})), x).param
        return _in_order(eqn, Stepped(update=x.update, param=param, correction=x.correction))

    def _step(self, eqn: Equation, step: Step, x: Any) -> list[Any]:
        path, read, rounding, old = path_of(eqn), self._read(eqn), step.rounding, x.correction
        wanted = read
        if eqn in self._finals:
            request = self.rewrite.plan.leaves[self._finals[eqn]].request
            rounding = request.rounding if request else None
            x = x._replace(correction=_correction(self.given, request))
            wanted = set(self.wanted or usual_results(x.grad) | {"update", "exact"})
            wanted |= {"param" if name == "param" else "exact" for name in read}
        elif eqn in self.rewrite.plan.postponed:
            wanted = {"param" if name == "param" else "exact" for name in read}
            if "param" not in read:
                rounding, x = None, x._replace(correction=None)
        if rounding is None:  # Then the update is the exact one.
            wanted = {"update" if name == "exact" else name for name in wanted}
        step = dataclasses.replace(step, rounding=rounding, wanted=frozenset(wanted))
        new = self.stepper(path, step, x)
        if eqn in self._finals:
            self.finished[self._finals[eqn]] = new
        if eqn in self._finals or eqn in self.rewrite.plan.postponed:
            exact = new.exact if rounding else new.update
            new = new._replace(update=exact, exact=exact, correction=old)
        return _in_order(eqn, new)


def _in_order(eqn: Equation, new: Stepped) -> list[Any]:
    """Returns a value for each of an equation's outputs: ``None`` for one that nothing reads."""
    had = results_of(eqn)
    others = (now for now, was in zip(new[2:], had[2:], strict=True) if was is not None)
    return [*new.moments, *new.metas, *others]
