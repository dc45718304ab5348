"""Makes ``param + update`` give the parameter that a kernel has already stepped.

Trainers call ``optax.apply_updates`` themselves, so that addition is the only place to hand it
over. The update stays a true traced array, which can be logged, scaled or returned from ``jit``.
Only its class changes, to a subclass with another ``+``. If nothing else reads it, JAX's dead-code
pass says so, and it is never computed. JAX promises none of this, so it is tried before it is used.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax.interpreters import partial_eval

from quantopt._fusion import facts, primitive
from quantopt._fusion.selective import Selective
from quantopt.ops.operands import Stepped
from quantopt.ops.trials import trial


class Sum(NamedTuple):
    """``old`` plus this update is ``new``: exactly if it ``lands``, or else after a cast."""

    old: jax.Array
    new: jax.Array
    lands: bool


class _Cast(NamedTuple):
    """This sum, cast to its parameter's dtype, is ``new``."""

    new: jax.Array


class OnSum(NamedTuple):
    """``add(param, other)`` gives this parameter's rounded sum, or ``None`` for the plain one."""

    add: Callable[[jax.Array, Any], jax.Array | None]


def mark(value: Any, fact: Sum | _Cast | OnSum) -> None:
    """Does nothing to a tracer whose class cannot change, since its plain sum is right too."""
    if isinstance(value, jax.core.Tracer):
        with contextlib.suppress(TypeError, AttributeError):
            value.__class__ = _with_handover(cast(Any, type(value)))
            facts.add(value, fact)


def _add(plain: Callable[[Any, Any], jax.Array], this: Any, other: Any) -> jax.Array:
    for update, param in (this, other), (other, this):
        if (known := facts.get(update, Sum)) and known.old is param:
            new, lands = known.new, known.lands
        elif (hook := facts.get(param, OnSum)) and (rounded := hook.add(param, update)) is not None:
            new, lands = rounded, True
        else:
            continue
        if (dtype := jnp.result_type(param, update)) == param.dtype:
            return new
        total = new.astype(dtype) if lands else plain(this, other)
        mark(total, _Cast(new))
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


class Trial(Selective[jax.Array]):
    """Has the two results of a step."""

    def __call__(self, param: jax.Array) -> Stepped:
        return Stepped(update=-param if "update" in self.wanted else None, param=0 * param)


TRIAL = Trial(wanted=frozenset({"update", "param"}))


@trial(
    "step in place through optax.apply_updates",
    "Training goes on through plain updates, which take more time and memory. Upgrade quantopt, "
    "or step with quantopt.apply_gradients, as 16-bit weights need if the optimizer is not last.",
)
def works() -> None:
    """Raises unless a handed-over update drops out of a jaxpr, and still works as an array."""

    def step(param: jax.Array) -> Any:
        _, _, update, new, *_ = primitive.bind(TRIAL, param)
        mark(update, Sum(param, new, True))
        return optax.apply_updates(param, update), jax.jit(jnp.negative)(2 * update), update

    traced: Any = jax.make_jaxpr(step)(jax.ShapeDtypeStruct((2,), jnp.float32))
    with contextlib.ExitStack() as on_failure:
        partial_eval.dce_rules[primitive.quantopt_p] = primitive.drop_unused_results
        on_failure.callback(partial_eval.dce_rules.pop, primitive.quantopt_p)
        left = partial_eval.dce_jaxpr(getattr(traced, "jaxpr", traced), [True, False, False])[0]
        if list(map(primitive.operation_of, left.eqns)) != [Trial(wanted=frozenset({"param"}))]:
            raise RuntimeError("the update is still computed")
        on_failure.pop_all()
