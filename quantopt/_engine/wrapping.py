"""What all of quantopt's transformations do alike as parts of a chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import optax

from quantopt._engine import placement
from quantopt._fusion import facts, origins
from quantopt._fusion.primitive import bind
from quantopt._fusion.rounding import AfterMaster, Rounded, Rounder, Rounding
from quantopt._trees import Flat

Update = Callable[..., tuple[optax.Updates, optax.OptState]]
"""Optax's ``update(updates, state, params=None, **extra)``."""


class LossScaleError(ValueError):
    """A ``loss_scale`` has reached a transformation that cannot take it off safely."""


def transformation(name: str, init: Any, update: Update) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation that is called ``name``. It sees exact, unscaled updates."""
    return named(name, init, before_rounding(name, update))


def named(name: str, init: Any, update: Update) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation whose work is labelled ``name``, and which refuses a loss scale."""

    def checked(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if extra.pop("loss_scale", None) is not None:
            raise LossScaleError(
                f"loss_scale reached quantopt's {name}, which cannot tell whether the rest of its "
                "chain takes the scale off too. Wrap the whole chain in quantopt.in_place, or "
                "divide the gradients by the scale first and leave loss_scale out."
            )
        with origins.scope(name):
            return update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(placement.committing(init), checked)


def before_rounding(name: str, update: Update) -> Update:
    """Makes ``update`` undo an earlier rounding, and round its own results instead."""

    def on_exact(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        if not any(facts.get(leaf, Rounded) for leaf in jax.tree.leaves(updates)):
            return update(updates, state, params, **extra)
        flat, weights, undone = Flat.of(updates), Flat.of(params).by_path(), {}
        for i, (path, leaf) in enumerate(flat.by_path().items()):
            if not (rounded := facts.get(leaf, Rounded)) or weights.get(path) is None:
                continue
            if rounded.rounding is Rounding.MASTER_WEIGHTS:
                flat.leaves[i] = bind(AfterMaster(f"quantopt's {name}", path), leaf, weights[path])
            else:
                flat.leaves[i], undone[path] = rounded.exact, rounded
        updates, new_state = update(flat.rebuild(flat.leaves), state, params, **extra)

        flat, rounder = Flat.of(updates), Rounder(state)
        for i, (path, leaf) in enumerate(flat.by_path().items()):
            if leaf is not None and path in undone and not facts.get(leaf, Rounded):
                _, rounding, count = undone[path]
                flat.leaves[i] = rounder.round(path, rounding, leaf, weights[path], count).update
        return flat.rebuild(flat.leaves), new_state

    return on_exact


def with_extra_args(tx: Any) -> Any:
    """Makes ``tx.update`` take extra arguments. That of ``optax.MultiSteps`` does already."""
    return optax.with_extra_args_support(tx) if isinstance(tx, optax.GradientTransformation) else tx


def require_params(name: str, params: Any) -> None:
    """Raises if the transformation that is called ``name`` has been given no parameters."""
    if params is None:
        raise ValueError(
            f"{name} needs the parameters, but params is None. Call update(grads, state, params)."
        )


def match_params(name: str, updates: optax.Updates, params: Any) -> tuple[Flat, list[Any]]:
    """Returns the flattened updates and each one's parameter, for a caller that needs both."""
    require_params(name, params)
    flat, fix = Flat.of(updates), "Pass gradients with the structure of the parameters."
    return flat, flat.match(params, "the gradients", "params", fix).leaves
