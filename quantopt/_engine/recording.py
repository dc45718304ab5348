"""Traces an update with a placeholder for each kernel, so that its output can be chosen later.

Whether a kernel may step its parameter depends on what the rest of the chain does with its update.
So the whole update is first traced to a jaxpr, and that is then evaluated with the real kernels.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive, get_opaque_trace_state

from quantopt._engine.leaf import LeafStep
from quantopt._engine.notes import Notes
from quantopt._engine.skipping import Skip
from quantopt.ops.operands import Operands, Results
from quantopt.ops.paging import Pager


@dataclasses.dataclass(eq=False)
class Call:
    """One leaf's call of a kernel.

    Attributes:
        leaf: The step.
        operands: The shapes and dtypes of its operands.
        param: The parameter, as the optimizer was given it.
        skips: The requests to skip that it honours.
        nested: It lies inside a ``cond``, a loop or a ``jit``, and so got no placeholder.
        run: What replaces the placeholder.
    """

    leaf: LeafStep
    operands: Operands
    param: Any
    skips: list[Skip]
    nested: bool
    run: Callable[[Operands], Results] | None = None


class Origin(NamedTuple):
    """The call that made an update, and what has been done to that since.

    Attributes:
        call: The call.
        rounded: It has been rounded stochastically.
        corrections: If ``master_weights`` has taken it, the leaf's old correction and its new one.
    """

    call: Call
    rounded: bool = False
    corrections: tuple[jax.Array, jax.Array] | None = None


class Recording:
    """The calls of one update, in order. Make it inside the trace that it records."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.origins: Notes[Origin] = Notes()
        self._trace = get_opaque_trace_state()

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Records the optimizers that are called in the block."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def update(
        self, leaf: LeafStep, x: Operands, pager: Pager, param: Any, skips: list[Skip]
    ) -> Results:
        """Stands in for ``leaf.update``."""
        nested = self._trace != get_opaque_trace_state()
        call = Call(leaf, jax.tree.map(jax.typeof, x), param, skips, nested)
        self.calls.append(call)
        if nested:
            return leaf.update(x, pager)
        traced, shapes = jax.make_jaxpr(lambda: leaf.update(x, Pager()), return_shape=True)()
        arrays = placeholder.bind(*jax.tree.leaves(x), call=call, avals=tuple(traced.out_avals))
        new: Results = jax.tree.unflatten(jax.tree.structure(shapes), arrays)
        self.origins.add(new.update, Origin(call))
        return new


_CURRENT: contextvars.ContextVar[Recording | None] = contextvars.ContextVar(
    "recording", default=None
)


def current() -> Recording | None:
    """Returns the recording that is being made, if there is one."""
    return _CURRENT.get()


def origin_of(update: object) -> Origin | None:
    """Returns where an update comes from, if it is still what a recorded kernel gave."""
    recording = current()
    return recording.origins.get(update) if recording else None


def pass_on(update: object, origin: Origin) -> None:
    """Declares that the kernel of ``origin`` can apply ``update`` by itself."""
    if recording := current():
        recording.origins.add(update, origin)


class _Placeholder(Primitive):
    """An equation while a call has no ``run``. Evaluating the jaxpr afterwards calls that."""

    multiple_results = True

    def bind(self, *arrays: Any, **params: Any) -> Any:
        call: Call = params["call"]
        if call.run is None:
            return super().bind(*arrays, **params)
        x = jax.tree.unflatten(jax.tree.structure(call.operands), arrays)
        return jax.tree.leaves(call.run(x))


placeholder = _Placeholder("quantopt_placeholder")
placeholder.def_abstract_eval(lambda *operands, call, avals: avals)
