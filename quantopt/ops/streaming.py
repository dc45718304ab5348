"""Steps a leaf a chunk at a time, so that the device never holds all of what the step reads.

That is paged state, an accumulator that is paged or in codes, or an update that is only measured.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from quantopt.ops import chunks, paging, sharding
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import Layout, Shape
from quantopt.ops.operands import Operands, Stepped, split_scalars
from quantopt.ops.ordering import barrier
from quantopt.ops.quantized import decode_array

OnDevice = Callable[[Operands], Stepped]


class Coded(NamedTuple):
    """An accumulator's codes. They can stand for the gradient of a step that has a parameter."""

    codes: jax.Array
    meta: jax.Array

    def layout(self, shape: Shape) -> Layout:
        """Returns the blocks, given the shape of the values."""
        return Layout.read(shape, self.codes.shape, self.meta.shape)


def held_by(x: Operands) -> Stepped:
    """Returns the operands that a step may overwrite, under the names of its results."""
    return Stepped(x.moments, x.metas, param=x.param, correction=x.correction)


def on_part(whole: Operands, part: Stepped, grad: Any, start: Any) -> Operands:
    """Returns the operands for a slice of a leaf, with the random bits that it has in the whole.

    Args:
        whole: The leaf's operands, of which only the scalars are read.
        part: The slice of :func:`held_by` them.
        grad: The slice of the gradient.
        start: The number of values before the slice, as uint32.
    """
    fields = {name: getattr(part, name) for name in ("moments", "metas", "param", "correction")}
    return whole._replace(grad=grad, seed=start + jnp.asarray(whole.seed), **fields)


def stream(step: OnDevice, x: Operands, earlier: Any, skippable: bool) -> Stepped:
    """Steps a leaf once ``earlier`` has left the device. Its state goes back where it came from."""
    if earlier:  # Nothing else keeps the scheduler from starting every leaf's copy at once.
        names = ["moments", "metas"] + ["param"] * paging.is_away(x.param)
        x = x._replace(**barrier(({name: getattr(x, name) for name in names}, earlier))[0])
    step, rows = functools.partial(_with_floats, step), _rows_in_chunk(x)
    if rows is None and not (skippable and paging.is_on_host(x)):
        return _whole(step, x)
    return _in_a_loop(jax.jit(step), x, rows, skippable)


def _with_floats(step: OnDevice, x: Operands) -> Stepped:
    if isinstance(x.grad, Coded):
        x = x._replace(grad=decode_array(*x.grad, x.grad.layout(_shape(x)), MomentKind.VALUE))
    return step(x)


def _shape(x: Operands) -> Shape:
    return jnp.shape(x.param if isinstance(x.grad, Coded) else x.grad)


def _whole(step: OnDevice, x: Operands) -> Stepped:
    new = step(paging.to_device(x))
    moments, metas = paging.beside((new.moments, new.metas), (x.moments, x.metas))
    return new._replace(moments=moments, metas=metas, param=paging.beside(new.param, x.param))


def _rows_in_chunk(x: Operands) -> int | None:
    """Returns a chunk's length along the first axis, or ``None`` for a leaf that goes whole."""
    shape = _shape(x)
    coded = [Coded(x.moments[0], x.metas[0])] if x.metas else []
    coded += [x.grad] if isinstance(x.grad, Coded) else []
    if any(each.layout(shape).axis == 0 for each in coded) or _may_be_split_by_rows(x):
        return None
    return chunks.rows_in_chunk(shape)


def _may_be_split_by_rows(x: Operands) -> bool:
    """Slicing an axis that is sharded would gather it, and automatic axes do not show."""
    mesh = sharding.visible_mesh(x)
    specs = (jax.typeof(array).sharding.spec for array in jax.tree.leaves(x))
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes) or any(any(s[:1]) for s in specs)


def _in_a_loop(step: Any, x: Operands, rows: int | None, skippable: bool) -> Stepped:
    """A skipped step makes no iteration of the loop, so it moves nothing."""
    shape = _shape(x)
    row = np.uint32(math.prod(shape[1:]) % 2**32)

    def read(new: Stepped, start: Any, length: int | None) -> Operands:
        # Whatever the step overwrites must be read from the carry, or XLA copies all of it.
        held = held_by(x)._replace(**_overwritten(new))
        arrays = held, x.grad
        part, grad = paging.part_of(arrays, start, length) if length else paging.to_device(arrays)
        return on_part(x, part, grad, jnp.uint32(start) * row)

    def iteration(new: Stepped, start: Any, length: int | None) -> Stepped:
        part = step(read(new, start, length))
        arrays, parts = (each._replace(squares=None, finite=None) for each in (new, part))
        if length is None:
            return part._replace(**_overwritten(paging.beside(parts, arrays)))
        return paging.with_part(arrays, parts, start)._replace(
            squares=None if new.squares is None else new.squares + part.squares,
            finite=None if new.finite is None else new.finite & part.finite,
        )

    def sweep(new: Stepped) -> Stepped:
        return (
            iteration(new, 0, None)
            if rows is None
            else chunks.sweep(iteration, new, shape[0], rows)
        )

    new = _before_any_iteration(x, lambda: step(read(held_by(x), 0, rows)))
    if not skippable:
        return sweep(new)
    # A branch would copy the arrays, and the sweep's own length must be known.
    once = jnp.where(split_scalars(list(x.scalars))[0].skip == 0, 1, 0)
    return lax.fori_loop(0, once, lambda _, new: sweep(new), new)


def _overwritten(new: Stepped) -> dict[str, Any]:
    names = ("moments", "metas", "param", "correction")
    return {name: getattr(new, name) for name in names if getattr(new, name) is not None}


def _before_any_iteration(x: Operands, one_iteration: Callable[[], Stepped]) -> Stepped:
    """Returns the results of a step that is skipped: the old arrays, and updates of zero."""
    jaxpr, results = jax.make_jaxpr(one_iteration, return_shape=True)()
    types = jax.tree.unflatten(jax.tree.structure(results), jaxpr.out_avals)

    def zeros(aval: Any, shape: Shape) -> Any:
        return None if aval is None else ad.zeros_like_aval(aval.update(shape=shape))

    return Stepped(
        **{name: getattr(x, name) for name in _overwritten(types)},
        update=zeros(types.update, _shape(x)),
        exact=zeros(types.exact, _shape(x)),
        squares=zeros(types.squares, ()),
        finite=None if types.finite is None else ~zeros(types.finite, ()),
    )
