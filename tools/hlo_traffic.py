"""Counts the launches of a program compiled for a GPU, and the bytes that they move.

A launch moves its operands and results once. Of an operand that it only slices, or updates in
place, it moves only that part. Loops count once for each turn.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_LINE = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")


class Traffic(NamedTuple):
    """The totals of a program."""

    launches: int
    nbytes: int


class Op(NamedTuple):
    """One line of HLO."""

    name: str
    nbytes: int
    kind: str
    arguments: str
    attributes: str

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
            ops[op[1]] = Op(op[1], _nbytes(op[2]), op[3], op[4], op[5])
    return computations


def count(hlo: str) -> Traffic:
    """Takes the text of a compiled program."""
    computations = parse(hlo)

    def total(name: str) -> Traffic:
        ops, launches, nbytes = computations[name], 0, 0
        for op in ops.values():
            if op.kind == "while":
                turns = int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)[0])
                body = total(op.called("body"))
                launches, nbytes = launches + turns * body.launches, nbytes + turns * body.nbytes
            elif op.kind == "fusion":
                launches, nbytes = (
                    launches + 1,
                    nbytes + _fused(op, computations[op.called("calls")]),
                )
            elif op.kind in ("call", "conditional"):
                raise NotImplementedError(op)
            elif op.kind not in _FREE and "AllocateBuffer" not in op.attributes:
                launches += 1
                nbytes += op.nbytes + sum(ops[operand].nbytes for operand in op.operands)
        return Traffic(launches, nbytes)

    return total("ENTRY")


def _fused(fusion: Op, ops: dict[str, Op]) -> int:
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
        sum(read(op) for op in ops.values() if op.kind == "parameter") + fusion.nbytes - untouched
    )
