"""What the other libraries' optimizers share.

Each library's file has a table, ``BUILDERS``, of functions whose signatures give their options.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optax

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import FLOAT, Codec, Storage
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.adam_scalars import AdamOptions
from quantopt.optimizers.naming import Builder
from quantopt.optimizers.sgd import sgd
from quantopt.optimizers.stages import RoundingName

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
Betas = tuple[float, float]
Rate: TypeAlias = optax.ScalarOrSchedule


def offer(build: Builder, *sources: Callable[..., Any], hide: Iterable[str] = ()) -> Builder:
    """Gives ``build`` the named options of ``sources``, but for those to hide."""
    found = {
        name: option.replace(kind=option.KEYWORD_ONLY)
        for source in sources
        for name, option in inspect.signature(source).parameters.items()
        if option.kind in (option.POSITIONAL_OR_KEYWORD, option.KEYWORD_ONLY) and name not in hide
    }
    offered = functools.partial(build)
    offered.__signature__ = inspect.Signature(list(found.values()))  # type: ignore[attr-defined]
    return offered


def our_options(
    codec: Codec = FLOAT,
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
    rounding: RoundingName = "stochastic",
) -> dict[str, Any]:
    """The options that quantopt adds to every optimizer."""
    options = {"codec": codec, "backend": backend, "paged": paged, "shardings": shardings}
    return options | {"rounding": rounding}


def rounding_of(ours: dict[str, Any]) -> RoundingName:
    """Returns the rounding that :func:`our_options` ask for."""
    return our_options(**ours)["rounding"]


def storage_and_backend(ours: dict[str, Any]) -> tuple[Storage, BackendName]:
    """Returns what :func:`our_options` ask for."""
    ours = our_options(**ours)
    storage = Storage(ours["codec"], paged=ours["paged"], shardings=ours["shardings"])
    return storage, ours["backend"]


def adam_direction(options: AdamOptions, ours: dict[str, Any]) -> FusedOptimizer:
    """Returns a variant of Adam, stored and stepped as :func:`our_options` say."""
    return options.direction(*storage_and_backend(ours))


def torch_sgd(
    lr: Rate,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    **ours: Any,
) -> Optimizer:
    """PyTorch's SGD, where a momentum of zero keeps no trace."""
    kept = None if checks.is_zero(momentum) else momentum
    return sgd(lr, kept, nesterov, dampening=dampening, weight_decay=weight_decay, **ours)


def agree(claims: dict[str, Any]) -> Any:
    """Returns the one value that several ways of setting it give, or ``None`` if none does."""
    made = {source: value for source, value in claims.items() if value is not None}
    if len(set(made.values())) > 1:
        raise ValueError(f"{' and '.join(made)} contradict each other. Keep one of them.")
    return next(iter(made.values()), None)
