"""Reads and writes the moments of one optimizer's state, a leaf at a time, as float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from quantopt._engine import casts
from quantopt._trees import Flat, leaf_name
from quantopt.ops import rules
from quantopt.ops.codec.layout import Layout, Shape
from quantopt.ops.paging import to_device
from quantopt.ops.quantized import decode_array
from quantopt.state import PositiveField, SignedField, check_format


def is_ours(node: Any) -> bool:
    """Whether this is the state of a quantopt optimizer."""
    return type(node) in rules.BY_STATE_CLASS


def is_field(node: Any) -> bool:
    """Whether this stands for a field of another transformation's state."""
    return isinstance(node, SignedField | PositiveField)


def our_states(state: optax.OptState) -> list[Any]:
    """Returns the quantopt optimizers' states, from inside any wrappers."""
    return list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))


def map_our_states(function: Callable[[Any], Any], state: optax.OptState) -> optax.OptState:
    """Replaces each of :func:`our_states`, in that order."""
    return jax.tree.map(lambda x: function(x) if is_ours(x) else x, state, is_leaf=is_ours)


def widened(tree: Any, dtypes: Sequence[Any]) -> Any:
    """Casts the arrays of these dtypes to float32, but not our moments or an accumulator."""

    def widen(node: Any) -> Any:
        if hasattr(node, "all_finite"):  # The state of accumulate.
            return node._replace(inner_opt_state=widened(node.inner_opt_state, dtypes))
        is_narrow = hasattr(node, "dtype") and node.dtype in dtypes
        return node.astype(jnp.float32) if is_narrow else node

    return jax.tree.map(
        widen, tree, is_leaf=lambda node: is_ours(node) or hasattr(node, "all_finite")
    )


def shapes_by_path(params: optax.Params) -> dict[KeyPath, Shape]:
    """Returns each parameter's shape."""
    flat = Flat.of(params)
    return dict(zip(flat.paths, map(np.shape, flat.leaves), strict=True))


class StoredMoments:
    """The flattened moments of a state, ours or Optax's.

    Args:
        state: A named tuple with a field for each of the rule's moments.
        shapes: The parameters' shapes.
        rule: Names the moments. By default, the one that the state's class belongs to.
    """

    def __init__(self, state: Any, shapes: dict[KeyPath, Shape], rule: Any = None) -> None:
        if is_ours(state):
            check_format(state)
        self.rule: rules.Rule = rule or rules.BY_STATE_CLASS[type(state)]
        self._state, self._shapes = state, shapes
        metas = {f"{name}_meta": getattr(state, f"{name}_meta", None) for name in self.rule.moments}
        self.values = {name: Flat.of(getattr(state, name)) for name in self.rule.moments}
        self.metas = {name: Flat.of(tree) for name, tree in metas.items() if tree is not None}

    def leaves(self) -> list[tuple[int, KeyPath]]:
        """Returns the place and the path of each leaf that has moments."""
        for first in self.values.values():
            return [(i, path) for i, path in enumerate(first.paths) if first.leaves[i] is not None]
        return []

    def arrays(self, i: int) -> tuple[list[Any], list[Any]]:
        """Returns a leaf's values or codes, and their metadata."""
        values, metas = self.values.values(), self.metas.values()
        return [tree.leaves[i] for tree in values], [tree.leaves[i] for tree in metas]

    def layout(self, i: int, path: KeyPath) -> Layout | None:
        """Returns the blocks of a stored leaf, or ``None`` if it is float."""
        (stored, *_), metas = self.arrays(i)
        shape, meta = self._shapes.get(path), metas[0] if metas else None
        if is_field(self._state) and stored.dtype != jnp.uint8:
            shape = stored.shape  # A field need not be shaped like the parameters.
        if shape is not None and meta is not None and meta.dtype == jnp.uint32:
            if meta.ndim == len(shape) and stored.dtype in (jnp.int8, jnp.uint8):
                layout = Layout.read(shape, stored.shape, meta.shape)
                if layout.describes(stored.shape, meta.shape):
                    return layout
        elif (
            stored.shape == shape
            and jnp.issubdtype(stored.dtype, jnp.floating)
            and (meta is None or meta.dtype == jnp.uint8)
        ):
            return None
        raise ValueError(
            f"State for {leaf_name(path)} is {stored.dtype}{list(stored.shape)}, which does not fit"
            f" its metadata or the parameter's shape, {shape}. Pass a state as it was saved, with "
            "its own parameters. quantopt.map_moments can then reshape it."
        )

    def read(self, i: int, path: KeyPath) -> tuple[jax.Array, ...]:
        """Returns a leaf's moments."""
        layout, (values, metas) = self.layout(i, path), to_device(self.arrays(i))
        shape = values[0].shape if layout is None else layout.shape
        if metas and casts.could_be_cast(shape, values[0], metas[0], casts.ANY_BLOCK):
            values, metas = casts.poisoned(values, metas)
        if layout is None:
            return tuple(
                value.astype(jnp.promote_types(value.dtype, "float32")) for value in values
            )
        parts = zip(values, metas, self.rule.moments.values(), strict=True)
        return self.rule.from_coded(tuple(decode_array(c, m, layout, k) for c, m, k in parts))

    def write(self, i: int, arrays: Sequence[Any]) -> None:
        """Replaces a leaf's values or codes, and then as many of its metadata as are given."""
        for tree, array in zip((self.values | self.metas).values(), arrays, strict=False):
            tree.leaves[i] = array

    def state(self) -> Any:
        """Returns the state with what has been written."""
        trees = (self.values | self.metas).items()
        return self._state._replace(**{name: tree.rebuild(tree.leaves) for name, tree in trees})


def decoded(state: Any, shapes: dict[KeyPath, Shape]) -> Any:
    """Returns one of :func:`our_states` as it would be in float32. A field becomes its values."""
    stored = StoredMoments(state, shapes)
    for i, path in stored.leaves():
        stored.write(i, stored.read(i, path))
    floats = stored.state()._replace(**dict.fromkeys(stored.metas))
    return floats.values if is_field(state) else floats


def decode_fields(state: optax.OptState, shapes: dict[KeyPath, Shape]) -> optax.OptState:
    """Undoes ``quantize_state``, and leaves quantopt's own optimizers as they are."""
    return map_our_states(lambda x: decoded(x, shapes) if is_field(x) else x, state)
