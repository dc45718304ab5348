"""A kernel that is traced only if it is lowered.

``lax.platform_dependent`` traces every platform's branch, and lowers one. The other platforms'
kernels take about a tenth of a second to trace, for each shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from quantopt.ops.step import Operands, Plan, Results

_Flat = Callable[..., list[jax.Array]]


def _batch(
    args: Sequence[Any], axes: Sequence[int | None], *, flat: _Flat, types: Any
) -> tuple[list[jax.Array], list[int]]:
    return jax.vmap(flat, tuple(axes))(*args), [0] * len(types)


def _lower(ctx: Any, *args: Any, flat: _Flat, types: Any) -> Any:
    return mlir.lower_fun(flat, multiple_results=True)(ctx, *args)


_deferred = Primitive("quantopt_deferred")
_deferred.multiple_results = True
_deferred.def_impl(lambda *args, flat, types: flat(*args))
_deferred.def_abstract_eval(lambda *args, flat, types: types)
batching.primitive_batchers[_deferred] = _batch
mlir.register_lowering(_deferred, _lower)


def step(plan: Plan, kernel: Callable[[Operands], Results], x: Operands) -> Results:
    """Returns ``kernel(x)``."""
    leaves, tree = jax.tree.flatten(x)

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(kernel(jax.tree.unflatten(tree, leaves)))

    out = jax.typeof(x.param) if plan.in_place else jax.typeof(x.grad).update(dtype=jnp.dtype("f4"))
    types = [out, *map(jax.typeof, x.moments + x.metas)]
    strong = tuple(each.update(weak_type=False) for each in types)
    return x.results(_deferred.bind(*leaves, flat=flat, types=strong))
