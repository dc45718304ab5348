"""Runs maths that was written for ``(rows, 1)`` columns in Mosaic GPU, which has no such layout.

It holds a value for each row as ``(rows,)``, and must be told the layout of every broadcast. So
the function is traced as it is, and its jaxpr is replayed with those two changes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from quantopt.ops.backends import mosaic_maths, mosaic_memory
from quantopt.ops.codec.layout import ceil_div

_MOST_PARTS = 4


@dataclasses.dataclass(frozen=True)
class TileLayout:
    """How a warpgroup's 128 threads hold a tile. Each holds cells of one row only.

    Attributes:
        lanes: The threads that share a row.
        vector: The adjacent cells in a register.
    """

    lanes: int
    vector: int

    @property
    def cells(self) -> Any:
        """The layout of a value for each cell."""
        rows, columns = 128 // self.lanes, self.lanes * self.vector
        if self.lanes == 32:  # Mosaic refuses an axis of length one among the lanes.
            tiling = plgpu.Tiling(((rows, columns), (self.vector,)))
            return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
        tiling = plgpu.Tiling(((rows, columns), (rows // 4, columns), (self.vector,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    @property
    def rows(self) -> Any:
        """The layout of a value for each row."""
        return self.cells.reduce(1)

    def iota(self, shape: tuple[int, ...]) -> jax.Array:
        """Numbers the last axis of a value for each row, or for each cell."""
        layout = self.cells if len(shape) == 2 else self.rows
        numbers = plgpu.broadcasted_iota(jnp.int32, shape, len(shape) - 1, layout=layout)
        if len(shape) == 1:
            return numbers
        return mosaic_maths.relative_iota(numbers, layout, self.lanes * self.vector)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls ``function``, which sees each ``(rows,)`` argument as a column."""

        def as_column(x: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*x.shape, 1) if x.ndim == 1 else x.shape, x.dtype)

        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(as_column, args))
        results = self._replay(jaxpr, jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def call_in_parts(self, function: Callable[..., Any], *args: Any) -> Any:
        """Like :meth:`call`, for a function with no reductions, on a few columns at a time.

        Given all of a thread's cells at once, ptxas interleaves them and takes over 150 registers.
        """
        width = max(x.shape[1] for x in jax.tree.leaves(args) if x.ndim == 2)
        unit, parts = 4 * self.lanes, []
        columns = unit * ceil_div(width, unit * _MOST_PARTS)
        for start in range(0, width, columns):
            at = slice(start, min(start + columns, width))
            part = jax.tree.map(lambda x, at=at: x[:, at] if x.ndim == 2 else x, args)
            parts.append(self.call(function, *part))
            mosaic_memory.fence()
        return jax.tree.map(lambda *each: mosaic_maths.concatenate(self.cells, *each), *parts)

    def _replay(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            inner = eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")
            operands = read(eqn.invars)
            if eqn.params.get("name") == "next_phase":
                mosaic_memory.fence()
            is_call = inner and not self._ptx(eqn)
            results = self._replay(inner, operands) if is_call else [self._apply(eqn, operands)]
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _ptx(self, eqn: Any) -> list[str] | None:
        """Returns our own code for an operation on each cell or on each row, if we have any."""
        result = eqn.outvars[0].aval
        if not eqn.invars or result.ndim != 2:
            return None
        name, cells = eqn.params.get("name", eqn.primitive.name), min(self.vector, result.shape[1])
        return mosaic_maths.ptx_for(name, cells, eqn.invars[0].aval.dtype, result.dtype)

    def _apply(self, eqn: Any, operands: list[Any]) -> jax.Array:
        name, result = eqn.primitive.name, eqn.outvars[0].aval
        if not name.startswith("reduce_"):
            operands = [self._broadcast(x, result.shape) for x in operands]
        if name in ("broadcast_in_dim", "stop_gradient"):
            return operands[0]
        if ptx := self._ptx(eqn):
            layout = self.cells if operands[0].ndim == 2 else self.rows
            return mosaic_maths.apply(ptx, result.dtype, layout, *operands)
        return eqn.primitive.bind(*operands, **eqn.params)

    def _broadcast(self, x: Any, shape: tuple[int, ...]) -> Any:
        shape = shape[:1] if shape[1:] == (1,) else shape
        if jnp.shape(x) == shape:
            return x
        x = lax.broadcast_in_dim(x, shape, (0,) if jnp.ndim(x) else ())
        return plgpu.layout_cast(x, self.cells if len(shape) == 2 else self.rows)
