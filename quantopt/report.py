"""What an optimizer's state costs, and which kernel steps it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax.tree_util import KeyPath

from quantopt._engine.moments import map_our_states, our_states
from quantopt._trees import Flat, leaf_name, short_name
from quantopt.ops import backends, rules
from quantopt.ops.backends import cpu
from quantopt.ops.backends.base import ISA_VARIABLE, Target

_SHOWN_LEAVES = 20
LARGE = 4096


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


def backend_info(device: Any = None) -> BackendInfo:
    """Says which kernel ``backend="auto"`` runs, and why.

    Args:
        device: The ``jax.Device`` to ask about; by default this process's first.
    """
    device = jax.local_devices()[0] if device is None else device
    if not hasattr(device, "platform"):
        raise TypeError(f"device must be one of jax.devices(), got {device!r}.")
    target = Target.of(device)
    choice, isas = backends.choose("auto", target), cpu.load().isas
    isa = (target.isa or isas[0]) if choice.backend is cpu.BACKEND else None
    return BackendInfo(device.platform, choice.backend.name, choice.reason, isa, isas)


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
    """

    leaves: tuple[LeafMemory, ...]
    nbytes: int
    others: tuple[LeafMemory, ...] = ()
    optax_nbytes: int | None = None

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
        return "\n".join([*lines, total + "."])


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0


def _leaves(state: Any) -> Iterator[tuple[KeyPath, LeafMemory]]:
    names = rules.BY_STATE_CLASS[type(state)].moments
    fields = [getattr(state, name + suffix) for suffix in ("", "_meta") for name in names]
    trees = [Flat.of(field) for field in fields if field is not None]
    for i, path in enumerate(trees[0].paths if trees else ()):
        first = trees[0].leaves[i]
        if first is None:
            continue
        # A first moment's dtype is unsigned only where two codes share a byte.
        storage = {"int8": "8bit", "uint8": "4bit"}.get(first.dtype.name, first.dtype.name)
        values = len(names) * math.prod(first.shape) * (2 if storage == "4bit" else 1)
        nbytes = sum(_nbytes(tree.leaves[i]) for tree in trees)
        yield path, LeafMemory(short_name(path), first.shape, storage, values, nbytes)


def _others(state: optax.OptState) -> Iterator[LeafMemory]:
    flat = Flat.of(map_our_states(lambda _: None, state))
    for path, array in zip(flat.paths, flat.leaves, strict=True):
        if _nbytes(array) and array.size >= LARGE:
            yield LeafMemory(
                short_name(path), array.shape, str(array.dtype), array.size, _nbytes(array)
            )


def memory_report(state: optax.OptState, params: optax.Params | None = None) -> MemoryReport:
    """Counts a state's bytes, leaf by leaf. Print the result for a table.

    Args:
        state: Any Optax state. ``jax.eval_shape(tx.init, params)`` gives one without allocating it.
        params: The parameters, or their shapes. With them, the total is compared with what Optax
            would hold, which for bfloat16 weights is half of what float32 takes.

    Examples:
        >>> params = {"w": jnp.ones((64, 1024), jnp.bfloat16)}
        >>> print(quantopt.memory_report(quantopt.lion8bit(1e-4).init(params), params))
        leaf  shape       storage   bytes
        w     (64, 1024)  8bit     67,584
        State: 67,589 bytes, 51.6% of the 131,077 that Optax takes; 100.0% of the moments' ...
    """
    if isinstance(state, optax.GradientTransformation):
        raise TypeError("memory_report takes a state, got an optimizer. Pass tx.init(params).")
    found = [(each, *pair) for each in our_states(state) for pair in _leaves(each)]
    nbytes, optax_nbytes = sum(map(_nbytes, jax.tree.leaves(state))), None
    if params is not None:
        by_path, optax_nbytes = Flat.of(params).by_path(), nbytes
        for each, path, leaf in found:
            if path not in by_path:
                raise ValueError(
                    f"The state has {leaf_name(path)}, but params does not. Pass its own."
                )
            moments = len(rules.BY_STATE_CLASS[type(each)].moments)
            optax_nbytes += moments * _nbytes(by_path[path]) - leaf.nbytes
    leaves = tuple(leaf for _, _, leaf in found)
    return MemoryReport(leaves, nbytes, tuple(_others(state)), optax_nbytes)
