"""Reads and edits a state whose moments are codes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, keystr

from quantopt._engine import casts, checks, placement
from quantopt._engine.moments import (
    StoredMoments,
    decoded,
    is_field,
    is_ours,
    map_our_states,
    our_states,
    shapes_by_path,
)
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.owners import abstract_init
from quantopt._engine.storage import CONVERT, encode_moments
from quantopt._trees import Flat, leaf_name
from quantopt.ops import paging
from quantopt.ops.codec.layout import Layout
from quantopt.ops.ordering import in_a_branch
from quantopt.state import check_format, read_count


def decode_state(state: optax.OptState, params: optax.Params) -> optax.OptState:
    """Returns ``state`` with each moment as the float32 values that Optax would hold.

    It works under ``jit``, where a moment that is not read costs nothing. The result is the state
    that the same optimizer has with ``codec="float32"``.

    Args:
        state: Any state. Only its quantopt optimizers change.
        params: The parameters that it belongs to, or their shapes.

    Examples:
        >>> tx, params = quantopt.adam8bit(1e-3), jnp.ones(8192)
        >>> _, state = tx.update(3 * params, tx.init(params))
        >>> round(float(optax.tree.get(quantopt.decode_state(state, params), "mu").mean()), 2)
        0.3
    """
    return map_our_states(functools.partial(decoded, shapes=shapes_by_path(params)), state)


def map_moments(
    f: Callable[[KeyPath, str, jax.Array], jax.Array],
    state: optax.OptState,
    tx: optax.GradientTransformation,
    params: optax.Params,
) -> optax.OptState:
    """Decodes each moment, passes it through ``f``, and stores the result as ``tx`` would.

    This is the way to reset, reorder, prune or grow moments, since codes cannot be edited one by
    one. It goes a leaf at a time, under ``jit`` too. A value that ``f`` leaves alone moves by at
    most one rounding, and not at all if ``f`` returns all of its leaf's moments as they came.

    Args:
        f: Takes the parameter's path, the moment's name, such as ``"mu"``, and its float32 values.
            It may return another shape, which must be the same for all of a leaf's moments.
        state: The state of ``tx``. Only its quantopt optimizers change.
        tx: The optimizer.
        params: The parameters that ``state`` belongs to, before any change of shape.

    Examples:
        >>> tx, params = quantopt.adam8bit(1e-3), jnp.ones((16, 512))
        >>> _, state = tx.update(params, tx.init(params))
        >>> grow = lambda path, name, moment: jnp.pad(moment, ((0, 0), (0, 1)))
        >>> quantopt.map_moments(grow, state, tx, params)[0].mu.shape
        (16, 513)
    """
    checks.transformation("tx", tx)
    fresh, owners = abstract_init(tx, params)
    _check_same_optimizers(state, fresh)
    by_path, shapes, remaining = Flat.of(params).by_path(), shapes_by_path(params), iter(owners)

    def edit(place: KeyPath, state: Any) -> Any:
        if not is_ours(state):
            return state
        stored, owner = StoredMoments(state, shapes), next(remaining)
        names = [keystr(place[-1:], simple=True)] if is_field(state) else list(stored.values)

        def edit_leaf(i: int, path: KeyPath) -> list[jax.Array]:
            old = stored.read(i, path)
            new = [f(path, name, moment) for name, moment in zip(names, old, strict=True)]
            if all(a is b for a, b in zip(new, old, strict=True)) and not _lacks_grids(stored, i):
                return []
            return _store(owner, stored, path, by_path[path], new)

        for i, path in stored.leaves():
            work, first = functools.partial(edit_leaf, i, path), stored.arrays(i)[0][0]
            if isinstance(first, jax.core.Tracer):
                written = in_a_branch(work, read_count(state))
            else:
                written = [placement.like(first, array) for array in work()]
            stored.write(i, paging.to_host(written) if owner.storage.paged else written)
        return stored.state()

    return jax.tree.map_with_path(edit, state, is_leaf=is_ours)


def _lacks_grids(stored: StoredMoments, i: int) -> bool:
    """Whether a leaf of codes is known never to have been written."""
    return any(
        not isinstance(meta, jax.core.Tracer)
        and meta.dtype == jnp.uint32
        and not paging.to_device(meta).any()
        for meta in stored.arrays(i)[1]
    )


def _store(
    owner: FusedOptimizer, stored: StoredMoments, path: KeyPath, param: Any, moments: list[Any]
) -> list[jax.Array]:
    """Returns a leaf's stored arrays."""
    found = [getattr(moment, "shape", moment) for moment in moments]
    if not isinstance(found[0], tuple) or any(shape != found[0] for shape in found):
        raise ValueError(
            f"f must return arrays of one shape for the moments of {leaf_name(path)}, got {found}."
        )
    moments = [jnp.asarray(moment, jnp.float32) for moment in moments]
    like = jax.ShapeDtypeStruct(found[0], jnp.result_type(param))
    storage = owner.storage.for_leaf(path, like, list(owner.rule.moments.values()))
    if codec := storage.codec:
        arrays = encode_moments(
            stored.rule, moments, Layout.choose(like.shape, codec.block_size, codec.bits)
        )
    else:
        arrays = [m.astype(spec.dtype) for m, spec in zip(moments, storage.values, strict=True)]
        arrays += [placement.zeros(moments[0], *storage.meta) + casts.MARK for _ in stored.metas]
    return arrays


def _check_same_optimizers(state: optax.OptState, fresh: optax.OptState) -> None:
    found, expected = (
        [type(each).__name__ for each in our_states(tree)] for tree in (state, fresh)
    )
    if found != expected or not expected:
        raise ValueError(
            f"The state's quantopt optimizers have {found}, and those of tx have {expected}. Pass "
            f"a quantopt optimizer and its own state. {CONVERT}"
        )
    for ours, new in zip(our_states(state), our_states(fresh), strict=True):
        check_format(ours)
        if any((a is None) != (b is None) for a, b in zip(ours, new, strict=True)):
            raise ValueError(
                f"One of the state and tx has codec='float32', and not both. {CONVERT}"
            )
