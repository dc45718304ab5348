"""Applies a jaxpr's equations, with a new copy on the device of each weight that they read.

XLA would start all copies at once, and merge those of one weight, which keeps the whole model on
the device. So each copy follows a barrier that ties it to an activation a little earlier. Large
residuals go to the host, and come back for the backward pass in the same way.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import Equation, Run, counts_of, variable
from quantopt._fusion.primitive import Operation, bind
from quantopt._host.uses import Uses, Weight, comes_by_layer, has_body, is_scanned, nbytes
from quantopt.ops import paging
from quantopt.ops.ordering import barrier, hold_back, is_for_cpu

AHEAD = 1 << 28
"""The bytes by which copies may run ahead of the work that needs them."""


class _Fetch(NamedTuple):
    """One equation's copies and activations, and what was sent to the host just before it."""

    copies: dict[int, jax.Array]
    activations: list[jax.Array]
    sent: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class _InHostProgram(Operation[jax.Array, jax.Array]):
    """Returns its operand. It has the program's donated arrays paired within their own memories."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x

    @property
    def may_use_host(self) -> bool:
        return True


class Fetcher:
    """The ``run`` of an ``Evaluation``, in which a weight's value is its array on the host.

    Args:
        uses: What is known about the jaxpr.
        inputs: Its first inputs, each in either memory.
    """

    def __init__(self, uses: Uses, inputs: Sequence[Any]) -> None:
        self.uses, self.inputs = uses, inputs
        self._residuals: dict[Any, jax.Array] = {}
        self._recent: collections.deque[_Fetch] = collections.deque()
        self._sent: list[jax.Array] = []
        self._last_copies: dict[int, jax.Array] = {}

    def __call__(self, eqn: Equation, operands: list[Any], run: Run | None = None) -> Sequence[Any]:
        """Applies an equation, or else ``run``, which must fetch a scan's slices itself."""
        uses = self.uses
        if eqn.outvars and (weight := uses.weights.get(eqn.outvars[0])):
            return [self.inputs[weight.number]]
        operands, to_send = self._fetched(eqn, operands), uses.stacked_residuals(eqn)
        pairs = zip(eqn.invars, operands, strict=True)
        if run is None and (to_send or any(paging.is_away(x, atom.aval) for atom, x in pairs)):
            results: Sequence[Any] = _scan(eqn, operands, to_send)
        else:
            results = (run or jaxprs.rebind)(eqn, operands)
        for i, (var, x) in enumerate(zip(eqn.outvars, results, strict=True)):
            if i in to_send:
                self._residuals[var] = x
            elif var in uses.residuals and not paging.is_on_host(x):
                self._residuals[var] = jax.device_put(x, paging.Space.Host)
                self._sent.append(self._residuals[var])
        return results

    def one(self) -> jax.Array:
        """Returns a 1 to seed the backward pass with, which marks the program if that is needed."""
        one = jnp.ones((), jnp.float32)
        return bind(_InHostProgram(), one) if self.uses.weights else one

    def last_copy(self, number: int) -> jax.Array | None:
        """Returns the copy of a weight that the backward pass has last read, for its step."""
        return self._last_copies.pop(id(self.inputs[number]), None)

    def _fetched(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        """Returns the operands, with only those left on the host that a scan takes in slices."""
        uses, operands = self.uses, list(operands)
        is_backward = jaxprs.reads(eqn.invars, uses.backward)
        whole = {i: w for i, w in uses.read_by(eqn).items() if not comes_by_layer(eqn, i, w)}
        for i, atom in enumerate(map(variable, eqn.invars) if is_backward else ()):
            if atom in self._residuals:
                operands[i] = self._residuals[atom]
                whole |= {} if is_scanned(eqn, i) else {i: Weight(-1)}
        if not whole:
            return operands
        among = uses.backward if is_backward else uses.active
        activations = {
            i: x
            for i, (atom, x) in enumerate(zip(eqn.invars, operands, strict=True))
            if jaxprs.reads([atom], among) and isinstance(x, jax.Array) and not paging.is_on_host(x)
        }
        if not has_body(eqn) and not is_for_cpu():
            # XLA drops from a barrier what nothing else reads, as after folding it into a product.
            activations = barrier(activations)
        copies = self._copies([operands[i] for i in whole], list(activations.values()))
        if is_backward:
            self._last_copies.update(copies)
        new = activations | {i: _repeated(w, copies[id(operands[i])]) for i, w in whole.items()}
        return [new.get(i, x) for i, x in enumerate(operands)]

    def _copies(
        self, arrays: list[jax.Array], activations: list[jax.Array]
    ) -> dict[int, jax.Array]:
        """Returns a copy of each host array, by its identity. A recent copy serves again."""
        sent: list[jax.Array] = []
        while (
            sum(nbytes(x) for each in list(self._recent)[1:] for x in each.copies.values()) >= AHEAD
        ):
            sent += self._recent.popleft().sent
        copies = {key: x for each in self._recent for key, x in each.copies.items()}
        if missing := {id(x): x for x in arrays if id(x) not in copies}:
            earlier = next((each.activations for each in self._recent if each.activations), None)
            held = hold_back(list(missing.values()), (earlier or activations, sent))
            new = dict(zip(missing, paging.to_device(held), strict=True))
            self._recent.append(_Fetch(new, activations, self._sent))
            self._sent, copies = [], copies | new
        else:
            self._sent += sent
        return {id(x): copies[id(x)] for x in arrays}


def _repeated(weight: Weight, copy: jax.Array) -> jax.Array:
    for eqn in weight.then:
        with eqn.ctx.manager:
            (copy,) = jaxprs.rebind(eqn, [getattr(atom, "val", copy) for atom in eqn.invars])
    return copy


def _scan(eqn: Equation, operands: list[Any], to_send: set[int]) -> list[Any]:
    """Applies a scan whose iterations fetch their own slices, and send some of their results."""
    consts, carries = counts_of(eqn)

    def body(carry: list[Any], slices: list[Any]) -> Any:
        results = paging.call_body(eqn.params["jaxpr"], [*operands[:consts], *carry, *slices])
        results = [
            jax.device_put(y, paging.Space.Host) if i in to_send else y
            for i, y in enumerate(results)
        ]
        return results[:carries], results[carries:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(
        body, operands[consts : consts + carries], operands[consts + carries :], **options
    )
    return [*carry, *stacked]
