"""Steps each layer as soon as its gradient exists."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from quantopt._backward.run import run
from quantopt._backward.schedule import NEVER, Route, Schedule
from quantopt._backward.trace import BackwardPass
from quantopt._engine import checks
from quantopt._fusion.plan import Plan
from quantopt._fusion.reasons import Blocker, Reason
from quantopt._host.fetcher import Fetcher
from quantopt._host.uses import Uses
from quantopt._host.weights import HostArrays
from quantopt._host.whole import fetched_whole, warn_of_whole_fetches
from quantopt._trees import Flat, as_float_array, short_name
from quantopt.ops import paging
from quantopt.report import unit_for
from quantopt.training.explain import BackwardPlan, LeafTiming
from quantopt.training.in_place import plan_of

_TOLERATED_SHARE = 0.1
_OVERWRITTEN = "_overwrite_with_gradient"


class Metrics(NamedTuple):
    """What a step has learnt.

    Attributes:
        loss: What ``loss_fn`` returned, before the step.
        aux: Its second result, or ``None``.
        grad_norm: The gradients' global norm, before clipping and without any ``loss_scale``.
        update_norm: The updates' global norm before any rounding, or ``None`` if not asked for.
    """

    loss: jax.Array
    aux: Any
    grad_norm: jax.Array
    update_norm: jax.Array | None = None


def loss_and_aux(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    """Returns what a ``loss_fn`` has returned, as a pair."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With has_aux=True, loss_fn must return a pair, got a {type(result).__name__}."
        )
    return tuple(result) if has_aux else (result, None)


def bound_loss(loss_fn: Callable[..., Any], args: int, extra: dict[str, Any]) -> Callable[..., Any]:
    """Gives ``loss_fn`` the ``loss_scale`` if it names one, beside ``args`` positional arguments.

    It raises for another keyword that it would miss, since Optax ignores those it cannot use.
    """
    signature = inspect.signature(loss_fn)
    for name in extra.keys() & signature.parameters.keys() - {"loss_scale"}:
        raise TypeError(
            f"The keyword {name!r} would go to the optimizer, and not to loss_fn, which has an "
            "argument of that name. Pass it by position, or bind it with functools.partial."
        )
    unbound = signature.parameters.keys() - signature.bind_partial(*[None] * args).arguments.keys()
    if "loss_scale" in unbound and extra.get("loss_scale") is not None:
        return functools.partial(loss_fn, loss_scale=extra["loss_scale"])
    return loss_fn


def _warn_of_lost_saving(grads: Sequence[Any], blockers: Sequence[Blocker | None]) -> None:
    """Warns if so many gradients are kept to the end that the saving is in doubt.

    Args:
        grads: The shape and dtype of each gradient.
        blockers: Why each is kept, or ``None``.
    """
    sizes, shared = [grad.size * grad.dtype.itemsize for grad in grads], Blocker(Reason.SHARED)
    kept: collections.Counter[Blocker] = collections.Counter()
    tied = 0
    for grad, size, blocker in zip(grads, sizes, blockers, strict=True):
        if blocker is not None:
            kept[blocker] += size
        if blocker == shared and grad.ndim == 2:
            tied = max(tied, size)
    # One shared matrix is a tied embedding, which nothing could step sooner.
    if kept.total() - tied <= _TOLERATED_SHARE * sum(sizes):
        return
    main = (kept - collections.Counter({shared: tied})).most_common(1)[0][0]
    unit, scale = unit_for(sum(sizes))
    warnings.warn(
        f"step_in_backward must hold {kept.total() / scale:.2f} {unit} through the backward pass, "
        f"where a plain step's gradients take {sum(sizes) / scale:.2f} {unit}. For most of those "
        f"leaves, {main.why}. {main.fix} print(step.explain(...)) lists them.",
        RuntimeWarning,
        stacklevel=4,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class BackwardStep:
    """What :func:`~quantopt.step_in_backward` returns. Call it under ``jit``."""

    loss_fn: Callable[..., Any]
    tx: optax.GradientTransformation
    has_aux: bool
    update_norm: bool

    def _schedule(
        self, params: Any, state: Any, args: Sequence[Any], extra: Any
    ) -> tuple[Schedule, Fetcher, list[str]]:
        """Also returns what fetches any arrays in host memory, and the names of its inputs."""
        loss_fn, frozen = bound_loss(self.loss_fn, 1 + len(args), extra), HostArrays(args, "args")
        HostArrays(params, "params")  # Refuses a mesh.

        def loss(params: optax.Params, arrays: list[Any]) -> tuple[jax.Array, Any]:
            return loss_and_aux(loss_fn(params, *frozen.replaced_by(arrays)), self.has_aux)

        present = {path: x for path, x in Flat.of(params).by_path().items() if x is not None}
        for path, param in present.items():
            as_float_array(path, param, "parameter")
        if any(_OVERWRITTEN in short_name(path).split("/") for path in present):
            raise ValueError(
                f"params holds Flax's {_OVERWRITTEN!r} collection, whose FP8 scales must be "
                "replaced by their gradients. Use Flax's TrainState for this model."
            )

        def plan_for(grads: Any, totals_of: Any) -> Plan:
            return plan_of(self.tx, (grads, state, params), extra, totals_of)

        scale = extra.get("loss_scale")
        scale = None if scale is None else jnp.asarray(checks.loss_scale(scale), jnp.float32)
        backward, inputs = (
            BackwardPass(loss, params, frozen.arrays),
            [*present.values(), *frozen.arrays],
        )
        on_host = (n for n, x in enumerate(inputs) if paging.is_away(x))
        fetcher = Fetcher(Uses(backward.graph, on_host, backward.of_cotangent), inputs)
        names = [*map(short_name, present), *frozen.names]
        return Schedule(backward, params, plan_for, scale), fetcher, names

    def __call__(
        self, params: optax.Params, state: optax.OptState, *args: Any, **extra: Any
    ) -> tuple[optax.Params, optax.OptState, Metrics]:
        """Returns the new parameters, the new state and the metrics."""
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, state))):
            raise TypeError(
                "step_in_backward saves memory only under jit, with the parameters and the state "
                "donated. Call jax.jit(step, donate_argnums=(0, 1))."
            )
        schedule, fetcher, names = self._schedule(params, state, args, extra)
        grads = [grad.aval for grad in schedule.backward.grads]
        _warn_of_lost_saving(grads, [route.blocker for route in schedule.routes])
        warn_of_whole_fetches(fetcher.uses, names)
        new = run(schedule, params, fetcher, self.update_norm)
        return new.params, new.state, Metrics(*new.values, new.grad_norm, new.update_norm)

    def explain(self, params: optax.Params, *args: Any, **extra: Any) -> BackwardPlan:
        """Says when each leaf is stepped, and why if that is at the end. Print the result.

        Args:
            params: The parameters, or their shapes.
            *args: Those of ``loss_fn``, or their shapes.
            **extra: Any extra arguments that ``tx.update`` requires.
        """
        plans = []

        def look(params: optax.Params, args: Sequence[Any]) -> None:
            schedule, fetcher, names = self._schedule(params, self.tx.init(params), args, extra)
            whole, routes = fetched_whole(fetcher.uses), dict(enumerate(schedule.routes))
            routes |= {n: Route(NEVER) for n in whole if n not in routes}
            rows = (
                LeafTiming(
                    names[n],
                    jnp.shape(fetcher.inputs[n]),
                    route.when,
                    "; ".join(filter(None, [route.why, whole.get(n)])),
                )
                for n, route in routes.items()
            )
            plans.append(BackwardPlan(tuple(rows), schedule.passes))

        jax.eval_shape(look, params, args)
        return plans[0]


def step_in_backward(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    has_aux: bool = False,
    *,
    update_norm: bool = False,
) -> BackwardStep:
    """Returns a train step in which the gradients never all exist at once.

    The result is ``step(params, state, *args, **extra) -> (params, state, metrics)``. It does what
    ``jax.grad`` and :func:`apply_gradients` do, up to the random rounding of codes. But it steps
    each layer as soon as its gradient exists, inside the backward scan if the layers are scanned.
    ``args`` go to ``loss_fn`` and ``extra`` to ``tx``. A ``loss_scale`` also goes to a ``loss_fn``
    that has an argument of that name. ``metrics`` has ``loss``, ``aux``, ``grad_norm`` and
    ``update_norm``. Jit it, and donate the parameters and the state.

    Paged state comes to the device a layer at a time, and so do any parameters or ``args`` from
    :func:`to_host`. Under :func:`accumulate`, each layer's
    gradient is added to the accumulator instead. :func:`clip_by_global_norm` and
    :func:`apply_if_finite` stay exact. They cost a second backward pass, unless they stand inside
    ``accumulate``. A leaf that cannot be stepped early is stepped at the end, with a warning if
    such leaves are over a tenth of the model: ``print(step.explain(params, *args))`` says which.

    Args:
        loss_fn: Takes the parameters and ``args``, and returns a scalar.
        tx: Any transformation. Only leaves that a quantopt optimizer ends can be stepped early.
        has_aux: ``loss_fn`` returns a pair of the loss and anything else.
        update_norm: Also find the global norm of the updates, without ever holding them all.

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
    checks.flags(has_aux=has_aux, update_norm=update_norm)
    return BackwardStep(loss_fn, tx, has_aux, update_norm)
