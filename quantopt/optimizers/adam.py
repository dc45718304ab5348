"""Adam and AdamW."""

from __future__ import annotations

import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import Codec, Storage
from quantopt._trees import Mask
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import DecayMode, rate_and_decay
from quantopt.optimizers.stages import RoundingName, with_scaling, without_rate


@optimizer()
def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    fold_eps: bool = False,
    bias_correction: bool = True,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Adam: each weight's step is its mean gradient over its root mean square.

    With :math:`\hat m` and :math:`\hat v` the bias-corrected averages of the gradient and its
    square, :math:`u_t = -\alpha_t \hat m_t / (\sqrt{\hat v_t + \epsilon_{root}} + \epsilon)`.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.75

    References:
        Kingma and Ba, 2014, https://arxiv.org/abs/1412.6980.
    """
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        0.0,
        nesterov=nesterov,
        amsgrad=amsgrad,
        fold_eps=fold_eps,
        bias_correction=bias_correction,
        rounding=rounding,
        codec=codec,
        backend=backend,
        paged=paged,
        shardings=shardings,
    )


@optimizer()
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    fold_eps: bool = False,
    bias_correction: bool = True,
    decay_mode: DecayMode = "decoupled",
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Adam with weight decay.

    With :math:`\hat m` and :math:`\hat v` the bias-corrected averages of the gradient and its
    square:

    .. math::
        u_t = -\alpha_t [\hat m_t / (\sqrt{\hat v_t + \epsilon_{root}} + \epsilon) + \lambda p]

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25, weight_decay=1.0)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.5

    References:
        Loshchilov and Hutter, 2017, https://arxiv.org/abs/1711.05101.
    """
    checks.flags(bias_correction=bias_correction)
    options = AdamOptions(
        b1,
        b2,
        eps,
        eps_root,
        nesterov,
        amsgrad=amsgrad,
        fold_eps=fold_eps,
        bias_correction_mu=bias_correction,
        bias_correction_nu=bias_correction,
    )
    direction = options.direction(
        Storage(codec, mu_dtype, paged=paged, shardings=shardings), backend
    )
    return with_scaling(
        direction, rate_and_decay(learning_rate, weight_decay, mask, decay_mode), rounding
    )


adam8bit = eight_bit(adam)
adamw8bit = eight_bit(adamw)


@optimizer()
def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Adam's direction, with no learning rate, for your own chain.

    With :math:`\hat m` and :math:`\hat v` the bias-corrected averages of the gradient and its
    square, it is :math:`\hat m_t / (\sqrt{\hat v_t + \epsilon_{root}} + \epsilon)`.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(codec="8bit")
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        2.0
    """
    options = AdamOptions(b1, b2, eps, eps_root, nesterov)
    storage = Storage(codec, mu_dtype, paged=paged, shardings=shardings)
    return without_rate("scale_by_adam", options.direction(storage, backend), rounding)
