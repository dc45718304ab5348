"""Reads a ``state_dict`` of torch.optim or bitsandbytes, made of NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import KeyPath

from quantopt._trees import Flat, leaf_name
from quantopt.migrate import bitsandbytes_state

Rearrange = Callable[[KeyPath, np.ndarray], Any]

# The keys under which torch.optim saves the moments of each of our states.
_IN_TORCH: dict[tuple[str, ...], list[str]] = {
    ("mu", "nu"): ["exp_avg", "exp_avg_sq"],
    ("mu", "nu", "nu_max"): ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
    ("trace",): ["momentum_buffer"],
    ("nu",): ["square_avg"],
    ("sum_of_squares",): ["sum"],
    ("mean", "nu"): ["grad_avg", "square_avg"],
}
_TORCH_KEYS = {key for keys in _IN_TORCH.values() for key in keys}


class SavedState:
    """A ``state_dict`` whose entries are matched to the parameters' leaves.

    Attributes:
        count: The steps made, or ``None`` if a schedule needs that and the entries do not say.
        torch_keys: The moments that it holds, if it is of ``torch.optim``.
        unread: Those that nothing has asked for yet.
    """

    class _Leaf(NamedTuple):
        shape: tuple[int, ...]
        entry: Mapping[str, Any]

    def __init__(
        self, state_dict: Mapping[str, Any], params: Any, indices: Any, rearrange: Rearrange | None
    ) -> None:
        entries = {
            int(index): {**present, **entry.get(bitsandbytes_state.NESTED, {})}
            for index, entry in state_dict["state"].items()
            if (present := {key: value for key, value in entry.items() if value is not None})
        }
        for index, entry in entries.items():
            if not ({"state1", "step"} <= entry.keys() or _TORCH_KEYS & entry.keys()):
                raise ValueError(
                    f"Entry {index} of the state_dict has the keys {list(entry)}, but one from "
                    "bitsandbytes has 'step' and 'state1', and one from torch.optim has some of "
                    f"{sorted(_TORCH_KEYS)}. Pass one of those."
                )
        keys = {key for entry in entries.values() for key in entry}
        self.is_bitsandbytes = "state1" in keys
        self.torch_keys = set() if self.is_bitsandbytes else keys - {"step"}
        self.unread = set(self.torch_keys)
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
        steps = [int(entry["step"]) for entry in entries.values() if "step" in entry]
        is_scheduled = any("initial_lr" in group for group in state_dict.get("param_groups", ()))
        # PyTorch's SGD counts no steps. Only its first one differs from the others.
        self.count: Any = max(steps) if steps else None if is_scheduled else min(len(entries), 1)

    def moments(self, path: KeyPath, names: tuple[str, ...]) -> tuple[np.ndarray, ...]:
        """Returns a leaf's moments. One that never had a gradient has zeros."""
        shape, entry = self._leaves[path]
        corrected = "nu" in names and names[0] in (
            "mu",
            "m1",
        )  # Adam and AdEMAMix correct for bias.
        if not entry and corrected and self.count:
            raise ValueError(
                f"The state_dict has no entry for {leaf_name(path)}. Its moments would start from "
                f"zero at step {self.count}, which makes Adam's first steps several times too "
                "large. Check indices, or freeze that leaf in tx with optax.partition."
            )
        if not entry:
            return tuple(np.zeros(shape, np.float32) for _ in names)
        if self.torch_keys:
            saved = self._from_torch(entry, names)
        else:
            saved = bitsandbytes_state.moments(entry, names, leaf_name(path))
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

    def _from_torch(self, entry: Mapping[str, Any], names: tuple[str, ...]) -> list[np.ndarray]:
        keys = _IN_TORCH.get(names, [])
        if not keys or not set(keys) <= entry.keys():
            raise ValueError(
                f"The state_dict has the moments {sorted(self.torch_keys)}, but tx keeps "
                f"{list(names)}. Convert to an optimizer of the same family."
            )
        self.unread -= set(keys)
        return [np.asarray(entry[key], np.float32) for key in keys]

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
    by_size = {_size(entry): index for index, entry in entries.items()}
    sizes = {path: math.prod(shape) for path, shape in shapes.items()}
    if entries and (len(by_size) != len(entries) or len(set(sizes.values())) != len(sizes)):
        raise ValueError(
            "A state_dict holds no names, and some parameters have the same size. Pass indices=, "
            "a tree like params with each leaf's position in the PyTorch optimizer."
        )
    return {path: by_size.get(size, -1) for path, size in sizes.items()}


def _size(entry: Mapping[str, Any]) -> int:
    return next(np.size(entry[key]) for key in ("state2", "state1", *_TORCH_KEYS) if key in entry)
