"""Puts weights in host memory, and traces functions of them as if they were on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import Evaluation, Graph
from quantopt._host.fetcher import Fetcher
from quantopt._host.uses import Uses
from quantopt._host.whole import warn_of_whole_fetches
from quantopt._trees import short_name
from quantopt.ops import paging


def to_host(tree: Any) -> Any:
    """Puts a tree's arrays in pinned host memory, for :func:`step_in_backward` to fetch from there.

    NumPy arrays go there with no visit to the device. A ``jax.ShapeDtypeStruct`` becomes one that
    lies there, for :func:`will_it_fit` or an Orbax restore. Random keys, and whatever is no array,
    stay as they are. Call it outside ``jit``. It serves one device, and refuses arrays on a mesh.

    Args:
        tree: Parameters, or an NNX model.

    Examples:
        >>> quantopt.to_host({"w": jnp.ones((4, 4))})["w"].sharding.memory_kind
        'pinned_host'
    """

    def moved(path: Any, x: Any) -> Any:
        is_array = isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
        if not is_array or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        if isinstance(x, jax.core.Tracer):
            raise TypeError("to_host cannot be traced. Call it outside jit, on arrays or shapes.")
        placed = getattr(x, "sharding", None)
        _check_one_device(short_name(path), placed.num_devices if placed else 1)
        host = paging.host_sharding(placed)
        return (
            x.update(sharding=host)
            if isinstance(x, jax.ShapeDtypeStruct)
            else jax.device_put(x, host)
        )

    return jax.tree.map_with_path(moved, tree)


def _check_one_device(name: str, devices: int) -> None:
    if devices > 1:
        raise ValueError(
            f"Weights in host memory serve only one device, but {name} lies on {devices}. On a "
            "mesh, shard the weights over the devices, and pass paged=True for the state."
        )


class HostArrays:
    """The arrays in a tree that lie in host memory.

    Attributes:
        arrays: Those arrays.
        names: Their paths, for messages.
    """

    def __init__(self, tree: Any, name: str) -> None:
        pairs, self._tree = jax.tree.flatten_with_path(tree)
        self._leaves = [leaf for _, leaf in pairs]
        self._places = [i for i, leaf in enumerate(self._leaves) if paging.is_away(leaf)]
        self.arrays = [self._leaves[i] for i in self._places]
        self.names = [f"{name}{keystr(pairs[i][0])}" for i in self._places]
        for name, array in zip(self.names, self.arrays, strict=True):
            meshes = jax.typeof(array).sharding.mesh, jax.sharding.get_abstract_mesh()
            _check_one_device(name, max(mesh.size for mesh in meshes))

    def replaced_by(self, arrays: list[Any]) -> Any:
        """Returns the tree, with these in their places."""
        new = dict(zip(self._places, arrays, strict=True))
        return jax.tree.unflatten(self._tree, [new.get(i, x) for i, x in enumerate(self._leaves)])


def with_host_weights(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function with no gradient, such as an evaluation, take weights in host memory.

    Each is fetched for each use, and a scan fetches one layer at a time, as under
    :func:`step_in_backward`. Jit the result.

    Args:
        function: Any of its arguments may hold arrays from :func:`to_host`.

    Examples:
        >>> layers, x = quantopt.to_host(jnp.ones((4, 8, 8))), jnp.ones(8)
        >>> def forward(layers, x):
        ...     return jax.lax.scan(lambda x, w: (x @ w, None), x, layers)[0].sum()
        >>> float(jax.jit(quantopt.with_host_weights(forward))(layers, x))
        32768.0
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got a {type(function).__name__}.")

    @functools.wraps(function)
    def fetching(*args: Any, **keywords: Any) -> Any:
        host = HostArrays((args, keywords), "arguments")
        if not host.arrays:
            return function(*args, **keywords)
        if not isinstance(host.arrays[0], jax.core.Tracer):
            raise TypeError("with_host_weights saves memory only under jit. Call jax.jit on it.")

        def on_device(arrays: list[Any]) -> Any:
            args, keywords = host.replaced_by(arrays)
            return function(*args, **keywords)

        jaxpr, shapes = jax.make_jaxpr(on_device, return_shape=True)(
            paging.device_types(host.arrays)
        )
        uses = Uses(Graph(jaxprs.inlined(jaxpr)), range(len(host.arrays)), set())
        warn_of_whole_fetches(uses, host.names)
        model = Evaluation(uses.graph, host.arrays, Fetcher(uses, host.arrays))
        return jax.tree.unflatten(
            jax.tree.structure(shapes), model.finish(uses.graph.jaxpr.outvars)
        )

    return fetching
