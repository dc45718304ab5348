"""Operations that scale or reduce a gradient. The pass can fuse them into other work."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from quantopt._fusion import facts
from quantopt._fusion.primitive import Operation, bind
from quantopt.ops import reductions
from quantopt.ops.reductions import Product

_Value = TypeVar("_Value")


class Totals(NamedTuple, Generic[_Value]):
    """For ``gradient / divisor``: the sum of its squares, and whether it is all finite."""

    squares: _Value
    finite: _Value
    divisor: _Value | None = None


@jax.jit
def totals_of(grad: jax.Array, divisor: jax.Array | None) -> Totals[jax.Array]:
    """Reduces a gradient, or a part of one. The ``divisor`` is its loss scale."""
    values = Product(grad, None if divisor is None else 1 / divisor).values()
    return Totals(reductions.sum_of_squares(values), jnp.isfinite(values).all(), divisor)


@dataclasses.dataclass(frozen=True)
class Scale(Operation[jax.Array, jax.Array, jax.Array]):
    """Multiplies by a scalar in float32 or wider, and casts the product to ``dtype``."""

    dtype: np.dtype

    def __call__(self, grad: jax.Array, factor: jax.Array) -> jax.Array:
        return Product(grad, factor).values().astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class SumOfSquares(Operation[jax.Array, Product]):
    """Multiplies before it squares, since a gradient with a large loss scale would overflow."""

    def __call__(self, grad: Product) -> jax.Array:
        return reductions.sum_of_squares(grad.values())


@dataclasses.dataclass(frozen=True)
class AllFinite(Operation[jax.Array, list[Product]]):
    """Looks for NaN and infinities in a list of arrays."""

    def __call__(self, grads: list[Product]) -> jax.Array:
        return reductions.all_finite(grads)


@dataclasses.dataclass(frozen=True)
class OwnLossScale(Operation[jax.Array, jax.Array]):
    """An optimizer's constant loss scale. A ``loss_scale`` given to the step replaces it."""

    def __call__(self, scale: jax.Array) -> jax.Array:
        return scale


def scale(grad: jax.Array, factor: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """Returns ``grad * factor``. A kernel that is given it multiplies as it reads instead."""
    source, earlier = as_product(grad)
    factor = jnp.asarray(factor) if earlier is None else earlier * factor
    product = bind(Scale(np.dtype(grad.dtype if dtype is None else dtype)), source, factor)
    if isinstance(product, jax.core.Tracer):  # Outside jit, it has been written to memory anyway.
        facts.add(product, Product(source, factor.astype(jnp.float32)))
    return product


def as_product(grad: jax.Array) -> Product:
    """Undoes :func:`scale`."""
    return facts.get(grad, Product) or Product(grad)


def sum_of_squares(grad: jax.Array) -> jax.Array:
    """Returns the float32 sum of ``grad**2``, without writing a scaled gradient to memory."""
    return bind(SumOfSquares(), as_product(grad))


def all_finite(grads: Sequence[jax.Array]) -> jax.Array:
    """Returns whether the gradients hold neither NaN nor an infinity."""
    return bind(AllFinite(), list(map(as_product, grads)))
