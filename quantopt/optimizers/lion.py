"""Lion."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks, wrapping
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import Codec, Storage
from quantopt._trees import Mask
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import rate_and_decay
from quantopt.optimizers.stages import RoundingName, with_scaling, without_rate


def _direction(
    b1: ArrayLike, b2: ArrayLike, storage: Storage, backend: BackendName, sign: bool = True
) -> FusedOptimizer:
    checks.shares(b1=b1, b2=b2)
    scalars = rules.Lion.Scalars(b1, 1 - b1, b2, 1 - b2)
    return FusedOptimizer(
        rules.Lion(sign),
        lambda count: scalars,
        storage,
        backend,
        optax_state=optax.ScaleByLionState,
    )


@optimizer(
    b1="Share of the momentum in the direction whose sign is taken.",
    b2="Share of the momentum carried to the next step.",
    weight_decay="Decoupled decay, scaled by the learning rate. A number or a schedule.",
)
def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Mask = None,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Lion: every weight moves by the learning rate, in the direction of a sign.

    .. math::
        u_t &= -\alpha_t [\operatorname{sign}(\beta_1 m_{t-1} + (1-\beta_1) g_t) + \lambda p] \\
        m_t &= \beta_2 m_{t-1} + (1-\beta_2) g_t

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25, weight_decay=0.0)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.75

    References:
        Chen et al., 2023, https://arxiv.org/abs/2302.06675.
    """
    direction = _direction(
        b1, b2, Storage(codec, mu_dtype, paged=paged, shardings=shardings), backend
    )
    return with_scaling(direction, rate_and_decay(learning_rate, weight_decay, mask), rounding)


lion8bit = eight_bit(lion)


@optimizer(
    b1="Share of the momentum in the direction whose sign is taken.",
    b2="Share of the momentum carried to the next step.",
    mode='``"hard"`` takes the sign of the blend of momentum and gradient, '
    '``"smooth"`` takes ``tanh(smooth_beta * blend)``, and ``"refined"`` '
    "clips it to [-1, 1].",
    smooth_beta='The slope of ``"smooth"``.',
)
def scale_by_lion(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: ArrayLike = 1.0,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """Lion's direction, with no learning rate, for your own chain.

    It is the sign of ``b1 * m + (1 - b1) * g``. The momentum ``m`` then moves towards ``g``.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(codec="8bit")
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        2.0
    """
    modes = ["hard", "smooth", "refined"]
    if mode not in modes:
        raise ValueError(f"mode must be one of {modes}, got {mode!r}.")
    if checks.known("smooth_beta", smooth_beta) not in (None, 1) and mode != "smooth":
        raise ValueError(f"smooth_beta={smooth_beta} needs mode='smooth', got mode={mode!r}.")
    direction = _direction(
        b1, b2, Storage(codec, mu_dtype, paged=paged, shardings=shardings), backend, mode == "hard"
    )
    blend = without_rate("scale_by_lion", direction, rounding)
    if mode == "hard":
        return blend

    def squash(x: jax.Array) -> jax.Array:
        if mode == "smooth":
            return jnp.tanh(jnp.asarray(smooth_beta, x.dtype) * x)
        return jnp.clip(x, -1, 1)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        blends, state = blend.update(updates, state, params, **extra)
        return jax.tree.map(squash, blends), state

    return wrapping.transformation("scale_by_lion", blend.init, update)
