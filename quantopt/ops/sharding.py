"""Runs a kernel on each device's shard, whichever way JAX is told about the mesh.

A bare custom call would make the partitioner gather its operands. Manual axes need nothing,
explicit axes show in the types and take ``shard_map``, and automatic axes are known only to the
compiler, which ``partitioner.py`` asks. TPUs do not have that, so there the sharding must be
named, or else is guessed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from quantopt.ops.codec.layout import Layout, Shape
from quantopt.ops.exchange import Exchange
from quantopt.ops.operands import Operands, Results, Step, leaf_names
from quantopt.ops.step import StepSpec

Names = tuple[Any, ...]
Runner = Callable[[Step, StepSpec, Operands, int], Results]
"""Runs a step on each shard along the automatic axes. Its last argument is ``batch``."""


def names_by_axis(spec: Any, ndim: int) -> list[Names]:
    """Returns the mesh axes that shard each of an array's axes."""
    padded = [*spec, *[None] * (ndim - len(spec))]
    return [() if n is None else tuple(n) if isinstance(n, tuple | list) else (n,) for n in padded]


def _ways(names: Names, mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _take(names: Names, length: int, mesh: Any) -> Names:
    """Returns the longest start of ``names`` whose devices divide ``length``."""
    while length % _ways(names, mesh):
        names = names[:-1]
    return names


def _spec(split: list[Names]) -> PartitionSpec:
    return PartitionSpec(*(names[0] if len(names) == 1 else names or None for names in split))


def fit(sharding: NamedSharding, shape: Shape) -> NamedSharding:
    """Returns as much of a parameter's sharding as divides an array of its state."""
    split = zip(names_by_axis(sharding.spec, len(shape)), shape, strict=True)
    return NamedSharding(sharding.mesh, _spec([_take(n, size, sharding.mesh) for n, size in split]))


def placed_like(array: Any, model: Any) -> Any:
    """Splits an array as another is, along explicit mesh axes. Either may be ``None``."""
    if array is None or model is None:
        return array
    now, wanted = jax.typeof(array).sharding, jax.typeof(model).sharding
    if not now.mesh.explicit_axes or now.spec == wanted.spec:
        return array
    return jax.sharding.reshard(array, NamedSharding(now.mesh, wanted.spec))


def _layout(x: Operands, batch: int) -> Layout:
    return Layout.read(*(a.shape[batch:] for a in (x.grad, x.moments[0], x.metas[0])))


def whole_parts(x: Operands, batch: int) -> Shape:
    """Returns, for each axis, the number of equal parts that no block straddles."""
    shape = x.grad.shape
    return (*shape[:batch], *_layout(x, batch).parts) if x.metas else shape


def on_whole_blocks(
    function: Callable[..., Any], layout: Layout, *arrays: jax.Array
) -> tuple[jax.Array, ...]:
    """Calls ``function(layout, *arrays)``, whose reshapes explicit mesh axes would refuse.

    Its results are sharded like the first array, as far as their shapes allow.
    """
    placed = jax.typeof(arrays[0]).sharding
    if not placed.mesh.explicit_axes:
        return function(layout, *arrays)
    whole = fit(placed, layout.parts)
    shard = dataclasses.replace(
        layout,
        shape=whole.shard_shape(layout.shape),
        blocks_per_row=whole.shard_shape(layout.meta_shape)[layout.axis],
    )
    results = on_explicit_shards(
        functools.partial(function, shard),
        placed.mesh,
        in_specs=whole.spec,
        out_specs=whole.spec,
        check_vma=False,
    )(*(jax.sharding.reshard(array, whole) for array in arrays))
    return tuple(jax.sharding.reshard(array, fit(placed, array.shape)) for array in results)


def on_shards(
    step: Step, x: Operands, shardings: Operands, mesh: Any, batch: int
) -> tuple[Step, Operands]:
    """Returns what each device runs, and the specs of its operands. It steps whole blocks."""
    parts = whole_parts(x, batch)
    # Follow the most finely sharded array. The state comes first, so that it wins a tie.
    arrays = jax.tree.leaves((shardings.moments, shardings.param, shardings.grad))
    wanted = max(
        (names_by_axis(s.spec, len(parts)) for s in arrays),
        key=lambda split: _ways(sum(split, ()), mesh),
    )
    split = [_take(names, n, mesh) for names, n in zip(wanted, parts, strict=True)]
    cutting = {axis: names[len(split[axis]) :] for axis, names in enumerate(wanted)}
    left: dict[int, Names] = {}
    for cut, names in cutting.items():
        for name in names:  # This mesh axis would cut blocks. Let it shard another axis.
            others = (a for a in range(batch, len(parts)) if a != cut)
            takers = (a for a in others if parts[a] % _ways((*split[a], name), mesh) == 0)
            if (axis := next(takers, None)) is None:
                left[cut] = (*left.get(cut, ()), name)
            else:
                split[axis] += (name,)
    specs = jax.tree.map(lambda _: _spec(split[:batch]), x).map_values(lambda _: _spec(split))
    return _with_exchange(step, x, specs, left, mesh, batch) if left and x.metas else (step, specs)


def _with_exchange(
    step: Step, x: Operands, specs: Operands, left: dict[int, Names], mesh: Any, batch: int
) -> tuple[Step, Operands]:
    """Keeps the mesh axes that are ``left`` where they are, if the leaf has rows to trade."""
    cut, names = max(left.items(), key=lambda pair: _ways(pair[1], mesh))
    split = names_by_axis(specs.grad, x.grad.ndim)
    shard = NamedSharding(mesh, _spec(split)).shard_shape(x.grad.shape)
    before_blocks = range(batch, min(cut, batch + _layout(x, batch).axis))
    rows = max(before_blocks, key=shard.__getitem__, default=None)
    split[cut] += names
    if rows is None or shard[rows] == 1 or x.grad.shape[cut] % _ways(split[cut], mesh):
        return step, specs  # The devices gather the leaf along these axes, and repeat the work.
    arrays = dict(zip(leaf_names(x), jax.tree.leaves(x), strict=True))
    whole = frozenset(
        name
        for name, array in arrays.items()
        if name in ("scalars", "step_count", "seed") or array.shape[cut] % _ways(split[cut], mesh)
    )
    given = zip(arrays, jax.tree.leaves(specs), strict=True)
    kept = [s if name in whole else _spec(split) for name, s in given]
    specs = jax.tree.unflatten(jax.tree.structure(x), kept)
    return Exchange(names, _ways(names, mesh), cut, rows, whole).around(step), specs


def per_shard(
    step: Step, spec: StepSpec, x: Operands, on_auto_axes: Runner, batch: int = 0
) -> Results:
    """Runs ``step`` on each shard of arrays whose first ``batch`` axes come from ``vmap``."""

    @jax.custom_batching.custom_vmap
    def call(x: Operands) -> Results:
        return _explicit(step, spec, x, on_auto_axes, batch)

    @call.def_vmap
    def _(size: int, batched: list[Operands], x: Operands) -> tuple[Results, Results]:
        # custom_partitioning has no rule for vmap, but takes any leading axes.
        def widen(array: jax.Array, has_axis: bool) -> jax.Array:
            return array if has_axis else jax.lax.broadcast(array, (size,))

        results = per_shard(
            jax.vmap(step), spec, jax.tree.map(widen, x, batched[0]), on_auto_axes, batch + 1
        )
        return results, jax.tree.map(lambda _: True, results)

    return call(x)


def _explicit(step: Step, spec: StepSpec, x: Operands, on_auto_axes: Runner, batch: int) -> Results:
    types = jax.tree.map(lambda array: jax.typeof(array).sharding, x)
    mesh = visible_mesh(x)
    x = _vary_alike(x)
    if not mesh.empty and mesh.are_all_axes_manual:
        return step(x)
    if not mesh.explicit_axes:
        return on_auto_axes(step, spec, x, batch)
    if mesh.auto_axes and jax.sharding.get_abstract_mesh().empty:
        # JAX would fail while lowering, with no hint why.
        raise ValueError(
            f"The mesh has both explicit axes {mesh.explicit_axes} and automatic axes "
            f"{mesh.auto_axes}. Run the step inside `with jax.set_mesh(mesh):`."
        )

    def on_shard(x: Operands) -> Results:
        x = _vary_alike(x)
        return on_auto_axes(step, spec, x, batch) if mesh.auto_axes else step(x)

    def place(array: jax.Array, where: PartitionSpec) -> jax.Array:
        return jax.sharding.reshard(array, NamedSharding(mesh, where))

    exchanging, specs = on_shards(on_shard, x, types, mesh, batch)
    results = on_explicit_shards(
        exchanging,
        mesh,
        in_specs=(specs,),
        out_specs=of_results(spec, x, specs),
        check_vma=bool(varying_axes(x.grad)),  # Only to match a shard_map around this one.
    )(jax.tree.map(place, x, specs))
    was = of_results(spec, x, types)
    return jax.tree.map(lambda array, sharding: place(array, sharding.spec), results, was)


def visible_mesh(x: Operands) -> Any:
    """Returns the mesh that is set, or else that of an operand. It may be empty."""
    operands = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(x))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *operands) if not mesh.empty), current)


def as_named(placed: NamedSharding, step: Step, spec: StepSpec, x: Operands, batch: int) -> Results:
    """A ``Runner`` for a leaf that is sharded as ``placed`` says, or else is moved there."""
    current = jax.sharding.get_abstract_mesh()
    mesh = placed.mesh if current.empty else current
    split = names_by_axis(placed.spec, x.grad.ndim - batch)
    automatic = [tuple(name for name in names if name in mesh.auto_axes) for names in split]
    wanted = NamedSharding(mesh, _spec([()] * batch + automatic))
    shardings = jax.tree.map(lambda _: wanted, x)
    on_shard, specs = on_shards(lambda x: step(_vary_alike(x)), x, shardings, mesh, batch)
    return jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=of_results(spec, x, specs),
        axis_names=set(mesh.auto_axes),
        check_vma=bool(varying_axes(x.grad)),
    )(x)


def by_rows(mesh: Any, x: Operands) -> NamedSharding:
    """Guesses that a leaf's first axis is sharded over all the automatic axes."""
    return NamedSharding(mesh, _spec([tuple(mesh.auto_axes)][: x.grad.ndim]))


def of_results(spec: StepSpec, x: Operands, of_operands: Operands) -> Results:
    """Gives each result the sharding of the operand that it belongs with."""
    values = of_operands.grad if x.param is None else of_operands.param
    arrays = dict.fromkeys(spec.output.arrays(x), values)
    return Results(of_operands.moments, of_operands.metas, **arrays)


def on_explicit_shards(function: Callable[..., Any], mesh: Any, **options: Any) -> Any:
    """Returns ``shard_map`` of ``function``, over each explicit axis that no ``vmap`` has taken."""
    names = {name for name in mesh.explicit_axes if _is_free(mesh, name)}
    return jax.shard_map(function, mesh=mesh, axis_names=names, **options) if names else function


def _is_free(mesh: Any, name: Any) -> bool:
    """``shard_map`` refuses an axis that ``vmap`` maps over. Nothing else in JAX tells which."""
    empty = jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=(), axis_names={name})
    try:
        jax.eval_shape(empty)
    except ValueError:
        return False
    return True


def _vary_alike(x: Operands) -> Operands:
    """Inside ``shard_map``, marks all operands as varying over the devices if one of them does."""
    varying = frozenset().union(*map(varying_axes, jax.tree.leaves(x)))

    def vary(array: jax.Array) -> jax.Array:
        missing = tuple(varying - varying_axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, x)


def varying_axes(array: jax.Array) -> frozenset[Any]:
    """Returns the manual mesh axes along which the devices hold different parts of ``array``."""
    return jax.typeof(array).manual_axis_type.varying
