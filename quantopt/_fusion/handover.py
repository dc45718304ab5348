"""Makes ``param + update`` give the parameter that a kernel has already stepped.

Trainers call ``optax.apply_updates`` themselves, so we can intervene only at the ``+`` inside it.
We change the class of the update's tracer to a subclass that overrides ``+``. The update can still
be logged, scaled or returned from ``jit``. If nothing reads it, it is never computed.

This relies on JAX's internals, so :func:`works` tests the mechanism before its first use.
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
    """A fact about an update: adding it to the parameter ``old`` gives ``new``.

    ``is_rounded`` is true if ``new`` was rounded stochastically. It matters when the update has a
    wider dtype than the parameter. If it is true, ``+`` returns ``new`` in that dtype. If not,
    ``+`` returns the ordinary sum, and casting that to the parameter's dtype gives ``new``.
    """

    old: jax.Array
    new: jax.Array
    is_rounded: bool


class _Cast(NamedTuple):
    """A fact about a sum: casting it to the parameter's dtype gives ``new``."""

    new: jax.Array


class OnSum(NamedTuple):
    """A hook: ``param + x`` returns ``add(param, x)``, or the ordinary sum if that is ``None``."""

    add: Callable[[jax.Array, Any], jax.Array | None]


def mark(value: Any, fact: Sum | _Cast | OnSum) -> None:
    """Attaches ``fact`` to a tracer, and overrides the tracer's ``+``.

    If its class cannot be changed, this does nothing. Ordinary addition is still correct.
    """
    if isinstance(value, jax.core.Tracer):
        with contextlib.suppress(TypeError, AttributeError):
            value.__class__ = _with_handover(cast(Any, type(value)))
            facts.add(value, fact)


def _add(plain: Callable[[Any, Any], jax.Array], this: Any, other: Any) -> jax.Array:
    for update, param in (this, other), (other, this):
        if (known := facts.get(update, Sum)) and known.old is param:
            new, is_rounded = known.new, known.is_rounded
        elif (hook := facts.get(param, OnSum)) and (rounded := hook.add(param, update)) is not None:
            new, is_rounded = rounded, True
        else:
            continue
        if (dtype := jnp.result_type(param, update)) == param.dtype:
            return new
        total = new.astype(dtype) if is_rounded else plain(this, other)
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
    """A dummy operation for :func:`works`. Like a step, it returns an update and a parameter."""

    def __call__(self, param: jax.Array) -> Stepped:
        return Stepped(update=-param if "update" in self.wanted else None, param=0 * param)


TRIAL = Trial(wanted=frozenset({"update", "param"}))


@trial(
    "step in place through optax.apply_updates",
    "Training goes on through plain updates, which take more time and memory. Upgrade quantopt, "
    "or use quantopt.apply_gradients. You must do one of these if your weights are 16-bit and the "
    "optimizer is not last in its chain.",
)
def works() -> None:
    """Registers our rule for dead-code elimination, and checks the handover.

    A marked update must still work as an array, and must not be computed if it is only added.
    """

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
