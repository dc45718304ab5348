"""Says how each leaf would be stored and stepped."""

from __future__ import annotations

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath

from quantopt._engine import checks, wrapping
from quantopt._engine.moments import map_our_states
from quantopt._fusion.jaxprs import Equation
from quantopt._fusion.primitive import as_operands
from quantopt._inspect import bare
from quantopt._trees import Flat, short_name
from quantopt.ops import backends
from quantopt.ops.backends import xla
from quantopt.ops.outputs import Parameter
from quantopt.report import LARGE
from quantopt.training.explain import Explanation, LeafExplanation
from quantopt.training.in_place import plan_of

_WRAP = "wrap the chain in quantopt.in_place"


def explain(tx: optax.GradientTransformation, params: optax.Params, **extra: Any) -> Explanation:
    """Says how each leaf is stored, which kernel steps it, and whether in place. Print the result.

    It describes a jitted step on this process's devices. Nothing is allocated or compiled. Where
    a bare ``tx.update`` would be slower or wrong, ``why`` names the cause and says to wrap it
    in :func:`in_place`. :func:`apply_gradients` and :func:`step_in_backward` need no wrapper.

    Args:
        tx: Any transformation.
        params: The parameters, or their shapes from ``jax.eval_shape``.
        **extra: Any extra arguments that your step passes, such as ``loss_scale``.

    Examples:
        >>> halve = optax.masked(optax.scale(0.5), {"body": False, "head": True})
        >>> tx = optax.chain(quantopt.adamw8bit(1e-3), halve)
        >>> print(quantopt.explain(tx, {"body": jnp.ones((64, 512)), "head": jnp.ones(512)}))
        leaf  shape      codec    backend  in place  why
        body  (64, 512)  8bit     cpu      yes
        head  (512,)     float32  cpu      no        a later transformation changes its update
        1 of 2 leaves step in place.
    """
    checks.transformation("tx", tx)
    rows: list[LeafExplanation] = []

    def look(params: optax.Params) -> None:
        state = tx.init(params)
        grads = params.fast if isinstance(params, optax.LookaheadParams) else params
        plan = plan_of(tx, (grads, state, params), extra)
        steps, floats = plan.steps, _float_fields(state)
        advice = _advice(tx, (grads, state, params), extra)
        for path, param in Flat.of(params).by_path().items():
            if hasattr(param, "dtype"):
                blocker = plan.blocker(path)
                why_not = blocker.why if blocker else ""
                kept = [f"kept as floats: {', '.join(floats[path])}"] if path in floats else []
                rows.append(_row(path, param, steps[path], why_not, [advice.get(path, ""), *kept]))

    jax.eval_shape(look, params)
    return Explanation(tuple(rows))


def _advice(tx: Any, arguments: tuple[Any, Any, Any], extra: dict[str, Any]) -> dict[KeyPath, str]:
    """Returns, for each leaf that has one, the reason that a bare ``update`` will not do."""
    update = functools.partial(wrapping.with_extra_args(tx).update, **extra)
    try:
        reasons = bare.shortcomings(update, arguments)
    except wrapping.LossScaleError:
        return dict.fromkeys(Flat.of(arguments[2]).paths, f"to take loss_scale, {_WRAP}")
    return {path: f"{reason}, unless you {_WRAP}" for path, reason in reasons.items()}


def _row(
    path: KeyPath, param: jax.Array, steps: list[Equation], why_not: str, notes: list[str]
) -> LeafExplanation:
    choices = list(map(_choice, steps))
    slow = [f"XLA, because {choice.reason}" for choice in choices if choice.backend is xla.BACKEND]
    ops = [eqn.params["op"] for eqn in steps]
    stored = [step.storage for step in ops if step.rule.moments] or [step.storage for step in ops]
    return LeafExplanation(
        name=short_name(path),
        shape=param.shape,
        codec=", ".join(dict.fromkeys(stored)) or "-",
        backend=", ".join(dict.fromkeys(choice.backend.name for choice in choices)) or "-",
        in_place=not why_not,
        why="; ".join(dict.fromkeys(filter(None, [why_not, *slow, *notes]))),
    )


def _float_fields(state: optax.OptState) -> dict[KeyPath, list[str]]:
    """Returns the fields with large float arrays outside our states, by the rest of the path."""
    flat, names = Flat.of(map_our_states(lambda _: None, state)), collections.defaultdict(list)
    for path, array in zip(flat.paths, flat.leaves, strict=True):
        if getattr(array, "size", 0) >= LARGE and jnp.issubdtype(array.dtype, jnp.floating):
            for i, key in enumerate(path):
                if isinstance(key, GetAttrKey):
                    names[path[i + 1 :]].append(key.name)
    return names


def _choice(eqn: Equation) -> backends.Choice:
    step, (x, _) = eqn.params["op"], as_operands(eqn, [atom.aval for atom in eqn.invars])
    return backends.choose(step.backend, step.target, step.spec(Parameter()), x, prove=False)
