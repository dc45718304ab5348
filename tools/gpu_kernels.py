"""Compiles one leaf's step for a card, then runs its PTX on the CPU or counts its instructions.

Import this before JAX: Mosaic GPU reads from the environment where to put its PTX.
"""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

_DUMP = tempfile.TemporaryDirectory()
os.environ |= {"MOSAIC_GPU_DUMP_TO": _DUMP.name, "MOSAIC_GPU_DUMP_PTX": "1"}

import jax  # noqa: E402
import numpy as np  # noqa: E402
import ptx  # noqa: E402
import sass  # noqa: E402

from quantopt._inspect.cards import Card, aimed_at, sharding_on  # noqa: E402
from quantopt.ops import backends  # noqa: E402
from quantopt.ops.backends import mosaic_gpu  # noqa: E402
from quantopt.ops.backends.base import Backend, Target  # noqa: E402
from quantopt.ops.codec.layout import ceil_div  # noqa: E402
from quantopt.ops.operands import Operands, Results  # noqa: E402
from quantopt.ops.step import StepSpec  # noqa: E402

_THREADS = 128


def place(card: Card, tree: Any) -> Any:
    """Returns the shapes of ``tree``, on the card."""
    placed = sharding_on(card)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), tree)


def target_of(card: Card) -> Target:
    """Describes a card to the back ends."""
    return Target("cuda", card.kind, card.capability)


def kernel_for(card: Card) -> Backend | None:
    """Returns the kernel that this JAX has for a card."""
    kernel = backends.choose("auto", target_of(card), *backends.usual_step(), prove=False).backend
    return kernel if kernel.name == "pallas" else None


class Compiled(NamedTuple):
    """A kernel for one step, with the program around it."""

    spec: StepSpec
    x: Operands
    hlo: str
    ptx: str

    @classmethod
    def of(cls, kernel: Backend, card: Card, spec: StepSpec, x: Operands) -> Compiled:
        """Compiles a step."""
        for old in Path(_DUMP.name).iterdir():
            old.unlink()

        def in_place(x: Operands) -> tuple[Operands, list[jax.Array]]:
            """Returns each operand where it came in, so that XLA makes no copy."""
            new, fresh = kernel.step(spec, x, target_of(card)), []
            for name, written in spec.output.arrays(x).items():
                if written.overwrites:
                    x = x._replace(**{written.overwrites: getattr(new, name)})
                else:
                    fresh.append(getattr(new, name))
            return x._replace(moments=new.moments, metas=new.metas), fresh

        step = jax.jit(in_place, donate_argnums=0, keep_unused=True)
        with aimed_at(card):
            options = {"xla_dump_to": _DUMP.name, "xla_dump_emitter_re": "ptx"}
            hlo = step.lower(place(card, x)).compile(options).as_text() or ""
        texts = (path.read_text() for path in Path(_DUMP.name).glob("*.ptx"))
        (text,) = {text for text in texts if re.search(r"\.entry \w*(quantopt_|mosaic_gpu)", text)}
        return cls(spec, x, hlo, text)

    @property
    def blocks(self) -> int:
        """The thread blocks of a launch."""
        if stated := re.search(r"grid_x = (\d+)", self.hlo):
            return int(stated[1])
        return ceil_div(self.x.tiling.blocks, mosaic_gpu.Tile.of(self.x.tiling).rows)

    def _buffers(self) -> tuple[list[Any], list[int], list[int]]:
        """Returns the buffers, and which of them each of the kernel's parameters and results is."""
        buffers = jax.tree.leaves(self.x)
        operands = len(buffers)
        places = {result: operand for operand, result in self.spec.aliases(self.x).items()}
        for i, result in enumerate(jax.tree.leaves(self.spec.result_types(self.x))):
            if i not in places:
                places[i] = len(buffers)
                buffers.append(result)
        results = [places[i] for i in sorted(places)]
        if "mosaic_gpu" not in self.hlo:  # Triton takes operands, results, and two that it ignores.
            return buffers, [*range(operands), *results, 0, 0], results
        # Mosaic GPU takes each buffer that it uses, in the order of first use.
        parameters = list(range(len(buffers)))
        if self.x.seed is not None:  # It is read with the other scalars.
            parameters.insert(2, parameters.pop(operands - 1))
        if self.ptx.count(".param .u64") < len(buffers):
            parameters.remove(Operands._fields.index("step_count"))
        return buffers, parameters, results

    @property
    def copies(self) -> int:
        """The arrays that XLA copies around the kernel."""
        return len(re.findall(r" copy(-start)?\(", self.hlo))

    def run(self) -> Results:
        """Runs the PTX on the CPU."""
        buffers, parameters, results = self._buffers()
        arrays = [
            np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else np.asarray(x)
            for x in buffers
        ]
        arrays[0] = np.pad(arrays[0], (0, -len(arrays[0]) % 4))  # They are read four at a time.
        arrays = ptx.run(self.ptx, arrays, parameters, self.blocks, _THREADS)
        return self.spec.results(self.x, [arrays[i] for i in results])

    def bytes_left_by_last_block(self) -> list[int]:
        """Runs the last thread block alone. Returns how far short of each result's end it stops."""
        buffers, parameters, results = self._buffers()
        sizes = [x.size * x.dtype.itemsize for x in buffers]
        sizes[0] += -sizes[0] % 16
        ends = ptx.ends_written(self.ptx, sizes, parameters, self.blocks - 1, _THREADS)
        return [sizes[i] - ends[i] for i in results]

    def machine_code(self) -> sass.Counts:
        """Returns what each value costs."""
        values_of_a_thread = self.x.grad.size / (_THREADS * self.blocks)
        return sass.count(self.ptx, Path(_DUMP.name), values_of_a_thread)
