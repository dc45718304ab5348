"""Lets a wrapper skip a step inside the kernels, where ``lax.cond`` would copy the state."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from quantopt._engine.notes import Notes


class Skip:
    """A request that state stay as it is.

    Attributes:
        when: A boolean scalar.
        kept: For each array that a kernel wrote under this request, the one that it replaces.
    """

    def __init__(self, when: jax.Array) -> None:
        self.when = when
        self.kept: Notes[Any] = Notes()
        self._trace = get_opaque_trace_state()

    @contextlib.contextmanager
    def requested(self) -> Iterator[None]:
        """Applies this to the optimizers that are called in the block."""
        token = _REQUESTS.set((*_REQUESTS.get(), self))
        try:
            yield
        finally:
            _REQUESTS.reset(token)

    def select(self, old: Any, new: Any) -> Any:
        """Returns the ``old`` state for a skipped step. What a kernel wrote is right already."""

        def select_array(old: Any, new: Any) -> Any:
            if new is old or self.kept.get(new) is old:
                return new
            return jnp.where(self.when, old, new)

        return jax.tree.map(select_array, old, new)


_REQUESTS: contextvars.ContextVar[tuple[Skip, ...]] = contextvars.ContextVar("skips", default=())


def requests() -> list[Skip]:
    """Returns those of the current trace. An inner ``jit`` would cache any that it saw."""
    now = get_opaque_trace_state()
    return [skip for skip in _REQUESTS.get() if skip._trace == now]
