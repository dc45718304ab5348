"""Carries step counts from the parts of one chain to those of another."""

from __future__ import annotations

from typing import Any

import optax

from quantopt.migrate.parts import MOMENTS, like
from quantopt.state import DescentState, saturated


def is_counter(node: Any) -> bool:
    """Whether a state holds nothing but the step count, as a schedule's does."""
    if isinstance(node, optax.MaskedState):
        return is_counter(node.inner_state)
    return isinstance(node, DescentState) or getattr(node, "_fields", None) == ("count",)


def is_optimizer(node: Any) -> bool:
    """Whether a state holds moments that we know, or only a count."""
    return type(node) in MOMENTS or is_counter(node)


def _count_of(node: Any) -> Any:
    if isinstance(node, optax.MaskedState):
        return _count_of(node.inner_state)
    return node.count if "count" in node._fields else None


def with_count(node: Any, count: Any) -> Any:
    """Sets the count of an optimizer's state, if it has one."""
    if isinstance(node, optax.MaskedState):
        return optax.MaskedState(with_count(node.inner_state, count))
    names = [name for name in ("count", "count_m2") if name in node._fields]  # AdEMAMix has two.
    return node._replace(**{name: like(saturated(count), node.count) for name in names})


class Counts:
    """Hands out the step counts of an old chain's parts to those of a new one, in order.

    Optax counts a schedule's steps in a part of its own, and a quantopt optimizer has one count for
    its moments and its schedules.
    """

    def __init__(self, old: list[Any], new: list[Any], given: Any) -> None:
        self._old, self._given = old, given
        counters = [_count_of(part) for part in old if is_counter(part)]
        self._paired = counters if len(counters) == sum(map(is_counter, new)) else []
        self._latest = next(iter(self._from(0)), 0) if given is None else given

    def _from(self, start: int, stop: int | None = None) -> list[int]:
        counts = (_count_of(part) for part in self._old[start:stop] if is_optimizer(part))
        return [int(count) for count in counts if count is not None]

    def for_moments(self, old: Any) -> Any:
        """Returns the count of a part with moments, or else that of the schedule after it."""
        start = next(i for i, part in enumerate(self._old) if part is old)
        later = (i for i, part in enumerate(self._old) if i > start and type(part) in MOMENTS)
        counts = self._from(start, next(later, None))
        if self._given is None and counts:
            if len(set(counts)) > 1 and not self._paired:
                raise ValueError(
                    f"The state's {type(old).__name__} and the schedules after it have made "
                    f"{counts} steps, but tx keeps one count for them. Pass count={counts[0]}, and "
                    "shift the schedule by the difference: lambda count: schedule(count - shift)."
                )
            self._latest = counts[0]
        return self._latest

    def for_counter(self) -> Any:
        """Returns the count of the next part that has nothing else."""
        return self._paired.pop(0) if self._paired and self._given is None else self._latest
