"""RMSprop and Adagrad."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._engine.optax_states import CORRECTED_RMS_STATE, optax_class
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.placement import Shardings
from quantopt._engine.scalars import RateAndDecay
from quantopt._engine.storage import FLOAT, Codec, Storage
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.ops.operands import SharedScalars
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.scaling import bias_correction, rate_and_decay, value_at
from quantopt.optimizers.stages import (
    RoundingName,
    Stage,
    in_stages,
    momentum_of_updates,
    plain_step,
    with_scaling,
)


@dataclasses.dataclass(frozen=True)
class RmsOptions:
    """The arguments of :func:`rmsprop` that shape its direction."""

    decay: ArrayLike
    eps: ArrayLike
    initial_scale: ArrayLike = 0.0
    eps_in_sqrt: bool = False
    centered: bool = False
    momentum: ArrayLike | None = None
    nesterov: bool = False
    bias_correction: bool = False

    def __post_init__(self) -> None:
        checks.shares(decay=self.decay)
        checks.non_negative(eps=self.eps, initial_scale=self.initial_scale)
        flags = ("eps_in_sqrt", "centered", "nesterov", "bias_correction")
        checks.flags(**{name: getattr(self, name) for name in flags})
        if self.nesterov and self.momentum is None:
            raise ValueError("nesterov=True needs momentum, which is None. Set it, such as to 0.9.")

    def _scalars(self, count: jax.Array) -> rules.Rms.Scalars:
        decay, t = value_at(self.decay, count), count.astype(jnp.float32) + 1
        return rules.Rms.Scalars(
            decay=decay,
            gain=1 - decay,
            v_weight=1 / bias_correction(decay, t) if self.bias_correction else 1.0,
            eps_root=self.eps if self.eps_in_sqrt else 0.0,
            eps=0.0 if self.eps_in_sqrt else self.eps,
            initial=self.initial_scale,
        )

    def build(
        self, scaling: RateAndDecay, storage: Storage, backend: BackendName, rounding: RoundingName
    ) -> optax.GradientTransformationExtraArgs:
        """Returns the optimizer."""
        if self.centered:
            stages = self._centered(scaling, storage, backend)
        else:
            optax_state = optax_class(
                CORRECTED_RMS_STATE if self.bias_correction else "ScaleByRmsState"
            )
            fused = FusedOptimizer(
                rules.Rms(), self._scalars, storage, backend, scaling, optax_state
            )
            stages = [fused]
        if self.momentum is not None:
            stages.append(momentum_of_updates(self.momentum, self.nesterov, storage, backend))
        return in_stages(*stages, rounding=rounding)

    def _centered(
        self, scaling: RateAndDecay, storage: Storage, backend: BackendName
    ) -> list[Stage]:
        if storage.codec != FLOAT or storage.paged:
            raise ValueError(
                f"centered=True needs codec='float32' and paged=False, got {storage.codec!r} and "
                f"{storage.paged}. It divides by the root of nu - mu**2, which goes negative when "
                "each is rounded. Drop centered, or keep float32 state on the device."
            )

        def coupled_decay(count: jax.Array, decays: bool) -> SharedScalars:
            return SharedScalars(l2=scaling.scalars(count, decays).l2)

        options = self.decay, self.eps, self.initial_scale, self.eps_in_sqrt, self.bias_correction
        return [
            plain_step(scaling._replace(scalars=coupled_decay), storage, backend),
            optax.scale_by_stddev(*options),
            plain_step(scaling._replace(decay=None), storage, backend),
        ]


@optimizer(
    decay="Share of the mean square carried to the next step.",
    eps="Added to the mean square, or to its root.",
    initial_scale="The mean square before the first step.",
    eps_in_sqrt="Add ``eps`` under the root.",
    centered='Divide by the standard deviation. This needs ``codec="float32"``, and is not fused.',
    momentum="Share of the last update added to the next. ``None`` keeps no trace.",
    bias_correction="Correct the mean square for starting at zero.",
)
def rmsprop(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""RMSprop: each weight's step is its gradient over its root mean square.

    .. math::
        v_t &= \rho v_{t-1} + (1 - \rho) g_t^2 \\
        u_t &= -\alpha_t g_t / \sqrt{v_t + \epsilon}

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25, decay=0.75)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 2)
        0.5
    """
    options = RmsOptions(
        decay, eps, initial_scale, eps_in_sqrt, centered, momentum, nesterov, bias_correction
    )
    storage = Storage(codec, paged=paged, shardings=shardings)
    return options.build(rate_and_decay(learning_rate), storage, backend, rounding)


def adagrad_direction(
    initial: ArrayLike, eps_root: ArrayLike, eps: ArrayLike, storage: Storage, backend: BackendName
) -> FusedOptimizer:
    """Returns Adagrad's direction, with ``eps_root`` under the root and ``eps`` outside it."""
    checks.non_negative(initial_accumulator_value=initial)
    scalars = rules.Rms.Scalars(1.0, 1.0, 1.0, eps_root, eps, initial)
    rule, optax_state = rules.Rms(adagrad=True), optax.ScaleByRssState
    return FusedOptimizer(rule, lambda _: scalars, storage, backend, optax_state=optax_state)


@optimizer(
    initial_accumulator_value="The sum of squares before the first step.",
    eps="Added to the sum under the root.",
)
def adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Adagrad: each weight's step is its gradient over the root of all its squares so far.

    .. math::
        s_t &= s_{t-1} + g_t^2 \\
        u_t &= -\alpha_t g_t / \sqrt{s_t + \epsilon}

    $args

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates)[0]), 2)
        0.75

    References:
        Duchi, Hazan and Singer, 2011, https://jmlr.org/papers/v12/duchi11a.html.
    """
    checks.non_negative(eps=eps)
    storage = Storage(codec, paged=paged, shardings=shardings)
    direction = adagrad_direction(initial_accumulator_value, eps, 0.0, storage, backend)
    return with_scaling(direction, rate_and_decay(learning_rate), rounding)


rmsprop8bit = eight_bit(rmsprop)
adagrad8bit = eight_bit(adagrad)
