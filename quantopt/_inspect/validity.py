"""Looks at stored values for signs that they were cast, padded or written under another codec."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from quantopt._engine import casts
from quantopt._engine.moments import StoredMoments, our_states, shapes_by_path
from quantopt._trees import leaf_name
from quantopt.ops.codec import grids, packing
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import Layout
from quantopt.ops.paging import to_device
from quantopt.ops.sharding import on_whole_blocks
from quantopt.state import read_count

_LEAST_KNEE = 32  # Below it a grid can be wider than its values.
_STRAY_SHARE = 0.01


def check_values(state: optax.OptState, params: optax.Params) -> None:
    """Raises for the first leaf of a quantopt optimizer's state that no step could write."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        raise TypeError(
            "This needs the state's values, so call it outside jit. Inside, quantopt.decode_state "
            "reads the moments and quantopt.map_moments changes them."
        )
    shapes = shapes_by_path(params)
    for each in our_states(state):
        stored = StoredMoments(each, shapes)
        for i, path in stored.leaves():
            layout, (values, metas) = stored.layout(i, path), to_device(stored.arrays(i))
            kind = next(iter(stored.rule.moments.values()))
            if problem := _problem(layout, kind, values, metas, int(read_count(each))):
                raise ValueError(f"State for {leaf_name(path)} {problem}. {casts.RESTORE}")


def _problem(
    layout: Layout | None, kind: MomentKind, values: list[Any], metas: list[Any], count: int
) -> str | None:
    if (cast := casts.problem(metas)) or layout is None:
        return cast
    if not any(array.any() for array in values + metas):
        lost = f"is empty after {count} steps, as when floats are cast to codes"
        return f"{lost} (if it is meant to be, map_moments can write its zeros)" if count else None
    if not all((grids.Grid.unpack(meta).step > 0).all() for meta in metas):
        return "has blocks without a grid, as when it is padded or cast"
    # A little padding moves only a few codes of each block into the next one.
    most = 0 if all(_ends_in_zeros(codes, layout.axis) for codes in values) else _STRAY_SHARE
    if kind.signed and _stray_share(values[0], metas[0], layout, kind) > most:
        return "has codes that do not belong to their blocks, as when it is resized or edited"
    return None


@functools.partial(jax.jit, static_argnums=1)
def _ends_in_zeros(codes: jax.Array, axis: int) -> jax.Array:
    is_last = lax.broadcasted_iota(jnp.int32, codes.shape, axis) == codes.shape[axis] - 1
    return ~(is_last & (codes != 0)).any()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _stray_share(codes: jax.Array, meta: jax.Array, layout: Layout, kind: MomentKind) -> jax.Array:
    """A signed grid ends near its peak. Returns the share of blocks with no code near the end."""

    def strays(layout: Layout, codes: jax.Array, meta: jax.Array) -> tuple[jax.Array]:
        peak = jnp.abs(packing.split_codes(codes, layout, kind)).max(-1).reshape(meta.shape)
        usual = grids.Grid.unpack(meta).knee >= _LEAST_KNEE
        top = kind.top_code(layout.bits)
        if kind is MomentKind.SIGN:  # Saved states exist whose steps were rounded up by an eighth.
            top = top * 8 // 9
        return (usual & (peak < top - 2),)

    return on_whole_blocks(strays, layout, codes, meta)[0].mean()
