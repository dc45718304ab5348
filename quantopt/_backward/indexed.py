"""Turns a scan over layer indices into a scan over the layers, whose gradients come one at a time.

With ``stack[i]`` in a loop, JAX sums a whole stack's gradient in the backward scan's carry. So we
give the body one layer in the stack's place, and leave out the slicing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from quantopt._fusion import jaxprs
from quantopt._fusion.jaxprs import Equation, Evaluation, Graph, variable


def evaluate(jaxpr: Any, *inputs: Any) -> list[Any]:
    """Runs a jaxpr, with that change to its scans."""
    graph = Graph(jaxpr)

    def run(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        stacks = _indexed_stacks(graph, eqn) if eqn.primitive.name == "scan" else []
        return _over_layers(eqn, operands, stacks) if stacks else jaxprs.rebind(eqn, operands)

    return Evaluation(graph, inputs, run).finish(jaxpr.outvars)


def _indexed_stacks(graph: Graph, scan: Equation) -> list[int]:
    """Returns the numbers of a scan's constants of which iteration ``i`` reads only slice ``i``."""
    body, length = Graph(scan.params["jaxpr"]), scan.params["length"]
    (consts, carries), inner = jaxprs.counts_of(scan), body.jaxpr.invars

    def is_index(n: int) -> bool:
        if n >= consts + carries:
            source = graph.source(scan.invars[n])
            return source is not None and source.primitive.name == "iota" and not inner[n].aval.ndim
        step = body.source(body.jaxpr.outvars[n - consts])  # The counter of a fori_loop.
        counts = step and step.primitive.name == "add" and step.invars[0] is inner[n]
        counts = counts and _is(step.invars[1], 1) and _is(scan.invars[n], 0)  # type: ignore[union-attr]
        return bool(counts) and not scan.params["reverse"]

    indices = {inner[n] for n in range(consts, len(inner)) if is_index(n)}
    stacks = (n for n in range(consts) if indices and inner[n].aval.shape[:1] == (length,))
    return [n for n in stacks if _is_only_sliced(body, inner[n], indices)]


def _is(atom: Any, number: int) -> bool:
    return isinstance(atom, core.Literal) and np.array_equal(atom.val, number)


def _is_only_sliced(graph: Graph, stack: core.Var, indices: set[core.Var]) -> bool:
    outputs = jaxprs.variables(graph.jaxpr.outvars)

    def is_index(atom: Any) -> bool:
        eqn = graph.source(atom)
        if eqn and eqn.primitive.name == "select_n":  # Indexing wraps a negative index around.
            test = graph.source(eqn.invars[0])
            is_wrap = test and test.primitive.name == "lt" and _is(test.invars[1], 0)
            return bool(test and is_wrap and is_index(test.invars[0]) and is_index(eqn.invars[1]))
        if eqn and eqn.primitive.name == "convert_element_type":
            return eqn.params["new_dtype"] in (np.int32, np.int64) and is_index(eqn.invars[0])
        return variable(atom) in indices

    def slices(eqn: Equation) -> bool:
        if eqn.primitive.name == "dynamic_slice":
            uses = graph.readers(eqn.outvars[0])
            drops_axis = all(
                use.primitive.name == "squeeze" and use.params["dimensions"] == (0,) for use in uses
            )
            is_layer = eqn.params["slice_sizes"] == (1, *jaxprs.shape_of(stack)[1:])
            return (
                is_layer
                and drops_axis
                and eqn.outvars[0] not in outputs
                and is_index(eqn.invars[1])
            )
        if not _is_call(eqn):
            return False
        inner, pairs = (
            Graph(eqn.params["jaxpr"]),
            list(zip(eqn.invars, eqn.params["jaxpr"].invars, strict=True)),
        )
        known = {var for atom, var in pairs if is_index(atom)}
        return all(_is_only_sliced(inner, var, known) for atom, var in pairs if atom is stack)

    return stack not in outputs and all(map(slices, graph.readers(stack)))


def _is_call(eqn: Equation) -> bool:
    return eqn.primitive.name in ("jit", "remat2", "checkpoint")


def _over_layers(scan: Equation, operands: list[Any], stacks: list[int]) -> list[Any]:
    consts, carries = jaxprs.counts_of(scan)

    def body(carry: list[Any], slices: tuple[dict[int, Any], list[Any]]) -> tuple[Any, Any]:
        given = (slices[0].get(n, x) for n, x in enumerate(operands[:consts]))
        results = _retraced(scan.params["jaxpr"], *given, *carry, *slices[1])
        return results[:carries], results[carries:]

    xs = {n: operands[n] for n in stacks}, operands[consts + carries :]
    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    return jax.tree.leaves(lax.scan(body, operands[consts : consts + carries], xs, **options))


def _retraced(jaxpr: Any, *inputs: Any) -> list[Any]:
    """Runs a jaxpr on inputs of which some are one layer, where it was traced with a stack."""

    def run(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        ranks = zip(map(jaxprs.shape_of, eqn.invars), map(np.ndim, operands), strict=True)
        if all(len(shape) == rank for shape, rank in ranks):
            return jaxprs.rebind(eqn, operands)
        if not _is_call(eqn):  # The slice, or the squeeze after it.
            return operands[:1]
        call = functools.partial(_retraced, eqn.params["jaxpr"])
        options = {
            name: eqn.params[name] for name in ("policy", "prevent_cse") if name in eqn.params
        }
        return (jax.checkpoint(call, **options) if options else call)(*operands)

    return Evaluation(Graph(jaxpr), inputs, run).finish(jaxpr.outvars)
