"""Masked loads and stores for Mosaic GPU, which has none. They are inline PTX.

Only this file and ``mosaic_maths`` reach outside JAX's public API. It can go once
``jax.experimental.pallas.mosaic_gpu.load`` and ``store`` take offsets and a mask.

The cells of one register must be adjacent, and masked alike.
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

from quantopt.ops.codec.tiles import Addresses

# From JAX 0.12 on, inline code must say that it does not write to an input.
_READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})


def load(ref: Any, at: Addresses) -> jax.Array:
    """Returns the cells, with zero for masked ones."""

    @plgpu.inline_mgpu(
        arg_types=(_READ_ONLY, plgpu.Layout.WG_SPLAT, at.layout),
        return_type=plgpu.ShapeDtypeStruct(at.offsets.shape, ref.dtype, at.layout),
    )
    def emit(context: Any, memory: Any, first: Any, offsets: Any) -> Any:
        access, registers = _Access(memory, first, offsets, at), offsets.registers.copy()
        for number, place in enumerate(np.ndindex(registers.shape)):
            registers[place] = access.load(number)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=offsets.layout, _is_signed=utils.is_signed(ref.dtype)
        )

    return emit(ref, at.first, at.offsets)


def store(ref: Any, at: Addresses, values: jax.Array, fold: bool = False) -> None:
    """Writes the cells. With ``fold``, the right half of the tile is ORed into the left."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WG_SPLAT, at.layout, at.layout))
    def emit(context: Any, memory: Any, first: Any, offsets: Any, values: Any) -> None:
        access, data = _Access(memory, first, offsets, at), list(values.registers.flat)
        if fold:  # A thread holds one row, whose registers are in order.
            data = list(map(arith.ori, data[: len(data) // 2], data[len(data) // 2 :]))
        for number, register in enumerate(data):
            access.store(number, register)

    emit(ref, at.first, at.offsets, values)


def fence() -> None:
    """Keeps ptxas from moving instructions across this point. Only speed depends on that.

    ``pmevent`` merely signals an event to a profiler. NVIDIA does not document that it stays in
    place, so ``tools/compile_gpu.py`` counts the waits. A barrier would move with the loads.
    """

    @plgpu.inline_mgpu()
    def emit(context: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "pmevent 0;", "", has_side_effects=True)

    emit()


class _Access:
    """Moves one register at a time between a thread and an array in global memory."""

    def __init__(self, memory: Any, first: Any, offsets: Any, at: Addresses) -> None:
        self._i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        self._element, self._pitch = ir.MemRefType(memory.type).element_type, at.pitch
        start = arith.muli(arith.extui(i64, first.registers.item()), arith.constant(i64, at.stride))
        self._base = utils.getelementptr(utils.memref_ptr(memory), [start], self._element)
        self._offsets = [vector.extract(register, [], [0]) for register in offsets.registers.flat]
        self._cells = ir.VectorType(offsets.registers.flat[0].type).shape[0]
        bits = self._cells * utils.bitwidth(self._element)
        self._count, self._word = max(bits // 32, 1), ir.IntegerType.get_signless(min(bits, 32))

        # The operands of the assembly are the words, then the address, then the predicate.
        self._words = "{" + ", ".join(f"${i}" for i in range(self._count)) + "}"
        self._address = f"[${self._count}]"
        self._guard = f"@${self._count + 1}" if at.masked else ""
        self._suffix = "global" + f".v{self._count}" * (self._count > 1) + f".b{self._word.width}"

    def _where(self, number: int) -> list[Any]:
        offset, address = self._offsets[number], self._base
        for step in (self._offsets[0], number * self._pitch) if self._pitch else (offset,):
            address = utils.getelementptr(address, [step], self._element)
        return [address, arith.cmpi(arith.CmpIPredicate.sge, offset, arith.constant(self._i32, 0))]

    def load(self, number: int) -> Any:
        zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(self._count) if self._guard)
        several = self._count > 1
        result = llvm.inline_asm(
            llvm.StructType.get_literal([self._i32] * self._count) if several else self._i32,
            self._where(number),
            f"{zeros} {self._guard} ld.{self._suffix} {self._words}, {self._address};",
            "=&r," * self._count + "l,b",
            has_side_effects=True,
        )
        if several:
            words = [llvm.extractvalue(self._i32, result, [i]) for i in range(self._count)]
        else:
            words = [result if self._word.width == 32 else arith.trunci(self._word, result)]
        packed = vector.from_elements(ir.VectorType.get((self._count,), self._word), words)
        return vector.bitcast(ir.VectorType.get((self._cells,), self._element), packed)

    def store(self, number: int, register: Any) -> None:
        packed = vector.bitcast(ir.VectorType.get((self._count,), self._word), register)
        words = [vector.extract(packed, [], [i]) for i in range(self._count)]
        if self._word.width < 32:
            words = [arith.extui(self._i32, word) for word in words]
        llvm.inline_asm(
            ir.Type.parse("!llvm.void"),
            words + self._where(number),
            f"{self._guard} st.{self._suffix} {self._address}, {self._words};",
            "r," * self._count + "l,b",
            has_side_effects=True,
        )
