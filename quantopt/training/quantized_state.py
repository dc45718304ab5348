"""Keeps the moments of any Optax transformation as codes."""

from __future__ import annotations

import typing
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import optax

from quantopt._engine import checks, wrapping
from quantopt._engine.moments import (
    decode_fields,
    is_field,
    is_ours,
    our_states,
    shapes_by_path,
    widened,
)
from quantopt._engine.optax_states import OPTAX_STATES, FieldKind
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import CONVERT, FLOAT, Codec, Storage
from quantopt._trees import with_dtype_of
from quantopt.ops import rules
from quantopt.ops.stochastic import HALF_TYPES
from quantopt.state import SignedField

Fields = Mapping[type, Mapping[str, FieldKind]]


def quantize_state(
    tx: optax.GradientTransformation,
    codec: Codec = "8bit",
    *,
    fields: Fields | None = None,
    paged: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Stores as codes those moments of any transformation that are safe to round.

    Each step decodes them to float32, calls ``tx.update`` once, and encodes the results. That saves
    the same memory as one of quantopt's own optimizers, but it is slower. Fields that it does not
    know stay as they are, and :func:`explain` lists them. Call ``init`` under ``jit`` if the
    float32 state would not fit even for a moment.

    Args:
        tx: Any transformation, or a chain of them.
        codec: As for an optimizer: ``"8bit"``, ``"4bit"``, a :class:`Blockwise` or a function.
        fields: Describes the fields of further state classes, which must be named tuples, such as
            ``{MyState: {"mean": "signed", "square": "positive"}}``. ``"signed"`` is for averages,
            ``"positive"`` for what is divided by, and ``"float"`` keeps a known field as it is.
            Never round a copy of the parameters.
        paged: Keep the codes in pinned host memory between steps.

    Examples:
        >>> params = jnp.ones(8192)
        >>> tx = quantopt.quantize_state(optax.adan(0.25))
        >>> updates, state = tx.update(3 * params, tx.init(params), params)
        >>> quantopt.memory_report(state).nbytes // params.nbytes  # Adan has four moments.
        1
    """
    checks.transformation("tx", tx)
    kinds, storage = _with_known(fields or {}), Storage(codec, paged=paged)
    if codec == FLOAT:
        raise ValueError("codec='float32' would quantize nothing. Use tx as it is.")
    tx = wrapping.with_extra_args(tx)
    stores = {
        signed: FusedOptimizer(
            rules.Store(signed), lambda _: (), storage, "auto", only_moments=True
        )
        for signed in (True, False)
    }

    def init(params: optax.Params) -> optax.OptState:
        met: set[type] = set()

        def encode(node: Any) -> Any:
            if type(node) not in kinds:
                return node
            met.add(type(node))
            values = {name: encode_all(value) for name, value in node._asdict().items()}
            for name, kind in kinds[type(node)].items():
                if kind != "float":
                    store = stores[kind == "signed"]
                    empty: Any = store.init(values[name])
                    field: Any = store.update(values[name], empty)[1]
                    values[name] = field._replace(count=empty.count)
            return type(node)(**values)

        def encode_all(state: Any) -> Any:
            return jax.tree.map(encode, state, is_leaf=lambda x: type(x) in kinds or is_ours(x))

        state = encode_all(tx.init(params))
        _check_met(met, fields or {})
        return state

    def update(
        updates: optax.Updates, state: optax.OptState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        _check_quantized(state, kinds)
        shapes = shapes_by_path(updates if params is None else params)
        floats = decode_fields(state, shapes)
        if any(map(is_field, our_states(state))):  # Optax expects one dtype of all that it mixes.
            updates, floats = widened((updates, floats), HALF_TYPES)
        updates, floats = tx.update(updates, floats, params, **extra)

        def encode(old: Any, new: Any) -> Any:
            if is_field(old):
                return stores[isinstance(old, SignedField)].update(new, old)[1]
            return new if is_ours(old) else with_dtype_of(old, new)

        return updates, jax.tree.map(encode, state, floats, is_leaf=is_ours)

    return wrapping.transformation("quantize_state", init, update)


def _with_known(fields: Fields) -> Fields:
    choices = list(typing.get_args(FieldKind))
    for cls, kinds in fields.items():
        if not isinstance(cls, type) or not hasattr(cls, "_fields"):
            raise TypeError(f"The keys of fields must be named tuple classes, got {cls!r}.")
        for name, kind in kinds.items():
            if name not in cls._fields or kind not in choices:
                raise ValueError(
                    f"fields has {name!r}: {kind!r} for {cls.__name__}. Give one of its fields, "
                    f"{list(cls._fields)}, and one of {choices}."
                )
    known = {cls: each.fields for cls, each in OPTAX_STATES.items()}
    return known | {cls: known.get(cls, {}) | dict(kinds) for cls, kinds in fields.items()}


def _check_met(met: set[type], fields: Fields) -> None:
    if absent := [cls.__name__ for cls in fields if cls not in met]:
        raise ValueError(f"fields describes {absent}, which the state of tx does not hold.")
    for cls in met & OPTAX_STATES.keys():
        if not (names := OPTAX_STATES[cls].optimizers):
            continue
        warnings.warn(
            f"quantize_state found Optax's {cls.__name__}. If the optimizer is {names}, "
            "quantopt has a fused one of that name, which is faster and more accurate.",
            stacklevel=3,
        )


def _check_quantized(state: optax.OptState, kinds: Fields) -> None:
    for node in jax.tree.leaves(state, is_leaf=lambda x: type(x) in kinds):
        for name, kind in kinds.get(type(node), {}).items():
            if is_field(getattr(node, name)) == (kind == "float"):
                raise ValueError(
                    f"The state's {type(node).__name__}.{name} is not stored as this "
                    f"quantize_state stores it, which is as {kind!r}. {CONVERT}"
                )
