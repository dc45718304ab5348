"""Gives back its classes to a state that was restored without a target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.tree_util import KeyPath, keystr

from quantopt._engine.moments import is_ours
from quantopt.state import AverageState
from quantopt.training.accumulation import (
    AccumulateState,
    AnyAccumulateState,
    WeightedAccumulateState,
)
from quantopt.training.ema import EmaWeightsState, WeightAverageState

_FIX = (
    "Plain dicts name no classes, so give tx the optimizer and the wrappers that saved them. To "
    "move to others, as from Optax, first restore with the old optimizer's state as the target."
)


def is_plain(state: Any) -> bool:
    """Whether a state has arrays and no named tuple, as Flax and Orbax give with no target."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "_fields"))
    return bool(nodes) and not any(hasattr(node, "_fields") for node in nodes)


def revived(plain: Any, like: optax.OptState, path: KeyPath = ()) -> optax.OptState:
    """Returns the arrays of ``plain`` in the structure of ``like``, whatever their codec."""
    if jax.tree_util.all_leaves([like]):
        if isinstance(plain, Mapping | list | tuple) or plain is None:
            raise ValueError(f"tx keeps an array at {keystr(path)}, but the state does not. {_FIX}")
        return plain
    saved = _children(plain)
    like = _as_saved(like, saved)
    children, tree = jax.tree.flatten_with_path(like, is_leaf=lambda node: node is not like)
    names = [keystr(key, simple=True) for key, _ in children]
    if extra := [name for name in saved if name not in names and jax.tree.leaves(saved[name])]:
        raise ValueError(
            f"The state has {extra} at {keystr(path) or 'its top'}, but tx does not. {_FIX}"
        )
    pairs = zip(names, children, strict=True)
    filled = [revived(saved.get(name), child, path + key) for name, (key, child) in pairs]
    return jax.tree.unflatten(tree, filled)


def _children(plain: Any) -> dict[str, Any]:
    """Flax saves a tuple as a dict with the keys "0", "1" and so on, and Orbax as a list."""
    if isinstance(plain, Mapping):
        return {str(key): child for key, child in plain.items()}
    return {str(i): x for i, x in enumerate(plain)} if isinstance(plain, list | tuple) else {}


def _as_saved(like: Any, saved: dict[str, Any]) -> Any:
    """Returns the node that has the fields of ``saved``, where tx's own may have others."""
    if isinstance(like, WeightAverageState) and "distance" in saved:
        return EmaWeightsState(like.inner_state, AverageState(0, like.average, None, 0))
    if isinstance(like, AnyAccumulateState):
        cls = WeightedAccumulateState if "total_weight" in saved else AccumulateState
        return cls._make(getattr(like, name, 0) for name in cls._fields)
    if not is_ours(like):
        return like
    metas = (name for name in like._fields if name.endswith("_meta"))
    return like._replace(
        **{
            name: None if saved.get(name) is None else getattr(like, name.removesuffix("_meta"))
            for name in metas
        }
    )
