"""Finds the scans that give stacked layers their gradients, and steps the layers inside them."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from quantopt._engine.totals import Totals
from quantopt.ops.operands import Operands, Results
from quantopt.ops.paging import Pager
from quantopt.training import jaxprs
from quantopt.training.traced import Final

# What may stand between a stack and its scan, since it can be done to a layer as well.
_VIEWS = ("transpose", "sharding_constraint", "copy")
_CAST = "convert_element_type"


class Stack(NamedTuple):
    """A parameter whose gradient a scan gives a layer at a time.

    Attributes:
        scan: The backward scan.
        result: The gradient's place among its results.
        after: What is then done to the gradient.
        axis: The parameter's axis of layers.
    """

    scan: core.JaxprEqn
    result: int
    after: list[core.JaxprEqn]
    axis: int


class Gradients:
    """The jaxpr of a backward pass.

    Args:
        closed: Its first inputs are the parameters, and its first outputs their gradients.
    """

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self.jaxpr = closed.jaxpr
        eqns = self.jaxpr.eqns
        self._source = {var: eqn for eqn in eqns for var in eqn.outvars}
        atoms = [*(atom for eqn in eqns for atom in eqn.invars), *self.jaxpr.outvars]
        self._uses = collections.Counter(map(id, atoms))
        self._readers = collections.defaultdict(list)
        for eqn in eqns:
            for source, _ in (self._trace_back(atom, _VIEWS) for atom in eqn.invars):
                if isinstance(source, core.Var):
                    self._readers[source].append(eqn)

    def _trace_back(self, atom: Any, through: Sequence[str]) -> tuple[Any, list[core.JaxprEqn]]:
        """Returns what ``atom`` is made from by these primitives, and their equations in order."""
        eqns: list[core.JaxprEqn] = []
        while (eqn := self._source_of(atom)) and eqn.primitive.name in through:
            eqns.insert(0, eqn)
            atom = eqn.invars[0]
        return atom, eqns

    def _source_of(self, atom: Any) -> core.JaxprEqn | None:
        return self._source.get(atom) if isinstance(atom, core.Var) else None

    def _is_stacked(self, atom: Any) -> bool:
        eqn = self._source_of(atom)
        if eqn is None or eqn.primitive.name != "scan":
            return False
        return eqn.outvars.index(atom) >= _counts(eqn)[1]

    def stack(self, leaf: int) -> Stack | None:
        """Returns how a scan gives this leaf's gradient, if one does and nothing else reads it."""
        var, after = self._trace_back(self.jaxpr.outvars[leaf], (*_VIEWS, _CAST))
        chain = [var, *(eqn.outvars[0] for eqn in after)]
        if not self._is_stacked(var) or any(self._uses[id(each)] != 1 for each in chain):
            return None
        scan = self._source[var]
        return Stack(scan, scan.outvars.index(var), after, _order(after, var.aval.ndim).index(0))

    def obstacle(self, leaf: int) -> str:
        """For a leaf that is no :meth:`stack`, returns why its gradient comes late, if it does."""
        eqn = self._source_of(self._trace_back(self.jaxpr.outvars[leaf], (*_VIEWS, _CAST))[0])
        if eqn is None:
            return ""
        name = eqn.primitive.name
        if name in ("add_any", "scan") or any(
            (source := self._source_of(atom)) and source.primitive.name == "add_any"
            for atom in eqn.invars[: name == "scatter-add"]
        ):
            return "it is used more than once, as tied weights are, and waits for its last use"
        if any(map(self._is_stacked, eqn.invars)):
            return f"its gradient passes through {name} after the scan; do that inside the scan"
        return (
            f"its scan lies inside {name}; put that inside the scan"
            if jaxprs.holds_scan(eqn)
            else ""
        )

    def made_from(self, leaf: int, among: set[core.Var]) -> list[core.Var]:
        """Returns the floats in ``among``, but gradients, that come straight from a parameter."""
        param, outputs = self.jaxpr.invars[leaf], set(map(id, self.jaxpr.outvars))
        readers = (eqn for eqn in self._readers[param] if eqn.primitive.name not in _VIEWS)
        results = (var for eqn in readers for var in eqn.outvars if id(var) not in outputs)
        return [v for v in results if v in among and jnp.issubdtype(v.aval.dtype, jnp.floating)]

    def weight_inputs(self, stack: Stack, leaf: int) -> dict[int, list[int]]:
        """Returns the scan's operands that are this parameter, with the order of their axes."""
        found, param = {}, self.jaxpr.invars[leaf]
        for place in range(sum(_counts(stack.scan)), len(stack.scan.invars)):
            var, views = self._trace_back(stack.scan.invars[place], _VIEWS)
            if var is param and (order := _order(views, var.aval.ndim))[0] == stack.axis:
                found[place] = order
        return found


def _order(eqns: Sequence[core.JaxprEqn], rank: int) -> list[int]:
    """Returns the one transposition that these equations add up to."""
    order = list(range(rank))
    for eqn in eqns:
        order = [order[axis] for axis in eqn.params.get("permutation", range(rank))]
    return order


def _counts(scan: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many constants and carries a scan has. JAX's releases record them differently."""
    body = scan.params["jaxpr"].jaxpr

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unstacked(scan.outvars, body.outvars)
    return unstacked(scan.invars, body.invars) - carries, carries


class LayerStep(NamedTuple):
    """A stack's step, to be made a layer at a time.

    Attributes:
        final: Its kernel.
        x: The operands of the whole stack, with no gradient.
        inputs: What :meth:`Gradients.weight_inputs` returns.
    """

    final: Final
    x: Operands
    inputs: dict[int, list[int]]


class Scanned(NamedTuple):
    """A scan's results, with ``None`` for the stacks' gradients, and what became of those."""

    results: list[Any]
    totals: dict[int, Totals]
    stepped: dict[int, Results]


def run_scan(stacks: dict[int, Stack], steps: dict[int, LayerStep], *operands: Any) -> Scanned:
    """Runs a backward scan, but reduces each layer's gradient where it would stack them.

    Args:
        stacks: By leaf, those of one scan.
        steps: The leaves among them that are also stepped. Their arrays ride in the carry, where
            XLA updates them in place.
        *operands: The scan's.
    """
    scan = next(iter(stacks.values())).scan
    consts, carries = _counts(scan)
    first = consts + carries
    taken = {place for step in steps.values() for place in step.inputs}
    others = {n: x for n, x in enumerate(operands) if n >= first and n not in taken}
    reduced = {stack.result for stack in stacks.values()}

    def body(carry: tuple[Any, dict[int, Results]], xs: Any) -> Any:
        (state, held), (i, slices) = carry, xs
        layers = {leaf: _layer_of(held[leaf], i, stacks[leaf].axis) for leaf in steps}
        for leaf, step in steps.items():
            slices |= {
                n: layers[leaf].param.transpose(order)[0] for n, order in step.inputs.items()
            }
        inputs = *operands[:consts], *state, *(slices[n] for n in sorted(slices))
        results = core.jaxpr_as_fun(scan.params["jaxpr"])(*inputs)
        # Every read of a layer's old weights ends here. Otherwise XLA would copy their stack.
        results, layers = lax.optimization_barrier((results, layers))
        grads = {leaf: _as_leaf(results[stack.result], stack) for leaf, stack in stacks.items()}
        new = {
            leaf: _put(held[leaf], _step(step, layers[leaf], grads[leaf], i), i, stacks[leaf].axis)
            for leaf, step in steps.items()
        }
        stacked = [None if n in reduced else y for n, y in enumerate(results) if n >= carries]
        return (results[:carries], new), (stacked, jax.tree.map(Totals.of, grads))

    held = {
        leaf: Results(s.x.moments, s.x.metas, None, s.x.param, s.x.correction)
        for leaf, s in steps.items()
    }
    (state, stepped), (stacked, parts) = lax.scan(
        body,
        (list(operands[consts:first]), held),
        (jnp.arange(scan.params["length"], dtype=jnp.uint32), others),
        reverse=scan.params["reverse"],
        unroll=scan.params["unroll"],
    )
    return Scanned(
        [*state, *stacked], {leaf: each.joined() for leaf, each in parts.items()}, stepped
    )


def _layer_of(arrays: Results, i: jax.Array, axis: int) -> Results:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i, 1, axis), arrays)


def _put(arrays: Results, layer: Results, i: jax.Array, axis: int) -> Results:
    return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, i, axis), arrays, layer)


def _as_leaf(grad: jax.Array, stack: Stack) -> jax.Array:
    """Returns a layer's gradient as a stack of one, with its parameter's axes and dtype."""
    grad = grad[None].transpose(_order(stack.after, grad.ndim + 1))
    for eqn in stack.after:
        grad = grad.astype(eqn.params.get("new_dtype", grad.dtype))
    return grad


def _step(step: LayerStep, layer: Results, grad: jax.Array, i: jax.Array) -> Results:
    x = step.x._replace(
        grad=grad,
        param=layer.param,
        moments=layer.moments,
        metas=layer.metas,
        correction=layer.correction,
        seed=i * np.uint32(grad.size % 2**32),
    )
    return step.final.call.leaf.parameter_alone(x, Pager(), step.final.rounds)
