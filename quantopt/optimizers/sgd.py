"""Stochastic gradient descent."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import FLOAT, Codec, Storage
from quantopt._trees import Mask
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import rate_and_decay, value_at
from quantopt.optimizers.stages import RoundingName, with_scaling, without_rate


def momentum_direction(
    decay: ArrayLike, nesterov: bool, dampening: ArrayLike, storage: Storage, backend: BackendName
) -> FusedOptimizer:
    """Returns momentum's direction. As in PyTorch, the first gradient is not dampened."""
    checks.fractions(dampening=dampening)
    checks.flags(nesterov=nesterov)
    if nesterov and checks.known("dampening", dampening):
        raise ValueError(f"nesterov=True needs dampening=0, got {dampening}. Drop one of them.")

    def scalars(count: jax.Array) -> rules.Momentum.Scalars:
        return rules.Momentum.Scalars(
            decay, jnp.where(count == 0, 1.0, 1.0 - value_at(dampening, count))
        )

    return FusedOptimizer(
        rules.Momentum(bool(nesterov)), scalars, storage, backend, optax_state=optax.TraceState
    )


@optimizer(
    momentum="Share of the trace carried to the next step. ``None`` keeps no trace, "
    "and so has nothing to quantize.",
    weight_decay="Times the parameter, it is added to the gradient. A number or a schedule.",
)
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Mask = None,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Stochastic gradient descent, with Optax's arguments and PyTorch's further options.

    .. math::
        m_t &= \mu m_{t-1} + g_t + \lambda p \\
        u_t &= -\alpha_t m_t

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25, momentum=0.9)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.25
    """
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype", paged, shardings)
    scaling = rate_and_decay(
        learning_rate, weight_decay, mask, "decoupled" if weight_decay is None else "coupled"
    )
    if momentum is not None:
        checks.decays(momentum=momentum)
        return with_scaling(
            momentum_direction(momentum, nesterov, dampening, storage, backend), scaling, rounding
        )
    for name, value, is_set in [
        ("nesterov", nesterov, nesterov),
        ("dampening", dampening, checks.known("dampening", dampening)),
        ("accumulator_dtype", accumulator_dtype, accumulator_dtype is not None),
        ("codec", codec, codec != FLOAT),
        ("paged", paged, paged),
    ]:
        if is_set:
            raise ValueError(
                f"{name}={value!r} needs a trace, but momentum is None. Set momentum, such as 0.9, "
                f"or use quantopt.sgd without {name}."
            )
    return with_scaling(
        FusedOptimizer(rules.Descent(), lambda count: (), storage, backend), scaling, rounding
    )


sgd8bit = eight_bit(sgd)


@optimizer(
    decay="Share of the trace carried to the next step.",
)
def trace(
    decay: ArrayLike,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum's direction, with no learning rate, for your own chain.

    It is the trace ``m = decay * m + g``.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.9, codec="8bit")
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        4.0
    """
    checks.decays(decay=decay)
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype", paged, shardings)
    direction = momentum_direction(decay, nesterov, dampening, storage, backend)
    return without_rate("trace", direction, rounding)
