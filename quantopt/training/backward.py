"""Steps each layer as soon as its gradient exists."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from quantopt._engine import checks
from quantopt._engine.recording import Call
from quantopt._engine.totals import Totals
from quantopt.ops.operands import Results
from quantopt.ops.ordering import after
from quantopt.training import jaxprs
from quantopt.training.backward_plan import IN_SCAN, WHEN_READY, BackwardPlan, Planner, operands_of
from quantopt.training.backward_scans import LayerStep, Stack, run_scan
from quantopt.training.in_place import apply_remaining


class Metrics(NamedTuple):
    """What a step has learnt.

    Attributes:
        loss: What ``loss_fn`` returned, before the step.
        aux: Its second result, or ``None``.
        grad_norm: The gradients' global norm, before clipping and without any ``loss_scale``.
    """

    loss: jax.Array
    aux: Any
    grad_norm: jax.Array


class _Pass(NamedTuple):
    """One backward pass. ``grads`` has ``None`` for each stack that it did not keep."""

    grads: list[Any]
    totals: list[Totals]
    stepped: dict[int, Results]


def _backward(
    planner: Planner,
    evaluation: jaxprs.Evaluation,
    seed: jax.Array,
    stacks: dict[int, Stack],
    steps: dict[int, LayerStep],
) -> _Pass:
    """Runs a backward pass that keeps no gradient of ``stacks``. The forward pass is shared."""
    jaxpr, found, stepped = planner.backward.jaxpr, {}, {}
    evaluation.forget(jaxprs.dependent_variables(jaxpr, jaxpr.invars[-1:]))
    evaluation.values[jaxpr.invars[-1]] = seed

    def scan(key: int, *operands: Any) -> list[Any]:
        own = {n: stack for n, stack in stacks.items() if id(stack.scan) == key}
        scanned = run_scan(own, {n: steps[n] for n in own if n in steps}, *operands)
        found.update(scanned.totals)
        stepped.update(scanned.stepped)
        return scanned.results

    evaluation.overrides = {
        id(s.scan): functools.partial(scan, id(s.scan)) for s in stacks.values()
    }
    wanted = [
        stacks[n].scan.outvars[stacks[n].result] if n in stacks else var
        for n, var in enumerate(jaxpr.outvars[: len(planner.plan.leaves)])
    ]
    grads = evaluation.get(wanted, effects=True)
    return _Pass(grads, [found.get(n) or Totals.of(g) for n, g in enumerate(grads)], stepped)


def _order_steps(planner: Planner, model: jaxprs.Evaluation, update: jaxprs.Evaluation) -> None:
    """Has each unrolled leaf's step wait for what reads its old weight, or XLA copies that."""
    jaxpr, eqns = planner.backward.jaxpr, planner.update.equations
    backward = jaxprs.dependent_variables(jaxpr, jaxpr.invars[-1:]) & model.values.keys()

    def wait(eqn: Any, earlier: list[jax.Array], scalars: jax.Array, *operands: Any) -> Any:
        return jaxprs.bind(eqn, after(earlier, scalars), *operands)

    for n, leaf in enumerate(planner.plan.leaves):
        if leaf.when == WHEN_READY:
            earlier = [
                x for x in model.get(planner.gradients.made_from(n, backward)) if x is not None
            ]
            eqn = eqns[planner.finals[n].call]
            update.overrides[id(eqn)] = functools.partial(wait, eqn, earlier)


def _run(planner: Planner, params: optax.Params) -> tuple[Any, Any, Any, list[Totals]]:
    """Returns the new parameters and state, the loss and ``aux``, and the gradients' totals."""
    count, traced = len(planner.plan.leaves), planner.update
    inputs, eqns = traced.jaxpr.jaxpr.invars, traced.equations
    stepped: dict[Call, Results] = {}
    model, update = jaxprs.Evaluation(planner.backward), traced.start(stepped)
    model.values.update(
        zip(planner.backward.jaxpr.invars[:-1], jax.tree.leaves(params), strict=True)
    )

    seed, first = jnp.ones((), jnp.float32), None
    if planner.plan.passes == 2:
        first = _backward(planner, model, seed, planner.stacks, {}).totals
        update.values.update(zip(inputs[count:], jax.tree.leaves(first), strict=True))
        # This is 1, but the compiler cannot tell, so it neither merges nor overlaps the passes.
        seed = jnp.where(sum(each.squares for each in first) < 0, 0 * seed, seed)

    def layer_step(n: int) -> LayerStep:
        final = planner.finals[n]
        atoms, tree = jax.tree.flatten(operands_of(final.call, eqns)._replace(grad=None))
        x = jax.tree.unflatten(tree, update.get(atoms))._replace(correction=final.correction)
        return LayerStep(final, x, planner.gradients.weight_inputs(planner.stacks[n], n))

    steps = {n: layer_step(n) for n, leaf in enumerate(planner.plan.leaves) if leaf.when == IN_SCAN}
    last = _backward(planner, model, seed, {n: planner.stacks[n] for n in steps}, steps)
    for n, results in last.stepped.items():
        stepped[steps[n].final.call] = results._replace(update=results.param)  # Nothing reads it.
    _order_steps(planner, model, update)
    update.values.update(zip(inputs[:count], last.grads, strict=True))
    update.values.update(zip(inputs[count:], jax.tree.leaves(first or last.totals), strict=True))
    wanted = dict(zip(traced.wanted, update.get(planner.wanted(), effects=True), strict=False))
    outputs = [wanted.get(n) for n in range(traced.tree.num_leaves)]
    updates, state, new = traced.finish(outputs, stepped)
    values = jax.tree.unflatten(planner.values, model.get(planner.backward.jaxpr.outvars[count:]))
    return apply_remaining(params, updates, new), state, values, first or last.totals


@dataclasses.dataclass(frozen=True, eq=False)
class BackwardStep:
    """What :func:`~quantopt.step_in_backward` returns. Call it under ``jit``."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformation
    has_aux: bool

    def _loss(self, args: Sequence[Any], params: optax.Params) -> tuple[Any, Any]:
        result = self.loss_fn(params, *args)
        if self.has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"With has_aux=True, loss_fn must return a pair, got a {type(result).__name__}."
            )
        return tuple(result) if self.has_aux else (result, None)

    def __call__(
        self, params: optax.Params, state: optax.OptState, *args: Any, **extra: Any
    ) -> tuple[optax.Params, optax.OptState, Metrics]:
        """Returns the new parameters, the new state and the metrics."""
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, state))):
            raise TypeError(
                "step_in_backward saves memory only under jit, with the parameters and the state "
                "donated. Call jax.jit(step, donate_argnums=(0, 1))."
            )
        planner = Planner(functools.partial(self._loss, args), self.tx, params, state, extra)
        params, state, (loss, aux), known = _run(planner, params)
        norm = jnp.sqrt(sum((each.squares for each in known), jnp.float32(0)))
        return params, state, Metrics(loss, aux, norm / checks.loss_scale(extra.get("loss_scale")))

    def explain(self, params: optax.Params, *args: Any, **extra: Any) -> BackwardPlan:
        """Says when each leaf is stepped, and why if that is at the end. Print the result.

        Args:
            params: The parameters, or their shapes.
            *args: Those of ``loss_fn``, or their shapes.
            **extra: Any extra arguments that ``tx.update`` requires.
        """
        plans = []

        def look(params: optax.Params, args: Sequence[Any]) -> None:
            loss = functools.partial(self._loss, args)
            planner = Planner(loss, self.tx, params, self.tx.init(params), extra)
            planner.update.forget_arrays()
            plans.append(planner.plan)

        jax.eval_shape(look, params, args)
        return plans[0]


def step_in_backward(
    loss_fn: Callable[..., Any], tx: optax.GradientTransformation, has_aux: bool = False
) -> BackwardStep:
    """Returns a train step in which the gradients never all exist at once.

    The result is ``step(params, state, *args, **extra) -> (params, state, metrics)``. It gives what
    ``jax.grad`` and :func:`apply_gradients` give, with the state of ``tx`` itself, but steps each
    layer as soon as its gradient exists, inside the backward scan if the layers are scanned.
    ``args`` go to ``loss_fn`` and ``extra`` to ``tx``. ``metrics`` has ``loss``, ``aux`` and
    ``grad_norm``. Jit it, and donate the parameters and the state.

    :func:`clip_by_global_norm` and :func:`apply_if_finite` stay exact, at the price of a second
    backward pass. A leaf that cannot be stepped early is stepped at the end:
    ``print(step.explain(params, *args))`` says which and why.

    Args:
        loss_fn: Takes the parameters and ``args``, and returns a scalar.
        tx: Any transformation. Only leaves that a quantopt optimizer ends can be stepped early.
        has_aux: ``loss_fn`` returns a pair of the loss and anything else.

    Examples:
        >>> def loss_fn(layers, x):
        ...     return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0].mean()
        >>> tx, layers, x = quantopt.adamw8bit(1e-3), jnp.ones((4, 64, 64)) / 64, jnp.ones((2, 64))
        >>> step = quantopt.step_in_backward(loss_fn, tx)
        >>> print(step.explain(layers, x))
        leaf    shape        stepped         why
        params  (4, 64, 64)  layer by layer
        Backward passes: 1.
        >>> step = jax.jit(step, donate_argnums=(0, 1))
        >>> layers, state, metrics = step(layers, tx.init(layers), x)
        >>> round(float(metrics.loss), 2)
        0.51
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the parameters, got {loss_fn!r}.")
    checks.transformation("tx", tx)
    checks.flags(has_aux=has_aux)
    tx = optax.with_extra_args_support(tx) if isinstance(tx, optax.GradientTransformation) else tx
    return BackwardStep(loss_fn, tx, has_aux)
