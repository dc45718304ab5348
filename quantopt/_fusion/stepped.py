"""The results of the operations that step a leaf, of which only the wanted ones are computed."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Self

from quantopt._fusion.primitive import Args, Operation
from quantopt.ops import reductions
from quantopt.ops.operands import Arrays
from quantopt.ops.sharding import placed_like

TOTALS = frozenset({"squares", "finite"})


class Stepped(NamedTuple):
    """A leaf after its step. Whatever was not asked for is ``None``.

    Attributes:
        moments: The new moments' float values or codes.
        metas: Their metadata.
        update: What to add to the parameter.
        param: The new parameter.
        exact: The update before it was rounded to land on a 16-bit value, if it was.
        correction: The new parameter's next 8 bits, for ``master_weights``.
        squares: The sum of the squares of the update before any rounding.
        finite: Whether that update holds neither NaN nor an infinity.
    """

    moments: Arrays = ()
    metas: Arrays = ()
    update: Any = None
    param: Any = None
    exact: Any = None
    correction: Any = None
    squares: Any = None
    finite: Any = None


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
        """Drops the results that are not wanted, and splits the others as ``x.param`` is."""
        moves: dict[str, Any] = {
            name: placed_like(getattr(new, name), x.param) if name in self.wanted else None
            for name in ("update", "param", "exact")
        }
        if "squares" in self.wanted and new.squares is None:
            moves["squares"] = reductions.sum_of_squares(new.update)
        elif "squares" not in self.wanted:
            moves["squares"] = None
        if "finite" in self.wanted:
            moves["finite"] = reductions.all_finite([new.update])
        return new._replace(**moves, correction=placed_like(new.correction, x.correction))
