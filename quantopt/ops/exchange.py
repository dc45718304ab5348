"""Gives each device whole blocks where a mesh axis cuts them, and divides no other axis.

For example, a table of shape (50257, 768) has its columns split 16 ways, which cuts its blocks. The
devices pad it to 50272 rows, and exchange their columns for 3142 whole rows each.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from quantopt.ops.codec.layout import ceil_div
from quantopt.ops.operands import Operands, Results, Step, leaf_names


class Exchange(NamedTuple):
    """How the devices along some mesh axes trade their shards.

    Attributes:
        names: Those mesh axes.
        ways: Their number of devices.
        cut: The axis of the leaf that they split.
        rows: The earlier axis that they split instead, once it is padded.
        whole: The arrays, by ``leaf_names``, that are too short for them to split along ``cut``.
    """

    names: tuple[Any, ...]
    ways: int
    cut: int
    rows: int
    whole: frozenset[str]

    def around(self, step: Step) -> Step:
        """Returns ``step`` for shards whose blocks are cut. Call it where the mesh is manual."""

        def exchanged(x: Operands) -> Results:
            length = x.grad.shape[self.rows]
            leaves, tree = jax.tree.flatten(x)
            new = step(jax.tree.unflatten(tree, map(self._to_rows, leaf_names(x), leaves)))
            leaves, tree = jax.tree.flatten(new)
            padded = map(self._from_rows, leaf_names(new), leaves)
            cut = (lax.slice_in_dim(array, 0, length, axis=self.rows) for array in padded)
            return jax.tree.unflatten(tree, cut)

        return exchanged

    def _to_rows(self, name: str, array: jax.Array) -> jax.Array:
        if name in ("scalars", "step_count", "seed"):
            return array
        length, padding = array.shape[self.rows], [(0, 0)] * array.ndim
        each = ceil_div(length, self.ways)
        padding[self.rows] = 0, each * self.ways - length
        array = jnp.pad(array, padding, "edge")  # Zeros would not be valid metadata.
        if name in self.whole:
            start = lax.axis_index(self.names) * each
            return lax.dynamic_slice_in_dim(array, start, each, self.rows)
        return lax.all_to_all(array, self.names, self.rows, self.cut, tiled=True)

    def _from_rows(self, name: str, array: jax.Array) -> jax.Array:
        if name in self.whole:  # Unlike a gather, a sum is known to be the same on every device.
            zeros = jnp.concatenate([jnp.zeros_like(array)] * self.ways, self.rows)
            start = lax.axis_index(self.names) * array.shape[self.rows]
            return lax.psum(
                lax.dynamic_update_slice_in_dim(zeros, array, start, self.rows), self.names
            )
        return lax.all_to_all(array, self.names, self.cut, self.rows, tiled=True)
