"""Lines up trees that should have the parameters' structure, and names their leaves."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath, PyTreeDef, keystr

Mask: TypeAlias = Any
"""A tree of booleans like the parameters or a prefix of them, or a function that returns one."""


def _is_none(x: Any) -> bool:
    return x is None


def _is_box(node: Any) -> bool:
    """Whether this is a Linen box or an NNX variable."""
    return hasattr(node, "replace_boxed") or hasattr(node, "get_metadata")


def _unboxed(tree: Any, paths: list[KeyPath]) -> list[KeyPath]:
    """Drops each step into a Flax box: NNX boxes leaves for ``init`` and not for ``update``."""
    if not any(path[-1:] == (GetAttrKey("value"),) for path in paths):
        return paths
    boxes = {path for path, node in jax.tree.leaves_with_path(tree, _is_box) if _is_box(node)}
    return [path[:-1] if path and path[:-1] in boxes else path for path in paths]


def leaf_name(path: KeyPath) -> str:
    """Returns a leaf's name for messages, such as ``params['head']['kernel']``."""
    return "params" + keystr(path)


def leaf_seed(path: KeyPath) -> np.uint32:
    """Returns a number for a leaf that is the same in every process and under every wrapper."""
    return np.uint32(zlib.crc32(short_name(path).encode()))


def outermost(tree: Any, classes: Any) -> list[Any]:
    """Returns the nodes of these classes that lie inside no other such node."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, classes))
    return [node for node in nodes if isinstance(node, classes)]


def short_name(path: KeyPath) -> str:
    """Returns a leaf's name for tables, such as ``head/kernel``."""
    return keystr(path, simple=True, separator="/") or "params"


@dataclasses.dataclass(frozen=True)
class Flat:
    """A flattened tree, in which ``None`` counts as a leaf."""

    paths: list[KeyPath]
    leaves: list[Any]
    treedef: PyTreeDef

    @classmethod
    def of(cls, tree: Any) -> Flat:
        """Flattens ``tree``."""
        pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=_is_none)
        return cls(
            _unboxed(tree, [path for path, _ in pairs]), [leaf for _, leaf in pairs], treedef
        )

    def by_path(self) -> dict[KeyPath, Any]:
        """Returns the leaves under their paths."""
        return dict(zip(self.paths, self.leaves, strict=True))

    def rebuild(self, leaves: list[Any]) -> Any:
        """Returns a tree of this structure."""
        return jax.tree.unflatten(self.treedef, leaves)

    def match(
        self, tree: Any, own: str, other: str, fix: str, name: Callable[[KeyPath], str] = leaf_name
    ) -> Flat:
        """Flattens ``tree``, and raises naming a leaf if it does not have the same ones."""
        flat = Flat.of(tree)
        if flat.paths == self.paths:
            return flat
        for have, lack, here, there in ((self, flat, own, other), (flat, self, other, own)):
            present = set(lack.paths)
            for path in have.paths:
                if path not in present:
                    raise ValueError(f"{name(path)} is in {here} but not in {there}. {fix}")
        raise ValueError(f"The leaves of {own} and {other} come in different orders. {fix}")


def as_float_array(path: KeyPath, leaf: Any, role: str) -> jax.Array:
    """Returns a parameter or gradient as an array, and raises if no optimizer here can step it."""
    dtype = getattr(leaf, "dtype", float if isinstance(leaf, float) else None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        found = type(leaf).__name__ if dtype is None else dtype
        fix = (
            "Cast it, or route it elsewhere with optax.partition (optax.set_to_zero() freezes it)."
        )
        if dtype is not None and jnp.issubdtype(dtype, jnp.complexfloating):
            fix = "Wrap the optimizer in optax.contrib.split_real_and_imaginary."
        raise TypeError(
            f"The {role} at {leaf_name(path)} has type {found}, but quantopt steps real "
            f"floating-point arrays only. {fix}"
        )
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)


def mask_leaves(mask: Any, params: Any) -> list[bool]:
    """Returns a decay mask's value for each leaf of ``Flat.of(params)``."""
    # An Equinox model is callable, and so is a mask of its shape: look at the leaves.
    if callable(mask) and all(callable(leaf) for leaf in jax.tree.leaves(mask)):
        mask = mask(params)

    def spread(flag: Any, subtree: Any) -> list[bool]:
        if isinstance(flag, jax.core.Tracer | str) or np.ndim(flag):
            raise TypeError(
                f"mask must hold one True or False for a leaf, got {flag!r}. With "
                "optax.inject_hyperparams, name the mask in static_args."
            )
        return [bool(flag)] * len(jax.tree.leaves(subtree, is_leaf=_is_none))

    flags, treedef = jax.tree.flatten(mask, is_leaf=_is_none)
    try:
        subtrees = treedef.flatten_up_to(params)  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(
            f"mask must have the structure of params, or be a prefix of it: {error}"
        ) from None
    return [value for pair in zip(flags, subtrees, strict=True) for value in spread(*pair)]


def arrays_in(tree: Any) -> list[Any]:
    """Returns the leaves that are arrays or their shapes. An Equinox model has others too."""
    return [leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]


def apply_updates(params: Any, updates: Any, stepped: Mapping[KeyPath, jax.Array] = {}) -> Any:
    """``optax.apply_updates``, but for the leaves that are ``stepped`` or have no update."""
    flat, fix = Flat.of(params), "Pass gradients with the structure of the parameters."

    def moved(path: KeyPath, param: Any, update: Any) -> Any:
        if path in stepped:
            return stepped[path]
        return param if update is None else optax.apply_updates(param, update)

    changes = flat.match(updates, "params", "the updates", fix).leaves
    return flat.rebuild(list(map(moved, flat.paths, flat.leaves, changes)))


def with_dtype_of(old: Any, new: Any) -> Any:
    """Returns a leaf of a new state in the dtype that it had before the step."""
    dtype = jax.typeof(old).dtype
    return new if jax.typeof(new).dtype == dtype else jnp.asarray(new, dtype)
