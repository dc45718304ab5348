"""Keeps a moving average of the weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from quantopt._engine import checks, wrapping
from quantopt._engine.moments import our_states
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import FLOAT, Codec, Storage
from quantopt._fusion import facts, gradients, history
from quantopt._fusion.rounding import Rounded
from quantopt._trees import Flat, leaf_name, outermost
from quantopt.ops import paging, rules
from quantopt.optimizers.scaling import value_at
from quantopt.state import AverageState, float_average
from quantopt.training.accumulation import AnyAccumulateState

_OLD_FORMAT = (
    "This average was saved as its distance from the weights, by an earlier quantopt. Pass the "
    "state through quantopt.convert_state(state, tx, params) once."
)


class WeightAverageState(NamedTuple):
    """State of :func:`~quantopt.ema_weights`.

    ``update`` is given the weights of the step before, so the stored average is a step behind.
    The true one is ``pending_decay * average + (1 - pending_decay) * params``.

    Attributes:
        inner_state: The state of the wrapped transformation.
        average: A float32 tree like the parameters.
        pending_decay: The decay with which the current weights have yet to be folded in. It is 0
            at first, and 1 after a micro-batch that made no step.
        count: The steps that have been averaged, which a schedule of decays is given.
    """

    inner_state: optax.OptState
    average: optax.Params
    pending_decay: jax.Array
    count: jax.Array  # type: ignore[assignment]


class EmaWeightsState(NamedTuple):
    """An older format, which pickles name and :func:`~quantopt.convert_state` reads.

    Attributes:
        inner_state: The state of the wrapped transformation.
        distance: Its ``mu`` is the average minus the weights.
    """

    inner_state: optax.OptState
    distance: AverageState


def ema_weights(
    tx: optax.GradientTransformation,
    decay: optax.ScalarOrSchedule,
    codec: Codec = "float32",
    *,
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """``tx``, also keeping an exponential moving average of the weights.

    The average starts at the first weights, and after each step it becomes
    ``decay * average + (1 - decay) * weights``. Read it with :func:`get_ema_weights`. It is taken
    of the ``params`` that you pass, so it follows whatever is done to them between steps. If ``tx``
    accumulates gradients, a micro-batch that makes no step does not count.

    Args:
        tx: Any transformation.
        decay: Share of the average carried to the next step, a number or a schedule.
        codec: Only ``"float32"``. Codes would be rounded at every step, and a slow average would
            accumulate more of that noise than it takes out of the weights.
        paged: Keep the average in pinned host memory, as for an optimizer's moments.

    Examples:
        >>> tx, params = quantopt.ema_weights(optax.sgd(1.0), decay=0.75), jnp.ones(8192)
        >>> params, state = quantopt.apply_gradients(tx, params, tx.init(params), params)
        >>> float(params[0]), float(quantopt.get_ema_weights(state, params)[0])
        (0.0, 0.75)
    """
    checks.transformation("tx", tx)
    checks.fractions(**{} if callable(decay) else {"decay": decay})
    if codec != FLOAT:
        raise ValueError(
            f"ema_weights takes only codec='float32', got {codec!r}. An average remembers the "
            "rounding of its last 1 / (1 - decay) steps, so in codes it is no better than the "
            "weights themselves. Leave codec out, and pass paged=True to spare device memory."
        )
    tx, storage = wrapping.with_extra_args(tx), Storage(FLOAT, paged=paged)

    def kernel(kept: Any = 0.0) -> FusedOptimizer:
        scalars = rules.Average.Scalars(0.0, 0.0, kept, 1 - kept)
        return FusedOptimizer(
            rules.Average(), lambda _: scalars, storage, "auto", only_moments=True
        )

    def init(params: optax.Params) -> WeightAverageState:
        empty: Any = kernel().init(_floats_only(params))
        return WeightAverageState(tx.init(params), empty.mu, jnp.float32(0), empty.count)

    def update(
        updates: optax.Updates, state: WeightAverageState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, WeightAverageState]:
        wrapping.require_params("ema_weights", params)
        _check(state, params)
        kept, old = state.pending_decay, float_average(state.count, state.average)
        new: Any = kernel(kept).step(_floats_only(params), old, None, skip=kept == 1)[1]
        if our_states(state.inner_state):  # Their kernels overwrite the weights.
            updates = _after(new.mu, updates)
        updates, inner = tx.update(updates, state.inner_state, params, **extra)
        stepped = _has_stepped(state.inner_state, inner)
        pending = jnp.where(stepped, value_at(decay, state.count), 1).astype(jnp.float32)
        count = jnp.where(stepped, optax.safe_increment(state.count), state.count)
        return updates, WeightAverageState(inner, new.mu, pending, count)

    return wrapping.named("ema_weights", init, update)


def _after(averages: Any, grads: optax.Updates) -> optax.Updates:
    """Returns the gradients, with a factor that makes their steps depend on the new averages."""
    one = history.after_all(jax.tree.leaves(averages))

    def delayed(grad: Any) -> Any:
        is_float = isinstance(grad, jax.Array) and jnp.issubdtype(grad.dtype, jnp.floating)
        if one is None or not is_float or facts.get(grad, Rounded) is not None:
            return grad
        return gradients.scale(grad, one)

    return jax.tree.map(delayed, grads)


def _floats_only(params: optax.Params) -> optax.Params:
    """Leaves out what cannot be averaged, such as a frozen weight of integers."""

    def is_float(leaf: Any) -> bool:
        return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.inexact)

    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, params)


def _check(state: Any, params: optax.Params) -> None:
    if isinstance(state, EmaWeightsState):
        raise TypeError(_OLD_FORMAT)
    if not isinstance(state, WeightAverageState):
        raise TypeError(
            f"The state of ema_weights is a WeightAverageState, got a {type(state).__name__}. To "
            "add an average to a running job, pass its state through quantopt.convert_state."
        )
    weights = Flat.of(params).by_path()
    for path, average in Flat.of(state.average).by_path().items():
        shape = getattr(weights.get(path), "shape", None)
        if average is not None and shape not in (None, average.shape):
            raise ValueError(
                f"{leaf_name(path)} has shape {shape}, but its average has shape {average.shape}. "
                "The state's average is a copy of the weights, so edit it as you edited them."
            )


def _has_stepped(old: optax.OptState, new: optax.OptState) -> Any:
    """Whether the accumulators in a state, if it has any, have let a step through."""

    def accumulators(state: optax.OptState) -> list[Any]:
        return outermost(state, AnyAccumulateState | optax.MultiStepsState | optax.ApplyEvery)

    def has_emitted(was: Any, now: Any) -> Any:
        if isinstance(now, optax.ApplyEvery):
            return now.count == 0
        changed = now.gradient_step != was.gradient_step
        return changed & _has_stepped(was.inner_opt_state, now.inner_opt_state)

    verdicts = list(map(has_emitted, accumulators(old), accumulators(new)))
    return jnp.stack(verdicts).any() if verdicts else True


def get_ema_weights(state: optax.OptState, params: optax.Params) -> optax.Params:
    """Returns the average that :func:`ema_weights` keeps, like ``params`` in dtype and memory.

    Args:
        state: A state with one ``ema_weights`` somewhere inside it.
        params: The current weights, which belong to that state.
    """
    found = outermost(state, WeightAverageState | EmaWeightsState)
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} averages of the weights. Pass a state, or the part of "
            "one, that holds exactly one ema_weights."
        )
    _check(found[0], params)
    averages, kept = Flat.of(found[0].average).by_path(), found[0].pending_decay
    flat = Flat.of(params)
    weights = flat.by_path()
    if strays := [path for path, x in averages.items() if x is not None and path not in weights]:
        raise ValueError(
            f"The state has an average of {leaf_name(strays[0])}, but params has no such leaf. "
            "Pass the parameters that the state belongs to."
        )

    def folded(param: Any, average: Any) -> Any:
        if param is None or average is None:
            return param
        blend = kept * paging.to_device(average) + (1 - kept) * jnp.float32(paging.to_device(param))
        return paging.beside(blend.astype(jnp.result_type(param)), param)

    return flat.rebuild([folded(x, averages.get(path)) for path, x in weights.items()])
