"""The tables that :func:`~quantopt.explain` and a backward step's ``explain`` return."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from quantopt.report import format_table

_SHOWN_ALIKE = 8


class LeafExplanation(NamedTuple):
    """One parameter's row. ``why`` names whatever keeps it from the least time and memory."""

    name: str
    shape: tuple[int, ...]
    codec: str
    backend: str
    in_place: bool
    why: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What :func:`~quantopt.explain` returns.

    Attributes:
        leaves: The ``name``, ``shape``, ``codec``, ``backend``, ``in_place`` and ``why`` of each
            parameter. The printed table shortens long runs of leaves that are treated alike.
    """

    leaves: tuple[LeafExplanation, ...]

    def __repr__(self) -> str:
        alike = collections.defaultdict(list)
        for leaf in self.leaves:
            alike[leaf.codec, leaf.backend, "yes" if leaf.in_place else "no", leaf.why].append(leaf)
        rows = [("leaf", "shape", "codec", "backend", "in place", "why")]
        for treatment, leaves in alike.items():
            rows += [(leaf.name, str(leaf.shape), *treatment) for leaf in leaves[:_SHOWN_ALIKE]]
            if rest := leaves[_SHOWN_ALIKE:]:
                rows.append((f"{len(rest)} more", "", *treatment))
        count = sum(leaf.in_place for leaf in self.leaves)
        total = f"{count} of {len(self.leaves)} leaves step in place."
        return "\n".join([*format_table(rows), total])


class LeafTiming(NamedTuple):
    """When one parameter is stepped, and if that is at the end, why."""

    name: str
    shape: tuple[int, ...]
    when: str
    why: str


@dataclasses.dataclass(frozen=True, repr=False)
class BackwardPlan:
    """What the ``explain`` method of :func:`~quantopt.step_in_backward`'s result returns.

    Attributes:
        leaves: The ``name``, ``shape``, ``when`` and ``why`` of each parameter.
        passes: The number of backward passes: 2 if a step needs a norm or a check of finiteness.
    """

    leaves: tuple[LeafTiming, ...]
    passes: int

    def __repr__(self) -> str:
        rows = [(leaf.name, str(leaf.shape), leaf.when, leaf.why) for leaf in self.leaves]
        table = format_table([("leaf", "shape", "stepped", "why"), *rows])
        return "\n".join([*table, f"Backward passes: {self.passes}."])
