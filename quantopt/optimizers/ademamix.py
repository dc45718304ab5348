"""AdEMAMix."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import Codec, Storage
from quantopt._trees import Mask
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import bias_correction, rate_and_decay, value_at
from quantopt.optimizers.stages import RoundingName, with_scaling


@optimizer(
    b1="Share of the fast average carried to the next step.",
    b3="Share of the slow average carried to the next step, a number or a schedule.",
    alpha="Weight of the slow average, a number or a schedule.",
)
def ademamix(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    b3: optax.ScalarOrSchedule = 0.9999,
    alpha: optax.ScalarOrSchedule = 5.0,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Mask = None,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""AdEMAMix: AdamW with a second, much slower average of the gradients.

    With :math:`\hat m_1` and :math:`\hat v` as in Adam, and :math:`m_2` the slow average:

    .. math::
        u_t = -\eta_t [(\hat m_1 + \alpha m_2) / (\sqrt{\hat v} + \epsilon) + \lambda p]

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 2)
        0.75

    References:
        Pagliardini, Ablin and Grangier, 2024, https://arxiv.org/abs/2409.03137.
    """
    checks.fractions(b1=b1, b2=b2, **{} if callable(b3) else {"b3": b3})
    checks.non_negative(eps=eps, eps_root=eps_root)
    checks.rates(alpha=alpha)

    def scalars(count: jax.Array) -> rules.Ademamix.Scalars:
        fast, square, slow = (value_at(beta, count) for beta in (b1, b2, b3))
        t = count.astype(jnp.float32) + 1
        return rules.Ademamix.Scalars(
            b1=fast,
            gain1=1 - fast,
            b2=square,
            gain2=1 - square,
            b3=slow,
            gain3=1 - slow,
            m1_weight=1 / bias_correction(fast, t),
            alpha=value_at(alpha, count),
            v_weight=1 / bias_correction(square, t),
            eps_root=eps_root,
            eps=eps,
        )

    storage = Storage(codec, mu_dtype, paged=paged, shardings=shardings)
    optax_state = optax.contrib.ScaleByAdemamixState
    direction = FusedOptimizer(rules.Ademamix(), scalars, storage, backend, optax_state=optax_state)
    return with_scaling(direction, rate_and_decay(learning_rate, weight_decay, mask), rounding)


ademamix8bit = eight_bit(ademamix)
