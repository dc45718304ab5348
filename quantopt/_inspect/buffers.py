"""Finds the largest temporary arrays at a step's peak, and the lines of Python that make them."""

from __future__ import annotations

import itertools
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

_VALUE = re.compile(
    r"value: <\d+ ([\w.-]+)(\{[\d,]*\})?[^@]*@0> \(size=(\d+),offset=\d+\): (\w+\[[\d,]*\])"
)
_RANGE = re.compile(r"^ +([\w.-]+)(\{[\d,]*\}):(\d+)-(\d+)$", re.M)


class Buffer(NamedTuple):
    """An array's bytes, its type as XLA writes it, and the file and line that it comes from."""

    nbytes: int
    shape: str
    source: str


def largest_at_peak(lowered: Any, options: dict[str, Any], count: int = 5) -> list[Buffer]:
    """Compiles a step again, and reads XLA's report on its device's buffers."""
    with tempfile.TemporaryDirectory() as folder:
        # The compilation cache would write no report. A pass that does not exist changes its key.
        disabled = filter(None, [options.get("xla_disable_hlo_passes"), Path(folder).name])
        dump = {"xla_dump_to": folder, "xla_disable_hlo_passes": ",".join(disabled)}
        hlo = lowered.compile(options | dump).as_text()
        assignment, ranges = (
            "".join(path.read_text() for path in Path(folder).glob(f"*-{name}.txt"))
            for name in ("buffer-assignment", "live-range")
        )
    allocations = (
        text
        for text in assignment.split("\nallocation ")
        if "parameter" not in text.partition("\n")[0]
    )
    values = {
        (name, index or "{}"): (int(size), shape)
        for text in allocations
        for name, index, size, shape in _VALUE.findall(text)
    }
    spans = {
        (name, index): (int(start), int(end))
        for name, index, start, end in _RANGE.findall(ranges)
        if (name, index) in values
    }
    if not spans:
        return []
    changes = sorted(
        change
        for key, (start, end) in spans.items()
        for change in ((start, values[key][0]), (end + 1, -values[key][0]))
    )
    totals = itertools.accumulate(size for _, size in changes)
    _, (peak, _) = max(zip(totals, changes, strict=True))
    live = sorted(
        (key for key, (start, end) in spans.items() if start <= peak <= end), key=values.__getitem__
    )
    return [Buffer(*values[key], _source(hlo, key[0])) for key in reversed(live[-count:])]


def _source(hlo: str, instruction: str) -> str:
    """Follows an instruction's metadata through the tables at the top of a module."""

    def row(table: str, number: str) -> str:
        return hlo.partition(f"\n{table}\n")[2].split("\n", int(number))[int(number) - 1]

    found = re.search(rf"%{re.escape(instruction)} = [^\n]*stack_frame_id=(\d+)", hlo)
    if not found:
        return f"XLA's {instruction}"
    (location,) = re.findall(r"file_location_id=(\d+)", row("StackFrames", found[1]))
    place = dict(re.findall(r"(\w+)=(\d+)", row("FileLocations", location)))
    file, function = (
        row(f"{t}Names", place[f"{t.lower()}_name_id"]).split('"')[1] for t in ("File", "Function")
    )
    return f"{file}:{place['line']}, in {function}"
