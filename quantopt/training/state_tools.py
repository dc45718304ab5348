"""Reads, edits, checks and places a state whose moments are codes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath, keystr

from quantopt._engine import checks, placement, validity
from quantopt._engine.moments import (
    StoredMoments,
    abstract_init,
    decoded,
    is_field,
    is_ours,
    map_our_states,
    our_states,
    shapes_by_path,
)
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import CONVERT, ArraySpec, encode_moments
from quantopt._trees import Flat, leaf_name
from quantopt.ops import paging, sharding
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
    by_path, shapes, waiting = Flat.of(params).by_path(), shapes_by_path(params), iter(owners)

    def edit(place: KeyPath, state: Any) -> Any:
        if not is_ours(state):
            return state
        stored, owner = StoredMoments(state, shapes), next(waiting)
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
        arrays += [placement.zeros(moments[0], *storage.meta) for _ in stored.metas]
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


def check_state(
    state: optax.OptState, tx: optax.GradientTransformation, params: optax.Params
) -> None:
    """Raises if ``state`` was cast, padded, edited as codes or written under another codec.

    A jitted step sees only shapes and dtypes, and a checkpoint library may cast or pad arrays to
    match its target. This looks at the values too. Call it after each restore, outside ``jit``.

    Args:
        state: What should be the state of ``tx``.
        tx: The optimizer.
        params: The parameters, or their shapes.

    Examples:
        >>> tx, params = quantopt.adam8bit(1e-3), jnp.ones(8192)
        >>> _, state = tx.update(params, tx.init(params))
        >>> quantopt.check_state(state, tx, params)
        >>> quantopt.check_state(optax.tree.cast(state, jnp.float32), tx, params)
        Traceback (most recent call last):
        ValueError: The state holds float32[8192] at [0].mu, where tx has int8[8192]. ...
    """
    checks.transformation("tx", tx)
    fresh = Flat.of(abstract_init(tx, params)[0])
    for each in our_states(state):
        check_format(each)
    found = fresh.match(state, "the state of tx", "this state", CONVERT, name=keystr)
    pairs = zip(found.paths, found.leaves, fresh.leaves, strict=True)
    wrong = [(path, a, b) for path, a, b in pairs if not _fits(a, b)]
    if wrong:
        path, *arrays = max(wrong, key=lambda each: getattr(each[2], "size", 0))
        ours, theirs = (
            x if x is None else ArraySpec(jnp.shape(x), jnp.result_type(x)) for x in arrays
        )
        raise ValueError(
            f"The state holds {ours} at {keystr(path)}, where tx has {theirs}. {CONVERT}"
        )
    validity.check_values(state, params)


def _fits(array: Any, expected: Any) -> bool:
    """Other transformations' floats may change their dtype as they step."""
    if array is None or expected is None:
        return array is expected
    dtypes = [jax.typeof(array).dtype, expected.dtype]
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
    return jnp.shape(array) == expected.shape and (floats or dtypes[0] == dtypes[1])


def state_shardings(tx: optax.GradientTransformation, params: optax.Params) -> Any:
    """Returns a ``NamedSharding`` for each array of ``tx.init(params)``, with nothing allocated.

    An array that belongs to a parameter is sharded like it, as far as its shape allows: metadata
    is shorter than its parameter. The rest is replicated. Paged state is in host memory.

    Args:
        tx: Any transformation.
        params: Parameters on a mesh, or ``jax.ShapeDtypeStruct`` with their shardings.

    Examples:
        >>> placed = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P(None, "x"))
        >>> params = jax.ShapeDtypeStruct((1024, 256), jnp.float32, sharding=placed)
        >>> quantopt.state_shardings(quantopt.adam8bit(1e-3), params)[0].mu == placed
        True
    """
    checks.transformation("tx", tx)
    by_path = {path: p for path, p in Flat.of(params).by_path().items() if p is not None}
    for path, param in by_path.items():
        if not isinstance(found := getattr(param, "sharding", None), NamedSharding):
            raise TypeError(
                f"{leaf_name(path)} must have a NamedSharding, got {found}. "
                "Give every parameter one, with jax.P() for those that are replicated."
            )
    mesh = next(iter(by_path.values())).sharding.mesh

    def place(path: KeyPath, array: Any) -> Any:
        tails = (path[start:] for start in range(len(path) + 1))
        param = next((by_path[tail] for tail in tails if tail in by_path), None)
        if array is None or param is None or param.ndim != array.ndim:
            return None if array is None else NamedSharding(mesh, jax.P())
        return sharding.fit(param.sharding, array.shape)

    shapes, owners = abstract_init(tx, params)
    paged = {
        id(array)
        for state, owner in zip(our_states(shapes), owners, strict=True)
        for array in jax.tree.leaves(state._replace(count=None, format=None))
        if owner.storage.paged and paging.is_paged(array)
    }
    state = Flat.of(shapes)
    return state.rebuild(
        [
            placed.with_memory_kind("pinned_host") if id(array) in paged else placed
            for array, placed in zip(
                state.leaves, map(place, state.paths, state.leaves), strict=True
            )
        ]
    )
