"""bitsandbytes' optimizers, with its option names, defaults and results."""

from __future__ import annotations

import functools
from typing import Any

import optax

from quantopt._engine.storage import FLOAT
from quantopt.clipping import clip_by_percentile
from quantopt.migrate.bitsandbytes_rules import PAGED, UNPAGED
from quantopt.migrate.options import (
    Optimizer,
    agree,
    offer,
    our_options,
)
from quantopt.ops.quantized import Blockwise
from quantopt.optimizers.naming import Builder


def _build(
    name: str,
    rule: Builder,
    /,
    optim_bits: int | None = None,
    min_8bit_size: int = 4096,
    percentile_clipping: int = 100,
    block_wise: bool = True,
    is_paged: bool | None = None,
    args: None = None,
    **options: Any,
) -> Optimizer:
    if args is not None:
        raise ValueError(
            f"args={args!r} is not supported, since it silently replaces other options. Pass "
            "optim_bits, min_8bit_size, percentile_clipping and block_wise themselves."
        )
    if optim_bits not in (None, 8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, got {optim_bits!r}.")
    codec = options.get("codec")
    bits = agree(
        {
            name: 8 if name.endswith("8bit") else 32 if name.endswith("32bit") else None,
            f"optim_bits={optim_bits}": optim_bits,
            f"codec={codec!r}": None if codec is None else 32 if codec == FLOAT else 8,
        }
    )
    if name.startswith(("LAMB", "LARS")) and (name.endswith("8bit") or optim_bits == 8):
        options.setdefault("max_unorm", 0.0)  # Their 8-bit kernels have no limit.
    if bits == 8 and codec in (None, "8bit"):
        options["codec"] = Blockwise(8, 128 if block_wise else None, min_8bit_size)
    elif min_8bit_size != 4096 or not block_wise:
        raise ValueError(
            f"min_8bit_size={min_8bit_size} and block_wise={block_wise} would have no effect with "
            f"codec={codec or FLOAT!r}. Pass optim_bits=8 and no codec, or leave them out."
        )
    paged = options.get("paged")
    asked = {name: name.startswith("Paged") or None, f"is_paged={is_paged}": is_paged}
    tx = rule(**options | {"paged": agree(asked | {f"paged={paged}": paged}) or False})
    if percentile_clipping == 100:
        return tx
    return optax.chain(clip_by_percentile(percentile_clipping), tx)


def _builders() -> dict[str, Builder]:
    return {
        name: offer(
            functools.partial(_build, name, rule),
            rule,
            _build,
            our_options,
            hide=["mask", "is_paged"] if base in UNPAGED else [],
        )
        for base, rule in (PAGED | UNPAGED).items()
        for prefix in ([""] if base in UNPAGED else ["", "Paged"])
        for name in (prefix + base + suffix for suffix in ("", "8bit", "32bit"))
    }


BUILDERS = _builders()
