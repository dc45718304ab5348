"""Says how a state should be sharded."""

from __future__ import annotations

from typing import Any

import jax
import optax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath

from quantopt._engine import checks
from quantopt._trees import Flat, leaf_name
from quantopt.ops import paging, sharding


def state_shardings(tx: optax.GradientTransformation, params: optax.Params) -> Any:
    """Returns a ``NamedSharding`` for each array of ``tx.init(params)``, with nothing allocated.

    An array that belongs to a parameter is sharded like it, as far as its shape allows: metadata
    is shorter than its parameter. The rest is replicated. Paged state is in host memory.

    Args:
        tx: Any transformation.
        params: Arrays, or ``jax.ShapeDtypeStruct`` with their shardings, on a mesh or one device.

    Examples:
        >>> placed = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P(None, "x"))
        >>> params = jax.ShapeDtypeStruct((1024, 256), jnp.float32, sharding=placed)
        >>> quantopt.state_shardings(quantopt.adam8bit(1e-3), params)[0].mu == placed
        True
    """
    checks.transformation("tx", tx)
    by_path = {path: p for path, p in Flat.of(params).by_path().items() if p is not None}
    placed: Any = {path: getattr(param, "sharding", None) for path, param in by_path.items()}
    if not any(isinstance(each, NamedSharding) for each in placed.values()):
        placed = {path: paging.host_sharding(each) for path, each in placed.items()}
    for path, found in placed.items():
        if not isinstance(found, NamedSharding):
            raise TypeError(
                f"{leaf_name(path)} must have a NamedSharding, as others do, got {found}. "
                "Give every parameter one, with jax.P() for those that are replicated."
            )
    mesh = next(iter(placed.values())).mesh

    def place(path: KeyPath, array: Any) -> Any:
        tails = (path[start:] for start in range(len(path) + 1))
        own = next((tail for tail in tails if tail in by_path), None)
        if array is None or own is None or by_path[own].ndim != array.ndim:
            return None if array is None else NamedSharding(mesh, jax.P())
        return sharding.fit(placed[own], array.shape)

    traced, shapes = jax.make_jaxpr(tx.init, return_shape=True)(params)
    homes = (aval.memory_space for aval in traced.out_avals)
    state = Flat.of(shapes)
    return state.rebuild(
        [
            each.with_memory_kind(paging.HOST_KIND)
            if each is not None and next(homes) == paging.Space.Host
            else each
            for each in map(place, state.paths, state.leaves)
        ]
    )
