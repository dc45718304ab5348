"""Runs a backward scan with each layer's step inside it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quantopt._backward.trace import Stack, order_of
from quantopt._fusion.gradients import Totals
from quantopt._fusion.jaxprs import counts_of
from quantopt._fusion.primitive import bind
from quantopt._fusion.stepper import LeafStep
from quantopt.ops import paging, streaming
from quantopt.ops.operands import Stepped
from quantopt.ops.ordering import after_alike, barrier, hold_back


class Scanned(NamedTuple):
    """A scan's results, with ``None`` for the stacks' gradients, and what became of those."""

    results: list[Any]
    totals: dict[int, Totals]
    stepped: dict[int, Stepped]


def run_scan(
    stacks: dict[int, Stack], steps: dict[int, LeafStep], operands: list[Any], totals_of: Any
) -> Scanned:
    """Runs a backward scan, but reduces each layer's gradient where it would stack them.

    Args:
        stacks: By leaf, those of one scan.
        steps: The leaves among them that are also stepped, with no gradient yet. Their arrays go
            in the carry, where XLA updates them in place.
        operands: The scan's.
        totals_of: Reduces a gradient.
    """
    scan = next(iter(stacks.values())).scan
    consts, carries = counts_of(scan)
    first = consts + carries
    moved = [leaf for leaf, each in steps.items() if each.x.param is not None]
    taken = {n for leaf in moved for n in stacks[leaf].inputs}
    others = {n: x for n, x in enumerate(operands) if n >= first and n not in taken}
    reduced = {stack.result for stack in stacks.values()}

    reverse, length = scan.params["reverse"], scan.params["length"]

    def body(carry: tuple[jax.Array, Any, dict[int, Stepped]], slices: Any) -> Any:
        i, state, held = carry
        layers = {leaf: _layer_of(held[leaf], i, 1, stacks[leaf].axis) for leaf in steps}
        weights = {leaf: layers[leaf].param for leaf in moved}
        for leaf, layer in weights.items():
            slices |= {n: layer.transpose(order)[0] for n, order in stacks[leaf].inputs.items()}
        inputs = *operands[:consts], *state, *(slices[n] for n in sorted(slices))
        results = paging.call_body(scan.params["jaxpr"], inputs)
        # Every read of a layer's old weights ends here. Otherwise XLA would copy their stack.
        results, weights = barrier((results, weights))
        others_read = [y for n, y in enumerate(results) if n not in reduced]
        grads = {leaf: _as_leaf(results[stack.result], stack) for leaf, stack in stacks.items()}
        new, found = {}, {}
        measured: Any = ()
        for leaf, (step, x, path) in steps.items():
            # An update that is measured is written out first, so only one should be at a time.
            grad = hold_back(grads[leaf], measured)
            start = i.astype(jnp.uint32) * np.uint32(grad.size % 2**32)
            x = streaming.on_part(x, layers[leaf]._replace(param=weights.get(leaf)), grad, start)
            if leaf in weights:  # A CPU's compiler may drop that barrier too early.
                x = x._replace(scalars=after_alike(others_read, weights[leaf], x.scalars))
            layer = bind(step, x, (), path=path)
            found[leaf] = layer.squares, layer.finite
            measured = (layer.squares, layer.param) if step.writes_to_measure(x) else measured
            layer = layer._replace(squares=None, finite=None)
            new[leaf] = _put(held[leaf], layer, i, stacks[leaf].axis)
        stacked = [None if n in reduced else y for n, y in enumerate(results) if n >= carries]
        carry = i - 1 if reverse else i + 1, results[:carries], new
        return carry, (stacked, jax.tree.map(totals_of, grads), found)

    # The layer's number rides in the carry too, so that a slice on the host is a plain copy.
    held = {leaf: streaming.held_by(each.x) for leaf, each in steps.items()}
    (_, state, stepped), (stacked, parts, found) = lax.scan(
        body,
        (jnp.int32(length - 1 if reverse else 0), list(operands[consts:first]), held),
        others,
        length=length,
        reverse=reverse,
        unroll=scan.params["unroll"],
    )
    for leaf, (squares, finite) in found.items():
        squares, finite = jax.tree.map(jnp.sum, squares), jax.tree.map(jnp.all, finite)
        stepped[leaf] = stepped[leaf]._replace(squares=squares, finite=finite)
    totals = {
        leaf: Totals(each.squares.sum(), each.finite.all(), jax.tree.map(jnp.max, each.divisor))
        for leaf, each in parts.items()
    }
    return Scanned([*state, *stacked], totals, stepped)


# These are jitted so that stacks of one shape share a trace.
_layer_of = jax.jit(paging.part_of, static_argnums=(2, 3))
_put = jax.jit(paging.with_part, static_argnums=3)


def _as_leaf(grad: jax.Array, stack: Stack) -> jax.Array:
    """Returns a layer's gradient as a stack of one, with its parameter's axes and dtype."""
    grad = grad[None].transpose(order_of(stack.after, grad.ndim + 1))
    for eqn in stack.after:
        grad = grad.astype(eqn.params.get("new_dtype", grad.dtype))
    return grad
