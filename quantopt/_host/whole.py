"""Finds the host weights that must come to the device all at once, and warns of them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from quantopt._host.uses import Uses, comes_by_layer, has_body, is_scanned, nbytes
from quantopt.report import unit_for

_SLICES = ("slice", "dynamic_slice", "split", "unstack", "gather")
_TOLERATED_SHARE = 0.1


def _sizes(uses: Uses) -> dict[int, int]:
    return {w.number: nbytes(var.aval) for var, w in uses.weights.items() if not w.then}


def fetched_whole(uses: Uses) -> dict[int, str]:
    """Says, by input, why a whole stack or most of the model comes to the device at once."""
    sizes, found = _sizes(uses), dict[int, str]()
    ranks, half = [var.aval.ndim for var in uses.graph.jaxpr.invars], sum(sizes.values()) / 2
    for eqn in uses.eqns:
        name = eqn.primitive.name.replace("remat2", "checkpoint")
        whole = {i: w.number for i, w in uses.read_by(eqn).items() if not comes_by_layer(eqn, i, w)}
        numbers = set(whole.values())
        # One matrix is an embedding or an output layer, which could come in no smaller part.
        head = max((sizes[n] for n in numbers if ranks[n] == 2), default=0)
        is_most = has_body(eqn) and sum(sizes[n] for n in numbers) - head > half
        for i, number in whole.items():
            is_stack = ranks[number] > 2 and (name in _SLICES or is_scanned(eqn, i))
            if is_stack or is_most:
                what = "all its layers" if is_stack else "most of the model"
                found.setdefault(number, f"one {name} fetches {what} from the host at once")
    return found


def warn_of_whole_fetches(uses: Uses, names: Sequence[str]) -> None:
    """Warns if :func:`fetched_whole` finds so much that the saving is in doubt."""
    sizes, found = _sizes(uses), fetched_whole(uses)
    size, total = sum(sizes[number] for number in found), sum(sizes.values())
    if size > _TOLERATED_SHARE * total:
        largest, (unit, scale) = max(found, key=sizes.__getitem__), unit_for(total)
        warnings.warn(
            f"quantopt must fetch {size / scale:.2f} of the {total / scale:.2f} {unit} of host "
            f"weights whole. For {names[largest]}, {found[largest]}. Scan over the first axis of "
            "stacked layers, and put any checkpoint, cond or loop around one layer only.",
            RuntimeWarning,
            stacklevel=4,
        )
