"""What every back end computes: decode the moments, apply a rule, and encode them again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from quantopt.ops.codec import grids
from quantopt.ops.codec.dither import dither
from quantopt.ops.operands import Arrays, Operands, Results, leaf_names, split_scalars
from quantopt.ops.outputs import Output
from quantopt.ops.rules import Rule


@dataclasses.dataclass(frozen=True)
class StepSpec:
    """Everything about one leaf's step that is fixed when it is compiled.

    Attributes:
        rule: The recurrence.
        output: What is written besides the moments.
        one_block: The whole leaf is one block, which takes two passes over it.
        coupled_decay: Whether the scalar ``l2`` can be other than zero.
        skippable: Whether the scalar ``skip`` can be other than zero.
        narrow: Whether the leaf's last axis is so short that each block mixes all of it.
    """

    rule: Rule
    output: Output
    one_block: bool = False
    coupled_decay: bool = False
    skippable: bool = False
    narrow: bool = False

    @property
    def reads_param(self) -> bool:
        """Whether the operands must include the parameter."""
        return self.coupled_decay or self.output.reads_param

    def result_types(self, x: Operands) -> Results:
        """Returns the results' shapes and dtypes, sharded as the operands are."""
        arrays = {
            name: _type_of(getattr(x, written.overwrites or "grad")).update(dtype=written.dtype)
            for name, written in self.output.arrays(x).items()
        }
        return Results(*jax.tree.map(_type_of, (x.moments, x.metas)), **arrays)

    def overwritten(self, x: Operands) -> dict[str, str]:
        """Maps each result that takes an operand's memory to that operand, by ``leaf_names``."""
        state = {name: name for name in leaf_names(Results(x.moments, x.metas))}
        arrays = self.output.arrays(x)
        return state | {name: each.overwrites for name, each in arrays.items() if each.overwrites}

    def aliases(self, x: Operands) -> dict[int, int]:
        """Returns ``input_output_aliases`` for a call on the leaves of ``x``."""
        operands, results = leaf_names(x), leaf_names(self.result_types(x))
        return {operands.index(old): results.index(new) for new, old in self.overwritten(x).items()}

    def results(self, x: Operands, leaves: Sequence[object]) -> Results:
        """Groups a kernel's flat results."""
        names = dict.fromkeys(self.output.arrays(x), 0)
        return jax.tree.unflatten(jax.tree.structure(Results(x.moments, x.metas, **names)), leaves)


def _type_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    """Inside ``shard_map``, a result varies over the devices as its operand does."""
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=aval.sharding, manual_axis_type=aval.manual_axis_type
    )


class Blocks(NamedTuple):
    """Where the values that are being stepped lie in their leaf.

    Attributes:
        bits: Width of a code.
        number: Each block's number, as uint32.
        position: Each value's place in its block, as uint32.
        index: Each value's place in the flattened leaf, as uint32. Only outputs read it.
        valid: False for padding, if there is any.
        axis: The axes along which one block lies.
        chosen: Each moment's new grids, if an earlier pass has chosen them.
    """

    bits: int
    number: jax.Array
    position: jax.Array
    index: jax.Array | None  # type: ignore[assignment]
    valid: jax.Array | None = None
    axis: int | tuple[int, ...] = -1
    chosen: Sequence[grids.Choice] = ()


def block_step(
    spec: StepSpec, scalars: Sequence[jax.Array], x: Operands, blocks: Blocks | None
) -> Results:
    """Steps a whole leaf with float moments, or some whole ``blocks`` whose codes are int32."""
    g = gradient(spec, scalars, x)
    direction, new = step_moments(spec, scalars, g, x, blocks)
    index = None if blocks is None else blocks.index
    return new._replace(**write_output(spec, scalars, direction, g, x, index))


def gradient(spec: StepSpec, scalars: Sequence[jax.Array], x: Operands) -> jax.Array:
    """Returns the gradient as the rule sees it."""
    shared = split_scalars(scalars)[0]
    g = x.grad.astype(jnp.float32) * shared.grad_scale
    if not spec.coupled_decay:
        return g
    assert x.param is not None
    return g + x.param.astype(jnp.float32) * shared.l2


def step_moments(
    spec: StepSpec, scalars: Sequence[jax.Array], g: jax.Array, x: Operands, blocks: Blocks | None
) -> tuple[jax.Array, Results]:
    """Returns the direction and the new state. Only this part of a step needs whole blocks."""
    direction, moments = apply_rule(spec, scalars, g, x)
    return direction, stored(spec, scalars, moments, x, blocks)


def apply_rule(
    spec: StepSpec, scalars: Sequence[jax.Array], g: jax.Array, x: Operands
) -> tuple[jax.Array, Arrays]:
    """Returns the direction and the new moments, in float32."""
    own = split_scalars(scalars)[1]
    if not x.metas:
        return spec.rule.step(own, g, tuple(m.astype(jnp.float32) for m in x.moments))
    old_grids = [grids.Grid.unpack(meta) for meta in x.metas]
    values = tuple(map(grids.decode, x.moments, old_grids, spec.rule.moments.values()))
    return spec.rule.step(own, g, spec.rule.allow_for_rounding(own, values, old_grids))


def stored(
    spec: StepSpec,
    scalars: Sequence[jax.Array],
    moments: Arrays,
    x: Operands,
    blocks: Blocks | None,
) -> Results:
    """Returns new moments in the form that those of ``x`` have."""
    if x.metas:
        assert blocks is not None
        codes, metas = [], []
        values, kinds = to_encode(spec, moments, blocks), spec.rule.moments.values()
        for i, (value, kind) in enumerate(zip(values, kinds, strict=True)):
            if blocks.chosen:
                choice = blocks.chosen[i]
            else:
                old = grids.Grid.unpack(x.metas[i])
                choice = grids.choose(value, kind, blocks.bits, old, blocks.axis, spec.narrow)
            offset = dither(kind, i, blocks.number, blocks.position, x.step_count, choice.slow)
            codes.append(grids.encode(value, choice, kind, blocks.bits, offset))
            metas.append(choice.grid.pack())
        new = Results(tuple(codes), tuple(metas))
    else:
        pairs = zip(moments, x.moments, strict=True)
        new = Results(tuple(m.astype(was.dtype) for m, was in pairs), ())
    if spec.skippable:
        keep = functools.partial(jnp.where, split_scalars(scalars)[0].skip != 0)
        new = jax.tree.map(keep, Results(x.moments, x.metas), new)
    return new


def write_output(
    spec: StepSpec,
    scalars: Sequence[jax.Array],
    direction: jax.Array,
    g: jax.Array,
    x: Operands,
    index: jax.Array | None = None,
) -> dict[str, Any]:
    """Returns the output's arrays. ``g`` is the :func:`gradient` that gave the ``direction``.

    A skipped step changes no array, and its update is zero.
    """
    shared = split_scalars(scalars)[0]
    arrays = spec.output.compute(shared, direction, x._replace(grad=g), index)
    if spec.skippable:
        for name, new in arrays.items():
            old = jnp.zeros_like(new) if name == "update" else getattr(x, name)
            arrays[name] = jnp.where(shared.skip != 0, old, new)
    return arrays


def to_encode(spec: StepSpec, moments: Arrays, blocks: Blocks) -> Arrays:
    """Returns the values that stand for new moments in their codes, with zero for padding."""
    values = spec.rule.to_coded(moments)
    if blocks.valid is None:
        return values
    return tuple(jnp.where(blocks.valid, value, jnp.zeros_like(value)) for value in values)
