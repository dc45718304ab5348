"""Moves a running job's state between Optax, bitsandbytes and quantopt's codecs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from quantopt._engine.moments import StoredMoments, decode_fields, is_field, is_ours, shapes_by_path
from quantopt._engine.optax_states import OPTAX_STATES
from quantopt._engine.storage import encode_moments
from quantopt._inspect import validity
from quantopt._trees import Flat
from quantopt.clipping import HISTORY, PercentileState
from quantopt.migrate import same_moments
from quantopt.migrate.bitsandbytes_state import Rearrange, SavedState
from quantopt.ops import rules
from quantopt.state import DescentState, UpdateTraceState

_RULES: dict[type, rules.Rule] = {
    **{cls: rule for cls, rule in rules.BY_STATE_CLASS.items() if rule.moments},
    **{cls: known.rule for cls, known in OPTAX_STATES.items() if known.rule},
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
    afresh, and one that ``tx`` has no place for raises. So does a moment that means something else
    in ``tx``, and a state that :func:`check_state` would refuse. Call it outside ``jit``.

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
    validity.check_values(state, params)
    fresh = tx.init(params)
    converter = _Converter(shapes_by_path(params), count)
    if isinstance(state, Mapping) and isinstance(state.get("state"), Mapping):
        return converter.from_bitsandbytes(SavedState(state, params, indices, rearrange), fresh)
    if indices is not None or rearrange is not None:
        raise ValueError("indices and rearrange are for a bitsandbytes state_dict. Leave them out.")
    shapes = shapes_by_path(params)
    plain = converter.from_chain(decode_fields(state, shapes), decode_fields(fresh, shapes))
    return jax.tree.map(converter.to_field, fresh, plain, is_leaf=is_field)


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
    counts = [name for name in ("count", "count_m2") if name in node._fields]  # AdEMAMix has two.
    return node._replace(**{name: _like(np.asarray(count), node.count) for name in counts})


def _like(value: Any, fresh: jax.Array) -> jax.Array:
    """Returns a copy of ``value`` with the type and placement of a new state's array."""
    value = jnp.array(value, fresh.dtype)
    return jax.device_put(value, fresh.sharding) if fresh.committed else value


def _is_link(node: Any) -> bool:
    return type(node) not in (tuple, list)


class _Counts:
    """Hands out the step counts of an old chain's links to those of a new one, in order.

    Optax counts a schedule's steps in a link of its own, and a quantopt optimizer has one count for
    its moments and its schedules.
    """

    def __init__(self, old: list[Any], new: list[Any], given: Any) -> None:
        self._old, self._given = old, given
        counters = [_count_of(link) for link in old if _is_counter(link)]
        self._paired = counters if len(counters) == sum(map(_is_counter, new)) else []
        self._latest = next(iter(self._from(0)), 0) if given is None else given

    def _from(self, start: int, stop: int | None = None) -> list[int]:
        counts = (_count_of(link) for link in self._old[start:stop] if _is_optimizer(link))
        return [int(count) for count in counts if count is not None]

    def for_moments(self, old: Any) -> Any:
        """Returns the count of a link with moments, or else that of the schedule after it."""
        start = next(i for i, link in enumerate(self._old) if link is old)
        later = (i for i, link in enumerate(self._old) if i > start and type(link) in _MOMENTS)
        counts = self._from(start, next(later, None))
        if self._given is None and counts:
            if len(set(counts)) > 1 and not self._paired:
                raise ValueError(
                    f"The state's {type(old).__name__} and the schedules after it have made "
                    f"{counts} steps, but tx keeps one count for them. Pass count={counts[0]}, and "
                    "shift the schedule by the difference: lambda count: schedule(count - shift)."
                )
            self._latest = counts[0]
        return self._latest

    def for_counter(self) -> Any:
        """Returns the count of the next link that has nothing else."""
        return self._paired.pop(0) if self._paired and self._given is None else self._latest


class _Converter:
    def __init__(self, shapes: dict[KeyPath, tuple[int, ...]], count: Any) -> None:
        self._shapes, self._count = shapes, count

    def from_chain(self, old: Any, fresh: Any) -> Any:
        """Pairs the links of two chains, however each is nested."""
        links = jax.tree.leaves(old, is_leaf=_is_link)
        fresh_links = jax.tree.leaves(fresh, is_leaf=_is_link)
        counts = _Counts(links, fresh_links, self._count)
        waiting = [x for x in links if jax.tree.leaves(x) and not _is_counter(x)]

        def fill(new: Any) -> Any:
            if _is_counter(new):
                return _with_count(new, counts.for_counter())
            if not jax.tree.leaves(new):
                return new
            names = _MOMENTS.get(type(new))
            for i, link in enumerate(waiting):
                if names and type(link) is type(new) and not is_ours(new):
                    return _with_count(
                        jax.tree.map(_like, _copy(waiting.pop(i), new), new),
                        counts.for_moments(link),
                    )
                if names and _MOMENTS.get(type(link)) == names:
                    same_moments.check_family(
                        link,
                        new,
                        _RULES,
                        ends_chain=len(fresh_links) > 1 and new is fresh_links[-1],
                    )
                    same_moments.check_same(
                        link, new, ends_chain=len(links) > 1 and link is links[-1]
                    )
                    written = self._write(new, self._reader(waiting.pop(i), new))
                    return _with_count(written, counts.for_moments(link))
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
        return _copy(old, new)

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
            if isinstance(new, UpdateTraceState):  # bitsandbytes drops RMSprop's momentum.
                return new
            if names := _MOMENTS.get(type(new)):
                return _with_count(self._write(new, lambda path: saved.moments(path, names)), count)
            return _with_count(new, count) if _is_counter(new) else new

        def is_filled(node: Any) -> bool:
            return _is_optimizer(node) or isinstance(node, PercentileState)

        kept = {type(x) for x in jax.tree.leaves(fresh, is_leaf=is_filled)} - {UpdateTraceState}
        if kept.isdisjoint(_MOMENTS):
            raise ValueError("tx keeps no moments. Convert to the optimizer that saved the state.")
        return jax.tree.map(fill, fresh, is_leaf=is_filled)

    def to_field(self, new: Any, values: Any) -> Any:
        """Encodes ``values`` if ``new`` is a field that ``quantize_state`` keeps."""
        if not is_field(new):
            return values
        by_path = Flat.of(values).by_path()
        return self._write(new, lambda path: [by_path[path]])

    def _reader(self, old: Any, new: Any) -> Moments:
        stored, name = StoredMoments(old, self._shapes, _RULES[type(old)]), _MOMENTS[type(old)][0]
        fix = "Convert the state of these parameters."
        stored.values[name].match(getattr(new, name), "the state", "params", fix)
        place = {path: i for i, path in stored.leaves()}
        return lambda path: stored.read(place[path], path)

    def _write(self, new: Any, read: Moments) -> Any:
        stored = StoredMoments(new, self._shapes, _RULES[type(new)])
        for i, path in stored.leaves():
            layout, moments = stored.layout(i, path), read(path)
            arrays = moments if layout is None else encode_moments(stored.rule, moments, layout)
            stored.write(i, list(map(_like, arrays, itertools.chain(*stored.arrays(i)))))
        return stored.state()


def _is_optimizer(node: Any) -> bool:
    return type(node) in _MOMENTS or _is_counter(node)


def _copy(old: Any, new: Any) -> Any:
    """Returns a copy of ``old``, which must have the structure and the shapes of ``new``."""
    shapes = [[np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (old, new)]
    if Flat.of(old).paths != Flat.of(new).paths or shapes[0] != shapes[1]:
        raise ValueError(
            f"The state's {type(old).__name__} differs in structure from that of tx. Keep the "
            "wrappers, their groups and the parameters as they were."
        )
    return jax.tree.map(lambda x: jnp.array(x), old)
