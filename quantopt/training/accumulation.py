"""Adds up the gradients of several micro-batches before each step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks, placement, wrapping
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import CONVERT, FLOAT, Codec, Storage
from quantopt._fusion import gradients, skipping
from quantopt._fusion.plan import find
from quantopt._fusion.selective import TOTALS
from quantopt._fusion.step import Accumulate, Kernel
from quantopt._fusion.traced import TracedUpdate
from quantopt._trees import outermost
from quantopt.ops import rules
from quantopt.ops.codec.dither import GOLDEN
from quantopt.ops.operands import Operands
from quantopt.state import AverageState, float_average
from quantopt.training import loss_scale, micro_batch


class AccumulateState(NamedTuple):
    """State of :func:`~quantopt.accumulate`. The first five fields are ``optax.MultiSteps``' own.

    Attributes:
        mini_step: The micro-batches in the window so far. It is zero just after a step.
        gradient_step: The steps made.
        inner_opt_state: The state of the wrapped transformation.
        acc_grads: Floats like the parameters, or their codes. After a step it is not cleared,
            which would take a second copy, but overwritten by the next micro-batch.
        skip_state: What ``should_skip_update_fn`` last returned beside its verdict.
        all_finite: Codes cannot hold NaN, so this tells whether those in the window had none.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    inner_opt_state: optax.OptState
    acc_grads: Any
    skip_state: Any
    all_finite: jax.Array


class WeightedAccumulateState(NamedTuple):
    """:class:`AccumulateState`, with the sum of the weights of the micro-batches in the window."""

    mini_step: jax.Array
    gradient_step: jax.Array
    inner_opt_state: optax.OptState
    acc_grads: Any
    skip_state: Any
    all_finite: jax.Array
    total_weight: jax.Array


AnyAccumulateState = AccumulateState | WeightedAccumulateState


class _Accumulator(FusedOptimizer):
    """Its update is the sum that it keeps."""

    def _operation(self, x: Operands, **kernel: Any) -> Kernel:
        return Accumulate(**kernel, wanted=TOTALS | {"update"})


def _like_gradient(total: jax.Array, grad: Any) -> jax.Array:
    """As in Optax, ``tx`` sees the gradients' dtype. A kernel still reads the sum itself."""
    dtype = loss_scale.roomy_dtype(jnp.asarray(grad))
    return total if total.dtype == dtype else gradients.scale(total, jnp.float32(1), dtype)


def _total_weight(state: AnyAccumulateState, weighted: bool) -> jax.Array:
    """Returns the weight of the window so far. With no weights, each micro-batch counts as one."""
    if isinstance(state, WeightedAccumulateState) != weighted:
        raise ValueError(f"The state is not that of accumulate(weighted={weighted}). {CONVERT}")
    return jnp.float32(getattr(state, "total_weight", state.mini_step))


def _for_nested(inner_state: optax.OptState, weight: jax.Array, flush: jax.Array) -> dict[str, Any]:
    """To an ``accumulate`` inside another, a whole window of the outer one is a micro-batch."""
    nested = outermost(inner_state, AnyAccumulateState)
    is_weighted = any(isinstance(state, WeightedAccumulateState) for state in nested)
    return ({"flush": flush} if nested else {}) | ({"weight": weight} if is_weighted else {})


def accumulate(
    tx: optax.GradientTransformation,
    every_k_schedule: int | Callable[[jax.Array], ArrayLike],
    use_grad_mean: bool = True,
    should_skip_update_fn: Callable[..., tuple[Any, Any]] | None = None,
    accumulator_dtype: DTypeLike = jnp.float32,
    *,
    weighted: bool = False,
    codec: Codec = "float32",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """``optax.MultiSteps``, with an accumulator in any codec and no second copy of the state.

    The updates are zero until ``k`` micro-batches are in. Then ``tx`` steps on their mean. Until
    then quantopt's kernels are told to skip, so they stay in place, and the rest of ``tx`` runs and
    has its results thrown away. A ``tx`` with no such kernel, with side effects or with matrix
    products, as Muon has, runs only at the end of a window. A ``loss_scale`` is taken off each
    micro-batch, so it may change freely.

    ``update(..., flush=True)`` ends the window early, as at the end of an epoch. It may be traced.

    Under :func:`step_in_backward`, each layer's gradient joins the accumulator as soon as it
    exists, and clipping inside ``tx`` needs no second backward pass, even if ``k`` is 1.

    Args:
        tx: Any transformation.
        every_k_schedule: ``k``, or a function of the number of steps made that gives it.
        use_grad_mean: ``False`` gives ``tx`` the sum.
        should_skip_update_fn: As in Optax, such as ``optax.skip_not_finite``. A micro-batch that it
            refuses does not count.
        accumulator_dtype: The accumulator's dtype, in the leaves that keep it as floats. A 16-bit
            sum is rounded stochastically, so a long window loses no micro-batch.
        weighted: Each update then takes ``weight=``, such as the number of tokens that its loss is
            a mean of, and ``tx`` gets ``sum(weight * gradient) / sum(weight)``. A micro-batch of
            weight zero takes its place in the window, and its gradient is ignored, even if NaN. A
            window with no weight makes no step.
        codec: How the accumulator is stored, as for an optimizer's moments. Codes cannot hold NaN
            or infinity, so a step is dropped if they were to carry one to a later micro-batch.
        paged: Keep the accumulator in pinned host memory, as for an optimizer's moments.

    Examples:
        >>> tx = quantopt.accumulate(quantopt.lion8bit(0.5), 2, codec="8bit")
        >>> params = jnp.zeros(8192)
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     params, state = quantopt.apply_gradients(tx, params + 3, state, params)
        ...     print(params[0])
        0.0
        -0.5
    """
    checks.transformation("tx", tx)
    checks.flags(use_grad_mean=use_grad_mean, weighted=weighted)
    if not callable(every_k_schedule):
        checks.whole(every_k_schedule=every_k_schedule)
        checks.positive(every_k_schedule=every_k_schedule)
    tx = wrapping.with_extra_args(tx)
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype", paged)
    should_skip = should_skip_update_fn or (lambda *_: (False, ()))

    def kernel(keep: Any = 0.0, gain: Any = 1.0) -> FusedOptimizer:
        """Its update is ``keep * sum + gain * gradient``, before any rounding to codes."""
        scalars = rules.Average.Scalars(keep, gain, keep, gain)
        return _Accumulator(rules.Average(), lambda _: scalars, storage, "auto")

    def empty_sums(params: optax.Params) -> Any:
        if codec != FLOAT:
            return kernel().init(params)
        return jax.tree.map(
            lambda x: placement.full(x, jnp.shape(x), accumulator_dtype, paged=paged), params
        )

    def add(
        grads: optax.Updates, state: Any, weight: jax.Array, skipped: Any
    ) -> tuple[optax.Updates, Any, Any]:
        """Returns the sum so far, the new state, and whether a step on that sum must be dropped."""
        before, sums = _total_weight(state, weighted), state.acc_grads
        if use_grad_mean:
            divisor = jnp.where(before + weight == 0, 1, before + weight)
            keep, gain = (
                jnp.where(weight == 0, jnp.sign(before), before / divisor),
                weight / divisor,
            )
        else:
            keep, gain = jnp.sign(before), weight
        if codec == FLOAT:
            # This differs from one micro-batch to the next, and seeds the rounding.
            number = jnp.uint32(state.gradient_step) * GOLDEN + jnp.uint32(state.mini_step)
            sums = float_average(number.astype(jnp.int32), sums)
        elif not isinstance(sums, AverageState):
            raise ValueError(f"The accumulator holds floats, but accumulate has a codec. {CONVERT}")
        total, sums = kernel(keep, gain).step(grads, sums, None, skipped)
        total = jax.tree.map(_like_gradient, total, grads)
        if codec == FLOAT:
            return total, state._replace(acc_grads=sums.mu), False
        intact = (keep == 0) | state.all_finite
        finite = jnp.isfinite(sum(map(gradients.sum_of_squares, jax.tree.leaves(total))))
        state = state._replace(acc_grads=sums, all_finite=intact & (skipped | finite))
        if not isinstance(state.inner_opt_state, optax.ApplyIfFiniteState):
            return total, state, ~intact
        poison = jnp.where(intact, 1.0, jnp.nan)  # That wrapper drops the step, and counts it.
        return jax.tree.map(lambda x: gradients.scale(x, poison), total), state, False

    def init(params: optax.Params) -> AnyAccumulateState:
        zero = functools.partial(jnp.zeros, (), jnp.int32)
        verdict = should_skip_update_fn and should_skip(
            optax.tree.zeros_like(params), zero(), params
        )
        inner, empty = loss_scale.roomy_state(tx.init(params), params), empty_sums(params)
        state = AccumulateState(
            zero(), zero(), inner, empty, verdict[1] if verdict else (), jnp.array(True)
        )
        return WeightedAccumulateState(*state, jnp.zeros((), jnp.float32)) if weighted else state

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, AnyAccumulateState]:
        weight, flush = micro_batch.weight_of(extra, weighted), micro_batch.flush_of(extra)
        if weight is not None and not weighted:
            raise TypeError(
                "update got weight=, but accumulate counts every micro-batch alike. Pass "
                "weighted=True to accumulate or from_config."
            )
        weight = jnp.ones((), jnp.float32) if weight is None else weight
        scale, refused = extra.pop("loss_scale", None), extra.pop(micro_batch.REFUSED, False)
        grads = loss_scale.unscaled(updates, scale)

        # An empty micro-batch's gradient is 0 / 0, which is no reason to skip it.
        skipped, skip_state = should_skip(grads, state.gradient_step, params)
        skip_state = optax.tree.where(weight == 0, optax.tree.zeros_like(skip_state), skip_state)
        skipped = jnp.logical_or(skipped, refused) & (weight != 0)
        weight = jnp.where(skipped, 0, weight)
        total_weight = _total_weight(state, weighted) + weight
        may_skip = should_skip_update_fn is not None or refused is not False
        total, state, dropped = add(grads, state, weight, may_skip and skipped & ~flush)

        k: Any = every_k_schedule
        k = k(state.gradient_step) if callable(k) else k
        ends = flush | ((state.mini_step + 1 >= k) & ~skipped)
        steps = ends & (total_weight != 0) & jnp.logical_not(dropped)
        extra = {key: value for key, value in extra.items() if key not in ("weight", "flush")}
        extra |= _for_nested(state.inner_opt_state, total_weight, flush)
        arguments = total, state.inner_opt_state, params
        traced = TracedUpdate.of(loss_scale.keeping_dtypes(tx, extra), *arguments)
        plan = find(traced, skipping.suits_kernels(traced, often=True), scale is not None)
        updates, inner = skipping.unless(~steps, plan, state, original=updates)
        if weighted:
            state = state._replace(total_weight=jnp.where(ends, 0, total_weight))
        return updates, state._replace(
            mini_step=jnp.where(ends, 0, jnp.where(skipped, state.mini_step, state.mini_step + 1)),
            gradient_step=jnp.where(
                steps, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner,
            skip_state=skip_state,
        )

    return loss_scale.wrapper("accumulate", init, update)
