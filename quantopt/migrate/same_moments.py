"""Tells whether moments of the same name mean the same thing in two optimizers."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine.moments import is_ours
from quantopt._engine.optimizer import owner_of
from quantopt.ops.rules import Rule
from quantopt.state import UpdateTraceState

# Adam's mu**2 cannot pass this many times its nu, for any betas up to 0.9 and 0.99999.
_MOST_RATIO = 1e4


def check_family(old: Any, new: Any, rules: Mapping[type, Rule], ends_chain: bool) -> None:
    """Raises if our ``old`` state is of another optimizer than ``new``, which has its fields.

    Args:
        old: One link of the state that is being converted.
        new: The link of a fresh state.
        rules: The rule of each state class, ours and Optax's.
        ends_chain: ``new`` comes last in its chain, after other links.
    """
    after_rate = isinstance(old, UpdateTraceState) and isinstance(new, optax.TraceState)
    if is_ours(old) and not (
        ends_chain if after_rate else type(old) is rules[type(new)].state_class
    ):
        raise ValueError(
            f"The state's {type(old).__name__} has the fields of tx's {type(new).__name__}, but "
            "they mean something else there. Continue with the optimizer of the same name."
        )


def check_same(old: Any, new: Any, ends_chain: bool) -> None:
    """Raises if ``new`` would misread the moments of ``old``.

    A quantopt state does not say which variant of Adam wrote it, so there the user must know.

    Args:
        old: One link of the state that is being converted.
        new: The link of a fresh state that has the same fields.
        ends_chain: ``old`` comes last in its chain, after other links.
    """
    if is_ours(old) or type(old) is type(new):
        return
    owner = owner_of(new) if is_ours(new) else None
    if type(old) is not (owner.optax_state if owner else type(new)):
        raise ValueError(
            f"The state's {type(old).__name__} has the fields that tx keeps, but they mean "
            "something else there. Continue optax.adabelief with quantopt.adabelief, optax.amsgrad "
            "with quantopt.amsgrad, and each other optimizer with the one of its own name."
        )
    if owner and isinstance(old, optax.TraceState) and ends_chain and owner.has_rate:
        raise ValueError(
            "The state's TraceState ends its chain, so it sums finished updates, as in optax.lars. "
            "tx sums gradients. Continue with the optimizer of the same name."
        )
    if isinstance(new, UpdateTraceState) and not ends_chain:
        raise ValueError(
            "The state's TraceState sums gradients, as in optax.sgd, but tx sums finished updates. "
            "Continue with the optimizer of the same name."
        )
    if isinstance(old, optax.ScaleByAdamState) and not _could_be_adams(old):
        warnings.warn(
            "The state's mu and nu do not look like a mean and a mean square. optax.adamax and "
            "optax.contrib.adopt use Adam's state class for other quantities, and cannot be "
            "continued as Adam. If this state is Adam's own, ignore this.",
            stacklevel=2,
        )


def _could_be_adams(state: optax.ScaleByAdamState) -> bool:
    """Adamax's ``nu`` bounds ``mu`` itself. Adam's does only if every gradient is 1 or more."""
    pairs = list(zip(jax.tree.leaves(state.mu), jax.tree.leaves(state.nu), strict=True))
    if all(((jnp.abs(mu) <= nu) & (nu > 0)).all() for mu, nu in pairs):
        return not pairs
    return not any(((mu * mu > _MOST_RATIO * nu) & (nu > 0)).any() for mu, nu in pairs)
