"""The forms of PTX instruction that the emulator models. It refuses all others."""

from __future__ import annotations

import re

_INT, _BITS = r"[su](16|32|64)", r"b(16|32|64)"
_HALF = r"b?f16(x2)?"
_ANY = rf"({_INT}|{_BITS}|f32)"
_STORED = rf"(v[248]\.)?({_ANY}|[bsu]8)"
_NUMBER = r"([su](8|16|32|64)|f32|b?f16)"
_FORMS = [
    rf"(add|sub|min|max|abs|neg)\.{_INT}",
    rf"(mul|mad)\.(lo|hi|wide)\.{_INT}",
    rf"(add|sub|mul|fma)(\.rn)?(\.ftz)?\.(f32|f32x2|{_HALF})",
    r"(add|sub)(\.rn)?\.f32\.b?f16",
    r"(div|rcp|sqrt|rsqrt)\.(rn|approx|full)(\.ftz)?\.f32",
    rf"(abs|neg|copysign)(\.ftz)?\.(f32|{_HALF})",
    r"(min|max)(\.NaN)?\.f32",
    rf"(and|or|xor|not|mov)\.({_BITS}|pred)",
    rf"(mov|selp)\.{_ANY}",
    rf"(shl|shr)\.({_INT}|{_BITS})",
    rf"setp\.((eq|ne|lt|le|gt|ge)u?|nan|num)(\.(and|or|xor))?\.({_ANY}|{_HALF})",
    rf"cvt(\.rn)?\.({_NUMBER}|b?f16x2)\.{_NUMBER}",
    rf"cvt\.r[zn]i\.{_INT}\.f32",
    r"cvta(\.to)?\.global\.u64",
    r"bfe\.[su](32|64)|bfi\.b(32|64)|prmt\.b32",
    r"shfl\.sync\.(bfly|idx)\.b32|redux\.sync\.(add|min|max)\.[su]32",
    rf"ld\.param(::entry)?\.[bu]64|(ld|st)\.(global(\.nc)?\.|shared(::cta)?\.)?{_STORED}",
    r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(::cta)?\.b16",
    # Threads run in lockstep, so these change nothing.
    r"(bar|barrier|fence|griddepcontrol)\..*|elect\.sync|pmevent",
]
_KNOWN = re.compile("|".join(f"(?:{form})" for form in _FORMS))


def check_form(opcode: str) -> None:
    """Raises unless an instruction, such as ``add.rn.f32``, is modelled with all its modifiers."""
    if not _KNOWN.fullmatch(opcode):
        raise NotImplementedError(f"The emulator does not model {opcode}.")
