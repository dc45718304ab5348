"""Puts an optimizer together from its stages. Most have one, and take one pass over a leaf."""

from __future__ import annotations

import dataclasses
import typing
from typing import Any, Literal, TypeAlias

import optax
from jax.typing import ArrayLike

from quantopt._engine import checks, wrapping
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.scalars import RateAndDecay
from quantopt._engine.storage import FLOAT, Storage
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName

RoundingName = Literal["stochastic", "nearest"]
Stage: TypeAlias = FusedOptimizer | optax.GradientTransformation


def _is_stochastic(rounding: RoundingName) -> bool:
    names = list(typing.get_args(RoundingName))
    if not isinstance(rounding, str) or rounding not in names:
        raise ValueError(f"rounding must be one of {names}, got {rounding!r}.")
    return rounding == "stochastic"


def without_rate(
    name: str, direction: FusedOptimizer, rounding: RoundingName
) -> optax.GradientTransformationExtraArgs:
    """Returns a rule's direction by itself, as the transformation that is called ``name``."""
    direction = dataclasses.replace(direction, rounds=_is_stochastic(rounding), lands=False)
    return wrapping.transformation(name, direction.init, direction.update)


def in_stages(*stages: Stage, rounding: RoundingName) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer whose state is a tuple, as in Optax. Its last stage must be fused."""
    assert isinstance(stages[-1], FusedOptimizer)
    stages = *stages[:-1], dataclasses.replace(stages[-1], rounds=_is_stochastic(rounding))
    chained = optax.chain(*(optax.GradientTransformation(s.init, s.update) for s in stages))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, tuple | list) or len(state) != len(stages):
            length = f" of length {len(state)}" if isinstance(state, tuple | list) else ""
            raise ValueError(
                f"The state must be a tuple of length {len(stages)}, as init returns it, got a "
                f"{type(state).__name__}{length}. Pass another optimizer's state through "
                "quantopt.convert_state."
            )
        return chained.update(updates, state, params)

    return wrapping.transformation("optimizer", chained.init, update)


def with_scaling(
    direction: FusedOptimizer, scaling: RateAndDecay, rounding: RoundingName
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer of one stage."""
    return in_stages(dataclasses.replace(direction, scaling=scaling), rounding=rounding)


def plain_step(scaling: RateAndDecay, storage: Storage, backend: BackendName) -> FusedOptimizer:
    """Returns a stage with no moments. As the last one, it can step the parameters in place."""
    floats = Storage(FLOAT, shardings=storage.shardings)
    return FusedOptimizer(rules.Descent(), lambda _: (), floats, backend, scaling)


def momentum_of_updates(
    momentum: ArrayLike, nesterov: bool, storage: Storage, backend: BackendName
) -> FusedOptimizer:
    """Returns momentum that comes after the learning rate."""
    checks.decays(momentum=momentum)
    checks.flags(nesterov=nesterov)
    rule, scalars = rules.UpdateMomentum(bool(nesterov)), rules.Momentum.Scalars(momentum, 1.0)
    return FusedOptimizer(rule, lambda _: scalars, storage, backend, optax_state=optax.TraceState)
