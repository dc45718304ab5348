"""Stepping in the backward pass, for Flax NNX. Flax is imported when a step is first called."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.extend import core

from quantopt._engine import checks
from quantopt._fusion.jaxprs import VIEWS, Graph
from quantopt.ops import paging
from quantopt.training import backward
from quantopt.training.explain import BackwardPlan

if TYPE_CHECKING:
    from flax import nnx

__all__ = ["step_in_backward"]


@dataclasses.dataclass(frozen=True, eq=False)
class BackwardStep:
    """What :func:`step_in_backward` returns. Call it inside ``nnx.jit``."""

    loss_fn: Callable[..., Any]
    has_aux: bool
    update_norm: bool

    def __call__(
        self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **extra: Any
    ) -> backward.Metrics:
        """Updates ``model``, ``optimizer`` and any NNX object in ``args``. Returns the metrics."""
        from flax import nnx

        attributes: dict[Any, Any] = {}
        step, params, others = self._functional(model, optimizer, args, extra, attributes)
        state = nnx.as_pure(optimizer.opt_state)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, state))):
            raise TypeError(
                "step_in_backward saves memory only under jit, with the model and the optimizer "
                "donated. Call nnx.jit(step, donate_argnums=(0, 1))."
            )
        params, state, metrics = step(params, state, others, **nnx.as_pure(extra))
        aux, changed = metrics.aux
        nnx.update((model, args), changed)
        nnx.update(model, params)
        modules = _modules((model, args))
        for (path, name), value in attributes.items():
            setattr(modules[path], name, value)
        nnx.update(optimizer.opt_state, nnx.state(state))
        optimizer.step[...] += 1
        return metrics._replace(aux=aux)

    def explain(
        self, model: nnx.Module, optimizer: nnx.Optimizer, *args: Any, **extra: Any
    ) -> BackwardPlan:
        """Says when each leaf is stepped, and why if that is at the end. Print the result."""
        from flax import nnx

        graph, variables = nnx.split((model, args))
        plans = []

        def look(variables: Any) -> None:
            model, args = nnx.merge(graph, variables)
            args = jax.tree.map(_as_array, args, is_leaf=lambda x: isinstance(x, nnx.Pytree))
            step, params, others = self._functional(model, optimizer, args, extra, {})
            plans.append(step.explain(params, others, **extra))

        jax.eval_shape(look, variables)
        return plans[0]

    def _functional(
        self,
        model: nnx.Module,
        optimizer: nnx.Optimizer,
        args: Sequence[Any],
        extra: dict[str, Any],
        attributes: dict[Any, Any],
    ) -> tuple[backward.BackwardStep, Any, Any]:
        """Returns a step of pure arrays, its parameters, and its one other argument.

        That has the other variables in host memory. The step's ``aux`` has the variables that the
        loss changes. Tracing it fills ``attributes`` with the Python values that the loss sets.
        """
        from flax import nnx

        if not isinstance(optimizer, nnx.Optimizer):
            raise TypeError(
                f"The second argument must be an nnx.Optimizer, got a {type(optimizer).__name__}. "
                "Call step(model, optimizer, *args)."
            )
        graph, variables = nnx.split((model, args))
        loss_fn = backward.bound_loss(self.loss_fn, 1 + len(args), nnx.as_pure(extra))

        def forward(
            params: Any, others: Any
        ) -> tuple[jax.Array, Any, dict[Any, Any], dict[Any, Any]]:
            """Also returns the trained variables that it has assigned to, and the others."""
            copy, given = nnx.merge(graph, variables, copy=True)
            nnx.update(copy, params)
            nnx.update((copy, given), others)
            before = {key: jax.tree.leaves(v) for key, v in _variables((copy, given)).items()}
            plain = _attributes((copy, given)).items()
            value, aux = backward.loss_and_aux(loss_fn(copy, *given), self.has_aux)
            attributes.update(_attributes((copy, given)).items() - plain)
            changed = {
                key: variable
                for key, variable in _variables((copy, given)).items()
                if not _same(jax.tree.leaves(variable), before.get(key))
            }
            trained = [(0, *key) for key in _variables(copy, optimizer.wrt)]
            return value, aux, {key: changed.pop(key) for key in trained if key in changed}, changed

        def loss(params: Any, on_host: Any) -> tuple[jax.Array, Any]:
            value, aux, trained, others = forward(params, on_host)
            if trained:  # NNX's own scan and remat assign each weight to itself.
                _check_unchanged(
                    lambda params: list(forward(params, on_host)[2].values()), params, trained
                )
            return value, (aux, nnx.from_flat_state(others))

        params = nnx.as_pure(nnx.state(model, optimizer.wrt))
        step = backward.step_in_backward(loss, optimizer.tx, True, update_norm=self.update_norm)
        own = {(0, *key) for key in _variables(model, optimizer.wrt)}
        rest = ((key, v) for key, v in _variables((model, args)).items() if key not in own)
        on_host = [(key, v) for key, v in rest if any(map(paging.is_away, jax.tree.leaves(v)))]
        return step, params, nnx.as_pure(nnx.from_flat_state(on_host))


def _as_array(x: Any) -> Any:
    """NNX would take the shape of a batch for a constant."""
    return jax.numpy.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x


def _variables(node: Any, which: Any = ...) -> dict[Any, Any]:
    from flax import nnx

    return dict(nnx.to_flat_state(nnx.state(node, which)))


def _modules(node: Any) -> dict[Any, Any]:
    from flax import nnx

    return {path: each for path, each in nnx.iter_graph(node) if isinstance(each, nnx.Module)}


def _attributes(node: Any) -> dict[Any, Any]:
    return {
        (path, name): value
        for path, module in _modules(node).items()
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | str | None)
    }


def _check_unchanged(assigned: Callable[[Any], Any], params: Any, names: dict[Any, Any]) -> None:
    """Raises if a weight gets a new value in the forward pass, which its step would overwrite."""
    graph = Graph(jax.make_jaxpr(assigned)(params))
    for key, atom in zip(names, graph.jaxpr.outvars, strict=True):
        if _is_computed(graph, atom):
            raise ValueError(
                f"loss_fn sets {'.'.join(map(str, key[1:]))}, which the optimizer steps too. "
                "Change it before the step. If a layer does this, as nnx.WeightNorm and "
                "nnx.SpectralNorm do, use nnx.grad and optimizer.update for this model."
            )


def _is_computed(graph: Graph, atom: Any) -> bool:
    """Whether a value is made by arithmetic, and is no input that has only been passed along.

    It follows values through calls and scans, whose bodies have their inputs and outputs in the
    same order. What it cannot follow counts as passed along.
    """

    def origin(graph: Graph, atom: Any) -> Any:
        while (eqn := graph.source(atom)) is not None:
            bodies, number = list(core.jaxprs_in_params(eqn.params)), 0
            if bodies:
                if len(bodies) > 1 or len(bodies[0].invars) != len(eqn.invars):
                    return atom
                inner = origin(Graph(bodies[0]), bodies[0].outvars[eqn.outvars.index(atom)])
                if inner not in bodies[0].invars:
                    return None if inner is None else atom
                number = bodies[0].invars.index(inner)
            elif eqn.primitive.name not in (*VIEWS, "reshard", "pvary", "name"):
                return None
            atom = eqn.invars[number]
        return atom if isinstance(atom, core.Var) else None

    return origin(graph, atom) is None


def _same(now: list[Any], before: list[Any] | None) -> bool:
    return before is not None and list(map(id, now)) == list(map(id, before))


def step_in_backward(
    loss_fn: Callable[..., Any], has_aux: bool = False, *, update_norm: bool = False
) -> BackwardStep:
    """:func:`quantopt.step_in_backward` for an NNX model and an ``nnx.Optimizer``.

    The result is ``step(model, optimizer, *args, **extra) -> metrics``. It does what ``nnx.grad``
    and ``optimizer.update`` do, but steps each layer as soon as its gradient exists. RNG counts,
    batch statistics and all else that the forward pass changes are kept. ``args`` go to ``loss_fn``
    and ``extra`` to the optimizer. ``metrics`` has ``loss``, ``aux``, ``grad_norm`` and
    ``update_norm``. Call it inside ``nnx.jit``, and donate the model and the optimizer.
    ``print(step.explain(model, optimizer, *args))`` says when each leaf is stepped.

    Args:
        loss_fn: What you would give ``nnx.grad``: it takes the model and ``args``.
        has_aux: ``loss_fn`` returns a pair of the loss and anything else.
        update_norm: Also find the global norm of the updates, without ever holding them all.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, quantopt.adamw8bit(1e-3), wrt=nnx.Param)
        >>> step = quantopt.nnx.step_in_backward(lambda model, x: jnp.mean(model(x) ** 2))
        >>> step = nnx.jit(step, donate_argnums=(0, 1))
        >>> first, second = (step(model, optimizer, jnp.eye(64)).loss for _ in range(2))
        >>> bool(second < first)
        True
    """
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the model, got {loss_fn!r}.")
    checks.flags(has_aux=has_aux, update_norm=update_norm)
    return BackwardStep(loss_fn, has_aux, update_norm)
