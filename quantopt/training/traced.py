"""Traces any transformation's update, and finds the leaves that can be stepped in place."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax.extend import core

from quantopt._engine import recording
from quantopt._engine.recording import Call, Recording
from quantopt._trees import Flat
from quantopt.ops.operands import Operands, Results
from quantopt.ops.paging import Pager
from quantopt.training.jaxprs import Evaluation, needed_variables


class Final(NamedTuple):
    """How a kernel can finish a leaf's step by itself.

    Attributes:
        call: The kernel's call.
        rounds: It rounds a 16-bit parameter stochastically.
        correction: The parameter's correction, if ``master_weights`` keeps one.
        place: That correction's place among the leaves of the new state.
    """

    call: Call
    rounds: bool
    correction: jax.Array | None = None
    place: int | None = None


@dataclasses.dataclass(frozen=True)
class TracedUpdate:
    """One call of ``tx.update``, with a placeholder for each kernel.

    Attributes:
        jaxpr: Computes the leaves of the updates and then those of the state.
        tree: The structure of those two.
        calls: The calls of kernels, in order.
        final: The leaves whose updates reach the end as their kernels gave them, by their places
            in ``Flat.of(params)``.
        read: The calls whose updates are needed for anything else.
        wanted: The places among the outputs of those that no kernel in ``final`` makes needless.
    """

    jaxpr: core.ClosedJaxpr
    tree: Any
    calls: list[Call]
    final: dict[int, Final]
    read: set[Call]
    wanted: list[int]

    @classmethod
    def of(
        cls,
        tx: optax.GradientTransformation,
        grads: Callable[..., optax.Updates],
        state: optax.OptState,
        params: optax.Params,
        extra: dict[str, Any],
        inputs: Sequence[Any] = (),
    ) -> TracedUpdate:
        """Traces ``tx.update``, once. Its gradients are ``grads(*inputs)``, of abstract inputs."""
        calls: list[Call] = []
        final: dict[int, Final] = {}
        wanted: list[int] = []

        def record(*inputs: Any) -> tuple[optax.Updates, optax.OptState]:
            recorder = Recording()
            with recorder.started():
                updates, new_state = tx.update(grads(*inputs), state, params, **extra)
            calls.extend(recorder.calls)
            final.update(_find_final(recorder, updates, params, state, new_state))
            present = [i for i, update in enumerate(Flat.of(updates).leaves) if update is not None]
            replaced = {each.place for each in final.values()}
            wanted.extend(n for n, i in enumerate(present) if i not in final)
            places = range(len(jax.tree.leaves(new_state)))
            wanted.extend(len(present) + n for n in places if n not in replaced)
            return updates, new_state

        jaxpr, shapes = jax.make_jaxpr(record, return_shape=True)(*inputs)
        eqns = _placeholders(jaxpr)
        operands = (atom for each in final.values() for atom in eqns[each.call].invars)
        needed = needed_variables(
            jaxpr.jaxpr, [*operands, *(jaxpr.jaxpr.outvars[n] for n in wanted)]
        )
        read = {call for call, eqn in eqns.items() if eqn.outvars[-1] in needed}
        return cls(jaxpr, jax.tree.structure(shapes), calls, final, read, wanted)

    @property
    def equations(self) -> dict[Call, core.JaxprEqn]:
        """Each call's placeholder."""
        return _placeholders(self.jaxpr)

    def start(self, stepped: dict[Call, Results]) -> Evaluation:
        """Puts kernels in place of the placeholders.

        Args:
            stepped: Takes the results of the calls in ``final``. One that is there is not run.
        """
        pager, final = Pager(), {each.call: each for each in self.final.values()}

        def run_call(call: Call, x: Operands) -> Results:
            if call not in final:
                return (call.leaf.update if call in self.read else call.leaf.moments)(x, pager)
            if call not in stepped:
                x = x._replace(correction=final[call].correction)
                stepped[call] = call.leaf.parameter(x, pager, final[call].rounds, call in self.read)
            return stepped[call]._replace(param=None, correction=None)

        for call in self.calls:
            call.run = functools.partial(run_call, call)
        return Evaluation(self.jaxpr)

    def finish(
        self, outputs: list[Any], stepped: dict[Call, Results]
    ) -> tuple[optax.Updates, optax.OptState, dict[int, jax.Array]]:
        """Returns the updates, the new state, and the parameter for each place in ``final``."""
        first = self.tree.children()[0].num_leaves
        for each in self.final.values():
            if each.place is not None:
                outputs[first + each.place] = stepped[each.call].correction
        updates, state = jax.tree.unflatten(self.tree, outputs)
        self.forget_arrays()
        return updates, state, {i: stepped[each.call].param for i, each in self.final.items()}

    def run(self) -> tuple[optax.Updates, optax.OptState, dict[int, jax.Array]]:
        """Evaluates an update that has no inputs. It returns what :meth:`finish` does."""
        stepped: dict[Call, Results] = {}
        outputs = self.start(stepped).get(self.jaxpr.jaxpr.outvars, effects=True)
        return self.finish(outputs, stepped)

    def forget_arrays(self) -> None:
        """JAX may cache the jaxpr, and with it the calls, which must then hold no tracer."""
        for call in self.calls:
            call.param, call.skips, call.run = None, [], None


def _placeholders(jaxpr: core.ClosedJaxpr) -> dict[Call, core.JaxprEqn]:
    eqns = jaxpr.jaxpr.eqns
    return {eqn.params["call"]: eqn for eqn in eqns if eqn.primitive is recording.placeholder}


def _find_final(
    recorder: Recording, updates: Any, params: Any, state: Any, new_state: Any
) -> Iterator[tuple[int, Final]]:
    flat, flat_params = Flat.of(updates), Flat.of(params)
    if flat.paths != flat_params.paths:
        return
    given = set(map(id, jax.tree.leaves(state)))
    places = {id(array): n for n, array in enumerate(jax.tree.leaves(new_state))}
    for i, update in enumerate(flat.leaves):
        origin = recorder.origins.get(update)
        if origin is None or origin.call.param is not flat_params.leaves[i]:
            continue
        if origin.corrections is None:
            yield i, Final(origin.call, origin.rounded)
        elif id(origin.corrections[0]) in given and id(origin.corrections[1]) in places:
            yield (
                i,
                Final(origin.call, False, origin.corrections[0], places[id(origin.corrections[1])]),
            )
