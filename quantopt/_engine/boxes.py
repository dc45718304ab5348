"""Fits the annotations of Flax's boxes to the arrays of state that they hold."""

from __future__ import annotations

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from quantopt.ops import sharding
from quantopt.ops.codec.layout import Shape

_USUAL_SPLIT = 8  # Assumed for a mesh axis whose size is not known.


def _annotations(node: Any) -> dict[str, Any]:
    """Returns the partitioning annotations of a Linen box or an NNX variable, by attribute."""
    if hasattr(node, "replace_boxed") and hasattr(node, "names"):
        return {"names": node.names}
    if hasattr(node, "get_metadata") and hasattr(node, "replace"):
        found = node.get_metadata()
        return {k: found[k] for k in ("out_sharding", "optimizer_sharding") if found.get(k)}
    return {}


def fit_boxes(state: Any, params: Any) -> Any:
    """Drops from Flax annotations the mesh axes that do not divide an array of state.

    Metadata is shorter than its parameter, and Flax raises if a box's spec does not divide it.
    """

    def fit_box(box: Any, param_box: Any) -> Any:
        annotations, arrays = _annotations(box), jax.tree.leaves((box, param_box))
        if not annotations or len(arrays) != 2 or arrays[0].shape == arrays[1].shape:
            return box
        mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()
        fitted = {
            k: _fit(v, arrays[0].shape, arrays[1].shape, mesh) for k, v in annotations.items()
        }
        return box if fitted == annotations else box.replace(**fitted)

    return jax.tree.map(fit_box, state, params, is_leaf=lambda node: bool(_annotations(node)))


def _fit(annotation: Any, shape: Shape, param_shape: Shape, mesh: Any) -> Any:
    if isinstance(annotation, NamedSharding):
        return sharding.fit(annotation, shape)

    def divides(names: sharding.Names, length: int, full: int) -> bool:
        if all(name in mesh.shape for name in names):
            return length % math.prod(mesh.shape[name] for name in names) == 0
        return length % math.gcd(full, _USUAL_SPLIT) == 0

    split = sharding.names_by_axis(annotation, len(shape))
    axes = zip(annotation, split, shape, param_shape, strict=False)
    kept = tuple(entry if divides(names, n, full) else None for entry, names, n, full in axes)
    return PartitionSpec(*kept) if isinstance(annotation, PartitionSpec) else kept
