"""What every back end computes: decode, apply a rule, encode."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops import codecs, stochastic
from quantopt.ops.blocks import MAX_BLOCK, Layout
from quantopt.ops.rules import Rule

Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static half of one leaf's step.

    Attributes:
        rule: The recurrence.
        in_place: Return the new parameter, not the float32 direction.
        one_block: The leaf has a single grid, which takes two passes over it.
        stochastic: In place, round a 16-bit parameter without bias.
    """

    rule: Rule
    in_place: bool = False
    one_block: bool = False
    stochastic: bool = False


class Common(NamedTuple):
    """Scalars that every rule has. The rule's own follow them in one float32 vector.

    The rule sees ``grad_scale * g + l2 * p``, and ``p`` loses ``rate * direction + shrink * p``.
    """

    grad_scale: Any = 1.0
    l2: Any = 0.0
    rate: Any = -1.0
    shrink: Any = 0.0


class Operands(NamedTuple):
    """The arrays of one leaf's step. ``metas`` is empty for float state."""

    scalars: jax.Array
    step_count: jax.Array
    grad: jax.Array
    param: jax.Array | None
    moments: Arrays
    metas: Arrays

    @property
    def layout(self) -> Layout:
        """The blocks of coded state."""
        return Layout.read(self.grad.shape, self.moments[0].shape, self.metas[0].shape)

    def result_types(self, plan: Plan) -> Results:
        """Returns the shapes and types of a kernel's results."""
        out = self.param if plan.in_place else self.grad
        types = jax.tree.map(_type_of, (out, self.moments, self.metas))
        return Results(
            types[0] if plan.in_place else types[0].update(dtype=jnp.float32), *types[1:]
        )

    def aliases(self, plan: Plan) -> dict[int, int]:
        """Maps each operand that is changed in place to its result, both counted as leaves."""
        first = 3 if self.param is None else 4
        state = {first + i: 1 + i for i in range(len(self.moments) + len(self.metas))}
        return {3: 0, **state} if plan.in_place else state

    def results(self, leaves: Sequence[Any]) -> Results:
        """Groups a kernel's flat results."""
        end = 1 + len(self.moments)
        return Results(leaves[0], tuple(leaves[1:end]), tuple(leaves[end:]))


def _type_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    """Inside ``shard_map``, a result varies over the devices as its operand does."""
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(
        x.shape, x.dtype, sharding=aval.sharding, manual_axis_type=aval.manual_axis_type
    )


class Results(NamedTuple):
    """The direction or the new parameter, and the new state."""

    out: Any
    moments: Arrays
    metas: Arrays


class Blocks(NamedTuple):
    """Where values lie in their leaf.

    Attributes:
        bits: Width of a code.
        number: Each block's number, as uint32.
        position: Each value's place in its block, as uint32.
        valid: False for padding, if there is any.
        axis: The axes along which one block lies.
    """

    bits: int
    number: jax.Array
    position: jax.Array
    valid: jax.Array | None = None
    axis: int | tuple[int, ...] = -1


Kernel = Callable[[Plan, Operands], Results]


def to_update(common: Common, direction: jax.Array, param: jax.Array | None) -> jax.Array:
    """Returns what to add to the parameter. Pass ``None`` for one that does not decay."""
    dtype = direction.dtype
    update = -jnp.asarray(common.rate, dtype) * direction
    if param is None:
        return update
    return update - jnp.asarray(common.shrink, dtype) * param.astype(dtype)


def block_step(plan: Plan, scalars: Sequence[Any], x: Operands, blocks: Blocks | None) -> Results:
    """Steps float state of any shape, or whole ``blocks`` of int32 codes."""
    common = Common(*scalars[: len(Common._fields)])
    rule = plan.rule
    g = common.grad_scale * x.grad.astype(jnp.float32)
    if x.param is not None:
        g += common.l2 * x.param.astype(jnp.float32)

    grids = [codecs.Grid.unpack(meta) for meta in x.metas]
    if not x.metas:
        old = tuple(m.astype(jnp.float32) for m in x.moments)
    else:
        old = rule.from_coded(tuple(map(codecs.decode, x.moments, grids)))
    out, new = rule.step(scalars[len(common) :], g, old)

    if plan.in_place:
        assert x.param is not None
        out = x.param.astype(jnp.float32) + to_update(common, out, x.param)
        if plan.stochastic:
            index = (
                None if blocks is None else blocks.number * np.uint32(MAX_BLOCK) + blocks.position
            )
            out = stochastic.round_to(out, x.param.dtype, x.step_count, index)
        out = out.astype(x.param.dtype)
    if blocks is None or not x.metas:
        return Results(
            out, tuple(m.astype(o.dtype) for m, o in zip(new, x.moments, strict=True)), ()
        )

    codes, metas = [], []
    for value, kind, previous in zip(rule.to_coded(new), rule.moments.values(), grids, strict=True):
        if blocks.valid is not None:
            value = jnp.where(blocks.valid, value, jnp.zeros_like(value))
        offset = codecs.dither(kind, blocks.number, blocks.position, x.step_count)
        code, grid = codecs.encode(value, kind, blocks.bits, offset, previous, blocks.axis)
        codes.append(code)
        metas.append(grid.pack())
    return Results(out, tuple(codes), tuple(metas))
