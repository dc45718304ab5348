"""LAMB and LARS, which size each leaf's step by its norm."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import Codec, Storage
from quantopt._engine.wrapping import match_params
from quantopt._fusion import gradients
from quantopt._trees import Mask, as_float_array, mask_leaves
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import rate_and_decay, value_at
from quantopt.optimizers.stages import RoundingName, in_stages, momentum_of_updates, plain_step


def _trust_ratio(
    param: jax.Array, update: jax.Array, coefficient: ArrayLike = 1.0, eps: ArrayLike = 0.0
) -> jax.Array:
    """Compares the norms of ``param`` and of ``update``. If either is zero, it is 1."""
    squares = gradients.sum_of_squares(param), gradients.sum_of_squares(update)
    zero = (squares[0] == 0) | (squares[1] == 0)
    # The inner `where` keeps the derivative finite.
    weights, step = (jnp.sqrt(jnp.where(zero, 1.0, square)) for square in squares)
    return jnp.where(zero, 1.0, coefficient * weights / (step + eps))


def scale_by_norms(
    name: str, factor: Callable[[jax.Array, jax.Array], jax.Array]
) -> optax.GradientTransformation:
    """Returns a stage that multiplies each leaf by ``factor(param, update)`` in the next kernel."""

    def scale(updates: optax.Updates, params: Any) -> optax.Updates:
        flat, leaves = match_params(name, updates, params)
        pairs = zip(flat.leaves, leaves, strict=True)
        return flat.rebuild(
            [u if u is None else gradients.scale(u, factor(p, u)) for u, p in pairs]
        )

    return optax.stateless(scale)


@optimizer()
def lamb(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-6,
    eps_root: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""LAMB: AdamW's direction, rescaled in each leaf to the norm of its weights.

    With :math:`d` Adam's direction plus :math:`\lambda p`, the update is
    :math:`-\alpha_t d \lVert p \rVert / \lVert d \rVert`. The norm takes a second pass.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 2)
        0.75

    References:
        You et al., 2019, https://arxiv.org/abs/1904.00962.
    """
    storage = Storage(codec, paged=paged, shardings=shardings)
    direction = AdamOptions(b1, b2, eps, eps_root).direction(storage, backend)
    decayed = dataclasses.replace(direction, scaling=rate_and_decay(-1.0, weight_decay, mask))
    return in_stages(
        decayed,
        scale_by_norms("lamb", _trust_ratio),
        plain_step(rate_and_decay(learning_rate), storage, backend),
        rounding=rounding,
    )


@optimizer(
    weight_decay="Times the parameter, it is added to the gradient. A number or a schedule.",
    weight_decay_mask="Boolean pytree, or a function giving one, of the leaves to decay.",
    trust_coefficient="The size of a step beside its leaf's norm, before the learning rate.",
    eps="Added to the gradient's norm.",
    trust_ratio_mask="Boolean pytree, or a function giving one, of the leaves to rescale.",
    momentum="Share of the last update added to the next.",
)
def lars(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: ArrayLike = 0.001,
    eps: ArrayLike = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: ArrayLike = 0.9,
    nesterov: bool = False,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""LARS: SGD with momentum, whose gradient is rescaled in each leaf to the norm of its weights.

    With :math:`d = g_t + \lambda p` and :math:`\eta` the trust coefficient:

    .. math::
        u_t = \mu u_{t-1} - \alpha_t \eta d \lVert p \rVert / (\lVert d \rVert + \epsilon)

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25, trust_coefficient=1.0)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 2)
        0.75

    References:
        You, Gitman and Ginsburg, 2017, https://arxiv.org/abs/1708.03888.
    """
    checks.rates(learning_rate=learning_rate, weight_decay=weight_decay)
    checks.non_negative(trust_coefficient=trust_coefficient, eps=eps)

    def update(
        updates: optax.Updates, state: optax.ScaleByScheduleState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.ScaleByScheduleState]:
        flat, leaves = match_params("lars", updates, params)
        rate, decay = (value_at(x, state.count) for x in (learning_rate, weight_decay))

        def scaled(path: KeyPath, grad: Any, param: Any, decays: bool, trusts: bool) -> Any:
            if grad is None:
                return None
            grad = as_float_array(path, grad, "gradient")
            if decays and not checks.is_zero(weight_decay):
                source, factor = gradients.as_product(grad)
                wide = jnp.promote_types(jnp.result_type(grad, param), jnp.float32)
                total = source.astype(wide) * jnp.asarray(1 if factor is None else factor, wide)
                grad = (total + decay * jnp.asarray(param, wide)).astype(
                    jnp.result_type(grad, param)
                )
            ratio = _trust_ratio(param, grad, trust_coefficient, eps) if trusts else 1.0
            return gradients.scale(grad, jnp.float32(-rate * ratio))

        given = True if weight_decay_mask is None else weight_decay_mask, trust_ratio_mask
        masks = (mask_leaves(mask, params) for mask in given)
        steps = flat.rebuild(list(map(scaled, flat.paths, flat.leaves, leaves, *masks)))
        return steps, optax.ScaleByScheduleState(optax.safe_increment(state.count))

    storage = Storage(codec, paged=paged, shardings=shardings)
    counter = optax.scale_by_schedule(optax.constant_schedule(1.0)).init
    return in_stages(
        optax.GradientTransformationExtraArgs(counter, update),
        momentum_of_updates(momentum, nesterov, storage, backend),
        rounding=rounding,
    )


lamb8bit = eight_bit(lamb)
lars8bit = eight_bit(lars)
