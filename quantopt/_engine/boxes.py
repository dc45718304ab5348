"""Fits the axis names of Flax's boxes and Haliax's arrays to the arrays of state that they hold.

Metadata, and 4-bit codes, are shorter than their parameter along its last axes, and Flax raises if
a box's annotation does not divide its array. With a logical name, or no mesh, ``init`` cannot know
how many ways an axis will be split. So it allows for every split that the parameter allows.
"""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from quantopt.ops import sharding
from quantopt.ops.codec.layout import Shape

_MOST_WAYS = 2048  # The most devices that are taken to share one axis.
_LEAST_CODES = 8  # Replicated codes would cost too much, so they allow only for shards this long.
_FSDP = re.compile("embed|fsdp|data|dp")  # The usual names of the axis that is split most ways.
_NNX_KEYS = ("out_sharding", "optimizer_sharding", "sharding_names", "sharding")


def _annotations(node: Any) -> dict[str, Any]:
    """Returns the partitioning annotations of a Linen box or an NNX variable, by attribute."""
    if hasattr(node, "replace_boxed") and hasattr(node, "names"):
        return {"names": node.names}
    if hasattr(node, "get_metadata") and hasattr(node, "replace"):
        return {
            key: value for key, value in node.get_metadata().items() if key in _NNX_KEYS and value
        }
    return {}


def _is_named_array(node: Any) -> bool:
    return hasattr(node, "axes") and hasattr(node, "resolve_axis")


def fit_boxes(state: Any, params: Any, is_codes: bool) -> Any:
    """Returns ``state`` with annotations that divide its arrays on any mesh that ``params`` fit."""

    def fit_box(box: Any, param_box: Any) -> Any:
        annotations, arrays = _annotations(box), jax.tree.leaves((box, param_box))
        if not is_box(box) or len(arrays) != 2 or arrays[0].shape == arrays[1].shape:
            return box
        fit = functools.partial(_fit, box, arrays[0].shape, arrays[1].shape, is_codes)
        if _is_named_array(box):  # Each of its axes needs a name, and has a length.
            axes = zip(
                box.axes, fit([axis.name for axis in box.axes]), arrays[0].shape, strict=True
            )
            named = (type(old)(name or f"{old.name}_blocks", length) for old, name, length in axes)
            return type(box)(arrays[0], tuple(named))
        fitted = {key: fit(value) for key, value in annotations.items()}
        return box if fitted == annotations else box.replace(**fitted)

    def is_box(node: Any) -> bool:
        return bool(_annotations(node)) or _is_named_array(node)

    return jax.tree.map(fit_box, state, params, is_leaf=is_box)


def _fit(box: Any, shape: Shape, param_shape: Shape, is_codes: bool, annotation: Any) -> Any:
    if isinstance(annotation, NamedSharding):
        return sharding.fit(annotation, shape)
    names = [annotation] if isinstance(annotation, str) else list(annotation)
    # MaxText puts the name of its scanned axis back if that is missing, and so shifts the others.
    known = box.get_metadata() if hasattr(box, "get_metadata") else {}
    scanned = known.get("partition_name") if "param_scan_axis" in known else None
    if scanned and scanned not in names:
        names.insert(known["param_scan_axis"], scanned)
    given = len(names)
    names += [None] * (len(shape) - given)
    mesh = getattr(box, "mesh", None) or jax.sharding.get_abstract_mesh()

    for axis, (name, full) in enumerate(zip(tuple(names), param_shape, strict=False)):
        ways = _ways(name, full, mesh)
        if name == scanned or shape[axis] % ways == 0:
            continue
        target = _target(names, name, ways, shape, scanned)
        if target is not None:
            names[axis], names[target] = None, name
        elif not is_codes or shape[axis] % _ways(name, full, mesh, _LEAST_CODES):
            names[axis] = None
    kept = names[:given]  # A name moves only to an earlier axis.
    return PartitionSpec(*kept) if isinstance(annotation, PartitionSpec) else tuple(kept)


def _ways(name: Any, length: int, mesh: Any, least: int = 1) -> int:
    """Returns a multiple of each number of shards, of ``least`` values, that a name may give."""
    (axes,) = sharding.names_by_axis([name], 1)
    if all(axis in mesh.shape for axis in axes):
        return math.prod(mesh.shape[axis] for axis in axes)
    most = min(_MOST_WAYS, length // least)
    return math.lcm(*(n for n in range(1, most + 1) if length % n == 0))


def _target(names: list[Any], name: Any, ways: int, shape: Shape, scanned: Any) -> int | None:
    """Returns an earlier axis that can take a name. It replaces that axis's, if it matters more."""

    def is_fsdp(name: Any) -> bool:
        return bool(_FSDP.search(str(name)))

    earlier = [axis for axis in range(names.index(name)) if shape[axis] % ways == 0]
    free = [axis for axis in earlier if names[axis] is None]
    lesser = [
        axis
        for axis in earlier
        if is_fsdp(name) and not is_fsdp(names[axis]) and names[axis] != scanned
    ]
    return next(iter(free + lesser), None)
