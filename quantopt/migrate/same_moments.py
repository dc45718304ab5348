"""Tells whether moments of the same name mean the same thing in two optimizers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax

from quantopt._engine.moments import is_ours
from quantopt._engine.optax_states import optax_class
from quantopt._engine.optimizer import FusedOptimizer
from quantopt.migrate.parts import RULES
from quantopt.ops import rules
from quantopt.state import UpdateTraceState, Variant, variant_of

_OPTAX_VARIANTS = {
    optax_class("ScaleByAdamState"): Variant.ADAM,
    optax_class("ScaleByBeliefState"): Variant.ADABELIEF,
    optax_class("ScaleByAmsgradState"): Variant.CORRECTED_MAXIMUM,
}
_SAME_NAME = "Continue with the optimizer of the same name."
# Adam's mu**2 cannot pass this many times its nu, for any b1 up to 0.9 and b2 from 0.82 to 0.99999.
_MOST_RATIO = 1e4


def check(old: Any, new: Any, owner: FusedOptimizer | None, old_ends: bool, new_ends: bool) -> None:
    """Raises if ``new`` would misread the moments of ``old``.

    Args:
        old: One part of the state that is being converted.
        new: The part of a fresh state that has the same fields.
        owner: The optimizer that made ``new``, if it is one of ours.
        old_ends: ``old`` comes last in its chain, after other parts.
        new_ends: So does ``new``.
    """
    if not is_ours(old):
        same = type(old) is (owner.optax_state if owner else type(new))
    elif isinstance(old, UpdateTraceState) and isinstance(new, optax.TraceState):
        same = new_ends
    else:
        same = type(old) is RULES[type(new)].state_class
    if not same:
        raise ValueError(
            f"The state's {type(old).__name__} has the fields of tx's {type(new).__name__}, but "
            f"they mean something else there. {_SAME_NAME}"
        )
    _check_variant(_variant(old), new)
    if owner and isinstance(old, optax.TraceState) and old_ends and owner.has_rate:
        raise ValueError(
            "The state's TraceState ends its chain, so it sums finished updates, as in optax.lars. "
            f"tx sums gradients. {_SAME_NAME}"
        )
    if isinstance(new, UpdateTraceState) and isinstance(old, optax.TraceState) and not old_ends:
        raise ValueError(
            "The state's TraceState sums gradients, as in optax.sgd, but tx sums finished updates. "
            f"{_SAME_NAME}"
        )
    if owner and isinstance(old, optax.ScaleByAdamState):
        _check_could_be_adams(old, rules.Adam.Scalars(*owner.scalars(jnp.int32(0))))


def check_pytorch(new: Any, has_maximum: bool) -> None:
    """Raises if ``new`` is of a variant of Adam that would misread a ``state_dict``."""
    if _variant(new).has_belief or has_maximum:
        _check_variant(Variant.ADAM, new)


def _variant(state: Any) -> Variant:
    return variant_of(state) if is_ours(state) else _OPTAX_VARIANTS.get(type(state), Variant.UNSAID)


def _check_variant(found: Variant, new: Any) -> None:
    if Variant.UNSAID not in (found, _variant(new)):
        _variant(new).check(found)


def _check_could_be_adams(state: optax.ScaleByAdamState, own: rules.Adam.Scalars) -> None:
    """ADOPT has Adam's state class, but its ``mu`` is divided by the root of ``nu`` already."""
    b1, b2 = float(own.b1), float(own.b2)  # type: ignore[arg-type]
    if b1 * b1 >= b2:
        return  # Then Adam's own ratio has no bound.
    most = max(_MOST_RATIO, 2 * (1 - b1) ** 2 / ((1 - b2) * (1 - b1 * b1 / b2)))
    for mu, nu in zip(jax.tree.leaves(state.mu), jax.tree.leaves(state.nu), strict=True):
        if not jnp.issubdtype(nu.dtype, jnp.floating):
            continue  # Reading the moments refuses this.
        # A nu near the least of its dtype has lost its small terms.
        floor = jnp.finfo(nu.dtype).tiny / (1 - b2)
        if ((jnp.float32(mu) ** 2 > most * jnp.float32(nu)) & (nu > floor)).any():
            raise ValueError(
                f"The state's mu**2 is over {most:.0f} times its nu, which no mean and mean square "
                "of Adam's can be. optax.contrib.adopt keeps other quantities in Adam's state "
                "class. Continue it with quantopt.quantize_state(optax.contrib.adopt(...))."
            )
