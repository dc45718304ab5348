"""Muon's orthogonalisation, one matrix of a stack at a time."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from quantopt._engine import checks
from quantopt._fusion import gradients
from quantopt._trees import leaf_name


@dataclasses.dataclass(frozen=True)
class Orthogonalizer:
    """The arguments of :func:`~quantopt.muon` that turn a momentum into a direction."""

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
        sizes = [n if axis in inputs + outputs else 1 for axis, n in enumerate(x.shape)]
        stack = [n // max(size, 1) for n, size in zip(x.shape, sizes, strict=True)]

        def one_matrix(i: jax.Array | int, carry: tuple[jax.Array, jax.Array]) -> Any:
            whole, product = carry
            start = jnp.unravel_index(i, stack)
            old = lax.dynamic_slice(whole, start, sizes).astype(product.dtype)
            new = self._newton_schulz(old, numbers)
            whole = lax.dynamic_update_slice(whole, (scale * new).astype(x.dtype), start)
            return whole, product + jnp.sum(old * new)

        carry, count = (x, jnp.zeros((), jnp.promote_types(x.dtype, jnp.float32))), math.prod(stack)
        x, product = (
            one_matrix(0, carry) if count == 1 else lax.fori_loop(0, count, one_matrix, carry)
        )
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
