"""Assembles a kernel's PTX, and counts what bounds its speed. Needs ptxas and nvdisasm."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

# Integer, logic and selection instructions share a pipe that takes two cycles for each warp.
_ALU = re.compile(
    r"(IADD3?|VIADD(MNMX)?|LOP3?|SH[FLR]|LEA|PRMT|F?SEL|[IF]SETP?|V?IMNMX3?|FMNMX|IABS|MOV|PLOP3"
    r"|P2R|R2P|SGXT|BMSK|[IF]2[IF]P|CS2R)\b"
)
_TWO_WORDS = re.compile(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)(.*?);\s*/\*.*?\*/\s*/\* (0x\w+) \*/")


class Instruction(NamedTuple):
    """An opcode with its modifiers, its operands, and its second 64-bit word."""

    opcode: str
    operands: str
    word: int

    @property
    def sets(self) -> int:
        """The scoreboard that tells when its result has arrived."""
        return self.word >> 46 & 7

    @property
    def waits_for(self) -> list[int]:
        """The scoreboards that must be clear before it starts."""
        return [board for board in range(6) if self.word >> 52 + board & 1]


class Counts(NamedTuple):
    """Instructions for each value, and a thread's registers, spilled bytes and waits in a row."""

    instructions: float
    alu: float
    registers: int
    spilled: int
    waits: int

    def __str__(self) -> str:
        return (
            f"{self.instructions:.0f} instructions, {self.alu:.0f} on the ALU, {self.registers} "
            f"registers, {self.spilled} bytes spilled, {self.waits} waits"
        )


def count(ptx: str, folder: Path, values: float) -> Counts:
    """Counts a kernel with no branches, each of whose threads steps this many ``values``."""
    source, binary = folder / "kernel.s", folder / "kernel.cubin"
    source.write_text(ptx)
    command = ["ptxas", "-v", "-arch", re.findall(r"\.target (\w+)", ptx)[0], source, "-o", binary]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    listing = subprocess.check_output(["nvdisasm", "-c", "-hex", binary], text=True)
    found = _TWO_WORDS.findall(listing[: listing.rindex("EXIT")])
    code = [Instruction(op, rest, int(word, 16)) for op, rest, word in found if op != "NOP"]
    return Counts(
        instructions=len(code) / values,
        alu=sum(bool(_ALU.match(each.opcode)) for each in code) / values,
        registers=int(re.findall(r"(\d+) registers", log)[0]),
        spilled=int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        waits=waits_in_a_row(code),
    )


def waits_in_a_row(code: list[Instruction]) -> int:
    """Returns how often a thread starts a load only after it has waited for an earlier one.

    A load from an address that all threads share, such as a scalar's, is taken to hit the cache.
    """
    waited, arrives, of_this_thread = 0, dict.fromkeys(range(8), 0), set[str]()
    for each in code:
        waited = max([waited, *(arrives[board] for board in each.waits_for)])
        operands = re.sub(r"^\s*U?P\w+,|desc\[\w+\]", "", each.operands)
        target, *sources = operands.split(",")
        names = re.findall(r"U?R\d+|SR_[A-Z]+", " ".join(sources))
        differs = any(
            n in of_this_thread or n in ("SR_TID", "SR_CTAID", "SR_LANEID") for n in names
        )
        if differs and each.opcode.startswith("LDG"):
            arrives[each.sets] = waited + 1
        if register := re.fullmatch(r"\s*(U?R)(\d+)\s*", target):
            size = 4 if ".128" in each.opcode else 2 if re.search(r"\.64|WIDE", each.opcode) else 1
            written = {f"{register[1]}{int(register[2]) + i}" for i in range(size)}
            of_this_thread = of_this_thread | written if differs else of_this_thread - written
    return waited
