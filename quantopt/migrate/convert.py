"""Moves a running job's state between Optax, bitsandbytes and quantopt's codecs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from quantopt._engine.paging import to_device
from quantopt._engine.placement import with_automatic_axes
from quantopt._engine.trees import Flat, leaf_name
from quantopt.clipping import HISTORY, PercentileState
from quantopt.migrate.bitsandbytes_state import Rearrange, SavedState
from quantopt.ops import rules
from quantopt.ops.codec.layout import Layout
from quantopt.ops.quantized import decode_array, encode_array
from quantopt.state import DescentState, check_format

_RULES: dict[type, rules.Rule] = {
    **{cls: rule for cls, rule in rules.BY_STATE_CLASS.items() if rule.moments},
    optax.ScaleByLionState: rules.Lion(),
    optax.TraceState: rules.Momentum(),
    optax.ScaleByAdamState: rules.Adam(),
    optax.ScaleByBeliefState: rules.Adam(belief=True),
    optax.ScaleByAmsgradState: rules.Adam(amsgrad=True),
}
_MOMENTS = {cls: tuple(rule.moments) for cls, rule in _RULES.items()}
Moments = Callable[[KeyPath], Sequence[Any]]


def convert_state(
    state: Any,
    tx: optax.GradientTransformation,
    params: optax.Params,
    *,
    count: int | None = None,
    indices: Any = None,
    rearrange: Rearrange | None = None,
) -> optax.OptState:
    """Returns a state for ``tx`` with the moments and step count of ``state``.

    It goes from Optax to quantopt and back, between codecs, and from bitsandbytes. Chains and
    wrappers are walked: other transformations keep their state, one that only ``tx`` has starts
    afresh, and one that ``tx`` has no place for raises. Call it outside ``jit``.

    Args:
        state: An Optax or quantopt state, or a bitsandbytes ``state_dict()`` of NumPy arrays.
        tx: The optimizer to continue with. Its family must be that of the state.
        params: The parameters.
        count: The number of steps made, in place of the state's. ``optax.sgd`` with a constant
            rate keeps none, and then it is 0.
        indices: For bitsandbytes, a tree like ``params`` with each leaf's position in the PyTorch
            optimizer. Not needed if ``params`` is a list in that order, or its sizes all differ.
        rearrange: For bitsandbytes, a function of ``(path, moment)`` that does to a decoded
            moment what was done to its weight, such as transposing it.

    Examples:
        >>> params = jnp.ones(8192)
        >>> _, state = optax.adam(1e-3).update(params, optax.adam(1e-3).init(params))
        >>> state = quantopt.convert_state(state, quantopt.adam8bit(1e-3), params)
        >>> int(state[0].count), state[0].mu.dtype.name
        (1, 'int8')
    """
    if not isinstance(tx, optax.GradientTransformation | optax.MultiSteps):
        raise TypeError(f"tx must be the optimizer to continue with, got a {type(tx).__name__}.")
    if count is not None and (not isinstance(count, int | np.integer | jax.Array) or count < 0):
        raise ValueError(f"count must be a whole number, 0 or more, got {count!r}.")
    flat, fresh = Flat.of(params), tx.init(params)
    converter = _Converter(dict(zip(flat.paths, map(np.shape, flat.leaves), strict=True)), count)
    if isinstance(state, Mapping) and isinstance(state.get("state"), Mapping):
        return converter.from_bitsandbytes(SavedState(state, params, indices, rearrange), fresh)
    if indices is not None or rearrange is not None:
        raise ValueError("indices and rearrange are for a bitsandbytes state_dict. Leave them out.")
    return converter.from_chain(state, fresh)


def _is_counter(node: Any) -> bool:
    """Whether a state holds nothing but the step count, as a schedule's does."""
    if isinstance(node, optax.MaskedState):
        return _is_counter(node.inner_state)
    return isinstance(node, DescentState) or getattr(node, "_fields", None) == ("count",)


def _count_of(node: Any) -> Any:
    if isinstance(node, optax.MaskedState):
        return _count_of(node.inner_state)
    return node.count if "count" in node._fields else None


def _with_count(node: Any, count: Any) -> Any:
    if isinstance(node, optax.MaskedState):
        return optax.MaskedState(_with_count(node.inner_state, count))
    if "count" not in node._fields:
        return node
    return node._replace(count=_like(np.asarray(count), node.count))


def _like(value: Any, fresh: jax.Array) -> jax.Array:
    """Returns a copy of ``value`` with the type and placement of a new state's array."""
    value = jnp.array(value, fresh.dtype)
    return jax.device_put(value, fresh.sharding) if fresh.committed else value


def _is_link(node: Any) -> bool:
    return type(node) not in (tuple, list)


class _Converter:
    def __init__(self, shapes: dict[KeyPath, tuple[int, ...]], count: Any) -> None:
        self._shapes, self._count = shapes, count

    def from_chain(self, old: Any, fresh: Any) -> Any:
        """Pairs the links of two chains, however each is nested."""
        links = jax.tree.leaves(old, is_leaf=_is_link)
        counts = [_count_of(x) for x in links if type(x) in _MOMENTS or _is_counter(x)]
        count = next((c for c in (self._count, *counts) if c is not None), 0)
        waiting = [x for x in links if jax.tree.leaves(x) and not _is_counter(x)]

        def fill(new: Any) -> Any:
            if _is_counter(new):
                return _with_count(new, count)
            if not jax.tree.leaves(new):
                return new
            names = _MOMENTS.get(type(new))
            for i, link in enumerate(waiting):
                if names and _MOMENTS.get(type(link)) == names:
                    return _with_count(self._write(new, self._reader(waiting.pop(i), new)), count)
                if not names and type(link) is type(new):
                    return self._from_wrapper(waiting.pop(i), new)
            if names:
                raise ValueError(
                    f"tx keeps the moments {list(names)}, but the state has only "
                    f"{[type(link).__name__ for link in links]}. Choose an optimizer of the same "
                    "family in the same wrappers, and restore checkpoints with a target."
                )
            return new

        result = jax.tree.map(fill, fresh, is_leaf=_is_link)
        if waiting:
            raise ValueError(
                f"The state's {type(waiting[0]).__name__} has no place in tx and would be lost. "
                "Give tx that transformation too, or pass only the part of the state to keep."
            )
        return result

    def _from_wrapper(self, old: Any, new: Any) -> Any:
        """Copies a state that is not ours, and converts the optimizers inside it."""
        if any(map(_is_optimizer, jax.tree.leaves((old, new), is_leaf=_is_optimizer))):
            if hasattr(new, "_fields"):
                pairs = zip(new._fields, old, new, strict=True)
                return type(new)(*(self._from_field(*pair) for pair in pairs))
            if isinstance(new, dict) and old.keys() == new.keys():
                return {key: self.from_chain(old[key], new[key]) for key in new}
        shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (old, new)]
        if Flat.of(old).paths != Flat.of(new).paths or shapes[0] != shapes[1]:
            raise ValueError(
                f"The state's {type(old).__name__} differs in structure from that of tx. Keep the "
                "wrappers, their groups and the parameters as they were."
            )
        return jax.tree.map(lambda x: jnp.array(x), old)

    def _from_field(self, name: str, old: Any, new: Any) -> Any:
        if name in ("hyperparams", "hyperparams_states"):  # Twins differ in their extra arguments.
            return {key: old.get(key, value) for key, value in new.items()}
        if isinstance(new, tuple) and name.endswith("state"):
            return self.from_chain(old, new)
        return self._from_wrapper(old, new)

    def from_bitsandbytes(self, saved: SavedState, fresh: Any) -> Any:
        """Fills every optimizer in ``fresh``, since a ``state_dict`` has no wrappers."""
        count = saved.count if self._count is None else self._count

        def fill(new: Any) -> Any:
            if isinstance(new, PercentileState) and len(new.history) == len(self._shapes):
                rings = map(saved.norm_history, self._shapes)
                history = np.array([np.zeros(HISTORY) if r is None else r for r in rings])
                if history.any():
                    return PercentileState(_like(count, new.steps), _like(history, new.history))
            if names := _MOMENTS.get(type(new)):
                return _with_count(self._write(new, lambda path: saved.moments(path, names)), count)
            return _with_count(new, count) if _is_counter(new) else new

        def is_filled(node: Any) -> bool:
            return _is_optimizer(node) or isinstance(node, PercentileState)

        if not any(type(x) in _MOMENTS for x in jax.tree.leaves(fresh, is_leaf=is_filled)):
            raise ValueError("tx keeps no moments. Convert to Lion, SGD with momentum or an Adam.")
        return jax.tree.map(fill, fresh, is_leaf=is_filled)

    def _layout(self, path: KeyPath, stored: Any, meta: Any) -> Layout | None:
        """Returns the layout of a stored leaf, or ``None`` if it is float."""
        shape = self._shapes.get(path)
        if shape is not None and meta is not None and meta.dtype == jnp.uint32:
            if meta.ndim == len(shape) and stored.dtype in (jnp.int8, jnp.uint8):
                layout = Layout.read(shape, stored.shape, meta.shape)
                if layout.describes(stored.shape, meta.shape):
                    return layout
        elif (
            stored.shape == shape
            and jnp.issubdtype(stored.dtype, jnp.floating)
            and (meta is None or meta.dtype == jnp.uint8)
        ):
            return None
        raise ValueError(
            f"State for {leaf_name(path)} is {stored.dtype}{list(stored.shape)}, which does not fit"
            f" its metadata or the parameter's shape, {shape}. Convert a state as it was "
            "saved, with its own parameters. To reshape it, convert to float32 first."
        )

    def _reader(self, old: Any, new: Any) -> Moments:
        names = _MOMENTS[type(old)]
        if "format" in old._fields:
            check_format(old)
        rule, (values, metas) = _RULES[type(old)], _flatten(old)
        fix = "Convert the state of these parameters."
        values[0].match(getattr(new, names[0]), "the state", "params", fix)
        position = {path: i for i, path in enumerate(values[0].paths)}

        def read(path: KeyPath) -> Sequence[Any]:
            i = position[path]
            stored = to_device([tree.leaves[i] for tree in values])
            meta = to_device([tree.leaves[i] for tree in metas])
            layout = self._layout(path, stored[0], meta[0] if meta else None)
            if layout is None:
                return stored
            parts = zip(stored, meta, rule.moments.values(), strict=True)
            coded = (with_automatic_axes(decode_array, c, m, layout, kind) for c, m, kind in parts)
            return rule.from_coded(tuple(coded))

        return read

    def _write(self, new: Any, read: Moments) -> Any:
        names = _MOMENTS[type(new)]
        rule, (values, metas) = _RULES[type(new)], _flatten(new)
        for i, path in enumerate(values[0].paths):
            if values[0].leaves[i] is None:
                continue
            moments = tuple(read(path))
            layout = self._layout(path, values[0].leaves[i], metas[0].leaves[i] if metas else None)
            if layout is not None:
                coded = rule.to_coded(tuple(jnp.asarray(m, jnp.float32) for m in moments))
                parts = zip(coded, rule.moments.values(), strict=True)
                pairs = (with_automatic_axes(encode_array, x, layout, k) for x, k in parts)
                codes, words = zip(*pairs, strict=True)
                moments = codes + words
            for tree, array in zip(values + metas, moments, strict=False):
                tree.leaves[i] = _like(array, tree.leaves[i])
        fields = [*names, *(f"{name}_meta" for name in names)]
        trees = zip(fields, values + metas, strict=False)
        return new._replace(**{field: tree.rebuild(tree.leaves) for field, tree in trees})


def _is_optimizer(node: Any) -> bool:
    return type(node) in _MOMENTS or _is_counter(node)


def _flatten(node: Any) -> tuple[list[Flat], list[Flat]]:
    """Returns a state's trees of moments, and of metadata if it has any."""
    names = _MOMENTS[type(node)]
    metas = [getattr(node, f"{name}_meta", None) for name in names]
    return [Flat.of(getattr(node, n)) for n in names], [Flat.of(m) for m in metas if m is not None]
