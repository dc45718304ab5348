"""The one primitive that marks quantopt's work in a jaxpr.

Each equation holds an :class:`Operation`, which our pass recognises, and an ordinary jaxpr that
computes it. JAX runs, lowers, differentiates and batches the equation as it would that jaxpr.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, TypeVarTuple

import jax
from jax.extend import core
from jax.interpreters import ad, mlir
from jax.tree_util import KeyPath, PyTreeDef

from quantopt.ops import donation, vmap

Result = TypeVar("Result")
Args = TypeVarTuple("Args")


@dataclasses.dataclass(frozen=True)
class Operation(Generic[Result, *Args]):
    """A function of trees of arrays. Equal operations on equal shapes share one trace."""

    def __call__(self, *operands: *Args) -> Result:
        """Computes the result with ordinary JAX code."""
        raise NotImplementedError

    def narrowed(self, used: Any) -> Operation:
        """Returns an operation that may leave out, as ``None``, the results that are not used.

        Args:
            used: A tree like the results, of booleans.
        """
        return self

    def switched(self) -> Operation:
        """Returns the operation to run instead, once its equation's :class:`Switch` is on."""
        return self

    @property
    def may_use_host(self) -> bool:
        """Whether operands may be in host memory. Donated buffers then need care when lowering."""
        return False

    def check(self) -> None:
        """Called when the equation runs. A marker that the pass should have removed raises here."""


@dataclasses.dataclass(eq=False)
class Switch:
    """Changes an equation after it has been traced. It is on if it or its parent is set."""

    parent: Switch | None = None
    is_set: bool = False

    @property
    def is_on(self) -> bool:
        return self.is_set or (self.parent is not None and self.parent.is_on)


def bind(
    op: Operation[Result, *Args], *operands: *Args, path: KeyPath = (), switch: Switch | None = None
) -> Result:
    """Returns ``op(*operands)``, as one equation. ``path`` is the leaf that it belongs to."""
    arrays, in_tree = jax.tree.flatten(operands)
    params = _params(op, in_tree, list(map(jax.typeof, arrays)))
    results = quantopt_p.bind(*arrays, **params, path=path, switch=switch)
    return jax.tree.unflatten(params["out_tree"], results)


def operation_of(eqn: core.JaxprEqn | None) -> Operation | None:
    """Returns an equation's operation, if it is one of ours."""
    return _current(**eqn.params) if eqn is not None and eqn.primitive is quantopt_p else None


def as_operands(eqn: core.JaxprEqn, leaves: Sequence[Any]) -> Any:
    """Unflattens ``leaves`` into the structure of the operation's operands."""
    return jax.tree.unflatten(eqn.params["in_tree"], leaves)


def operands_of(eqn: core.JaxprEqn) -> Any:
    """Returns our equation's input variables, in the structure of its operands."""
    return as_operands(eqn, eqn.invars)


def results_of(eqn: core.JaxprEqn) -> Any:
    """Returns our equation's output variables, in the structure of its results."""
    return jax.tree.unflatten(eqn.params["out_tree"], eqn.outvars)


def path_of(eqn: core.JaxprEqn) -> KeyPath:
    """Returns the leaf that our equation belongs to."""
    return eqn.params["path"]


def drop_unused_results(used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    """The rule for JAX's dead-code pass, which lets an operation choose a cheaper kernel."""
    eqn = rest[-1]  # It is always last. Releases after JAX 0.10 add an argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    op = _current(**eqn.params).narrowed(jax.tree.unflatten(eqn.params["out_tree"], used))
    if op != eqn.params["op"]:
        with eqn.ctx.manager:
            params = _params(op, eqn.params["in_tree"], [atom.aval for atom in eqn.invars])
        variables = dict(jax.tree.leaves_with_path(results_of(eqn)))
        kept = params["out_tree"].unflatten(range(params["out_tree"].num_leaves))
        outvars = [variables[key] for key, _ in jax.tree.leaves_with_path(kept)]
        eqn = eqn.replace(outvars=outvars, params=eqn.params | params)
    return [True] * len(eqn.invars), eqn


@functools.partial(jax.jit, static_argnums=0)
def _call(op: Operation, *operands: Any) -> Any:
    return op(*operands)


def _params(op: Operation, in_tree: PyTreeDef, avals: Sequence[Any]) -> dict[str, Any]:
    # Tracing through jit caches the trace. The jaxpr must be one of the equation's parameters,
    # because JAX searches those for custom_partitioning before it lowers a program.
    traced = _call.trace(op, *jax.tree.unflatten(in_tree, avals))
    return {"op": op, "jaxpr": traced.jaxpr, "in_tree": in_tree, "out_tree": traced.out_tree}


def _current(op: Operation, switch: Switch | None, **_: Any) -> Operation:
    return op.switched() if switch and switch.is_on else op


def _run(*arrays: jax.Array, in_tree: PyTreeDef, **params: Any) -> list[jax.Array]:
    params["op"].check()
    return jax.tree.leaves(_call(_current(**params), *jax.tree.unflatten(in_tree, arrays)))


def _evaluate(*arrays: jax.Array, **params: Any) -> list[jax.Array]:
    if _current(**params) != params["op"]:
        return _run(*arrays, **params)
    params["op"].check()
    return core.jaxpr_as_fun(params["jaxpr"])(*arrays)


def _lower(ctx: Any, *values: Any, **params: Any) -> Any:
    if params["op"].may_use_host and donation.works():
        donation.pair_within_memories(ctx.module_context.module)
    return mlir.lower_fun(_evaluate, multiple_results=True)(ctx, *values, **params)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """Treats each operand whose tangent is a symbolic zero as a constant."""
    moving = {i: each for i, each in enumerate(tangents) if not isinstance(each, ad.Zero)}

    def of_moving(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        return _evaluate(*(arrays.get(i, x) for i, x in enumerate(primals)), **params)

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


@dataclasses.dataclass(frozen=True)
class _Mapped(Operation[Any, *tuple[jax.Array, ...]]):
    """An operation under ``vmap``, on its flattened operands."""

    op: Operation
    in_tree: PyTreeDef
    axes: tuple[int | None, ...]

    def __call__(self, *arrays: jax.Array) -> Any:
        def example(*arrays: jax.Array) -> Any:
            return self.op(*jax.tree.unflatten(self.in_tree, arrays))

        return jax.vmap(example, self.axes)(*arrays)

    def narrowed(self, used: Any) -> Operation:
        return dataclasses.replace(self, op=self.op.narrowed(used))

    def switched(self) -> Operation:
        return dataclasses.replace(self, op=self.op.switched())

    @property
    def may_use_host(self) -> bool:
        return self.op.may_use_host

    def check(self) -> None:
        self.op.check()


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> list[jax.Array]:
    mapped = _Mapped(params["op"], params["in_tree"], tuple(axes))
    return jax.tree.leaves(bind(mapped, *arrays, path=params["path"], switch=params["switch"]))


quantopt_p = core.Primitive("quantopt")
quantopt_p.multiple_results = True
quantopt_p.def_impl(_run)
quantopt_p.def_abstract_eval(lambda *avals, jaxpr, **_: jaxpr.out_avals)
mlir.register_lowering(quantopt_p, _lower)
getattr(ad, "primitive_jvps", {})[quantopt_p] = _jvp
vmap.register(quantopt_p, _batch)
