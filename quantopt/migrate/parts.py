"""Reads and writes one part of a state that is being converted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from quantopt._engine.moments import StoredMoments
from quantopt._engine.optax_states import OPTAX_STATES
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import encode_moments
from quantopt._trees import Flat
from quantopt.ops import paging, rules
from quantopt.ops.codec.layout import Shape

RULES: dict[type, rules.Rule] = {
    **{cls: rule for cls, rule in rules.BY_STATE_CLASS.items() if rule.moments},
    **{cls: known.rule for cls, known in OPTAX_STATES.items() if known.rule},
}
"""The rule of each class of state with moments, ours and Optax's."""

MOMENTS = {cls: tuple(rule.moments) for cls, rule in RULES.items()}
Moments = Callable[[KeyPath], Sequence[Any]]
Shapes = dict[KeyPath, Shape]


def like(value: Any, fresh: jax.Array) -> jax.Array:
    """Returns a copy of ``value`` with the type and placement of a new state's array."""
    if paging.is_on_host(fresh) and getattr(value, "dtype", None) == fresh.dtype:
        return jax.device_put(value, fresh.sharding, may_alias=False)  # Not by way of the device.
    value = jnp.array(paging.to_device(value), fresh.dtype)
    return jax.device_put(value, fresh.sharding) if fresh.committed else value


def copied(old: Any, new: Any) -> Any:
    """Returns a copy of ``old``, which must have the structure and the shapes of ``new``."""
    _check_alike(old, new)
    return jax.tree.map(lambda x: jnp.array(x), old)


def _check_alike(old: Any, new: Any) -> None:
    shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (old, new)]
    if Flat.of(old).paths != Flat.of(new).paths or shapes[0] != shapes[1]:
        raise ValueError(
            f"The state's {type(old).__name__} differs in structure from that of tx. Keep the "
            "wrappers, their groups and the parameters as they were."
        )


def refilled(old: Any, new: Any) -> Any:
    """Returns ``new`` with the values of ``old``."""
    _check_alike(old, new)
    values = jax.tree.leaves(old)
    return jax.tree.unflatten(jax.tree.structure(new), map(like, values, jax.tree.leaves(new)))


def reader(old: Any, new: Any, shapes: Shapes) -> Moments:
    """Returns what gives each leaf's moments in ``old``. It must have the leaves of ``new``."""
    stored, name = StoredMoments(old, shapes, RULES[type(old)]), MOMENTS[type(old)][0]
    fix = "Convert the state of these parameters."
    stored.values[name].match(getattr(new, name), "the state", "params", fix)
    place = {path: i for i, path in stored.leaves()}
    return lambda path: stored.read(place[path], path)


def written(new: Any, read: Moments, shapes: Shapes, owner: FusedOptimizer | None = None) -> Any:
    """Returns a new state, with the moments that ``read`` gives in place of its zeros."""
    stored = StoredMoments(new, shapes, owner.rule if owner else RULES[type(new)])
    for i, path in stored.leaves():
        layout, moments = stored.layout(i, path), read(path)
        arrays = moments if layout is None else encode_moments(stored.rule, moments, layout)
        stored.write(i, list(map(like, arrays, itertools.chain(*stored.arrays(i)))))
    return stored.state()
