"""The optimizers, under Optax's names, with its arguments and defaults."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt import checks, schedules
from quantopt.driver import Driver
from quantopt.ops import rules
from quantopt.signatures import optimizer
from quantopt.storage import FLOAT, Codec, Storage
from quantopt.transform import AdamOptions, finish, lion_driver, momentum_driver, pace


@optimizer
def lion(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Any = None,
    *,
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Lion: every weight moves by the learning rate, in the direction of a sign.

    .. math::
        u_t &= -\alpha_t [\operatorname{sign}(\beta_1 m_{t-1} + (1-\beta_1) g_t) + \lambda p] \\
        m_t &= \beta_2 m_{t-1} + (1-\beta_2) g_t

    Args:
        learning_rate: Step size, a number or a schedule.
        b1: Share of the momentum in the direction whose sign is taken.
        b2: Share of the momentum carried to the next step.
        mu_dtype: Type of float momentum. It raises with codes.
        weight_decay: Decoupled decay, scaled by the learning rate. A number or a schedule.
        mask: Boolean pytree, or a function of the parameters giving one, of the leaves to decay.
        codec: Storage: ``"float32"``, ``"8bit"``, ``"4bit"``, a :class:`Blockwise`, or a function
            of ``(path, param)`` that returns one of them. Small leaves stay in float32.
        backend: ``"auto"`` for the best on the platform, which :func:`backend_info` names. One of
            ``"cpu"``, ``"pallas"`` and ``"xla"`` runs that kernel or raises.
        paged: Keep the state in pinned host memory, and bring it to the device a leaf at a time.

    References:
        Chen et al., 2023, https://arxiv.org/abs/2302.06675.
    """
    direction = lion_driver(b1, b2, Storage(codec, mu_dtype, paged=paged), backend)
    return finish(direction, pace(learning_rate, weight_decay, mask))


@optimizer
def lion8bit(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-3,
    mask: Any = None,
    *,
    codec: Codec = "8bit",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lion with one byte of momentum for each weight. The arguments are those of :func:`lion`.

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.lion8bit(0.25, weight_decay=0.0)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> optax.apply_updates(params, updates)[:2].tolist()
        [0.75, 0.75]
    """
    return lion(
        learning_rate,
        b1,
        b2,
        mu_dtype,
        weight_decay,
        mask,
        codec=codec,
        backend=backend,
        paged=paged,
    )


@optimizer
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Stochastic gradient descent, with Optax's arguments and PyTorch's further options.

    Args:
        learning_rate: Step size, a number or a schedule.
        momentum: Share of the trace carried to the next step. ``None`` keeps no trace.
        nesterov: Look one step ahead.
        accumulator_dtype: Type of a float trace. It raises with codes.
        dampening: Share of each gradient after the first that is left out of the trace.
        weight_decay: Times the parameter, it is added to the gradient. A number or a schedule.
        mask: Boolean pytree, or a function of the parameters giving one, of the leaves to decay.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
        paged: Keep the state in host memory, as for :func:`lion`.
    """
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype", paged)
    paced = pace(
        learning_rate, weight_decay, mask, "decoupled" if weight_decay is None else "coupled"
    )
    if momentum is not None:
        checks.fractions(momentum=momentum)
        return finish(momentum_driver(momentum, nesterov, dampening, storage, backend), paced)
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
    return finish(Driver(rules.Descent(), lambda count: (), storage, backend), paced)


@optimizer
def sgd8bit(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule | None = None,
    mask: Any = None,
    codec: Codec = "8bit",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Momentum SGD with one byte of trace for each weight.

    The arguments are those of :func:`sgd`. ``momentum`` is required: without it there is no state.
    """
    return sgd(
        learning_rate,
        momentum,
        nesterov,
        accumulator_dtype,
        dampening=dampening,
        weight_decay=weight_decay,
        mask=mask,
        codec=codec,
        backend=backend,
        paged=paged,
    )


@optimizer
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
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    r"""Adam.

    With :math:`\hat m` and :math:`\hat v` the bias-corrected averages of the gradient and its
    square, :math:`u_t = -\alpha_t \hat m_t / (\sqrt{\hat v_t + \epsilon_{root}} + \epsilon)`.

    Args:
        learning_rate: Step size, a number or a schedule.
        b1: Share of the first moment carried to the next step.
        b2: Share of the second moment carried to the next step.
        eps: Added to the root of the second moment.
        eps_root: Added to the second moment under the root.
        mu_dtype: Type of a float first moment. It raises with codes.
        nesterov: Look one step ahead with the first moment.
        amsgrad: Use the second moment's running maximum, taken before bias correction as PyTorch
            does. :func:`amsgrad` takes it after, as Optax does.
        fold_eps: Add ``eps`` before the root is bias-corrected, as OpenAI and labml do.
        bias_correction: Correct both moments for starting at zero.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
        paged: Keep the state in host memory, as for :func:`lion`.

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
        codec=codec,
        backend=backend,
        paged=paged,
    )


@optimizer
def adam8bit(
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
    codec: Codec = "8bit",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with two bytes of state for each weight. See :func:`adam`."""
    return adam(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        amsgrad=amsgrad,
        fold_eps=fold_eps,
        bias_correction=bias_correction,
        codec=codec,
        backend=backend,
        paged=paged,
    )


@optimizer
def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    fold_eps: bool = False,
    bias_correction: bool = True,
    decay_mode: str = "decoupled",
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam with weight decay. Arguments not listed here are those of :func:`adam`.

    Args:
        weight_decay: The decay ``d``, a number or a schedule.
        mask: Boolean pytree, or a function of the parameters giving one, of the leaves to decay.
        decay_mode: With rate ``a`` and Adam's direction ``D``: ``"decoupled"`` subtracts
            ``a * (D + d * p)``; ``"absolute"`` subtracts ``a * D + d * p``; ``"coupled"`` adds
            ``d * p`` to the gradient; ``"after_step"`` multiplies ``p - a * D`` by ``1 - a * d``.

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
    direction = options.driver(Storage(codec, mu_dtype, paged=paged), backend)
    return finish(direction, pace(learning_rate, weight_decay, mask, decay_mode))


@optimizer
def adamw8bit(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    amsgrad: bool = False,
    fold_eps: bool = False,
    bias_correction: bool = True,
    decay_mode: str = "decoupled",
    codec: Codec = "8bit",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with two bytes of state for each weight. See :func:`adamw`."""
    return adamw(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        weight_decay,
        mask,
        nesterov=nesterov,
        amsgrad=amsgrad,
        fold_eps=fold_eps,
        bias_correction=bias_correction,
        decay_mode=decay_mode,
        codec=codec,
        backend=backend,
        paged=paged,
    )


@optimizer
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
    mask: Any = None,
    decay_mode: str = "decoupled",
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam over the running maximum of the bias-corrected second moment, as in Optax.

    Arguments not listed here are those of :func:`adamw`.

    Args:
        bias_correction_mu: Correct the first moment for starting at zero.
        bias_correction_nu: Correct the second moment for starting at zero.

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
    direction = options.driver(Storage(codec, mu_dtype, paged=paged), backend)
    return finish(direction, pace(learning_rate, weight_decay, mask, decay_mode))


@optimizer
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
    mask: Any = None,
    decay_mode: str = "decoupled",
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Rectified Adam, whose early steps shrink with the variance of its second moment.

    Arguments not listed here are those of :func:`adamw`.

    Args:
        threshold: Adaptive steps start when the second moment's effective length reaches this.
        degenerate_to_sgd: Until then follow the first moment. ``False`` stands still, but decays.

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
    direction = options.driver(Storage(codec, paged=paged), backend)
    return finish(direction, pace(learning_rate, weight_decay, mask, decay_mode))


@optimizer
def adabelief(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-16,
    eps_root: ArrayLike = 1e-16,
    weight_decay: optax.ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
    *,
    nesterov: bool = False,
    rectify: bool = False,
    degenerate_to_sgd: bool = True,
    amsgrad: bool = False,
    fold_eps: bool = False,
    decay_mode: str = "decoupled",
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam over the variance of the gradient about its first moment.

    Arguments not listed here are those of :func:`adamw`.

    Args:
        eps_root: Added to the stored second moment at every step, as in Optax.
        weight_decay_mask: Optax's name here for ``mask``.
        rectify: Shrink early steps as :func:`radam` does.
        degenerate_to_sgd: With ``rectify``, as for :func:`radam`.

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
    direction = options.driver(Storage(codec, paged=paged), backend)
    return finish(direction, pace(learning_rate, weight_decay, weight_decay_mask, decay_mode))


@optimizer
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
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The Adam that trained GPT, with its option names.

    Args:
        learning_rate: Multiplies the schedule.
        schedule: ``"warmup_cosine"``, ``"warmup_constant"`` or ``"warmup_linear"``.
        warmup: The share of ``t_total`` spent warming up. 0 means none.
        t_total: Length of training, in steps.
        b1: Share of the first moment carried to the next step.
        b2: Share of the second moment carried to the next step.
        e: Added to the root of the second moment, before bias correction.
        l2: Decay, scaled by the rate and applied after the step.
        vector_l2: Also decay leaves with fewer than two axes.
        max_grad_norm: If positive, each leaf's gradient is clipped to this norm by itself.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
        paged: Keep the state in host memory, as for :func:`lion`.
    """
    names = [name for name in schedules.__all__ if name.startswith("warmup_")]
    if schedule not in names:
        raise ValueError(f"schedule must be one of {names}, got {schedule!r}.")
    checks.non_negative(warmup=warmup, e=e, l2=l2)
    checks.positive(t_total=t_total)
    checks.flags(vector_l2=vector_l2)
    if vector_l2 and checks.is_zero(l2):
        raise ValueError("vector_l2=True has no effect with l2=0. Set l2, or drop vector_l2.")
    rate = getattr(schedules, schedule)(learning_rate, warmup, t_total)
    paced = pace(rate, l2, None if vector_l2 else _matrices, "after_step")
    limit = checks.known("max_grad_norm", max_grad_norm)
    if limit is None or not limit <= 0:
        checks.positive(max_grad_norm=max_grad_norm)
        paced = paced._replace(max_norm=max_grad_norm)
    options = AdamOptions(b1, b2, e, fold_eps=True, precise=True)
    return finish(options.driver(Storage(codec, paged=paged), backend), paced)


def _matrices(params: optax.Params) -> Any:
    return jax.tree.map(lambda p: jax.numpy.ndim(p) >= 2, params)


@optimizer
def openai_adam8bit(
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
    codec: Codec = "8bit",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """OpenAI's Adam with two bytes of state for each weight. See :func:`openai_adam`."""
    return openai_adam(
        learning_rate,
        schedule,
        warmup,
        t_total,
        b1,
        b2,
        e,
        l2,
        vector_l2,
        max_grad_norm,
        codec=codec,
        backend=backend,
        paged=paged,
    )


BY_NAME: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
    build.__name__: build
    for build in (
        lion,
        lion8bit,
        sgd,
        sgd8bit,
        adam,
        adam8bit,
        adamw,
        adamw8bit,
        amsgrad,
        radam,
        adabelief,
        openai_adam,
        openai_adam8bit,
    )
}
