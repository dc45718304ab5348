"""Reads a bitsandbytes ``state_dict`` of NumPy arrays into float32 moments."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import KeyPath

from quantopt._trees import Flat, leaf_name

Rearrange = Callable[[KeyPath, np.ndarray], Any]

_NESTED = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # From release 0.44 on, and before it.


class SavedState:
    """A ``state_dict`` whose entries are matched to the parameters' leaves."""

    class _Leaf(NamedTuple):
        shape: tuple[int, ...]
        entry: Mapping[str, Any]

    def __init__(
        self, state_dict: Mapping[str, Any], params: Any, indices: Any, rearrange: Rearrange | None
    ) -> None:
        entries = {
            int(index): {**entry, **entry.get(_NESTED, {})}
            for index, entry in state_dict["state"].items()
            if entry
        }
        for index, entry in entries.items():
            if "state1" not in entry or "step" not in entry:
                raise ValueError(
                    f"Entry {index} of the state_dict has the keys {list(entry)}, but one from "
                    "bitsandbytes has 'step' and 'state1'. Pass a bitsandbytes optimizer's."
                )
        flat = Flat.of(params)
        shapes = {
            p: np.shape(x) for p, x in zip(flat.paths, flat.leaves, strict=True) if x is not None
        }
        order = _order(flat, shapes, entries, params, indices)
        if unused := sorted(set(entries) - set(order.values())):
            raise ValueError(
                f"Entries {unused} of the state_dict belong to no leaf of params. Name them in "
                "indices, or delete them to drop their moments."
            )
        self._leaves = {p: self._Leaf(shapes[p], entries.get(order[p], {})) for p in shapes}
        self._rearrange = rearrange
        self._betas = {
            path: group.get("betas")
            for group in state_dict.get("param_groups", ())
            for path, index in order.items()
            if index in list(group.get("params", ()))
        }
        self.count = max((int(entry["step"]) for entry in entries.values()), default=0)

    def moments(self, path: KeyPath, names: tuple[str, ...]) -> tuple[np.ndarray, ...]:
        """Returns a leaf's moments. One that never had a gradient has zeros."""
        shape, entry = self._leaves[path]
        corrected = "nu" in names and len(names) > 1  # Adam and AdEMAMix correct for bias.
        if not entry and corrected and self.count:
            raise ValueError(
                f"The state_dict has no entry for {leaf_name(path)}. Its moments would start from "
                f"zero at step {self.count}, which makes Adam's first steps several times too "
                "large. Check indices, or freeze that leaf in tx with optax.partition."
            )
        if not entry:
            return tuple(np.zeros(shape, np.float32) for _ in names)
        saved = [_decode(part, "1", leaf_name(path)) for part in _first_moments(entry)]
        saved += [_decode(entry, "2", leaf_name(path))] if "state2" in entry else []
        if names == ("mu", "nu", "nu_max") and len(saved) == 2:
            saved.append(saved[1])  # bitsandbytes never kept the maximum.
        if len(saved) != len(names):
            raise ValueError(
                f"The state_dict has {len(saved)} moments for {leaf_name(path)}, but tx keeps "
                f"{list(names)}. Convert to an optimizer of the same family."
            )
        if self._rearrange is not None:
            saved = [np.asarray(self._rearrange(path, moment)) for moment in saved]
        if saved[0].shape != shape:
            raise ValueError(
                f"{leaf_name(path)} has shape {shape}, but its moments have {saved[0].shape}. "
                "Check indices, and pass rearrange=, the function that moved the weights over."
            )
        if corrected and int(entry["step"]) != self.count:
            factors = self._catching_up(path, int(entry["step"]))
            saved = [x * factors.get(name, 1.0) for name, x in zip(names, saved, strict=True)]
        return tuple(saved)

    def _catching_up(self, path: KeyPath, steps: int) -> dict[str, float]:
        """Optax has one count. Returns the factors that keep a later leaf's steps their size."""
        if (betas := self._betas.get(path)) is None or not steps:
            raise ValueError(
                f"{leaf_name(path)} has made {steps} of the state_dict's {self.count} steps. To "
                "allow for that, pass the whole state_dict, whose param_groups have the betas."
            )
        first, second = ((1 - float(b) ** self.count) / (1 - float(b) ** steps) for b in betas[:2])
        return {"mu": first, "m1": first, "nu": second, "nu_max": second}

    def norm_history(self, path: KeyPath) -> Any:
        """Returns a leaf's ring of squared norms, or ``None``."""
        return self._leaves[path].entry.get("gnorm_vec") if path in self._leaves else None


def _order(
    flat: Flat,
    shapes: dict[KeyPath, tuple[int, ...]],
    entries: dict[int, Any],
    params: Any,
    indices: Any,
) -> dict[KeyPath, int]:
    """Returns each leaf's index in the ``state_dict``, which holds no names."""
    if indices is not None:
        fix = "Give indices the structure of params."
        given = flat.match(indices, "params", "indices", fix)
        order = {p: int(i) for p, i in zip(given.paths, given.leaves, strict=True) if p in shapes}
        if len(set(order.values())) != len(order):
            raise ValueError(f"indices must differ from leaf to leaf, got {list(order.values())}.")
        return order
    if isinstance(params, list | tuple) and all(len(path) == 1 for path in shapes):
        return {path: i for i, path in enumerate(shapes)}
    by_size = {
        np.size(entry.get("state2", entry["state1"])): index for index, entry in entries.items()
    }
    sizes = {path: math.prod(shape) for path, shape in shapes.items()}
    if len(by_size) != len(entries) or len(set(sizes.values())) != len(sizes):
        raise ValueError(
            "A state_dict holds no names, and some parameters have the same size. Pass indices=, "
            "a tree like params with each leaf's position in the PyTorch optimizer."
        )
    return {path: by_size.get(size, -1) for path, size in sizes.items()}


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
