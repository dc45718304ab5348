"""Puts new state where its parameter is: on its devices, and split as it is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath

from quantopt._trees import Flat, leaf_name
from quantopt.ops import chunks, paging, sharding
from quantopt.ops.codec.layout import Shape

Shardings: TypeAlias = Any
"""A tree of ``NamedSharding`` like the parameters or a prefix of them, or ``None``."""


class NamedShardings:
    """The user's ``shardings``, by path, since a wrapper may give an optimizer only some leaves."""

    def __init__(self, shardings: Shardings) -> None:
        self._by_path = Flat.of(shardings).by_path()
        for path, placed in self._by_path.items():
            if placed is not None and not isinstance(placed, NamedSharding):
                raise TypeError(
                    f"shardings must hold a jax.NamedSharding for {leaf_name(path)}, got "
                    f"{placed!r}. Pass jax.tree.map(lambda p: p.sharding, params), on a mesh."
                )

    def of(self, path: KeyPath, ndim: int) -> NamedSharding | None:
        """Returns a leaf's sharding, or ``None`` if the user has named none."""
        prefix = next((path[:n] for n in range(len(path) + 1) if path[:n] in self._by_path), None)
        if prefix is None:
            raise ValueError(
                f"shardings has no entry for {leaf_name(path)}. Give it the parameters' structure."
            )
        placed = self._by_path[prefix]
        if placed is not None and len(placed.spec) > ndim:
            raise ValueError(
                f"shardings gives {leaf_name(path)} the spec {placed.spec}, but it has {ndim} "
                "axes. Give each parameter its own sharding."
            )
        return placed


def full(param: Any, shape: Shape, dtype: Any, fill: Any = 0, paged: bool = False) -> jax.Array:
    """Returns a constant array of state for ``param``. If paged, it is made on the host."""
    paged = paged and paging.is_paged(jax.ShapeDtypeStruct(shape, dtype))
    value = jnp.asarray(fill).astype(dtype)
    if paged and not any(isinstance(x, jax.core.Tracer) for x in (param, jnp.zeros(()), value)):
        home = paging.host_sharding(_sharding_for(param, shape))
        shard = np.full(home.shard_shape(shape), np.asarray(value))
        return jax.make_array_from_callback(shape, home, lambda _: shard)
    if paged and _is_on_one_device(param) and (rows := chunks.rows_in_chunk(shape)):

        def write(array: jax.Array, start: Any, rows: int) -> jax.Array:
            return paging.with_part(array, jnp.full((rows, *shape[1:]), value), start)

        return chunks.sweep(write, paging.to_host(lax.empty(shape, dtype)), shape[0], rows)
    array = zeros(param, shape, dtype)
    array = array if isinstance(fill, int) and fill == 0 else array + value
    return paging.to_host(array) if paged else array


def _is_on_one_device(param: Any) -> bool:
    meshes = jax.typeof(param).sharding.mesh, jax.sharding.get_abstract_mesh()
    return all(
        mesh.size <= 1 and not mesh.explicit_axes and not mesh.manual_axes for mesh in meshes
    )


def zeros(param: Any, shape: Shape, dtype: Any) -> jax.Array:
    """Returns zeros that are split like ``param``, as far as ``shape`` allows."""
    if not isinstance(param, jax.core.Tracer):
        return jnp.zeros(shape, dtype, device=_sharding_for(param, shape))
    if paging.is_on_host(param):  # Such a parameter has one device.
        return jnp.zeros(shape, dtype)
    if jax.typeof(param).sharding.mesh.explicit_axes:
        return _zeros_on_explicit_shards(param, shape, dtype)
    return _zeros_that_follow(param, shape, dtype)


def _sharding_for(param: Any, shape: Shape) -> Any:
    """Returns ``None`` for a parameter that has not been put anywhere."""
    placed = getattr(param, "sharding", None)
    if isinstance(placed, NamedSharding) and isinstance(placed.mesh, jax.sharding.Mesh):
        return sharding.fit(placed, shape)
    if getattr(param, "committed", False) and len(param.devices()) == 1:
        return jnp.zeros((), device=next(iter(param.devices()))).sharding
    return None


@functools.partial(jax.jit, static_argnums=(1, 2))  # Leaves of one shape share a trace.
def _zeros_on_explicit_shards(param: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    """Any other axes of the mesh are automatic, so each explicit shard follows its part."""
    fitted = sharding.fit(jax.typeof(param).sharding, shape)
    return sharding.on_explicit_shards(
        lambda shard: _zeros_that_follow(shard, fitted.shard_shape(shape), dtype),
        fitted.mesh,
        in_specs=fitted.spec,
        out_specs=fitted.spec,
    )(jax.sharding.reshard(param, fitted))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _zeros_that_follow(param: jax.Array, shape: Shape, dtype: Any) -> jax.Array:
    """Makes zeros depend on ``param``, so that the partitioner gives them its automatic axes."""
    if param.size == 0 or any(n > m for n, m in zip(shape, param.shape, strict=True)):
        return jnp.zeros(shape, dtype)
    # Each of the equal parts that both arrays can be cut into gives its start.
    parts = [math.gcd(n, m) for n, m in zip(shape, param.shape, strict=True)]
    cut = param.reshape([k for p, m in zip(parts, param.shape, strict=True) for k in (p, m // p)])
    ends = [k for p, n in zip(parts, shape, strict=True) for k in (p, n // p)]
    x = lax.slice(cut, [0] * len(ends), ends).reshape(shape)
    # The barrier keeps the compiler from seeing that the result is constant.
    return ((x != x) & lax.optimization_barrier(jnp.zeros((), bool))).astype(dtype)


def committing(init: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Makes ``init`` commit its counts to the parameters' device, if anything lies on its host.

    An array on the host is committed, and so is all that a step then returns. If the first call
    had an array that is not, ``jit`` would compile again for the second.
    """

    @functools.wraps(init)
    def committed(params: Any) -> Any:
        try:
            state = init(params)
        except ValueError as error:
            if "Memory kind mismatch" not in str(error):
                raise
            state = jax.jit(init)(params)  # Outside jit, zeros_like fails for an array on the host.
        arrays = [x for x in jax.tree.leaves((params, state)) if isinstance(x, jax.Array)]
        if any(isinstance(x, jax.core.Tracer) for x in arrays) or not paging.is_on_host(arrays):
            return state
        placed = next(x.sharding for x in arrays if x.committed)
        if placed.num_devices > 1:
            return state
        home = placed.update(spec=jax.P()) if isinstance(placed, NamedSharding) else placed
        home = home.with_memory_kind("device")
        return jax.tree.map(
            lambda x: x if getattr(x, "committed", True) else jax.device_put(x, home), state
        )

    return committed


def like(values: jax.Array, array: jax.Array) -> jax.Array:
    """Outside ``jit``, shards an array of state as ``values`` are, as far as its shape allows."""
    placed = getattr(values, "sharding", None)
    if not isinstance(placed, NamedSharding) or values.ndim != array.ndim:
        return array
    return jax.device_put(array, sharding.fit(placed, array.shape))
