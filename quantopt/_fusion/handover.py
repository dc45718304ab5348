"""Makes ``param + update`` give the parameter that a kernel has already stepped.

Trainers call ``optax.apply_updates`` themselves, so that addition is the only place to hand it
over. The update stays a true traced array, which can be logged, scaled or returned from ``jit``.
Only its class changes, to a subclass with another ``+``. If nothing else reads it, JAX's dead-code
pass says so, and it is never computed. JAX promises none of this, so it is tried before it is used.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax.interpreters import partial_eval

from quantopt._fusion import facts, primitive


class _Sum(NamedTuple):
    """``old`` plus this update is ``new``: exactly if it ``lands``, or else after a cast."""

    old: jax.Array
    new: jax.Array
    lands: bool


class _Cast(NamedTuple):
    """This sum, cast to its parameter's dtype, is ``new``."""

    new: jax.Array


def attach(update: jax.Array, old: jax.Array, new: jax.Array, lands: bool) -> None:
    """Declares that ``optax.apply_updates(old, update)`` is ``new``.

    Args:
        update: A traced update.
        old: Its parameter.
        new: The stepped parameter.
        lands: The sum needs no rounding, even if the update is wider than the parameter.
    """
    _mark(update, _Sum(old, new, lands))


def _mark(value: Any, fact: _Sum | _Cast) -> None:
    """Does nothing to a tracer whose class cannot change, since its plain sum is right too."""
    if isinstance(value, jax.core.Tracer):
        with contextlib.suppress(TypeError, AttributeError):
            value.__class__ = _with_handover(cast(Any, type(value)))
            facts.add(value, fact)


def _add(plain: Callable[[Any, Any], jax.Array], this: Any, other: Any) -> jax.Array:
    for update, param in (this, other), (other, this):
        if (known := facts.get(update, _Sum)) and known.old is param:
            if update.dtype == param.dtype:
                return known.new
            total = known.new.astype(update.dtype) if known.lands else plain(this, other)
            _mark(total, _Cast(known.new))
            return total
    return plain(this, other)


@functools.cache
def _with_handover(tracer: Any) -> type:
    if hasattr(tracer, "_hands_over"):
        return tracer

    def astype(total: Any, dtype: Any, *args: Any, **options: Any) -> jax.Array:
        known = facts.get(total, _Cast)
        handed = known.new if known and known.new.dtype == dtype else total
        return tracer.astype(handed, dtype, *args, **options)

    # Python asks the right operand first when its class is a subclass of the left one's.
    members: dict[str, Callable[..., jax.Array]] = {
        "__add__": lambda this, other: _add(tracer.__add__, this, other),
        "__radd__": lambda this, other: _add(tracer.__radd__, this, other),
        "astype": astype,
    }
    return type(tracer)(tracer.__name__, (tracer,), {"__slots__": (), "_hands_over": 1, **members})


@dataclasses.dataclass(frozen=True)
class _Trial(primitive.Operation[Any, jax.Array]):
    """Has the two results of a step."""

    writes_update: bool = True

    def __call__(self, param: jax.Array) -> Any:
        return -param if self.writes_update else None, 0 * param

    def narrowed(self, used: Any) -> primitive.Operation:
        return _Trial(bool(used[0]))


def _try_it() -> None:
    """Raises unless a handed-over update drops out of a jaxpr, and still works as an array."""

    def step(param: jax.Array) -> Any:
        update, new = primitive.bind(_Trial(), param)
        _mark(update, _Sum(param, new, True))
        return optax.apply_updates(param, update), jax.jit(jnp.negative)(2 * update), update

    traced: Any = jax.make_jaxpr(step)(jax.ShapeDtypeStruct((2,), jnp.float32))
    partial_eval.dce_rules[primitive.quantopt_p] = primitive.drop_unused_results
    left = partial_eval.dce_jaxpr(getattr(traced, "jaxpr", traced), [True, False, False])[0]
    if list(map(primitive.operation_of, left.eqns)) != [_Trial(writes_update=False)]:
        raise RuntimeError("the update is still computed")


@functools.cache
def works() -> bool:
    """Whether this JAX allows the handover. If it does not, the first call warns."""
    try:
        _try_it()
    except Exception as error:  # Whatever has changed in JAX, training must go on.
        getattr(partial_eval, "dce_rules", {}).pop(primitive.quantopt_p, None)
        warnings.warn(
            f"quantopt cannot step in place through optax.apply_updates on JAX {jax.__version__} "
            f"({error!r}). Training goes on through plain updates, which take more time and "
            "memory. Upgrade quantopt, or step with quantopt.apply_gradients.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
