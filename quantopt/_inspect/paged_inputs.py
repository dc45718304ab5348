"""Finds the inputs of a traced train step that are paged state, which shapes alone do not say."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend import core

from quantopt._fusion import jaxprs
from quantopt._fusion.primitive import as_operands, operation_of
from quantopt._fusion.step import Kernel


def paged_inputs(jaxpr: Any, outputs: Iterable[int] = ()) -> set[int]:
    """Returns the numbers of the inputs that a paged step takes as state, whole or in slices.

    Args:
        jaxpr: A step, or the body of a call, loop or branch in it.
        outputs: The numbers of its outputs that are known to be such state.
    """
    found = jaxprs.variables(jaxpr.outvars[i] for i in outputs)
    for eqn in reversed(jaxpr.eqns):
        results = [i for i, var in enumerate(eqn.outvars) if var in found]
        if isinstance(step := operation_of(eqn), Kernel):
            x, _ = as_operands(eqn, eqn.invars)
            found |= jaxprs.variables(jax.tree.leaves((x.moments, x.metas)) if step.paged else ())
        elif bodies := list(core.jaxprs_in_params(eqn.params)):
            # A body takes its equation's last operands. A while loop's condition has none of this.
            for body in bodies:
                if len(body.outvars) == len(eqn.outvars) and len(body.invars) <= len(eqn.invars):
                    operands = eqn.invars[len(eqn.invars) - len(body.invars) :]
                    found |= jaxprs.variables(operands[i] for i in paged_inputs(body, results))
        elif eqn.primitive.name == "optimization_barrier":
            found |= jaxprs.variables(eqn.invars[i] for i in results)
        elif results:
            made = eqn.outvars[results[0]].aval
            alike = (
                a for a in eqn.invars if (a.aval.dtype, a.aval.ndim) == (made.dtype, made.ndim)
            )
            found |= jaxprs.variables(alike)
    return {i for i, var in enumerate(jaxpr.invars) if var in found}
