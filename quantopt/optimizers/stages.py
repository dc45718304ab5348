"""Parts for the optimizers that take several passes over a leaf."""

from __future__ import annotations

from typing import Any

import optax
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.scalars import Scaling
from quantopt._engine.storage import FLOAT, Storage
from quantopt._trees import Flat
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.training.chain import chain


def in_stages(
    first: optax.GradientTransformation, *later: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Returns a chain in which only ``first`` takes off the ``loss_scale``."""

    def without_extras(tx: optax.GradientTransformation) -> optax.GradientTransformation:
        return optax.GradientTransformation(tx.init, tx.update)

    return chain(first, *map(without_extras, later))


def plain_step(
    scaling: Scaling, storage: Storage, backend: BackendName
) -> optax.GradientTransformationExtraArgs:
    """Returns a stage with no moments. As the last one, it can step the parameters in place."""
    floats = Storage(FLOAT, shardings=storage.shardings)
    return FusedOptimizer(rules.Descent(), lambda _: (), floats, backend, scaling).transformation()


def momentum_of_updates(
    momentum: ArrayLike, nesterov: bool, storage: Storage, backend: BackendName
) -> optax.GradientTransformationExtraArgs:
    """Returns momentum that comes after the learning rate."""
    checks.decays(momentum=momentum)
    checks.flags(nesterov=nesterov)
    rule, scalars = rules.UpdateMomentum(bool(nesterov)), rules.Momentum.Scalars(momentum, 1.0)
    summed = FusedOptimizer(rule, lambda _: scalars, storage, backend, optax_state=optax.TraceState)
    return summed.transformation()


def match_params(name: str, updates: optax.Updates, params: Any) -> tuple[Flat, list[Any]]:
    """Returns the flattened updates and each one's parameter, for a stage that needs both."""
    if params is None:
        raise ValueError(
            f"{name} needs the parameters, but params is None. Call update(grads, state, params)."
        )
    flat, fix = Flat.of(updates), "Pass gradients with the structure of the parameters."
    return flat, flat.match(params, "the gradients", "params", fix).leaves
