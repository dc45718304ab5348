"""Makes XLA finish one piece of work before it starts on the next, which bounds temporaries."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_Result = TypeVar("_Result")


def _platform() -> str:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return jax.default_backend() if device is None else device.platform


def is_for_cpu() -> bool:
    """Whether what is being traced will most likely run on a CPU: its mesh's devices, or ours."""
    return _platform() == "cpu"


def in_a_branch(work: Callable[[], _Result], count: jax.Array) -> _Result:
    """Returns ``work()``, from a branch that is always taken.

    A barrier would do, but JAX 0.10 drops barriers too early on a CPU. ``count`` is a step count.
    It stops at 2**31 - 1, which the compiler cannot know.
    """
    always, work = count.astype(jnp.uint32) != np.uint32(0xFFFFFFFF), jax.jit(work)
    return lax.cond(always, work, lambda: jax.tree.map(jnp.zeros_like, work()))


def barrier(arrays: _Result) -> _Result:
    """``lax.optimization_barrier``, but in ``shard_map`` no array comes to vary with another."""
    leaves, tree = jax.tree.flatten(arrays)
    groups = collections.defaultdict(list)
    for i, leaf in enumerate(leaves):
        groups[jax.typeof(leaf).manual_axis_type].append(i)
    passed: dict[int, jax.Array] = {}
    for group in groups.values():
        passed.update(zip(group, lax.optimization_barrier([leaves[i] for i in group]), strict=True))
    return jax.tree.unflatten(tree, [passed[i] for i in range(len(leaves))])


def hold_back(arrays: _Result, earlier: Any) -> _Result:
    """On an accelerator, makes whatever reads ``arrays`` depend on the tree ``earlier`` too."""
    return arrays if is_for_cpu() or not jax.tree.leaves(earlier) else barrier((arrays, earlier))[0]


def after(earlier: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """Returns ``x``, as something that XLA cannot compute until it has ``earlier``.

    A CPU's scheduler starts whatever it can. The factor is always 1, which it cannot know.
    """
    if not is_for_cpu() or not isinstance(x, jax.core.Tracer):
        return x
    return functools.reduce(_after_one, earlier, x)


def after_alike(earlier: Sequence[Any], like: jax.Array, x: jax.Array) -> jax.Array:
    """Like :func:`after`, for those floats that vary over no more of a mesh than ``like`` does."""
    axes = jax.typeof(like).manual_axis_type.varying
    floats = (y for y in earlier if jnp.issubdtype(jax.typeof(y).dtype, jnp.floating))
    return after([y for y in floats if jax.typeof(y).manual_axis_type.varying <= axes], x)


@jax.jit
def _after_one(x: jax.Array, earlier: jax.Array) -> jax.Array:
    return x * (~(earlier.max(initial=0).astype(jnp.float32) > np.inf)).astype(x.dtype)
