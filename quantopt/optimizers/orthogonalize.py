"""Muon's orthogonalisation, one matrix of a stack at a time on each device."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._fusion import gradients
from quantopt._trees import leaf_name
from quantopt.ops.sharding import names_by_axis


@dataclasses.dataclass(frozen=True)
class Orthogonalizer:
    """The arguments of :func:`~quantopt.muon` that iteration a momentum into a direction."""

    ns_coeffs: Any
    ns_steps: int
    eps: ArrayLike
    adaptive: bool
    preconditioning: Any
    consistent_rms: ArrayLike | None

    def __post_init__(self) -> None:
        checks.whole(ns_steps=self.ns_steps)
        checks.flags(adaptive=self.adaptive)
        if self.consistent_rms is not None:
            checks.positive(consistent_rms=self.consistent_rms)
        ways = ["frobenius", "spectral", "aol", "schatten"]
        if self.preconditioning not in ways:
            raise ValueError(
                f"preconditioning must be one of {ways}, got {self.preconditioning!r}."
            )

    def __call__(self, path: KeyPath, x: jax.Array, numbers: Any) -> jax.Array:
        """Returns the direction of one leaf, whose axes ``numbers`` describes."""
        inputs, outputs = (
            [axis % max(x.ndim, 1) for axis in ([axes] if isinstance(axes, int) else axes)]
            for axes in numbers
        )
        if x.ndim < 2 or set(inputs) & set(outputs):
            raise ValueError(
                f"{leaf_name(path)} has shape {x.shape}, which {numbers} does not make a matrix "
                "of. Give it other axes in muon_weight_dimension_numbers, or None for AdamW."
            )
        fan_in, fan_out = (math.prod(x.shape[a] for a in axes) for axes in (inputs, outputs))
        scale: Any = math.sqrt(max(1, fan_out / max(fan_in, 1)))
        if self.consistent_rms is not None:
            scale = math.sqrt(max(fan_in, fan_out)) * self.consistent_rms
        # Each iteration takes one matrix from each part of a stack that a device may hold.
        parts = [n if a in inputs + outputs else _parts(x, a) for a, n in enumerate(x.shape)]
        iterations = [n // max(part, 1) for n, part in zip(x.shape, parts, strict=True)]

        # Optax would merge the stack's axes, and a split one would have to be gathered for that.
        own = sorted(inputs + outputs)
        numbers = type(numbers)(*(tuple(map(own.index, axes)) for axes in (inputs, outputs)))
        each_matrix: Any = functools.partial(self._newton_schulz, numbers=numbers)
        for axis in sorted(set(range(x.ndim)) - set(own)):
            each_matrix = jax.vmap(each_matrix, axis, axis)

        def iteration(i: jax.Array | int, carry: tuple[jax.Array, jax.Array]) -> Any:
            whole, product = carry
            start = _interleaved([0] * x.ndim, jnp.unravel_index(i, iterations))
            old = lax.dynamic_slice(whole, start, _interleaved(parts, [1] * x.ndim))
            old = lax.squeeze(old, inner).astype(product.dtype)
            new = each_matrix(old)
            done = lax.expand_dims((scale * new).astype(x.dtype), inner)
            product += jnp.sum(old * new) if self.adaptive else 0
            return lax.dynamic_update_slice(whole, done, start), product

        inner, placed = range(1, 2 * x.ndim, 2), jax.typeof(x).sharding
        split = placed.update(spec=jax.P(*_interleaved(placed.spec, [None] * x.ndim)))
        carry = (
            _reshaped(x, _interleaved(parts, iterations), split),
            jnp.zeros((), jnp.promote_types(x.dtype, jnp.float32)),
        )
        count = math.prod(iterations)
        whole, product = (
            iteration(0, carry) if count == 1 else lax.fori_loop(0, count, iteration, carry)
        )
        x = _reshaped(whole, x.shape, placed)
        return gradients.scale(x, product) if self.adaptive else x

    def _newton_schulz(self, x: jax.Array, numbers: Any) -> jax.Array:
        """Optax's Muon with no momentum is its orthogonalisation alone."""
        # Its state holds the coefficients as an array, whether they were named or listed.
        listed = optax.contrib.muon(1.0, self.ns_coeffs, self.ns_steps).init(())
        tx = optax.contrib.scale_by_muon(
            optax.tree.get(listed, "ns_coeffs"),
            self.ns_steps,
            beta=0.0,
            eps=self.eps,
            nesterov=False,
            preconditioning=self.preconditioning,
            weight_dimension_numbers=numbers,
        )
        direction: Any = tx.update(x, tx.init(x))[0]
        return direction


def _parts(x: jax.Array, axis: int) -> int:
    """Returns a number of equal parts of an axis, none of which lies on two devices."""
    placed = jax.typeof(x).sharding
    mesh = jax.sharding.get_abstract_mesh() if placed.mesh.empty else placed.mesh
    names = (*names_by_axis(placed.spec, x.ndim)[axis], *mesh.auto_axes)
    return math.gcd(x.shape[axis], math.prod(mesh.shape[name] for name in names))


def _interleaved(outer: Iterable[Any], inner: Iterable[Any]) -> list[Any]:
    return [each for pair in zip(outer, inner, strict=True) for each in pair]


def _reshaped(x: jax.Array, shape: Sequence[int], placed: NamedSharding) -> jax.Array:
    return lax.reshape(x, shape, out_sharding=placed if placed.mesh.explicit_axes else None)
