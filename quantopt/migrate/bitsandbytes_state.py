"""Decodes the moments in one entry of a bitsandbytes ``state_dict``."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

NESTED = "__bnb_optimizer_quant_state__"
"""The key under which an entry may hold its codes and their tables."""

_BLOCK_SIZES = (256, 2048)  # From release 0.44 on, and before it.


def moments(entry: Mapping[str, Any], names: tuple[str, ...], leaf: str) -> list[np.ndarray]:
    """Returns the float32 moments that our states keep under ``names``."""
    saved = [_decode(part, "1", leaf) for part in _first_moments(entry)]
    saved += [_decode(entry, "2", leaf)] if "state2" in entry else []
    if names == ("mu", "nu", "nu_max") and len(saved) == 2:
        saved.append(saved[1])  # bitsandbytes never kept the maximum.
    if len(saved) != len(names):
        raise ValueError(
            f"The state_dict has {len(saved)} moments for {leaf}, but tx keeps {list(names)}. "
            "Convert to an optimizer of the same family."
        )
    return saved


def _first_moments(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """AdEMAMix stacks its two averages in ``state1``. Returns an entry for each."""
    if np.ndim(entry["state1"]) <= np.ndim(entry.get("state2", entry["state1"])):
        return [entry]
    stacked = [key for key in ("state1", "absmax1") if key in entry]
    return [{**entry, **{key: entry[key][i] for key in stacked}} for i in range(2)]


def _decode(entry: Mapping[str, Any], n: str, name: str) -> np.ndarray:
    codes = np.asarray(entry[f"state{n}"])
    if codes.dtype != np.uint8:
        if f"qmap{n}" in entry:
            raise ValueError(
                f"state{n} of {name} has a code table but type {codes.dtype}. Export it as uint8."
            )
        return codes.astype(np.float32)
    table = np.asarray(entry.get(f"qmap{n}", ()), np.float32)
    if table.shape != (256,):
        raise ValueError(
            f"qmap{n} of {name} has shape {table.shape}, not (256,). Load and save the checkpoint "
            "with a newer bitsandbytes."
        )
    scales = np.asarray(entry.get(f"absmax{n}", entry.get(f"max{n}", ())), np.float32).ravel()
    sizes = _BLOCK_SIZES if f"absmax{n}" in entry else (codes.size,)
    block = next((b for b in sizes if math.ceil(codes.size / b) == scales.size), None)
    if block is None:
        raise ValueError(
            f"state{n} of {name} has {scales.size} scales for {codes.size} codes, which fits no "
            f"block size of bitsandbytes, {_BLOCK_SIZES}. Export the entry whole."
        )
    return table[codes] * np.repeat(scales, block)[: codes.size].reshape(codes.shape)
