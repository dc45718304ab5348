"""AMSGrad, RAdam, AdaBelief and OpenAI's Adam."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt import schedules
from quantopt._engine import checks
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import Codec, Storage
from quantopt._trees import Mask
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import DecayMode, rate_and_decay
from quantopt.optimizers.stages import RoundingName, with_scaling


@optimizer(
    bias_correction_mu="Correct the first moment for starting at zero.",
    bias_correction_nu="Correct the second moment for starting at zero.",
)
def amsgrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    fold_eps: bool = False,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Mask = None,
    decay_mode: DecayMode = "decoupled",
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam over the running maximum of the bias-corrected second moment, as in Optax.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.75

    References:
        Reddi et al., 2018, https://arxiv.org/abs/1904.09237.
    """
    options = AdamOptions(
        b1,
        b2,
        eps,
        eps_root,
        amsgrad=True,
        corrected_max=True,
        fold_eps=fold_eps,
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
    )
    direction = options.direction(
        Storage(codec, mu_dtype, paged=paged, shardings=shardings), backend
    )
    return with_scaling(
        direction, rate_and_decay(learning_rate, weight_decay, mask, decay_mode), rounding
    )


@optimizer(
    threshold="Adaptive steps start when the second moment's effective length reaches this.",
)
def radam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    threshold: ArrayLike = 5.0,
    *,
    nesterov: bool = False,
    degenerate_to_sgd: bool = True,
    amsgrad: bool = False,
    fold_eps: bool = False,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Mask = None,
    decay_mode: DecayMode = "decoupled",
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """Rectified Adam, whose early steps shrink with the variance of its second moment.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.25

    References:
        Liu et al., 2019, https://arxiv.org/abs/1908.03265.
    """
    options = AdamOptions(
        b1,
        b2,
        eps,
        eps_root,
        nesterov,
        amsgrad=amsgrad,
        fold_eps=fold_eps,
        rectify=True,
        threshold=threshold,
        degenerate_to_sgd=degenerate_to_sgd,
    )
    direction = options.direction(Storage(codec, paged=paged, shardings=shardings), backend)
    return with_scaling(
        direction, rate_and_decay(learning_rate, weight_decay, mask, decay_mode), rounding
    )


@optimizer(
    eps_root="Added to the stored second moment at every step, as in Optax.",
    weight_decay_mask="Boolean pytree, or a function of the parameters giving one, of the "
    "leaves to decay.",
    rectify="Shrink early steps as :func:`radam` does.",
)
def adabelief(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-16,
    eps_root: ArrayLike = 1e-16,
    weight_decay: optax.ScalarOrSchedule | None = None,
    weight_decay_mask: Mask = None,
    *,
    nesterov: bool = False,
    rectify: bool = False,
    degenerate_to_sgd: bool = True,
    amsgrad: bool = False,
    fold_eps: bool = False,
    decay_mode: DecayMode = "decoupled",
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaBelief: Adam over the variance of the gradient about its first moment.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.09)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.9

    References:
        Zhuang et al., 2020, https://arxiv.org/abs/2010.07468.
    """
    options = AdamOptions(
        b1,
        b2,
        eps,
        eps_root,
        nesterov,
        eps_root_mode="stored",
        belief=True,
        amsgrad=amsgrad,
        fold_eps=fold_eps,
        rectify=rectify,
        degenerate_to_sgd=degenerate_to_sgd,
    )
    direction = options.direction(Storage(codec, paged=paged, shardings=shardings), backend)
    return with_scaling(
        direction,
        rate_and_decay(learning_rate, weight_decay, weight_decay_mask, decay_mode),
        rounding,
    )


@optimizer(
    learning_rate="Multiplies the schedule.",
    schedule='``"warmup_cosine"``, ``"warmup_constant"`` or ``"warmup_linear"``.',
    warmup="The share of ``t_total`` spent warming up. 0 means none.",
    t_total="Length of training, in steps.",
    e="Added to the root of the second moment, before bias correction.",
    l2="Weight decay, scaled by the rate and applied after the step.",
    vector_l2="Also decay leaves with fewer than two axes.",
    max_grad_norm="If positive, each leaf's gradient is clipped to this norm by itself.",
)
def openai_adam(
    learning_rate: ArrayLike,
    schedule: str,
    warmup: ArrayLike,
    t_total: ArrayLike,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    e: ArrayLike = 1e-8,
    l2: ArrayLike = 0.0,
    vector_l2: bool = False,
    max_grad_norm: ArrayLike = -1.0,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """The Adam that trained GPT, with its warmup schedules and its option names.

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(1.0, "warmup_constant", warmup=0.04, t_total=100)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 3)
        0.75
    """
    names = [name for name in schedules.__all__ if name.startswith("warmup_")]
    if schedule not in names:
        raise ValueError(f"schedule must be one of {names}, got {schedule!r}.")
    checks.non_negative(e=e, l2=l2)
    checks.share_of_training(warmup=warmup)
    checks.positive(t_total=t_total)
    checks.flags(vector_l2=vector_l2)
    if vector_l2 and checks.is_zero(l2):
        raise ValueError("vector_l2=True has no effect with l2=0. Set l2, or drop vector_l2.")
    rate = getattr(schedules, schedule)(learning_rate, warmup, t_total)
    scaling = rate_and_decay(rate, l2, None if vector_l2 else _matrices, "after_step")
    limit = checks.known("max_grad_norm", max_grad_norm)
    if limit is None or not limit <= 0:
        checks.positive(max_grad_norm=max_grad_norm)
        scaling = scaling._replace(max_norm=max_grad_norm)
    options = AdamOptions(b1, b2, e, fold_eps=True, precise=True)
    return with_scaling(
        options.direction(Storage(codec, paged=paged, shardings=shardings), backend),
        scaling,
        rounding,
    )


def _matrices(params: optax.Params) -> Mask:
    return jax.tree.map(lambda p: jnp.ndim(p) >= 2, params)


amsgrad8bit = eight_bit(amsgrad)
radam8bit = eight_bit(radam)
adabelief8bit = eight_bit(adabelief)
openai_adam8bit = eight_bit(openai_adam)
