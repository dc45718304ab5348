"""A base class for operations that compute only the results that are wanted."""

from __future__ import annotations

import dataclasses
from typing import Any, Self

from quantopt._fusion.primitive import Args, Operation
from quantopt.ops import reductions
from quantopt.ops.operands import Stepped
from quantopt.ops.sharding import placed_like

TOTALS = frozenset({"squares", "finite"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selective(Operation[Stepped, *Args]):
    """An operation that does less work if fewer of its results are wanted.

    Attributes:
        wanted: Which of ``"update"``, ``"param"``, ``"exact"`` and the ``TOTALS`` it returns.
    """

    wanted: frozenset[str]

    def narrowed(self, used: Stepped) -> Self:
        return dataclasses.replace(
            self, wanted=frozenset(n for n in self.wanted if getattr(used, n))
        )

    def finished(self, new: Stepped, x: Any) -> Stepped:
        """Drops the results that are not wanted, and shards the others like ``x.param``."""
        moves: dict[str, Any] = {
            name: placed_like(getattr(new, name), x.param) if name in self.wanted else None
            for name in ("update", "param", "exact")
        }
        if "squares" in self.wanted and new.squares is None:
            moves["squares"] = reductions.sum_of_squares(new.update)
        elif "squares" not in self.wanted:
            moves["squares"] = None
        if "finite" in self.wanted:
            moves["finite"] = reductions.all_finite([reductions.Product(new.update)])
        return new._replace(**moves, correction=placed_like(new.correction, x.correction))
