"""Checks what an optimizer's ``init`` and ``update`` are given, and names the leaf at fault."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._engine.storage import CONVERT, Storage
from quantopt._trees import Flat, as_float_array, leaf_name
from quantopt.ops.rules import Rule
from quantopt.state import check_format


def checked_param(path: KeyPath, leaf: Any) -> Any:
    """Returns a parameter for ``init``, which needs only its shape and dtype."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    return as_float_array(path, leaf, "parameter")


def checked_pair(path: KeyPath, grad: Any, param: Any) -> tuple[jax.Array, jax.Array]:
    """Returns a gradient and its parameter as arrays."""
    grad, param = as_float_array(path, grad, "gradient"), as_float_array(path, param, "parameter")
    if param.shape != grad.shape:
        raise ValueError(
            f"{leaf_name(path)} has shape {param.shape}, but its gradient has shape {grad.shape}. "
            "Pass the gradients of these parameters."
        )
    return grad, param


def flatten_state(state: Any, grads: Flat, rule: Rule, storage: Storage) -> dict[str, Flat]:
    """Returns the state's trees of moments and of metadata, by field, lined up with ``grads``."""
    if not isinstance(state, rule.state_class):
        found = f"{type(state).__module__}.{type(state).__name__}"
        raise TypeError(
            f"This optimizer's state is a quantopt {rule.state_class.__name__}, got "
            f"{found}. Restore a checkpoint with the result of init as its target. {CONVERT}"
        )
    check_format(state)
    trees = {}
    for name in rule.moments:
        trees[name] = grads.match(getattr(state, name), "the gradients", "the state", CONVERT)
        meta = getattr(state, f"{name}_meta")
        if storage.has_meta and meta is not None:
            trees[f"{name}_meta"] = grads.match(meta, "the gradients", "the state", CONVERT)
        elif storage.has_meta != (meta is not None) and grads.paths:
            sizes = [jnp.size(leaf) if leaf is not None else 0 for leaf in grads.leaves]
            raise ValueError(
                f"State for {leaf_name(grads.paths[sizes.index(max(sizes))])} and the other "
                f"leaves was made with {'float32' if meta is None else 'a blockwise codec'}, "
                f"but this optimizer has codec={storage.codec!r}. {CONVERT}"
            )
    return trees
