"""Runs a backward scan with each layer's step inside it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from quantopt._fusion.backward.trace import Stack, counts_of, order_of
from quantopt._fusion.gradients import Totals, totals_of
from quantopt._fusion.rounding import Stepped
from quantopt._fusion.step import Step
from quantopt.ops.operands import Operands
from quantopt.ops.ordering import barrier


class StackStep(NamedTuple):
    """A stack's step, and the operands of the whole stack but for its gradient."""

    step: Step
    x: Operands


class Scanned(NamedTuple):
    """A scan's results, with ``None`` for the stacks' gradients, and what became of those."""

    results: list[Any]
    totals: dict[int, Totals]
    stepped: dict[int, Stepped]


def run_scan(stacks: dict[int, Stack], steps: dict[int, StackStep], operands: list[Any]) -> Scanned:
    """Runs a backward scan, but reduces each layer's gradient where it would stack them.

    Args:
        stacks: By leaf, those of one scan.
        steps: The leaves among them that are also stepped. Their arrays ride in the carry, where
            XLA updates them in place.
        operands: The scan's.
    """
    scan = next(iter(stacks.values())).scan
    consts, carries = counts_of(scan)
    first = consts + carries
    taken = {n for leaf in steps for n in stacks[leaf].inputs}
    others = {n: x for n, x in enumerate(operands) if n >= first and n not in taken}
    reduced = {stack.result for stack in stacks.values()}

    # Only the scalars are read from outside the loop.
    shared = {
        leaf: StackStep(step, x.map_values(lambda _: None)) for leaf, (step, x) in steps.items()
    }

    def body(carry: tuple[Any, dict[int, Stepped]], xs: Any) -> Any:
        (state, held), (i, slices) = carry, xs
        layers = {leaf: _layer_of(held[leaf], i, stacks[leaf].axis) for leaf in steps}
        for leaf in steps:
            weights = layers[leaf].param
            slices |= {n: weights.transpose(order)[0] for n, order in stacks[leaf].inputs.items()}
        inputs = *operands[:consts], *state, *(slices[n] for n in sorted(slices))
        results = core.jaxpr_as_fun(scan.params["jaxpr"])(*inputs)
        # Every read of a layer's old weights ends here. Otherwise XLA would copy their stack.
        results, layers = barrier((results, layers))
        grads = {leaf: _as_leaf(results[stack.result], stack) for leaf, stack in stacks.items()}
        new = {
            leaf: _put(held[leaf], _step(*step, layers[leaf], grads[leaf], i), i, stacks[leaf].axis)
            for leaf, step in shared.items()
        }
        stacked = [None if n in reduced else y for n, y in enumerate(results) if n >= carries]
        return (results[:carries], new), (stacked, jax.tree.map(totals_of, grads))

    held = {
        leaf: Stepped(x.moments, x.metas, param=x.param, correction=x.correction)
        for leaf, (_, x) in steps.items()
    }
    (state, stepped), (stacked, parts) = lax.scan(
        body,
        (list(operands[consts:first]), held),
        (jnp.arange(scan.params["length"], dtype=jnp.uint32), others),
        reverse=scan.params["reverse"],
        unroll=scan.params["unroll"],
    )
    totals = {leaf: each.joined() for leaf, each in parts.items()}
    return Scanned([*state, *stacked], totals, stepped)


# These three are jitted so that stacks of one shape share a trace.
@functools.partial(jax.jit, static_argnums=2)
def _layer_of(arrays: Stepped, i: jax.Array, axis: int) -> Stepped:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i, 1, axis), arrays)


@functools.partial(jax.jit, static_argnums=3)
def _put(arrays: Stepped, layer: Stepped, i: jax.Array, axis: int) -> Stepped:
    return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, i, axis), arrays, layer)


@functools.partial(jax.jit, static_argnums=0)
def _step(step: Step, whole: Operands, layer: Stepped, grad: jax.Array, i: jax.Array) -> Stepped:
    x = whole._replace(
        grad=grad,
        param=layer.param,
        moments=layer.moments,
        metas=layer.metas,
        correction=layer.correction,
        seed=i * np.uint32(grad.size % 2**32) + jnp.asarray(whole.seed),
    )
    return step(x)


def _as_leaf(grad: jax.Array, stack: Stack) -> jax.Array:
    """Returns a layer's gradient as a stack of one, with its parameter's axes and dtype."""
    grad = grad[None].transpose(order_of(stack.after, grad.ndim + 1))
    for eqn in stack.after:
        grad = grad.astype(eqn.params.get("new_dtype", grad.dtype))
    return grad
