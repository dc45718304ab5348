"""Runs a kernel's PTX on the CPU, with all the threads of its grid in lockstep.

It knows the instructions that our kernels compile to, which never branch, and raises on any other
instruction or modifier. It also raises on an access that is out of bounds or misaligned, and when
one thread block touches a byte that another writes. Approximate instructions come out exact. It is
no card: it says nothing about speed, or about races between the threads of one block.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from ptx_forms import check_form
from ptx_memory import AddressesOnly, GlobalMemory, KernelError

WARP = 32
_SHARED_BYTES = 1 << 16
_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)  # The only one that float32 arithmetic gives.
_IGNORED = {"bar", "barrier", "fence", "griddepcontrol", "elect", "pmevent"}

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvta": lambda a: a,
}
_ORDERED: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Instruction(NamedTuple):
    """``@guard name.modifiers operands``."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]

    @classmethod
    def parse(cls, text: str) -> Instruction:
        """Reads one statement, without its semicolon."""
        match = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S)
        assert match
        name, *modifiers = match[2].split(".")
        operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", match[3])
        return cls(match[1], name, modifiers, operands)

    @property
    def kind(self) -> str:
        """The type of the operands, such as ``f32``."""
        return self.modifiers[-1]


def instructions(ptx: str) -> list[Instruction]:
    """Returns the body of the only kernel in ``ptx``."""
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 :]
    body = re.sub(r"//.*|^\s*\.loc.*|^\$\w+:", "", body, flags=re.M)
    statements = (each.lstrip("{} \t\n").rstrip() for each in body.split(";"))
    parsed = [Instruction.parse(each) for each in statements if each and each[0] != "."]
    parsed = parsed[: [each.name for each in parsed].index("ret")]
    for each in parsed:
        check_form(".".join([each.name, *each.modifiers]))
    return parsed


def _dtype(kind: str) -> np.dtype:
    if kind == "pred":
        return np.dtype(bool)
    return np.dtype(_FLOATS.get(kind) or f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}")


def _names(operand: str) -> list[str]:
    return re.findall(r"[^\s{},]+", operand)


def run(
    ptx: str, buffers: Sequence[np.ndarray], parameters: Sequence[int], blocks: int, threads: int
) -> list[np.ndarray]:
    """Returns the buffers after a launch. Parameter ``i`` points at ``buffers[parameters[i]]``."""
    memory = GlobalMemory(buffers)
    _Grid(memory, parameters, range(blocks), threads).run(ptx)
    return memory.contents()


def ends_written(
    ptx: str, sizes: Sequence[int], parameters: Sequence[int], block: int, threads: int
) -> list[int]:
    """Runs one thread block on buffers of zeros. Returns how far into each it has written."""
    memory = AddressesOnly(sizes)
    _Grid(memory, parameters, range(block, block + 1), threads).run(ptx)
    return memory.ends.tolist()


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0 * x, x), x)


class _Grid:
    """Every register is an array of 64 bits for each thread."""

    def __init__(
        self, memory: AddressesOnly, parameters: Sequence[int], blocks: range, threads: int
    ) -> None:
        self.memory, self._parameters = memory, parameters
        self._shared = np.zeros(len(blocks) * _SHARED_BYTES, np.uint8)
        self._all = np.arange(len(blocks) * threads)
        self._block, self._lane = self._all // threads, self._all % WARP
        self._active = np.ones_like(self._all, bool)
        known = {"%tid.x": self._all % threads, "%ctaid.x": blocks.start + self._block}
        known |= {"%ntid.x": threads, "%ntid.y": 1, "%ntid.z": 1, "%laneid": self._lane}
        self._registers = {name: self._spread(value) for name, value in known.items()}

    def _spread(self, value: Any) -> np.ndarray:
        return np.broadcast_to(np.asarray(value).astype(np.uint64), self._all.shape)

    def _read(self, operand: str, kind: str) -> np.ndarray:
        if operand[0] == "!":
            return ~self._read(operand[1:], kind)
        if operand[0].isdigit() or operand[0] == "-":
            number = int(operand[2:], 16) if operand[:2] == "0f" else int(operand.rstrip("U"), 0)
            bits = self._spread(np.uint64(number % 2**64))
        else:
            bits = self._registers.get(operand, self._spread(0))
        if kind.endswith("x2"):  # Each thread's register holds two values.
            half = _dtype(kind[:-2])
            return bits.astype(f"u{2 * half.itemsize}")[:, None].view(half)
        dtype = _dtype(kind)
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def _write(self, register: str, value: np.ndarray) -> None:
        if value.ndim == 2:
            value = np.ascontiguousarray(value).view(f"u{2 * value.itemsize}")[:, 0]
        bits = value if value.dtype.kind in "biu" else value.view(f"u{value.itemsize}")
        old = self._registers.get(register, self._spread(0))
        self._registers[register] = np.where(self._active, bits.astype(np.uint64), old)

    def run(self, ptx: str) -> None:
        with np.errstate(all="ignore"):
            for instruction in instructions(ptx):
                self.execute(instruction)

    def execute(self, op: Instruction) -> None:
        if op.name in _IGNORED:
            return
        self._active = self._read(op.guard or "1", "pred")
        result = getattr(self, f"_{op.name}", self._elementwise)(op)
        if op.name == "setp" and result.ndim == 2:
            for register, half in zip(op.operands[0].split("|"), result.T, strict=True):
                self._write(register, half)
        elif result is not None:
            self._write(op.operands[0].partition("|")[0], result)

    def _inputs(self, op: Instruction, kind: str = "") -> list[np.ndarray]:
        return [self._read(operand, kind or op.kind) for operand in op.operands[1:]]

    def _elementwise(self, op: Instruction) -> np.ndarray:
        if op.modifiers[-2:-1] == ["f32"]:  # Only the first operand has 16 bits.
            first = self._inputs(op)[0].astype(np.float32)
            return _ELEMENTWISE[op.name](first, self._inputs(op, "f32")[1])
        if op.kind == "f32" and op.name not in ("abs", "neg", "copysign"):
            flush = _flushed if "ftz" in op.modifiers else np.asarray
            result = flush(_ELEMENTWISE[op.name](*map(flush, self._inputs(op))))
            return np.where(np.isnan(result), _NAN, result)
        if "ftz" in op.modifiers:
            return _flushed(_ELEMENTWISE[op.name](*map(_flushed, self._inputs(op))))
        if op.modifiers[0] not in ("wide", "hi"):
            return _ELEMENTWISE[op.name](*self._inputs(op))
        bits, wide = int(op.kind[1:]), f"{op.kind[0]}{2 * int(op.kind[1:])}"
        a, b = (x.astype(_dtype(wide)) for x in self._inputs(op)[:2])
        product, kind = (a * b >> bits, op.kind) if op.modifiers[0] == "hi" else (a * b, wide)
        return product + self._read(op.operands[3], kind) if op.name == "mad" else product

    def _min(self, op: Instruction) -> np.ndarray:
        return (np.minimum if "NaN" in op.modifiers else np.fmin)(*self._inputs(op))

    def _max(self, op: Instruction) -> np.ndarray:
        return (np.maximum if "NaN" in op.modifiers else np.fmax)(*self._inputs(op))

    def _shl(self, op: Instruction) -> np.ndarray:
        value = self._inputs(op)[0]
        return value << self._inputs(op, "u32")[1].astype(value.dtype)

    def _shr(self, op: Instruction) -> np.ndarray:
        value = self._inputs(op)[0]
        return value >> self._inputs(op, "u32")[1].astype(value.dtype)

    def _selp(self, op: Instruction) -> np.ndarray:
        return np.where(self._read(op.operands[3], "pred"), *self._inputs(op)[:2])

    def _setp(self, op: Instruction) -> np.ndarray:
        (a, b), test = self._inputs(op)[:2], op.modifiers[0]
        unordered = (a != a) | (b != b)
        if test in ("nan", "num"):
            result = unordered == (test == "nan")
        else:
            result = _ORDERED[test[:2]](a, b) | (unordered & (test[2:] == "u"))
        if len(op.operands) == 3:
            return result
        return _ELEMENTWISE[op.modifiers[1]](result, self._read(op.operands[3], "pred"))

    def _mov(self, op: Instruction) -> np.ndarray | None:
        targets, sources = map(_names, op.operands)
        if len(targets) == len(sources):
            return self._inputs(op)[0]
        bits = int(op.kind[1:]) // max(len(targets), len(sources))
        if len(sources) > 1:
            parts = [self._read(source, f"u{bits}") for source in sources]
            return np.stack(parts, 1).view(_dtype(op.kind))[:, 0]
        parts = self._inputs(op)[0][:, None].view(f"u{bits // 8}").T
        for target, part in zip(targets, parts, strict=True):
            self._write(target, part)
        return None

    def _cvt(self, op: Instruction) -> np.ndarray:
        to, inputs = op.modifiers[-2], self._inputs(op)
        if to.endswith("x2"):
            return np.stack(inputs[::-1], 1).astype(_dtype(to[:-2])).view(np.uint32)[:, 0]
        if op.kind in _FLOATS and to not in _FLOATS:
            whole = {"rzi": np.trunc, "rni": np.rint}[op.modifiers[0]](inputs[0].astype(np.float64))
            limits = np.iinfo(_dtype(to))
            return np.clip(np.nan_to_num(whole), limits.min, limits.max).astype(_dtype(to))
        return inputs[0].astype(_dtype(to))

    def _bfe(self, op: Instruction) -> np.ndarray:
        value, start, length = self._inputs(op)
        bits = 8 * value.itemsize
        return value << (bits - start - length) >> (bits - length)

    def _bfi(self, op: Instruction) -> np.ndarray:
        field, base, start, length = self._inputs(op)
        mask = ((np.ones_like(base) << length) - 1) << start
        return base & ~mask | field << start & mask

    def _prmt(self, op: Instruction) -> np.ndarray:
        low, high, selector = self._inputs(op)
        nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        picked = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), nibbles & 7, 1)
        return np.where(nibbles & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0]

    def _shfl(self, op: Instruction) -> np.ndarray:
        value, other, clamp, _ = self._inputs(op)
        if (clamp != WARP - 1).any():
            raise NotImplementedError(op)
        lane = {"bfly": self._lane ^ other, "idx": other % WARP}[op.modifiers[1]]
        return value[self._all - self._lane + lane]

    def _redux(self, op: Instruction) -> np.ndarray:
        value, mask = self._inputs(op)[0], self._inputs(op, "u32")[1]
        members = (mask[:, None] >> np.arange(WARP, dtype=np.uint32)) & 1 == 1
        warps = np.repeat(value.reshape(-1, WARP), WARP, 0)
        reduce = {"add": np.sum, "min": np.min, "max": np.max}[op.modifiers[1]]
        return reduce(np.ma.array(warps, mask=~members), 1).data.astype(value.dtype)

    def _address(self, operand: str) -> np.ndarray:
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        return self._read(base, "s64" if "%rd" in base else "s32").astype(np.int64) + int(
            offset or 0
        )

    def _bytes(self, op: Instruction, starts: np.ndarray, size: int) -> tuple[np.ndarray, Any]:
        """Returns a memory, and the places in it of the active threads' bytes."""
        places = starts[self._active, None] + np.arange(size)
        blocks = self._block[self._active, None]
        if any(each.startswith("shared") for each in op.modifiers):
            return self._shared, places + blocks * _SHARED_BYTES
        return self.memory.touch(places, blocks, writes=op.name == "st")

    def _load(self, op: Instruction, register: str, starts: np.ndarray, kind: str) -> None:
        values = np.zeros(self._all.shape, _dtype(kind))
        memory, places = self._bytes(op, starts, values.itemsize)
        values[self._active] = memory[places].view(values.dtype)[:, 0]
        self._write(register, values)

    def _store(self, op: Instruction, register: str, starts: np.ndarray, kind: str) -> None:
        values = self._read(register, kind)[self._active]
        memory, places = self._bytes(op, starts, values.itemsize)
        memory[places] = values[:, None].view(np.uint8)

    def _move(self, op: Instruction, move: Any, registers: str, address: str) -> None:
        names, starts, size = _names(registers), self._address(address), _dtype(op.kind).itemsize
        if (starts[self._active] % (size * len(names))).any():
            raise KernelError(f"an access is misaligned: {op}")
        for i, name in enumerate(names):
            move(op, name, starts + i * size, op.kind)

    def _ld(self, op: Instruction) -> np.ndarray | None:
        if not op.modifiers[0].startswith("param"):
            return self._move(op, self._load, *op.operands[:2])
        number = int(op.operands[1].strip("[]").rpartition("_")[2])
        return self._spread(self.memory.starts[self._parameters[number]])

    def _st(self, op: Instruction) -> None:
        self._move(op, self._store, op.operands[1], op.operands[0])

    def _matrix_rows(self, address: str, matrix: int, row: np.ndarray) -> np.ndarray:
        """Eight lanes give the addresses of the rows of each 8 by 8 matrix of 16-bit cells."""
        return self._address(address)[self._all - self._lane + 8 * matrix + row]

    def _ldmatrix(self, op: Instruction) -> None:
        registers, address = op.operands
        row, pair = np.divmod(self._lane, 4)
        for matrix, register in enumerate(_names(registers)):
            cells = [(row, 2 * pair), (row, 2 * pair + 1)]
            for half, cell in zip(("low", "high"), cells, strict=True):
                y, x = cell[::-1] if "trans" in op.modifiers else cell
                self._load(op, half, self._matrix_rows(address, matrix, y) + 2 * x, "u16")
            self._write(register, self._read("low", "u32") | self._read("high", "u32") << 16)

    def _stmatrix(self, op: Instruction) -> None:
        if "trans" in op.modifiers:
            raise NotImplementedError(op)
        address, registers = op.operands
        row, pair = np.divmod(self._lane, 4)
        for matrix, register in enumerate(_names(registers)):
            self._store(op, register, self._matrix_rows(address, matrix, row) + 4 * pair, "u32")
