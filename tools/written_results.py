"""Finds the results of our GPU kernel that nothing writes, in a whole compiled program.

The Mosaic GPU kernel is given no pointer to its results. It writes through its operands, so each
result must be aliased to an operand, and XLA must keep the two in the same memory. It does so
unless it fuses a slice into the call: then the operand may be a part of one array and the result a
part of another. Some releases repair such a pair with a copy, which shows only in their thunks.
"""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import hlo_traffic
from hlo_traffic import Op

from quantopt._inspect.cards import OPTIONS


class Report(NamedTuple):
    """The number of kernel results in a program, and a sentence on each that is never written."""

    results: int
    faults: list[str]


def check(lowered: Any, options: dict[str, Any]) -> Report:
    """Compiles a program that has been lowered for a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        hlo = lowered.compile(OPTIONS | options | {"xla_dump_to": folder}).as_text()
        thunks = "".join(path.read_text() for path in Path(folder).glob("*.thunk_sequence.txt"))
    fused, results, faults, split = set(re.findall(r"calls=%([\w.-]+)", hlo)), 0, [], []
    for name, ops in hlo_traffic.parse(hlo).items():
        for call in (op for op in ops.values() if 'target="mosaic_gpu' in op.attributes):
            aliases = dict(re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", call.attributes))
            for result in range(call.shape.count("[")):
                results += 1
                operand = aliases.get(str(result), aliases.get(""))
                if operand is None:
                    faults.append(f"result {result} of {call.name} is aliased to no operand")
                elif name in fused and _read(ops, call, int(operand)) != _written(
                    ops, call, result
                ):
                    split.append(f"result {result} of {call.name} is not where its operand is")
    return Report(results, faults + (split if len(split) > _repairs(thunks) else []))


def _origin(ops: dict[str, Op], name: str) -> str:
    """Looks through bitcasts. An element of a tuple is named as in ``call#1``."""
    while name in ops and ops[name].kind == "bitcast":
        name = _arguments(ops[name])[0]
    if name in ops and ops[name].kind == "get-tuple-element":
        return ops[name].operands[0] + "#" + re.findall(r"index=(\d+)", ops[name].attributes)[0]
    return name


def _arguments(op: Op) -> list[str]:
    return re.findall(r"%([\w.#-]+)", op.arguments)


def _read(ops: dict[str, Op], call: Op, operand: int) -> list[str]:
    """Returns the array that an operand is sliced from and the indices, or nothing for no slice."""
    source = ops[_origin(ops, _arguments(call)[operand])]
    return [] if source.kind == "parameter" else [_origin(ops, x) for x in _arguments(source)]


def _written(ops: dict[str, Op], call: Op, result: int) -> list[str]:
    """Like :func:`_read`, for the array that a result is written into."""
    for op in (op for op in ops.values() if op.kind == "dynamic-update-slice"):
        array, part, *indices = (_origin(ops, x) for x in _arguments(op))
        if part in (call.name, f"{call.name}#{result}"):
            return [array, *indices]
    return []


def _repairs(thunks: str) -> int:
    """Counts the copies that fusions make just before their custom calls."""
    lines = re.findall(r"^( *)\d+: (k\w+)", thunks, re.M)
    count = 0
    for i, (indent, kind) in enumerate(lines):
        if kind == "kDynamicSliceFusion":
            ends = (j for j in range(i + 1, len(lines)) if len(lines[j][0]) <= len(indent))
            kinds = [kind for _, kind in lines[i + 1 : next(ends, None)]]
            count += kinds.count("kCopy") if kinds[-1:] == ["kCustomCall"] else 0
    return count
