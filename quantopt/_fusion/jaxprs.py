"""Looks into jaxprs, and evaluates them a part at a time."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend import core, source_info_util

from quantopt._fusion.primitive import operation_of

Atom: TypeAlias = core.Var | core.Literal
Equation: TypeAlias = core.JaxprEqn
Run = Callable[[Equation, list[Any]], Sequence[Any]]
"""Takes an equation and the values of its inputs, and returns those of its outputs."""
InputsOf = Callable[[Equation], Sequence[Any]]

VIEWS = ("transpose", "sharding_constraint", "copy")
"""The primitives that change no value."""


def variable(atom: Any) -> Any:
    """Returns a variable as it is, and ``None`` for a literal, which cannot be a dict's key."""
    return atom if isinstance(atom, core.Var) else None


def dtype_of(atom: Any) -> Any:
    """Returns the dtype of a variable or a literal."""
    return atom.aval.dtype


def shape_of(atom: Any) -> tuple[int, ...]:
    """Returns the shape of a variable or a literal."""
    return atom.aval.shape


def variables(atoms: Iterable[Any]) -> set[core.Var]:
    """Leaves out the literals, which cannot be hashed."""
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def reads(atoms: Iterable[Any], among: set[core.Var]) -> bool:
    """Whether any of these variables and literals is ``among`` those."""
    return not among.isdisjoint(variables(atoms))


def has_effects(eqn: Equation) -> bool:
    """Whether it has a side effect. We ignore the effect that JAX records for using a mesh axis."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def nested_equations(eqn: Equation) -> Iterator[Equation]:
    """Yields the equations inside a branch, loop or call, at any depth. Ours count as one."""
    for jaxpr in () if operation_of(eqn) else core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested_equations(inner)


def holds(eqn: Equation, *names: str) -> bool:
    """Whether a primitive of one of these names is somewhere inside an equation."""
    return any(inner.primitive.name in names for inner in nested_equations(eqn))


class Graph:
    """A jaxpr, with the equation that defines each variable and those that read it.

    Attributes:
        inputs: What each equation reads: its operands, unless ``inputs_of`` says otherwise.
    """

    def __init__(self, jaxpr: Any, inputs_of: InputsOf = operator.attrgetter("invars")) -> None:
        self.jaxpr, self.inputs = jaxpr, {eqn: inputs_of(eqn) for eqn in jaxpr.eqns}
        self._sources = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._readers: dict[core.Var, list[Equation]] = collections.defaultdict(list)
        for eqn, atoms in self.inputs.items():
            for var in filter(variable, atoms):
                self._readers[var].append(eqn)

    def source(self, atom: Any) -> Equation | None:
        """Returns the equation that defines ``atom``, unless it is an input or a literal."""
        return self._sources.get(variable(atom))

    def readers(self, atom: Any) -> list[Equation]:
        """Returns the equations that read ``atom``, once for each time that they do."""
        return self._readers.get(variable(atom), [])

    def needed_for(self, outputs: Iterable[Any]) -> set[core.Var]:
        """Returns the variables that ``outputs`` or a side effect depend on."""
        needed = variables(outputs)
        for eqn, atoms in reversed(self.inputs.items()):
            if has_effects(eqn) or not needed.isdisjoint(eqn.outvars):
                needed |= variables(atoms)
        return needed

    def dependent_on(self, inputs: Iterable[Any]) -> set[core.Var]:
        """Returns ``inputs``, and the variables that depend on them."""
        found = variables(inputs)
        for eqn, atoms in self.inputs.items():
            if reads(atoms, found):
                found.update(eqn.outvars)
        return found


def rebind(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
    """Applies an equation as it stands."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


class Evaluation:
    """Computes a jaxpr's variables when they are asked for, each once.

    Attributes:
        values: The variables that are known.
        done: The equations that have run.
        run: Applies each equation.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Any] = (), run: Run = rebind) -> None:
        """``inputs`` may be only the first ones. Put the others in ``values`` later."""
        jaxpr, consts = graph.jaxpr, getattr(graph.jaxpr, "consts", ())
        self.values: dict[core.Var, Any] = dict(zip(jaxpr.constvars, consts, strict=True))
        self.values.update(zip(jaxpr.invars, inputs, strict=False))
        self.done: set[Equation] = set()
        self.run, self._graph = run, graph
        self._order = {eqn: i for i, eqn in enumerate(jaxpr.eqns)}

    def get(self, atoms: Any, also: Iterable[Equation] = ()) -> Any:
        """Returns the values of a tree of variables. It runs any of ``also`` that have not run."""
        graph, to_run = self._graph, set(also) - self.done
        missing = [*jax.tree.leaves(atoms), *(atom for eqn in to_run for atom in graph.inputs[eqn])]
        while missing:
            atom = missing.pop()
            if (eqn := graph.source(atom)) and eqn not in to_run and atom not in self.values:
                to_run.add(eqn)
                missing += graph.inputs[eqn]
        self.done |= to_run
        for eqn in sorted(to_run, key=self._order.__getitem__):
            # Errors and profiles keep pointing at the user's code.
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            context = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
            with context, eqn.ctx.manager:
                results = self.run(eqn, list(map(self._read, graph.inputs[eqn])))
            self.values.update(zip(eqn.outvars, results, strict=True))
        return jax.tree.map(self._read, atoms)

    def finish(self, atoms: Sequence[Any], also: Iterable[Equation] = ()) -> list[Any]:
        """Like :meth:`get`. It also runs every side effect that has not run yet."""
        return self.get(list(atoms), [*also, *filter(has_effects, self._order)])

    def forget(self, forgotten: set[core.Var]) -> None:
        """Drops these variables' values, so that they are computed again when asked for."""
        self.values = {var: value for var, value in self.values.items() if var not in forgotten}

    def _read(self, atom: Any) -> Any:
        return self.values[atom] if isinstance(atom, core.Var) else atom.val


def counts_of(scan: Equation) -> tuple[int, int]:
    """Returns how many constants and carries a scan has. JAX's releases record them differently."""
    body = scan.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unstacked(scan.outvars, body.outvars)
    return unstacked(scan.invars, body.invars) - carries, carries


def is_branch(eqn: Equation) -> bool:
    """Whether this is a ``lax.cond`` or ``lax.switch``, and not a ``lax.platform_dependent``."""
    return eqn.primitive.name == "cond" and not eqn.params.get("branches_platforms")


def branches_in(jaxpr: Any) -> Iterator[core.ClosedJaxpr]:
    """Yields the sides of a jaxpr's branches, and those of the branches inside them."""
    for eqn in filter(is_branch, jaxpr.eqns):
        for side in eqn.params["branches"]:
            yield side
            yield from branches_in(side)


def run_branch(eqn: Equation, operands: list[Any], evaluate: Callable[..., Any]) -> Sequence[Any]:
    """Applies a branch, with ``evaluate(jaxpr, *inputs)`` for each of its sides."""
    sides = [functools.partial(evaluate, side) for side in eqn.params["branches"]]
    return lax.switch(operands[0], sides, *operands[1:])


def inlined(jaxpr: core.ClosedJaxpr, *names: str) -> core.ClosedJaxpr:
    """Inlines each ``jit`` that contains one of these primitives. With no names, inlines all."""

    def hides(eqn: Equation) -> bool:
        is_call = eqn.primitive.name in ("jit", "closed_call")
        return (is_call or is_branch(eqn)) and holds(eqn, *names) if names else is_call

    def run(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        if not hides(eqn):
            return rebind(eqn, operands)
        if is_branch(eqn):
            return run_branch(eqn, operands, evaluate)
        return evaluate(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *operands)

    def evaluate(jaxpr: core.ClosedJaxpr, *inputs: Any) -> list[Any]:
        return Evaluation(Graph(jaxpr), inputs, run).finish(jaxpr.outvars)

    if not any(map(hides, jaxpr.eqns)):
        return jaxpr
    return jax.make_jaxpr(functools.partial(evaluate, jaxpr))(*jaxpr.in_avals)
