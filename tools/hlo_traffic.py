"""Reads a program compiled for a GPU: its launches and their bytes, its products and transfers.

A launch moves its operands and results once. Of an operand that it only slices, or updates in
place, it moves only that part. Loops count once for each iteration.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_ON_HOST = "S(5)"
_LINE = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


class Traffic(NamedTuple):
    """The totals of a program."""

    launches: int
    nbytes: int


class Op(NamedTuple):
    """One line of HLO."""

    name: str
    shape: str
    kind: str
    arguments: str
    attributes: str

    @property
    def nbytes(self) -> int:
        """The size of its results."""
        return _nbytes(self.shape)

    @property
    def lengths(self) -> list[int]:
        """The shape of its first result."""
        return list(map(int, re.findall(r"\d+", re.findall(r"\[(.*?)\]", self.shape)[0])))

    @property
    def turns(self) -> int:
        """The turns of a loop. One that may be skipped counts as one."""
        known = re.findall(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return int(known[0]) if known else 1

    @property
    def operands(self) -> list[str]:
        """The names of its operands."""
        return re.findall(r"%([\w.-]+)", self.arguments)

    def called(self, role: str) -> str:
        """Returns the name of a computation that it calls."""
        return re.findall(rf"{role}=%([\w.-]+)", self.attributes)[0]


def _nbytes(shapes: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", lengths)))
        for bits, lengths in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
    )


def parse(hlo: str) -> dict[str, dict[str, Op]]:
    """Returns each computation's lines by name. The main one is called ``ENTRY``."""
    computations: dict[str, dict[str, Op]] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY)|%(\S+) \(", line):
            ops = computations[header[1] or header[2]] = {}
        elif op := _LINE.match(line):
            ops[op[1]] = Op(op[1], op[2], op[3], op[4], op[5])
    return computations


def count(hlo: str) -> Traffic:
    """Takes the text of a compiled program."""
    computations = parse(hlo)

    def total(name: str) -> Traffic:
        ops, launches, nbytes = computations[name], 0, 0
        for op in ops.values():
            if op.kind == "while":
                turns, body = op.turns, total(op.called("body"))
                launches, nbytes = launches + turns * body.launches, nbytes + turns * body.nbytes
            elif op.kind.endswith(("-done", "-update")):  # Its start has been counted.
                continue
            elif op.kind in ("fusion", "fusion-start"):
                launches, nbytes = launches + 1, nbytes + _fused(computations[op.called("calls")])
            elif op.kind == "copy-start":
                launches, nbytes = launches + 1, nbytes + 2 * ops[op.operands[0]].nbytes
            elif op.kind in ("call", "conditional"):
                raise NotImplementedError(op)
            elif op.kind not in _FREE and "AllocateBuffer" not in op.attributes:
                launches += 1
                nbytes += op.nbytes + sum(ops[operand].nbytes for operand in op.operands)
        return Traffic(launches, nbytes)

    return total("ENTRY")


def _fused(ops: dict[str, Op]) -> int:
    """Takes a fusion's body. An asynchronous one's own shape also lists its operands."""

    def read(op: Op) -> int:
        users = [user for user in ops.values() if op.name in user.operands]
        return min(op.nbytes, sum(read_by(user, op) for user in users))

    def read_by(user: Op, op: Op) -> int:
        if user.kind == "bitcast":
            return read(user)
        if user.operands[0] != op.name:
            return op.nbytes
        parts = {"slice": user.nbytes, "dynamic-slice": user.nbytes, "dynamic-update-slice": 0}
        return parts.get(user.kind, op.nbytes)

    updates = [op for op in ops.values() if op.kind == "dynamic-update-slice"]
    untouched = sum(op.nbytes - ops[op.operands[1]].nbytes for op in updates)
    return (
        sum(read(op) for op in ops.values() if op.kind == "parameter")
        + [*ops.values()][-1].nbytes
        - untouched
    )


def operations(hlo: str) -> int:
    """Returns the operations in matrix products. XLA's own count takes a loop's body only once."""
    computations = parse(hlo)

    def cost(op: Op, ops: dict[str, Op]) -> int:
        if op.kind == "while":
            return op.turns * total(op.called("body"))
        if "__cublas" in op.attributes:
            axes = re.findall(r'"lhs_contracting_dimensions":\[(.*?)\]', op.attributes)[0]
            summed = [ops[op.operands[0]].lengths[int(axis)] for axis in re.findall(r"\d+", axes)]
            return 2 * math.prod(op.lengths) * math.prod(summed)
        return total(op.called("calls")) if "calls=" in op.attributes else 0

    def total(name: str) -> int:
        return sum(cost(op, computations[name]) for op in computations[name].values())

    return total("ENTRY")


def transfers(hlo: str, most: int) -> tuple[int, list[str]]:
    """Returns the number of asynchronous copies to or from the host, and all that is amiss.

    That is whatever else touches host memory, and any copy of over ``most`` bytes in either memory.
    """
    computations, copies, faults = parse(hlo), 0, []
    fused = set(re.findall(r"calls=%([\w.-]+)", hlo))
    for ops in (ops for name, ops in computations.items() if name not in fused):
        for op in ops.values():
            shapes = [op.shape, *(ops[name].shape for name in op.operands if name in ops)]
            is_plumbing = op.kind in {*_FREE, "while"} or op.kind.endswith("-done")
            inner = (
                list(computations[op.called("calls")].values()) if "calls=" in op.attributes else []
            )
            if "_xla_compute_type" in op.attributes:
                faults.append(f"{op.name} computes on the host")
            elif is_plumbing or "AllocateBuffer" in op.attributes:
                continue
            elif not any(_ON_HOST in shape for shape in shapes):
                is_copy = (inner[-1] if inner else op).kind.startswith("copy")
                faults += [f"{op.name} copies {op.shape}"] * (is_copy and op.nbytes > most)
            elif op.kind == "copy-start" and ops[op.operands[0]].nbytes > most:
                faults.append(f"{op.name} copies all of {shapes[1]}")
            elif op.kind == "copy-start" or (
                op.kind == "fusion-start"
                and any("dynamic_slice_config" in each.attributes for each in inner)
            ):
                copies += 1
            else:
                faults.append(f"{op.name} is no asynchronous copy")
    return copies, faults
