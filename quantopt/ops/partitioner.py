"""Asks the compiler how automatic mesh axes split a leaf, and runs a step on each shard."""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from quantopt.ops.operands import Operands, Results, Step
from quantopt.ops.sharding import of_results, on_shards, whole_parts
from quantopt.ops.step import StepSpec


def as_compiled(label: str, step: Step, spec: StepSpec, x: Operands, batch: int) -> Results:
    """A ``Runner`` that learns the sharding from the compiler.

    The program that JAX caches does not hold ``step``, which is lowered later, for one shard. So it
    holds a digest of ``label``, which must differ wherever the steps do.
    """
    leaves, tree = jax.tree.flatten(x)
    # Inside a partly manual shard_map, the compiler hands `partition` shardings that have no mesh,
    # so it cannot build a replicated one to fall back on. It can only pass on what it is given.
    # These one-element arrays, one of each rank, are always replicated, and lend it theirs.
    # There are two or more, and each carries a word of the digest.
    ranks = sorted({array.ndim for array in leaves})
    words = np.frombuffer(hashlib.sha512(label.encode()).digest(), np.uint32)
    spares = [jnp.full((1,) * rank, word) for rank, word in zip(ranks, words, strict=False)]
    # The step ignores these second copies. They tell the compiler how to split the gradient.
    hints = jax.tree.leaves((x.moments[:1], x.param))
    count, first_spare = len(leaves), len(leaves) + len(hints)

    def flat_step(step: Step, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(step(jax.tree.unflatten(tree, arrays[:count])))

    def shard_step(step: Step, *arrays: jax.Array) -> list[jax.Array]:
        # The compiler calls this under the user's mesh. Its explicit axes would leave sharding
        # constraints in code that is already partitioned.
        outer = jax.sharding.get_abstract_mesh()
        if not outer.explicit_axes:
            return flat_step(step, *arrays)
        manual = outer.update_axis_types(dict.fromkeys(outer.axis_names, AxisType.Manual))
        with jax.sharding.use_abstract_mesh(manual):
            return flat_step(step, *arrays)

    def partition(mesh: Any, args: Any, results: Any) -> tuple[Any, Any, Any, Any]:
        shapes = jax.tree.unflatten(tree, args[:count])
        given = jax.tree.map(lambda arg: arg.sharding, shapes)
        on_shard = step
        whole = {spare.ndim: spare.sharding for spare in args[first_spare:]}
        if not all(isinstance(arg.sharding, NamedSharding) for arg in args):
            ins = _without_specs(shapes, given, batch) or jax.tree.map(
                lambda arg: whole[arg.ndim], shapes
            )
        else:
            on_shard, specs = on_shards(step, shapes, given, mesh, batch)
            ins = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
        outs = jax.tree.leaves(of_results(spec, shapes, ins))
        flat_ins = *jax.tree.leaves((ins, ins.moments[:1], ins.param)), *whole.values()
        return mesh, functools.partial(shard_step, on_shard), outs, flat_ins

    from jax.experimental.custom_partitioning import custom_partitioning

    call: Any = custom_partitioning(lambda *arrays: flat_step(step, *arrays))
    call.def_partition(partition=partition, sharding_rule=_rule(spec, x, hints, spares))
    return spec.results(x, call(*leaves, *hints, *spares))


def _without_specs(x: Operands, given: Any, batch: int) -> Operands | None:
    """Returns the state's sharding for all arrays, or ``None`` if that would cut blocks."""
    chosen = (*given.moments, given.grad)[0]
    local = chosen.shard_shape(x.grad.shape)
    cuts = zip(x.grad.shape, local, whole_parts(x, batch), strict=True)
    if any(length and parts % (whole // length) for whole, length, parts in cuts):
        return None
    for array in jax.tree.leaves((x.scalars, x.step_count, x.seed)):
        if array.sharding.shard_shape(array.shape)[:batch] != local[:batch]:
            return None
    return given.map_values(lambda _: chosen)


def _rule(spec: StepSpec, x: Operands, hints: list[jax.Array], spares: list[jax.Array]) -> str:
    """Tells the partitioner which axes go together: those of one group, position and length.

    If a result went with the gradient, it would lose its split wherever the two disagree. The exact
    rule, which would tie metadata to its blocks, crashes the compiler when one is cut.
    """

    def axes(array: Any, group: str = "state") -> Any:
        return " ".join(f"{group}{axis}n{length}" for axis, length in enumerate(array.shape))

    lead = axes(x.step_count)
    named = x.map_values(axes)._replace(
        scalars=lead + " scalars",
        step_count=lead,
        seed=None if x.seed is None else lead,
        grad=axes(x.grad, "grad"),
        metas=tuple(axes(meta, "meta") for meta in x.metas),
    )
    ins = jax.tree.leaves(named) + [axes(hint, "grad") for hint in hints]
    ins += [axes(spare, "spare") for spare in spares]
    return f"{', '.join(ins)} -> {', '.join(jax.tree.leaves(of_results(spec, x, named)))}"
