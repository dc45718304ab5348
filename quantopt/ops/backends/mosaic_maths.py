"""Inline PTX for the operations on a tile that Mosaic GPU does in more instructions.

Its divisions and roots rescale denormals, where we flush them to zero as a CPU and a TPU do. Its
conversions pass through 16-bit registers, which a GPU does not have.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

# The key is a primitive's or an intrinsic's name, its operands' dtype and its result's. Each line
# of the value makes one 32-bit word of the result, from the same words of the operands.
_PTX = {
    ("div", "float32", "float32"): ["div.approx.ftz.f32 $0, $1, $2;"],
    ("sqrt", "float32", "float32"): ["sqrt.approx.ftz.f32 $0, $1;"],
    # Mosaic's own carry NaN, by an instruction that a T4 lacks. Ours never meet one.
    ("min", "float32", "float32"): ["min.f32 $0, $1, $2;"],
    ("max", "float32", "float32"): ["max.f32 $0, $1, $2;"],
    ("abs_or_zero", "float32", "float32"): ["abs.f32 $0, $1; max.f32 $0, $0, 0f00000000;"],
    # The only NaN that a GPU's arithmetic gives is 0x7fffffff. The kernel's proof checks that.
    ("bits_of_result", "float32", "int32"): ["min.s32 $0, $1, 0x7fc00000;"],
    ("upper_halves", "int32", "bfloat16"): ["prmt.b32 $0, $1, $2, 0x7632;"],
    ("convert_element_type", "bfloat16", "float32"): [
        "shl.b32 $0, $1, 16;",
        "and.b32 $0, $1, 0xffff0000;",
    ],
    ("convert_element_type", "int8", "int32"): [
        f"prmt.b32 $0, $1, 0, {0x8880 + 0x1111 * byte};" for byte in range(4)
    ],
}


def ptx_for(name: str, cells: int, operand: np.dtype, result: np.dtype) -> list[str] | None:
    """Returns our code for an operation, if there is any and a register's cells fill words."""
    fills_words = cells * min(operand.itemsize, result.itemsize) % 4 == 0
    return _PTX.get((name, operand.name, result.name)) if fills_words else None


def apply(ptx: list[str], dtype: np.dtype, layout: Any, *operands: jax.Array) -> jax.Array:
    """Applies what :func:`ptx_for` has returned to arrays of one shape."""
    together = max(operands[0].dtype.itemsize // dtype.itemsize, 1)  # Words that narrow into one.

    def on_register(*registers: Any) -> Any:
        inputs, words = list(map(_words, registers)), list[Any]()
        for i in range(0, len(inputs[0]), together):
            given = [word for each in inputs for word in each[i : i + together]]
            words += [
                llvm.inline_asm(given[0].type, given, line, "=r" + ",r" * len(given))
                for line in ptx
            ]
        packed = vector.from_elements(ir.VectorType.get((len(words),), words[0].type), words)
        cells = ir.VectorType(registers[0].type).shape
        return vector.bitcast(ir.VectorType.get(cells, utils.dtype_to_ir_type(dtype)), packed)

    on_all = np.frompyfunc(on_register, len(operands), 1)
    return _on_registers(on_all, operands, operands[0].shape, dtype, layout)


def concatenate(layout: Any, *parts: jax.Array) -> jax.Array:
    """Joins parts of a tile along its rows, which moves no register."""
    shape = parts[0].shape[0], sum(part.shape[1] for part in parts)
    return _on_registers(
        lambda *each: np.concatenate(each, 1), parts, shape, parts[0].dtype, layout
    )


def relative_iota(numbers: jax.Array, layout: Any, pitch: int) -> jax.Array:
    """Returns a tile's column numbers as the thread's first one plus constants.

    The constants then fold through products. LLVM would turn such sums into ORs, which do not fold,
    so a ``mov`` hides the first number from it.
    """

    def renumbered(registers: np.ndarray) -> np.ndarray:
        new: Any = registers.copy()
        words = _words(registers.flat[0])
        first: Any = llvm.inline_asm(words[0].type, words[:1], "mov.b32 $0, $1;", "=r,r")
        for i, place in enumerate(np.ndindex(new.shape)):
            steps = (arith.constant(first.type, i * pitch + j) for j in range(len(words)))
            new[place] = vector.from_elements(
                new[place].type, [arith.addi(first, n) for n in steps]
            )
        return new

    return _on_registers(renumbered, [numbers], numbers.shape, numbers.dtype, layout)


def _words(register: Any) -> list[Any]:
    count, i32 = utils.bitwidth(register.type) // 32, ir.IntegerType.get_signless(32)
    packed = vector.bitcast(ir.VectorType.get((count,), i32), register)
    return [vector.extract(packed, [], [i]) for i in range(count)]


def _on_registers(
    function: Callable[..., Any], operands: Sequence[jax.Array], shape: Any, dtype: Any, layout: Any
) -> jax.Array:
    """Calls ``function`` on each operand's NumPy array of registers."""

    @plgpu.inline_mgpu(
        arg_types=(layout,) * len(operands),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout),
    )
    def emit(context: Any, *arrays: Any) -> Any:
        registers = function(*(array.registers for array in arrays))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=arrays[0].layout, _is_signed=utils.is_signed(dtype)
        )

    return emit(*operands)
