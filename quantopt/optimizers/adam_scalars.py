"""The scalars that make each of Adam's variants of one rule."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import Storage
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.scaling import bias_correction, value_at
from quantopt.state import Variant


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

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike = 0.0
    nesterov: bool = False
    eps_root_mode: Literal["corrected", "raw", "stored"] = "corrected"
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    fold_eps: bool = False
    belief: bool = False
    amsgrad: bool = False
    corrected_max: bool = False
    rectify: bool = False
    threshold: ArrayLike = 5.0
    degenerate_to_sgd: bool = True
    precise: bool = False

    def __post_init__(self) -> None:
        checks.fractions(b1=self.b1, b2=self.b2)
        checks.non_negative(eps=self.eps, eps_root=self.eps_root)
        flags = (f.name for f in dataclasses.fields(self) if isinstance(f.default, bool))
        checks.flags(**{name: getattr(self, name) for name in flags})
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
        return bias_correction(beta, t)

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

    def direction(self, storage: Storage, backend: BackendName) -> FusedOptimizer:
        """Returns this variant's direction."""
        rule = rules.Adam(
            bool(self.belief), bool(self.amsgrad), not (self.nesterov or self.rectify)
        )
        optax_state = optax.ScaleByBeliefState if self.belief else optax.ScaleByAdamState
        if self.amsgrad:  # Optax's maximum is of corrected moments.
            optax_state = optax.ScaleByAmsgradState if self.corrected_max else None
        variant = Variant(Variant.ADAM + rule.belief + 2 * (rule.amsgrad and self.corrected_max))
        return FusedOptimizer(
            rule, self.scalars, storage, backend, optax_state=optax_state, variant=variant
        )


def _precise_rho(b2: Any, t: jax.Array, rho: jax.Array) -> jax.Array:
    """Replaces RAdam's ``rho`` by a series where it is a small difference of two large terms.

    With ``h = -log(b2)`` it equals ``t + (f(h) - f(t * h)) * 2 / h``, where
    ``f(x) = x / expm1(x) - 1 + x / 2``.
    """
    h = -jnp.log1p(jnp.asarray(jnp.maximum(b2 - 1, -0.5), jnp.float32))

    def f_over_x(x: jax.Array) -> jax.Array:
        return x / 12 - x**3 / 720 + x**5 / 30240

    return jnp.where(t * h < 0.5, t + 2 * (f_over_x(h) - t * f_over_x(t * h)), rho)
