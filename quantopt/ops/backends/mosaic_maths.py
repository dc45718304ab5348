"""Division and square roots that flush denormals to zero, as a CPU's and a TPU's do.

Mosaic GPU's own rescale them, which is a sixth of Adam's instructions. These are inline PTX, and
can go once ``approx_math`` flushes.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

OPERATIONS = ("div", "sqrt")
"""JAX's primitives and PTX's instructions have the same names."""


def apply(operation: str, layout: Any, *operands: jax.Array) -> jax.Array:
    """Applies one of ``OPERATIONS`` to float32 arrays of one shape."""
    places = ", ".join(f"${i}" for i in range(len(operands) + 1))
    code, constraints = f"{operation}.approx.ftz.f32 {places};", "=f" + ",f" * len(operands)

    def on_register(*registers: Any) -> Any:
        result = registers[0]
        for i in range(ir.VectorType(result.type).shape[0]):
            cells = [vector.extract(register, [], [i]) for register in registers]
            result = vector.insert(
                llvm.inline_asm(cells[0].type, cells, code, constraints), result, [], [i]
            )
        return result

    @plgpu.inline_mgpu(
        arg_types=(layout,) * len(operands),
        return_type=plgpu.ShapeDtypeStruct(operands[0].shape, operands[0].dtype, layout),
    )
    def emit(context: Any, *arrays: Any) -> Any:
        registers = arrays[0].registers.copy()
        for place in np.ndindex(registers.shape):
            registers[place] = on_register(*(array.registers[place] for array in arrays))
        return mgpu.FragmentedArray(_registers=registers, _layout=arrays[0].layout, _is_signed=None)

    return emit(*operands)
