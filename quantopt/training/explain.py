"""Says how each leaf would be stored and stepped."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, KeyPath

from quantopt._engine import checks
from quantopt._engine.leaf import KERNEL_DTYPES
from quantopt._engine.moments import map_our_states
from quantopt._engine.recording import Call
from quantopt._trees import Flat, short_name
from quantopt.ops import backends
from quantopt.ops.backends import xla
from quantopt.ops.backends.base import Target
from quantopt.ops.call import expected_target
from quantopt.ops.outputs import Parameter
from quantopt.report import LARGE, format_table
from quantopt.training.traced import TracedUpdate

_SHOWN_ALIKE = 8


class LeafExplanation(NamedTuple):
    """One parameter's row. ``why`` names whatever keeps it from the least time and memory."""

    name: str
    shape: tuple[int, ...]
    codec: str
    backend: str
    in_place: bool
    why: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What :func:`~quantopt.explain` returns.

    Attributes:
        leaves: The ``name``, ``shape``, ``codec``, ``backend``, ``in_place`` and ``why`` of each
            parameter. The printed table shortens long runs of leaves that are treated alike.
    """

    leaves: tuple[LeafExplanation, ...]

    def __repr__(self) -> str:
        alike = collections.defaultdict(list)
        for leaf in self.leaves:
            alike[leaf.codec, leaf.backend, "yes" if leaf.in_place else "no", leaf.why].append(leaf)
        rows = [("leaf", "shape", "codec", "backend", "in place", "why")]
        for treatment, leaves in alike.items():
            rows += [(leaf.name, str(leaf.shape), *treatment) for leaf in leaves[:_SHOWN_ALIKE]]
            if rest := leaves[_SHOWN_ALIKE:]:
                rows.append((f"{len(rest)} more", "", *treatment))
        count = sum(leaf.in_place for leaf in self.leaves)
        total = f"Under in_place or apply_gradients, {count} of {len(self.leaves)} step in place."
        return "\n".join([*format_table(rows), total])


def explain(tx: optax.GradientTransformation, params: optax.Params, **extra: Any) -> Explanation:
    """Says how each leaf is stored, which kernel steps it, and whether in place. Print the result.

    It describes a jitted step under :func:`in_place` or :func:`apply_gradients`, on this process's
    devices. Nothing is allocated or compiled.

    Args:
        tx: Any transformation.
        params: The parameters, or their shapes from ``jax.eval_shape``.
        **extra: Any extra arguments that ``tx.update`` requires.

    Examples:
        >>> halve = optax.masked(optax.scale(0.5), {"body": False, "head": True})
        >>> tx = optax.chain(quantopt.adamw8bit(1e-3), halve)
        >>> print(quantopt.explain(tx, {"body": jnp.ones((64, 512)), "head": jnp.ones(512)}))
        leaf  shape      codec    backend  in place  why
        body  (64, 512)  8bit     cpu      yes
        head  (512,)     float32  cpu      no        a later transformation changes its update
        Under in_place or apply_gradients, 1 of 2 step in place.
    """
    checks.transformation("tx", tx)
    rows: list[LeafExplanation] = []

    def look(params: optax.Params) -> None:
        state = tx.init(params)
        traced, floats = (
            TracedUpdate.of(tx, lambda: params, state, params, extra),
            _float_fields(state),
        )
        calls = collections.defaultdict(list)
        for call in traced.calls:
            calls[call.leaf.path].append(call)
        flat = Flat.of(params)
        for i, (path, param) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
            if param is not None:
                row = _row(path, param, calls[path], why_not_in_place(traced, i, calls[path]))
                rows.append(_with_floats(row, floats.get(path)))
        traced.forget_arrays()

    jax.eval_shape(look, params)
    return Explanation(tuple(rows))


def why_not_in_place(traced: TracedUpdate, place: int, calls: list[Call]) -> str:
    """Returns why a leaf is not stepped in place, or nothing if it is."""
    calls = [call for call in calls if not call.leaf.only_moments]
    if not calls:
        return "no quantopt optimizer steps it"
    call = traced.final[place].call if place in traced.final else calls[-1]
    if call.nested:
        return "a wrapper, such as optax.apply_if_finite or MultiSteps, steps it in a branch or jit"
    if place not in traced.final:
        if call not in traced.read:
            return "its update is dropped, so only its moments are stepped"
        return "a later transformation changes its update"
    if call in traced.read:
        return "a later transformation reads its update"
    dtype = call.param.dtype
    return "" if dtype in KERNEL_DTYPES else f"the kernels do not write {dtype}"


def _row(path: KeyPath, param: jax.Array, calls: list[Call], why_not: str) -> LeafExplanation:
    target, stored = expected_target(param), [c for c in calls if c.operands.moments] or calls
    choices = [_choice(call, target) for call in calls]
    slow = [f"XLA, because {choice.reason}" for choice in choices if choice.backend is xla.BACKEND]
    return LeafExplanation(
        name=short_name(path),
        shape=param.shape,
        codec=", ".join(dict.fromkeys(call.leaf.storage.name for call in stored)) or "-",
        backend=", ".join(dict.fromkeys(choice.backend.name for choice in choices)) or "-",
        in_place=not why_not,
        why="; ".join(dict.fromkeys(filter(None, [why_not, *slow]))),
    )


def _float_fields(state: optax.OptState) -> dict[KeyPath, list[str]]:
    """Returns the fields with large float arrays outside our states, by the rest of the path."""
    flat, names = Flat.of(map_our_states(lambda _: None, state)), collections.defaultdict(list)
    for path, array in zip(flat.paths, flat.leaves, strict=True):
        if getattr(array, "size", 0) >= LARGE and jnp.issubdtype(array.dtype, jnp.floating):
            for i, key in enumerate(path):
                if isinstance(key, GetAttrKey):
                    names[path[i + 1 :]].append(key.name)
    return names


def _with_floats(row: LeafExplanation, names: list[str] | None) -> LeafExplanation:
    if not names:
        return row
    return row._replace(
        why="; ".join(filter(None, [row.why, f"kept as floats: {', '.join(names)}"]))
    )


def _choice(call: Call, target: Target) -> backends.Choice:
    return backends.choose(call.leaf.backend, target, (call.leaf.spec(Parameter()), call.operands))
