"""The optimizers, under Optax's names, with its arguments and defaults."""

from __future__ import annotations

import dataclasses
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt import checks
from quantopt.combine import chain
from quantopt.driver import Driver, Pace
from quantopt.ops import rules
from quantopt.signatures import optimizer
from quantopt.storage import FLOAT, Codec, Storage
from quantopt.transform import AdamOptions, lion_driver, momentum_driver, pace


def _finish(direction: Driver, paced: Pace) -> optax.GradientTransformationExtraArgs:
    """A chain of one, so that ``state[0]`` holds the moments as it does in Optax."""
    return chain(dataclasses.replace(direction, pace=paced).transformation())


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
        codec: Storage: ``"float32"``, ``"8bit"``, a :class:`Blockwise`, or a function of
            ``(path, param)`` that returns one of them. Small leaves stay in float32.
        backend: ``"auto"`` for the best on the platform, or one that :func:`backend_info` names.

    References:
        Chen et al., 2023, https://arxiv.org/abs/2302.06675.
    """
    direction = lion_driver(b1, b2, Storage(codec, mu_dtype), backend)
    return _finish(direction, pace(learning_rate, weight_decay, mask))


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
) -> optax.GradientTransformationExtraArgs:
    """Lion with one byte of momentum for each weight. The arguments are those of :func:`lion`.

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.lion8bit(0.25, weight_decay=0.0)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> optax.apply_updates(params, updates)[:2].tolist()
        [0.75, 0.75]
    """
    return lion(learning_rate, b1, b2, mu_dtype, weight_decay, mask, codec=codec, backend=backend)


@optimizer
def sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    codec: Codec = "float32",
    backend: str = "auto",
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
    """
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype")
    paced = pace(learning_rate, weight_decay, mask, "coupled")
    if momentum is not None:
        checks.fractions(momentum=momentum)
        return _finish(momentum_driver(momentum, nesterov, dampening, storage, backend), paced)
    for name, value, is_set in [
        ("nesterov", nesterov, nesterov),
        ("dampening", dampening, checks.known("dampening", dampening)),
        ("accumulator_dtype", accumulator_dtype, accumulator_dtype is not None),
        ("codec", codec, codec != FLOAT),
    ]:
        if is_set:
            raise ValueError(
                f"{name}={value!r} needs a trace, but momentum is None. Set momentum, such as 0.9, "
                f"or use quantopt.sgd without {name}."
            )
    return _finish(Driver(rules.Descent(), lambda count: (), storage, backend), paced)


@optimizer
def sgd8bit(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    codec: Codec = "8bit",
    backend: str = "auto",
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
    codec: Codec = "float32",
    backend: str = "auto",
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
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.

    References:
        Kingma and Ba, 2014, https://arxiv.org/abs/1412.6980.
    """
    options = AdamOptions(b1, b2, eps, eps_root, nesterov)
    return _finish(options.driver(Storage(codec, mu_dtype), backend), pace(learning_rate))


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
    codec: Codec = "8bit",
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Adam with two bytes of state for each weight. The arguments are those of :func:`adam`."""
    return adam(
        learning_rate,
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        nesterov=nesterov,
        codec=codec,
        backend=backend,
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
    codec: Codec = "float32",
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay. Arguments not listed here are those of :func:`adam`.

    Args:
        weight_decay: Decay, scaled by the learning rate. A number or a schedule.
        mask: Boolean pytree, or a function of the parameters giving one, of the leaves to decay.

    References:
        Loshchilov and Hutter, 2017, https://arxiv.org/abs/1711.05101.
    """
    direction = AdamOptions(b1, b2, eps, eps_root, nesterov).driver(
        Storage(codec, mu_dtype), backend
    )
    return _finish(direction, pace(learning_rate, weight_decay, mask))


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
    codec: Codec = "8bit",
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """AdamW with two bytes of state for each weight. The arguments are those of :func:`adamw`."""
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
        codec=codec,
        backend=backend,
    )
