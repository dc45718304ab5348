"""Moves a running job's state between Optax, bitsandbytes and quantopt's codecs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from quantopt._engine.moments import decode_fields, is_field, is_ours, our_states, shapes_by_path
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.owners import init_with_owners
from quantopt._inspect import validity
from quantopt._trees import Flat
from quantopt.clipping import HISTORY, PercentileState
from quantopt.migrate import parts, plain, same_moments, wrappers
from quantopt.migrate.counts import Counts, is_counter, is_optimizer, with_count
from quantopt.migrate.parts import MOMENTS, Shapes
from quantopt.migrate.state_dicts import Rearrange, SavedState
from quantopt.state import UpdateTraceState, saturated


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

    It goes from Optax to quantopt and back, between codecs, and from PyTorch. Chains and
    wrappers are walked: other transformations keep their state, one that only ``tx`` has starts
    afresh, and one that ``tx`` has no place for raises. So does a moment that means something else
    in ``tx``, and a state that :func:`check_state` would refuse. :func:`accumulate`,
    :func:`ema_weights` and :func:`apply_if_finite` can be added around a running job, and an
    accumulator moves between codecs and ``optax.MultiSteps``. Call it outside ``jit``.

    Args:
        state: An Optax or quantopt state, or the ``state_dict()`` of an optimizer from
            ``torch.optim`` or bitsandbytes, as NumPy arrays. The plain dicts of a restore with no
            target will do, if only the codec has changed.
        tx: The optimizer to continue with. Its family must be that of the state.
        params: The parameters.
        count: The number of steps made, in place of the state's. ``optax.sgd`` with a constant
            rate keeps none, and then it is 0. ``torch.optim.SGD`` needs it for a schedule.
        indices: For a ``state_dict``, a tree like ``params`` with each leaf's position in the
            optimizer. Not needed if ``params`` is a list in that order, or its sizes all differ.
        rearrange: For a ``state_dict``, a function of ``(path, moment)`` that does to a decoded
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
    owners = init_with_owners(tx.init, params)[1]  # Its state ignores any out_shardings.
    fresh, shapes = tx.init(params), shapes_by_path(params)
    pairs = zip(our_states(fresh), owners, strict=True)
    converter = _Converter(shapes, count, {id(new.format): owner for new, owner in pairs})
    if isinstance(state, Mapping) and isinstance(state.get("state"), Mapping):
        return converter.from_state_dict(SavedState(state, params, indices, rearrange), fresh)
    if indices is not None or rearrange is not None:
        raise ValueError("indices and rearrange are for a PyTorch state_dict. Leave them out.")
    if plain.is_plain(state):
        state = plain.revived(state, fresh)
    validity.check_values(state, params)
    state = wrappers.with_new_averages(state, params, shapes)
    floats = converter.from_chain(decode_fields(state, shapes), decode_fields(fresh, shapes))
    return jax.tree.map(converter.to_field, fresh, floats, is_leaf=is_field)


def _is_part(node: Any) -> bool:
    return type(node) not in (tuple, list)


class _Converter:
    def __init__(self, shapes: Shapes, count: Any, owners: dict[int, FusedOptimizer]) -> None:
        """``owners`` has the optimizer of each new state, by the identity of its ``format``."""
        self._shapes, self._count, self._owners = shapes, count, owners

    def _owner(self, new: Any) -> FusedOptimizer | None:
        return self._owners[id(new.format)] if is_ours(new) else None

    def _written(self, new: Any, read: parts.Moments) -> Any:
        return parts.written(new, read, self._shapes, self._owner(new))

    def from_chain(self, old: Any, fresh: Any) -> Any:
        """Pairs the parts of two chains, however each is nested."""
        old_parts = jax.tree.leaves(old, is_leaf=_is_part)

        def added_around(new: Any) -> str | None:
            """Returns the field with the inner state, if this is a wrapper that only tx has."""
            is_added = not any(wrappers.are_alike(part, new) for part in old_parts)
            return wrappers.INNER_FIELDS.get(type(new)) if is_added else None

        def opened(chain: Any) -> list[Any]:
            found = []
            for new in jax.tree.leaves(chain, is_leaf=_is_part):
                found += opened(getattr(new, name)) if (name := added_around(new)) else [new]
            return found

        new_parts = opened(fresh)
        counts = Counts(old_parts, new_parts, self._count)
        unplaced = [x for x in old_parts if jax.tree.leaves(x) and not is_counter(x)]

        def fill(new: Any) -> Any:
            if name := added_around(new):
                inner = jax.tree.map(fill, getattr(new, name), is_leaf=_is_part)
                return new._replace(**{name: inner})
            if is_counter(new):
                return with_count(new, counts.for_counter())
            if not jax.tree.leaves(new):
                return new
            names = MOMENTS.get(type(new))
            for i, part in enumerate(unplaced):
                if names and MOMENTS.get(type(part)) == names:
                    ends = _ends(old_parts, part), _ends(new_parts, new)
                    moved = self._from_moments(unplaced.pop(i), new, *ends)
                    return with_count(moved, counts.for_moments(part))
                if not names and wrappers.are_alike(part, new):
                    return self._from_wrapper(unplaced.pop(i), new)
            if names:
                raise ValueError(
                    f"tx keeps the moments {list(names)}, but the state has only "
                    f"{[type(part).__name__ for part in old_parts]}. Choose an optimizer of the "
                    "same family, and keep the wrappers that the state has."
                )
            return new

        result = jax.tree.map(fill, fresh, is_leaf=_is_part)
        if unplaced:
            raise ValueError(
                f"The state's {type(unplaced[0]).__name__} has no place in tx and would be lost. "
                "Give tx that transformation too, or pass only the part of the state to keep."
            )
        return result

    def _from_moments(self, old: Any, new: Any, old_ends: bool, new_ends: bool) -> Any:
        if type(old) is type(new) and not is_ours(new):
            return parts.refilled(old, new)
        same_moments.check(old, new, self._owner(new), old_ends, new_ends)
        return self._written(new, parts.reader(old, new, self._shapes))

    def _from_wrapper(self, old: Any, new: Any) -> Any:
        """Copies a state that has no moments of its own, and converts the optimizers inside it."""
        if name := wrappers.INNER_FIELDS.get(type(new)):
            inner = self.from_chain(getattr(old, name), getattr(new, name))
            return wrappers.with_own_fields(old, new, self._shapes)._replace(**{name: inner})
        if any(map(_is_converted, jax.tree.leaves((old, new), is_leaf=_is_converted))):
            if hasattr(new, "_fields"):
                pairs = zip(new._fields, old, new, strict=True)
                return type(new)(*(self._from_field(*pair) for pair in pairs))
            if isinstance(new, dict) and old.keys() == new.keys():
                return {key: self.from_chain(old[key], new[key]) for key in new}
        return parts.copied(old, new)

    def _from_field(self, name: str, old: Any, new: Any) -> Any:
        if name in ("hyperparams", "hyperparams_states"):  # Optax has other extra arguments.
            return {key: old.get(key, value) for key, value in new.items()}
        if isinstance(new, tuple) and name.endswith("state"):
            return self.from_chain(old, new)
        return self._from_wrapper(old, new)

    def from_state_dict(self, saved: SavedState, fresh: Any) -> Any:
        """Fills every optimizer in ``fresh``, since a ``state_dict`` has no wrappers."""
        count, filled = saved.count if self._count is None else self._count, []
        if count is None:
            raise ValueError(
                "This state_dict's optimizer had a schedule, but counted no steps. Pass count=, "
                "the last_epoch of its scheduler's state_dict."
            )

        def is_filled(node: Any) -> bool:
            known = isinstance(node, PercentileState | optax.ScaleByRStdDevState)
            return known or type(node) in wrappers.INNER_FIELDS or is_optimizer(node)

        def fill(new: Any) -> Any:
            if name := wrappers.INNER_FIELDS.get(type(new)):
                inner = jax.tree.map(fill, getattr(new, name), is_leaf=is_filled)
                return new._replace(**{name: inner})
            if isinstance(new, PercentileState) and len(new.history) == len(self._shapes):
                rings = map(saved.norm_history, self._shapes)
                history = np.array([np.zeros(HISTORY) if r is None else r for r in rings])
                if history.any():
                    return PercentileState(*map(parts.like, (saturated(count), history), new))
            # These come after the rate. PyTorch's RMSprop has another, and bitsandbytes' has none.
            is_optaxs = isinstance(new, optax.TraceState) and "square_avg" in saved.torch_keys
            if isinstance(new, UpdateTraceState) or is_optaxs:
                return new
            if isinstance(new, optax.ScaleByRStdDevState) and saved.torch_keys:
                flat = Flat.of(new.mu)
                pairs = zip(*(saved.moments(p, ("mean", "nu")) for p in flat.paths), strict=True)
                return parts.refilled(type(new)(*(flat.rebuild(list(x)) for x in pairs)), new)
            if names := MOMENTS.get(type(new)):
                filled.append(new)
                same_moments.check_pytorch(new, "max_exp_avg_sq" in saved.torch_keys)
                new = self._written(new, lambda path: saved.moments(path, names))
            return with_count(new, count) if is_optimizer(new) else new

        state = jax.tree.map(fill, fresh, is_leaf=is_filled)
        if saved.unread:
            raise ValueError(
                f"The state_dict's {sorted(saved.unread)} have no place in tx and would be lost. "
                "Build tx with from_config('torch.optim.NAME') and the options that it had."
            )
        if not filled and saved.is_bitsandbytes:
            raise ValueError("tx keeps no moments. Convert to the optimizer that saved the state.")
        return state

    def to_field(self, new: Any, values: Any) -> Any:
        """Encodes ``values`` if ``new`` is a field that ``quantize_state`` keeps."""
        if not is_field(new):
            return values
        by_path = Flat.of(values).by_path()
        return self._written(new, lambda path: [by_path[path]])


def _ends(chain: list[Any], part: Any) -> bool:
    """Whether a part comes last in its chain, after others."""
    return len(chain) > 1 and part is chain[-1]


def _is_converted(node: Any) -> bool:
    return is_optimizer(node) or type(node) in wrappers.INNER_FIELDS
