"""Adds up the gradients of several micro-batches before each step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks, links, placement
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import CONVERT, FLOAT, Codec, Storage
from quantopt._fusion import gradients
from quantopt._fusion.match import TracedUpdate
from quantopt._fusion.rewrite import Rewrite, plan_with_skip
from quantopt._trees import Flat, as_float_array
from quantopt.ops import rules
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


class _Floats(NamedTuple):
    """An accumulator of floats."""

    dtype: DTypeLike

    def init(self, params: optax.Params) -> Any:
        return jax.tree.map(
            lambda param: placement.zeros(param, jnp.shape(param), self.dtype), params
        )

    def add(
        self, grads: Any, state: AccumulateState, keep: Any, gain: Any, skipped: Any
    ) -> tuple[optax.Updates, AccumulateState]:
        def add_leaf(path: KeyPath, grad: Any, old: Any) -> Any:
            if grad is None:
                return old
            wide = jnp.promote_types(old.dtype, jnp.float32)
            source, factor = gradients.as_product(as_float_array(path, grad, "gradient"))
            new = source.astype(wide) * (gain if factor is None else gain * factor)
            new += jnp.where(keep == 0, 0, keep * old.astype(wide))
            return jnp.where(skipped, old, new.astype(old.dtype))

        flat = Flat.of(grads)
        old = flat.match(state.acc_grads, "the gradients", "the accumulator", CONVERT)
        new = list(map(add_leaf, flat.paths, flat.leaves, old.leaves))
        # As in Optax, tx sees the gradients' dtype. A kernel still reads the accumulator itself.
        one = jnp.float32(1)
        total = [
            None if g is None else gradients.scale(x, one, loss_scale.roomy_dtype(jnp.asarray(g)))
            for g, x in zip(flat.leaves, new, strict=True)
        ]
        return flat.rebuild(total), state._replace(acc_grads=old.rebuild(new))


class _Codes(NamedTuple):
    """An accumulator of codes. A step reads the last sum before that is rounded."""

    storage: Storage

    def _kernel(self, keep: Any = 0.0, gain: Any = 1.0) -> FusedOptimizer:
        scalars = rules.Average.Scalars(keep, gain, keep, gain)
        return FusedOptimizer(rules.Average(), lambda _: scalars, self.storage, "auto")

    def init(self, params: optax.Params) -> Any:
        return self._kernel().init(params)

    def add(
        self, grads: Any, state: AccumulateState, keep: Any, gain: Any, skipped: Any
    ) -> tuple[optax.Updates, AccumulateState]:
        # A leaf that is too small for codes is float, and must not keep a NaN past its step.
        def cleared(x: jax.Array) -> jax.Array:
            return jnp.where(keep == 0, 0, x) if jnp.issubdtype(x.dtype, jnp.floating) else x

        old = jax.tree.map(cleared, state.acc_grads)
        total, new = self._kernel(keep, gain).step(grads, old, None, skipped)
        so_far = (keep == 0) | state.all_finite
        poison = jnp.where(so_far, 1.0, jnp.nan)
        finite = jnp.isfinite(sum(map(gradients.sum_of_squares, jax.tree.leaves(total))))
        state = state._replace(acc_grads=new, all_finite=so_far & (skipped | finite))
        return jax.tree.map(lambda x: gradients.scale(x, poison), total), state


def accumulate(
    tx: optax.GradientTransformation,
    every_k_schedule: int | Callable[[jax.Array], ArrayLike],
    use_grad_mean: bool = True,
    should_skip_update_fn: Callable[..., tuple[Any, Any]] | None = None,
    accumulator_dtype: DTypeLike = jnp.float32,
    *,
    codec: Codec = "float32",
) -> optax.GradientTransformationExtraArgs:
    """``optax.MultiSteps``, with an accumulator in any codec and no second copy of the state.

    The updates are zero until ``k`` micro-batches are in. Then ``tx`` steps on their mean. Until
    then quantopt's kernels are told to skip, so they stay in place, and the other links of ``tx``
    run and have their results thrown away. A ``tx`` with no such kernel, with side effects or with
    matrix products, as Muon has, runs only when a step is due. A ``loss_scale`` is taken off each
    micro-batch, so it may change freely.

    Args:
        tx: Any transformation.
        every_k_schedule: ``k``, or a function of the number of steps made that gives it.
        use_grad_mean: ``False`` gives ``tx`` the sum.
        should_skip_update_fn: As in Optax, such as ``optax.skip_not_finite``. A micro-batch that it
            refuses does not count.
        accumulator_dtype: The accumulator's dtype, in the leaves that keep it as floats.
        codec: How the accumulator is stored, as for an optimizer's moments.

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
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype")
    accumulator = _Floats(accumulator_dtype) if codec == FLOAT else _Codes(storage)
    should_skip = should_skip_update_fn or (lambda *_: (False, ()))

    def init(params: optax.Params) -> AccumulateState:
        zero = functools.partial(jnp.zeros, (), jnp.int32)
        verdict = should_skip_update_fn and should_skip(
            optax.tree.zeros_like(params), zero(), params
        )
        inner, empty = tx.init(params), accumulator.init(params)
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
        n = state.mini_step.astype(jnp.float32)
        keep, gain = (n / (n + 1), 1 / (n + 1)) if use_grad_mean else (jnp.minimum(n, 1), 1.0)
        total, state = accumulator.add(grads, state, keep, gain, skipped)
        due = (state.mini_step + 1 >= k) & jnp.logical_not(skipped)
        arguments = total, state.inner_opt_state, params
        traced = TracedUpdate.of(loss_scale.keeping_dtypes(tx, extra), *arguments)
        plan = plan_with_skip(traced, often=True)
        updates, inner = Rewrite(plan, arguments, scale is not None, updates).update(skip=~due)
        return updates, state._replace(
            mini_step=jnp.where(due, 0, jnp.where(skipped, state.mini_step, state.mini_step + 1)),
            gradient_step=jnp.where(
                due, optax.safe_increment(state.gradient_step), state.gradient_step
            ),
            inner_opt_state=inner,
            skip_state=skip_state,
        )

    return loss_scale.wrapper("accumulate", init, update)
