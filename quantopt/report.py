"""The tables that :func:`~quantopt.memory_report` and :func:`~quantopt.backend_info` return."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from quantopt.ops.backends.base import ISA_VARIABLE

_SHOWN_LEAVES = 20
LARGE = 4096


def unit_for(nbytes: int) -> tuple[str, float]:
    """Returns the unit in which to print sizes of up to ``nbytes``, and the bytes in one."""
    return ("GB", 1e9) if nbytes >= 1e9 else ("MB", 1e6)


def format_table(rows: Sequence[Sequence[str]], last: str = "<") -> list[str]:
    """Returns a line for each row, in columns of which the last is aligned as ``last`` says."""
    *widths, last_width = (max(map(len, column)) for column in zip(*rows, strict=True))
    formats = [*map(str, widths), f"{last}{last_width}"]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


@dataclasses.dataclass(frozen=True, repr=False)
class BackendInfo:
    """What :func:`~quantopt.backend_info` returns.

    Attributes:
        platform: The platform asked about, such as ``"cpu"``.
        backend: What ``backend="auto"`` means there.
        reason: Why.
        isa: The C++ kernel's instruction set, or ``None`` if that kernel is not the one chosen.
        available_isas: The instruction sets that the C++ kernel can run here, best first.
    """

    platform: str
    backend: str
    reason: str
    isa: str | None
    available_isas: tuple[str, ...]

    def __repr__(self) -> str:
        text = f"quantopt on {self.platform}: backend {self.backend!r}, because {self.reason}."
        if self.isa:
            text += (
                f"\nInstruction set: {self.isa} (this machine runs "
                f"{', '.join(self.available_isas)}; {ISA_VARIABLE} overrides)."
            )
        return text


class LeafMemory(NamedTuple):
    """One parameter's state, over all its moments. ``shape`` is that of the stored array."""

    name: str
    shape: tuple[int, ...]
    storage: str
    values: int
    nbytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """What :func:`~quantopt.memory_report` returns.

    Attributes:
        leaves: The ``name``, ``shape``, ``storage``, ``values`` and ``nbytes`` of each parameter's
            moments, for the quantopt optimizers in the state.
        nbytes: Bytes of the whole state, counters and other transformations' arrays included.
        others: The same as ``leaves``, for each other large array, such as an accumulator.
        optax_nbytes: What the state would take in Optax, whose moments have their parameters'
            dtypes. It is ``None`` unless the parameters were given.
        host_nbytes: How much of ``nbytes`` is paged to host memory. It is 0 under ``jax.jit``,
            and for shapes from ``jax.eval_shape``: for those, ask :func:`~quantopt.will_it_fit`.
    """

    leaves: tuple[LeafMemory, ...]
    nbytes: int
    others: tuple[LeafMemory, ...] = ()
    optax_nbytes: int | None = None
    host_nbytes: int = 0

    @property
    def float32_nbytes(self) -> int:
        """What the state would take with float32 moments."""
        return self.nbytes + sum(4 * leaf.values - leaf.nbytes for leaf in self.leaves)

    @property
    def quantized_fraction(self) -> float:
        """The share of the moments' values that are stored as codes."""
        coded = sum(leaf.values for leaf in self.leaves if leaf.storage.endswith("bit"))
        return coded / max(sum(leaf.values for leaf in self.leaves), 1)

    def __repr__(self) -> str:
        largest = sorted(self.leaves + self.others, key=lambda leaf: -leaf.nbytes)
        rows = [("leaf", "shape", "storage", "bytes")] + [
            (leaf.name, str(leaf.shape), leaf.storage, f"{leaf.nbytes:,}")
            for leaf in largest[:_SHOWN_LEAVES]
        ]
        if rest := largest[_SHOWN_LEAVES:]:
            rows.append((f"{len(rest)} smaller leaves", "", "", f"{sum(r.nbytes for r in rest):,}"))
        lines = format_table(rows, last=">") if largest else []
        total = f"State: {self.nbytes:,} bytes"
        if self.leaves:
            full, whose = self.float32_nbytes, "float32"
            if self.optax_nbytes is not None:
                full, whose = self.optax_nbytes, "Optax"
            total += (
                f", {self.nbytes / full:.1%} of the {full:,} that {whose} takes; "
                f"{self.quantized_fraction:.1%} of the moments' values are quantized"
            )
        lines.append(total + ".")
        if self.host_nbytes:
            lines.append(f"Paged to host memory: {self.host_nbytes:,} bytes.")
        return "\n".join(lines)
