"""Masked loads and stores for Mosaic GPU, which has none. They are inline PTX.

Only this file and ``mosaic_maths`` reach outside JAX's public API. It can go once
``jax.experimental.pallas.mosaic_gpu.load`` and ``store`` take offsets and a mask.

Arrays are flat. A cell lies at ``first * stride + offset``, where the product has 64 bits, and a
negative offset masks it. The cells of one register must be adjacent, and masked alike.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

# From JAX 0.12 on, inline code must say that it does not write to an input.
_READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})


def load(ref: Any, first: jax.Array, stride: int, offsets: jax.Array, layout: Any) -> jax.Array:
    """Returns the cells, with zero for masked ones."""

    @plgpu.inline_mgpu(
        arg_types=(_READ_ONLY, plgpu.Layout.WG_SPLAT, layout),
        return_type=plgpu.ShapeDtypeStruct(offsets.shape, ref.dtype, layout),
    )
    def emit(context: Any, memory: Any, first: Any, offsets: Any) -> Any:
        access, registers = _Access(memory, first, stride, offsets), offsets.registers.copy()
        for place, register in np.ndenumerate(offsets.registers):
            registers[place] = access.load(register)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=offsets.layout, _is_signed=utils.is_signed(ref.dtype)
        )

    return emit(ref, first, offsets)


def store(
    ref: Any,
    first: jax.Array,
    stride: int,
    offsets: jax.Array,
    layout: Any,
    values: jax.Array,
    fold: bool = False,
) -> None:
    """Writes the cells. With ``fold``, the right half of the tile is ORed into the left."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT, layout, layout))
    def emit(context: Any, memory: Any, first: Any, offsets: Any, values: Any) -> None:
        access, data = _Access(memory, first, stride, offsets), list(values.registers.flat)
        if fold:  # A thread holds one row, whose registers are in order.
            data = list(map(arith.ori, data[: len(data) // 2], data[len(data) // 2 :]))
        for where, register in zip(offsets.registers.flat, data, strict=False):
            access.store(where, register)

    emit(ref, first, offsets, values)


class _Access:
    """Moves one register at a time between a thread and an array in global memory."""

    def __init__(self, memory: Any, first: Any, stride: int, offsets: Any) -> None:
        self._i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        self._element = ir.MemRefType(memory.type).element_type
        start = arith.muli(arith.extui(i64, first.registers.item()), arith.constant(i64, stride))
        self._base = utils.getelementptr(utils.memref_ptr(memory), [start], self._element)
        self._cells = ir.VectorType(offsets.registers.flat[0].type).shape[0]
        bits = self._cells * utils.bitwidth(self._element)
        self._count, self._word = max(bits // 32, 1), ir.IntegerType.get_signless(min(bits, 32))

        # The operands of the assembly are the words, then the address, then the offset.
        self._words = "{" + ", ".join(f"${i}" for i in range(self._count)) + "}"
        self._address = f"[${self._count}]"
        self._guard = f".reg .pred unmasked; setp.ge.s32 unmasked, ${self._count + 1}, 0;"
        self._suffix = "global" + f".v{self._count}" * (self._count > 1) + f".b{self._word.width}"

    def _where(self, offsets: Any) -> list[Any]:
        offset = vector.extract(offsets, [], [0])
        return [utils.getelementptr(self._base, [offset], self._element), offset]

    def load(self, offsets: Any) -> Any:
        zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(self._count))
        several, load = self._count > 1, f"ld.{self._suffix} {self._words}, {self._address};"
        result = llvm.inline_asm(
            llvm.StructType.get_literal([self._i32] * self._count) if several else self._i32,
            self._where(offsets),
            f"{{ {self._guard} {zeros} @unmasked {load} }}",
            "=&r," * self._count + "l,r",
            has_side_effects=True,
        )
        if several:
            words = [llvm.extractvalue(self._i32, result, [i]) for i in range(self._count)]
        else:
            words = [result if self._word.width == 32 else arith.trunci(self._word, result)]
        packed = vector.from_elements(ir.VectorType.get((self._count,), self._word), words)
        return vector.bitcast(ir.VectorType.get((self._cells,), self._element), packed)

    def store(self, offsets: Any, register: Any) -> None:
        packed = vector.bitcast(ir.VectorType.get((self._count,), self._word), register)
        words = [vector.extract(packed, [], [i]) for i in range(self._count)]
        if self._word.width < 32:
            words = [arith.extui(self._i32, word) for word in words]
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"),
            words + self._where(offsets),
            f"{{ {self._guard} @unmasked st.{self._suffix} {self._address}, {self._words}; }}",
            "r," * self._count + "l,r",
            has_side_effects=True,
        )
