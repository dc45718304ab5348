"""Scaling and reducing a gradient, in ways that a kernel or a backward pass can take over."""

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

_Value = TypeVar("_Value")


class Product(NamedTuple):
    """A gradient as an earlier one times a float32 scalar, or as itself if that is ``None``."""

    source: jax.Array
    factor: jax.Array | None


class Totals(NamedTuple, Generic[_Value]):
    """A gradient's sum of squares, and whether it is all finite."""

    squares: _Value
    finite: _Value


@jax.jit
def totals_of(grad: jax.Array) -> Totals[jax.Array]:
    """Reduces a gradient, or a part of one."""
    return Totals(reductions.sum_of_squares(grad), jnp.isfinite(grad).all())


@dataclasses.dataclass(frozen=True)
class Scale(Operation[jax.Array, jax.Array, jax.Array]):
    """Multiplies in float32 or wider, and casts the product to ``dtype``."""

    dtype: np.dtype

    def __call__(self, grad: jax.Array, factor: jax.Array) -> jax.Array:
        wide = jnp.float64 if grad.dtype == jnp.float64 else jnp.float32
        return (grad.astype(wide) * factor.astype(wide)).astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class SumOfSquares(Operation[jax.Array, jax.Array]):
    """Sums in float32."""

    def __call__(self, grad: jax.Array) -> jax.Array:
        return reductions.sum_of_squares(grad)


@dataclasses.dataclass(frozen=True)
class AllFinite(Operation[jax.Array, list[jax.Array]]):
    """Looks for NaN and infinities in a list of arrays."""

    def __call__(self, grads: list[jax.Array]) -> jax.Array:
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
    return facts.get(grad, Product) or Product(grad, None)


def sum_of_squares(grad: jax.Array) -> jax.Array:
    """Returns the float32 sum of ``grad**2``, without writing a scaled gradient to memory."""
    source, factor = as_product(grad)
    squares = bind(SumOfSquares(), source)
    return squares if factor is None else squares * factor * factor


def all_finite(grads: Sequence[jax.Array]) -> jax.Array:
    """Returns whether the gradients hold neither NaN nor an infinity."""
    parts = {id(array): array for array in jax.tree.leaves(list(map(as_product, grads)))}.values()
    return bind(AllFinite(), list(parts))
