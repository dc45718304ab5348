"""The scalars that make an optimizer of a rule, and the building blocks with no learning rate."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt import checks
from quantopt.driver import Driver, Pace
from quantopt.ops import rules
from quantopt.ops.step import Common
from quantopt.signatures import optimizer
from quantopt.storage import Codec, Storage


def value_at(value: optax.ScalarOrSchedule, count: jax.Array) -> Any:
    """Returns a number, or a schedule's value, in a type that mixes with float32."""
    value = value(count) if callable(value) else value
    if isinstance(value, int | float):
        return value
    if jnp.ndim(value):
        raise ValueError(f"A schedule must return a scalar, got shape {jnp.shape(value)}.")
    return jnp.asarray(value, jnp.float32)


def pace(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    decay_mode: str = "decoupled",
) -> Pace:
    """Returns the pace of an optimizer with a rate and weight decay.

    With rate ``a``, decay ``d`` and direction ``D``, the modes are:

    - ``"decoupled"``: ``p -= a * (D + d * p)``.
    - ``"coupled"``: ``d * p`` is added to the gradient.
    - ``"absolute"``: ``p -= a * D + d * p``.
    - ``"after_step"``: ``p = (1 - a * d) * (p - a * D)``.
    """
    checks.rates(learning_rate=learning_rate, weight_decay=weight_decay)
    modes = ["decoupled", "coupled", "absolute", "after_step"]
    if decay_mode not in modes:
        raise ValueError(f"decay_mode must be one of {modes}, got {decay_mode!r}.")

    def scalars(count: jax.Array, decays: bool) -> Common:
        rate = value_at(learning_rate, count)
        decay = value_at(weight_decay, count) if decays else 0.0
        if decay_mode == "coupled":
            return Common(rate=rate, l2=decay)
        shrink = decay if decay_mode == "absolute" else rate * decay
        return Common(
            rate=rate * (1 - shrink) if decay_mode == "after_step" else rate, shrink=shrink
        )

    if checks.is_zero(weight_decay):
        return Pace(scalars)
    return Pace(scalars, "coupled" if decay_mode == "coupled" else "decoupled", mask)


def lion_driver(b1: Any, b2: Any, storage: Storage, backend: str) -> Driver:
    """Returns Lion's direction."""
    checks.fractions(b1=b1, b2=b2)
    scalars = rules.Lion.Scalars(b1, 1 - b1, b2, 1 - b2)
    return Driver(rules.Lion(), lambda count: scalars, storage, backend)


def momentum_driver(
    decay: Any, nesterov: bool, dampening: Any, storage: Storage, backend: str
) -> Driver:
    """Returns momentum's direction. As in PyTorch, the first gradient is not dampened."""
    checks.fractions(dampening=dampening)
    checks.flags(nesterov=nesterov)
    if nesterov and checks.known("dampening", dampening):
        raise ValueError(f"nesterov=True needs dampening=0, got {dampening}. Drop one of them.")

    def scalars(count: jax.Array) -> rules.Momentum.Scalars:
        return rules.Momentum.Scalars(
            decay, jnp.where(count == 0, 1.0, 1.0 - value_at(dampening, count))
        )

    return Driver(rules.Momentum(bool(nesterov)), scalars, storage, backend)


@dataclasses.dataclass(frozen=True)
class AdamOptions:
    """Everything that tells Adam's variants apart.

    Attributes:
        bias_correction_mu: Divide the first moment by ``1 - b1**t``.
        bias_correction_nu: Divide the second moment by ``1 - b2**t``.
    """

    b1: Any
    b2: Any
    eps: Any
    eps_root: Any = 0.0
    nesterov: bool = False
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True

    def __post_init__(self) -> None:
        checks.fractions(b1=self.b1, b2=self.b2)
        checks.non_negative(eps=self.eps, eps_root=self.eps_root)
        checks.flags(nesterov=self.nesterov)

    def scalars(self, count: jax.Array) -> rules.Adam.Scalars:
        """Returns the rule's scalars for the step after ``count`` steps."""
        b1, b2 = value_at(self.b1, count), value_at(self.b2, count)
        t = count.astype(jnp.float32) + 1

        def correction(beta: Any, t: jax.Array, wanted: bool) -> Any:
            return 1 - beta**t if wanted else 1.0

        c1 = correction(b1, t, self.bias_correction_mu)
        c2 = correction(b2, t, self.bias_correction_nu)
        m_weight, g_weight = 1 / c1, 0.0
        if self.nesterov:
            m_weight = b1 / correction(b1, t + 1, self.bias_correction_mu)
            g_weight = (1 - b1) / c1
        return rules.Adam.Scalars(
            b1, 1 - b1, b2, 1 - b2, m_weight, g_weight, 1 / c2, self.eps_root, self.eps, 0.0, 1.0
        )

    def driver(self, storage: Storage, backend: str) -> Driver:
        """Returns this variant's direction."""
        return Driver(rules.Adam(), self.scalars, storage, backend)


@optimizer
def scale_by_lion(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    codec: Codec = "float32",
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Lion's direction, for your own chain. See :func:`lion`.

    Args:
        b1: Share of the momentum in the direction whose sign is taken.
        b2: Share of the momentum carried to the next step.
        mu_dtype: Type of float momentum. It raises with codes.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
    """
    return lion_driver(b1, b2, Storage(codec, mu_dtype), backend).transformation()


@optimizer
def scale_by_adam(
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
    """Adam's direction, for your own chain. See :func:`adam`.

    Args:
        b1: Share of the first moment carried to the next step.
        b2: Share of the second moment carried to the next step.
        eps: Added to the root of the second moment.
        eps_root: Added to the second moment under the root.
        mu_dtype: Type of a float first moment. It raises with codes.
        nesterov: Look one step ahead with the first moment.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
    """
    options = AdamOptions(b1, b2, eps, eps_root, nesterov)
    return options.driver(Storage(codec, mu_dtype), backend).transformation()


@optimizer
def trace(
    decay: ArrayLike,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    codec: Codec = "float32",
    backend: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Momentum's direction, for your own chain. See :func:`sgd`.

    Args:
        decay: Share of the trace carried to the next step.
        nesterov: Look one step ahead.
        accumulator_dtype: Type of a float trace. It raises with codes.
        dampening: Share of each gradient after the first that is left out of the trace.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
    """
    checks.fractions(decay=decay)
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype")
    return momentum_driver(decay, nesterov, dampening, storage, backend).transformation()
