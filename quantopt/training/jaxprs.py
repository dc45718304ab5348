"""Looks into jaxprs, and evaluates them a part at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import core, source_info_util

_CALLS = ("jit", "closed_call")


def needed_variables(jaxpr: core.Jaxpr, outputs: Iterable[Any]) -> set[core.Var]:
    """Returns the variables that ``outputs`` or a side effect depend on."""
    needed = _variables(outputs)
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed |= _variables(eqn.invars)
    return needed


def dependent_variables(jaxpr: core.Jaxpr, inputs: Iterable[core.Var]) -> set[core.Var]:
    """Returns ``inputs``, and the variables that depend on them."""
    found = set(inputs)
    for eqn in jaxpr.eqns:
        if depends_on(eqn.invars, found):
            found.update(eqn.outvars)
    return found


def depends_on(atoms: Iterable[Any], variables: set[core.Var]) -> bool:
    """Whether any of these variables and literals is among ``variables``."""
    return not variables.isdisjoint(_variables(atoms))


def _variables(atoms: Iterable[Any]) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def holds_scan(eqn: core.JaxprEqn) -> bool:
    """Whether there is a scan somewhere inside an equation."""
    inner = (each for jaxpr in core.jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return any(each.primitive.name == "scan" or holds_scan(each) for each in inner)


class Evaluation:
    """Computes a jaxpr's variables when they are asked for, each once.

    Attributes:
        values: The variables that are known. Put the inputs here.
        overrides: By an equation's ``id``, a function of its operands that takes its place.
    """

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self._jaxpr = closed.jaxpr
        self.values: dict[core.Var, Any] = dict(
            zip(closed.jaxpr.constvars, closed.consts, strict=True)
        )
        self.overrides: dict[int, Callable[..., Sequence[Any]]] = {}
        self._done: set[int] = set()

    def get(self, atoms: Sequence[Any], effects: bool = False) -> list[Any]:
        """Returns the values of variables and literals. With ``effects``, runs side effects too."""
        missing, eqns = _variables(atoms) - self.values.keys(), []
        for eqn in reversed(self._jaxpr.eqns):
            has_effect = effects and eqn.effects and id(eqn) not in self._done
            if has_effect or not missing.isdisjoint(eqn.outvars):
                missing.update(var for var in _variables(eqn.invars) if var not in self.values)
                eqns.append(eqn)
        for eqn in reversed(eqns):
            run = self.overrides.get(id(eqn), functools.partial(bind, eqn))
            self.values.update(zip(eqn.outvars, run(*self._read(eqn.invars)), strict=True))
            self._done.add(id(eqn))
        return self._read(atoms)

    def forget(self, variables: set[core.Var]) -> None:
        """Has these computed anew."""
        self.values = {var: value for var, value in self.values.items() if var not in variables}

    def _read(self, atoms: Sequence[Any]) -> list[Any]:
        return [self.values[atom] if isinstance(atom, core.Var) else atom.val for atom in atoms]


def bind(eqn: core.JaxprEqn, *operands: Any) -> Sequence[Any]:
    """Applies an equation, and keeps its place in the user's code for errors and profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def with_scans_exposed(closed: core.ClosedJaxpr, *inputs: Any) -> list[Any]:
    """Evaluates a jaxpr, with each ``jit`` that holds a scan inlined."""
    evaluation = Evaluation(closed)
    evaluation.values.update(zip(closed.jaxpr.invars, inputs, strict=True))
    for eqn in closed.jaxpr.eqns:
        if eqn.primitive.name in _CALLS and holds_scan(eqn):
            inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            evaluation.overrides[id(eqn)] = functools.partial(with_scans_exposed, inner)
    return evaluation.get(closed.jaxpr.outvars, effects=True)
