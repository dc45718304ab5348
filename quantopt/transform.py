"""The scalars that make an optimizer of a rule, and the building blocks with no learning rate."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt import checks
from quantopt.combine import chain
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
    if np.ndim(value):
        raise ValueError(f"A schedule must return a scalar, got shape {np.shape(value)}.")
    return jnp.asarray(value, jnp.float32)


def pace(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule | None = None,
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
    if weight_decay is None:
        if mask is not None or decay_mode != "decoupled":
            option = "a mask" if mask is not None else f"decay_mode={decay_mode!r}"
            raise ValueError(f"Got {option}, but weight_decay is None. Set it, or drop {option}.")
        weight_decay = 0.0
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


def lion_driver(b1: Any, b2: Any, storage: Storage, backend: str, sign: bool = True) -> Driver:
    """Returns Lion's direction."""
    checks.fractions(b1=b1, b2=b2)
    scalars = rules.Lion.Scalars(b1, 1 - b1, b2, 1 - b2)
    return Driver(rules.Lion(sign), lambda count: scalars, storage, backend)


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
    """Everything that tells Adam's variants apart. ``c1`` and ``c2`` are ``1 - beta**t``.

    Attributes:
        eps_root_mode: ``eps_root`` is added to ``v / c2`` (``"corrected"``), to ``v`` for this
            step only (``"raw"``), or to ``v`` in the state (``"stored"``, with ``belief``).
        bias_correction_mu: Divide the first moment by ``c1``.
        bias_correction_nu: Divide the second moment by ``c2``.
        fold_eps: Add ``eps`` to the root before that is corrected.
        belief: The second moment is of the gradient's distance from the first.
        amsgrad: Divide by the running maximum of the second moment.
        corrected_max: Take that maximum after correction.
        rectify: Scale by RAdam's factor once its variance estimate reaches ``threshold``.
        degenerate_to_sgd: Until then follow the first moment, in place of standing still.
        precise: Compute ``c1`` and ``c2`` to float32's precision, as libraries that use Python
            floats do. Otherwise they have Optax's cancellation error, which RAdam magnifies.
    """

    b1: Any
    b2: Any
    eps: Any
    eps_root: Any = 0.0
    nesterov: bool = False
    eps_root_mode: str = "corrected"
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    fold_eps: bool = False
    belief: bool = False
    amsgrad: bool = False
    corrected_max: bool = False
    rectify: bool = False
    threshold: Any = 5.0
    degenerate_to_sgd: bool = True
    precise: bool = False

    def __post_init__(self) -> None:
        checks.fractions(b1=self.b1, b2=self.b2)
        checks.non_negative(eps=self.eps, eps_root=self.eps_root)
        fields = dataclasses.fields(self)
        checks.flags(**{f.name: getattr(self, f.name) for f in fields if f.type == "bool"})
        threshold = checks.known("threshold", self.threshold)
        if threshold is not None and not threshold >= 4:
            raise ValueError(f"threshold must be 4 or more, or the step is NaN, got {threshold}.")
        if not self.degenerate_to_sgd and not self.rectify:
            raise ValueError("degenerate_to_sgd=False needs rectify=True. Drop it, or set both.")
        if self.fold_eps and not self.bias_correction_nu:
            raise ValueError("fold_eps=True needs bias correction, which is off. Drop one of them.")

    def _correction(self, beta: Any, t: jax.Array, wanted: bool) -> Any:
        if not wanted:
            return 1.0
        if self.precise:
            return -jnp.expm1(t * jnp.log1p(jnp.asarray(beta - 1, jnp.float32)))
        return 1 - beta**t

    def _rectification(self, b2: Any, t: jax.Array, c2: Any) -> tuple[jax.Array, jax.Array]:
        """Returns RAdam's factor, and whether it applies yet."""
        limit = 2 / (1 - b2) - 1
        rho = limit - 2 * t * b2**t / c2
        if self.precise:
            rho = _precise_rho(b2, t, rho)
        ready = rho >= value_at(self.threshold, t)
        rho, limit = jnp.where(ready, rho, 5.0), jnp.where(ready, limit, 5.0)
        return jnp.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)), ready

    def scalars(self, count: jax.Array) -> rules.Adam.Scalars:
        """Returns the rule's scalars for the step after ``count`` steps."""
        b1, b2, eps, eps_root = (
            value_at(x, count) for x in (self.b1, self.b2, self.eps, self.eps_root)
        )
        t = count.astype(jnp.float32) + 1
        c1 = self._correction(b1, t, self.bias_correction_mu)
        c2 = self._correction(b2, t, self.bias_correction_nu)
        s = rules.Adam.Scalars(
            b1=b1,
            gain1=1 - b1,
            b2=b2,
            gain2=1 - b2,
            m_weight=1 / c1,
            g_weight=0.0,
            v_weight=1.0 if self.corrected_max else 1 / c2,
            eps_root={"corrected": eps_root, "raw": eps_root / c2, "stored": 0.0}[
                self.eps_root_mode
            ],
            eps=eps / jnp.sqrt(c2) if self.fold_eps else eps,
            v_floor=eps_root if self.eps_root_mode == "stored" else 0.0,
            max_weight=1 / c2 if self.corrected_max else 1.0,
        )
        if self.nesterov:
            ahead = self._correction(b1, t + 1, self.bias_correction_mu)
            s = s._replace(m_weight=b1 / ahead, g_weight=(1 - b1) / c1)
        if not self.rectify:
            return s
        factor, ready = self._rectification(b2, t, c2)
        factor = jnp.where(ready, factor, float(self.degenerate_to_sgd))
        return s._replace(
            m_weight=factor * s.m_weight,
            g_weight=factor * s.g_weight,
            v_weight=jnp.where(ready, s.v_weight, 0.0),
            eps_root=jnp.where(ready, s.eps_root, 0.0),
            eps=jnp.where(ready, s.eps, 1.0),
        )

    def driver(self, storage: Storage, backend: str) -> Driver:
        """Returns this variant's direction."""
        rule = rules.Adam(bool(self.belief), bool(self.amsgrad))
        return Driver(rule, self.scalars, storage, backend)


def _precise_rho(b2: Any, t: jax.Array, rho: jax.Array) -> jax.Array:
    """Replaces RAdam's ``rho`` by a series where it is a small difference of two large terms.

    With ``h = -log(b2)`` it equals ``t + (f(h) - f(t * h)) * 2 / h``, where
    ``f(x) = x / expm1(x) - 1 + x / 2``.
    """
    h = -jnp.log1p(jnp.asarray(jnp.maximum(b2 - 1, -0.5), jnp.float32))

    def f_over_x(x: jax.Array) -> jax.Array:
        return x / 12 - x**3 / 720 + x**5 / 30240

    return jnp.where(t * h < 0.5, t + 2 * (f_over_x(h) - t * f_over_x(t * h)), rho)


def finish(direction: Driver, paced: Pace) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer: a chain of one, so that ``state[0]`` holds the moments as in Optax."""
    return chain(dataclasses.replace(direction, pace=paced).transformation())


@optimizer
def scale_by_lion(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    mode: str = "hard",
    smooth_beta: ArrayLike = 1.0,
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Lion's direction, for your own chain. See :func:`lion`.

    Args:
        b1: Share of the momentum in the direction whose sign is taken.
        b2: Share of the momentum carried to the next step.
        mu_dtype: Type of float momentum. It raises with codes.
        mode: ``"hard"`` takes the sign of the blend of momentum and gradient, ``"smooth"`` takes
            ``tanh(smooth_beta * blend)``, and ``"refined"`` clips it to [-1, 1].
        smooth_beta: The slope of ``"smooth"``.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
        paged: Keep the state in host memory, as for :func:`lion`.
    """
    modes = ["hard", "smooth", "refined"]
    if mode not in modes:
        raise ValueError(f"mode must be one of {modes}, got {mode!r}.")
    if checks.known("smooth_beta", smooth_beta) not in (None, 1) and mode != "smooth":
        raise ValueError(f"smooth_beta={smooth_beta} needs mode='smooth', got mode={mode!r}.")
    driver = lion_driver(b1, b2, Storage(codec, mu_dtype, paged=paged), backend, mode == "hard")
    if mode == "hard":
        return driver.transformation()

    def squash(x: jax.Array) -> jax.Array:
        if mode == "smooth":
            return jnp.tanh(jnp.asarray(smooth_beta, x.dtype) * x)
        return jnp.clip(x, -1, 1)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        blends, state = driver.update(updates, state, params, **extra)
        return jax.tree.map(squash, blends), state

    return optax.GradientTransformationExtraArgs(driver.init, update)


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
    paged: bool = False,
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
        paged: Keep the state in host memory, as for :func:`lion`.
    """
    options = AdamOptions(b1, b2, eps, eps_root, nesterov)
    return options.driver(Storage(codec, mu_dtype, paged=paged), backend).transformation()


@optimizer
def trace(
    decay: ArrayLike,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    dampening: ArrayLike = 0.0,
    codec: Codec = "float32",
    backend: str = "auto",
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Momentum's direction, for your own chain. See :func:`sgd`.

    Args:
        decay: Share of the trace carried to the next step.
        nesterov: Look one step ahead.
        accumulator_dtype: Type of a float trace. It raises with codes.
        dampening: Share of each gradient after the first that is left out of the trace.
        codec: Storage, as for :func:`lion`.
        backend: Kernel, as for :func:`lion`.
        paged: Keep the state in host memory, as for :func:`lion`.
    """
    checks.fractions(decay=decay)
    storage = Storage(codec, accumulator_dtype, "accumulator_dtype", paged)
    return momentum_driver(decay, nesterov, dampening, storage, backend).transformation()
