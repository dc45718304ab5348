"""Adds up the gradients of several micro-batches before each step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks, links, placement
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import CONVERT, FLOAT, Codec, Storage
from quantopt._fusion import gradients, skipping
from quantopt._fusion.plan import find
from quantopt._fusion.selective import TOTALS
from quantopt._fusion.step import Accumulate, Kernel
from quantopt._fusion.traced import TracedUpdate
from quantopt.ops import rules
from quantopt.ops.codec.dither import GOLDEN
from quantopt.ops.operands import Operands
from quantopt.state import AverageState, float_average
from quantopt.training import loss_scale


class AccumulateState(NamedTuple):
    """State of :func:`~quantopt.accumulate`. The first five fields are ``optax.MultiSteps``' own.

    Attributes:
        mini_step: The micro-batches gathered so far. It is zero just after a step.
        gradient_step: The steps made.
        inner_opt_state: The state of the wrapped transformation.
        acc_grads: Floats like the parameters, or their codes. After a step it is not cleared,
            which would take a second copy, but overwritten by the next micro-batch.
        skip_state: What ``should_skip_update_fn`` last returned beside its verdict.
        all_finite: Codes cannot hold NaN, so this tells whether those gathered so far had none.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    inner_opt_state: optax.OptState
    acc_grads: Any
    skip_state: Any
    all_finite: jax.Array


class _Accumulator(FusedOptimizer):
    """Its update is the sum that it keeps."""

    def _operation(self, x: Operands, **kernel: Any) -> Kernel:
        return Accumulate(**kernel, wanted=TOTALS | {"update"})


def _like_gradient(total: jax.Array, grad: Any) -> jax.Array:
    """As in Optax, ``tx`` sees the gradients' dtype. A kernel still reads the sum itself."""
    dtype = loss_scale.roomy_dtype(jnp.asarray(grad))
    return total if total.dtype == dtype else gradients.scale(total, jnp.float32(1), dtype)


def accumulate(
    tx: optax.GradientTransformation,
    every_k_schedule: int | Callable[[jax.Array], ArrayLike],
    use_grad_mean: bool = True,
    should_skip_update_fn: Callable[..., tuple[Any, Any]] | None = None,
    accumulator_dtype: DTypeLike = jnp.float32,
    *,
    codec: Codec = "float32",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """``optax.MultiSteps``, with an accumulator in any codec and no second copy of the state.

    The updates are zero until ``k`` micro-batches are in. Then ``tx`` steps on their mean. Until
    then quantopt's kernels are told to skip, so they stay in place, and the other links of ``tx``
    run and have their results thrown away. A ``tx`` with no such kernel, with side effects or with
    matrix products, as Muon has, runs only when a step is due. A ``loss_scale`` is taken off each
    micro-batch, so it may change freely.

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
    checks.flags(use_grad_mean=use_grad_mean)
    if not callable(every_k_schedule):
        checks.whole(every_k_schedule=every_k_schedule)
        checks.positive(every_k_schedule=every_k_schedule)
    tx = links.with_extra_args(tx)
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

    def gather(
        grads: optax.Updates, state: AccumulateState, skipped: Any
    ) -> tuple[optax.Updates, AccumulateState, Any]:
        """Returns the sum so far, the new state, and whether a step on that sum must be dropped."""
        n, sums = state.mini_step.astype(jnp.float32), state.acc_grads
        keep, gain = (n / (n + 1), 1 / (n + 1)) if use_grad_mean else (jnp.minimum(n, 1), 1.0)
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

    def init(params: optax.Params) -> AccumulateState:
        zero = functools.partial(jnp.zeros, (), jnp.int32)
        verdict = should_skip_update_fn and should_skip(
            optax.tree.zeros_like(params), zero(), params
        )
        inner, empty = loss_scale.roomy_state(tx.init(params), params), empty_sums(params)
        return AccumulateState(
            zero(), zero(), inner, empty, verdict[1] if verdict else (), jnp.array(True)
        )

    def update(
        updates: optax.Updates, state: AccumulateState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, AccumulateState]:
        k = (
            every_k_schedule(state.gradient_step)
            if callable(every_k_schedule)
            else every_k_schedule
        )
        scale = extra.pop("loss_scale", None)
        grads = loss_scale.unscaled(updates, scale)
        skipped, skip_state = should_skip(grads, state.gradient_step, params)
        total, state, dropped = gather(grads, state, skipped)
        full = (state.mini_step + 1 >= k) & jnp.logical_not(skipped)
        due = full & jnp.logical_not(dropped)
        arguments = total, state.inner_opt_state, params
        traced = TracedUpdate.of(loss_scale.keeping_dtypes(tx, extra), *arguments)
        plan = find(traced, skipping.suits_kernels(traced, often=True), scale is not None)
        updates, inner = skipping.unless(~due, plan, state, narrow=updates)
        return updates, state._replace(
            mini_step=jnp.where(full, 0, jnp.where(skipped, state.mini_step, state.mini_step + 1)),
            gradient_step=jnp.where(
                due, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner,
            skip_state=skip_state,
        )

    return loss_scale.wrapper("accumulate", init, update)
