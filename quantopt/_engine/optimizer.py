"""The only ``init`` and ``update``: walks the trees and hands each leaf to a kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from quantopt._engine import misuse, placement, recording, skipping
from quantopt._engine.leaf import LeafStep
from quantopt._engine.notes import Notes
from quantopt._engine.scalars import Scaling, StepScalars
from quantopt._engine.storage import CONVERT, LeafStorage, Storage, encode_moments
from quantopt._trees import Flat, as_float_array, leaf_name, mask_leaves
from quantopt.ops import backends, paging
from quantopt.ops.backends.base import BackendName
from quantopt.ops.codec.grids import GRID_OF_ZEROS
from quantopt.ops.codec.layout import Layout
from quantopt.ops.operands import Operands
from quantopt.ops.ordering import after
from quantopt.ops.paging import Space
from quantopt.ops.rules import Rule
from quantopt.state import FORMAT_VERSION, check_format, read_count


@dataclasses.dataclass(frozen=True, eq=False)
class FusedOptimizer:
    """A rule, with everything that makes an Optax transformation of it.

    Attributes:
        rule: The recurrence.
        scalars: Takes the number of steps made so far, and returns the rule's scalars.
        storage: How moments are kept.
        backend: The user's ``backend``.
        scaling: The learning rate and weight decay. By default the update is the direction.
        optax_state: The class of the Optax state whose moments mean the same, if there is one.
        only_moments: Nothing reads its updates, so it returns zeros, which cost nothing.
    """

    rule: Rule
    scalars: Callable[[jax.Array], Sequence[ArrayLike]]
    storage: Storage
    backend: BackendName
    scaling: Scaling = dataclasses.field(default_factory=Scaling)
    optax_state: type | None = None
    only_moments: bool = False

    def __post_init__(self) -> None:
        backends.check_name(self.backend)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """Returns this optimizer as Optax's pair of functions."""
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    @property
    def has_rate(self) -> bool:
        """Whether it returns finished updates, and not only the rule's direction."""
        return self.scaling != Scaling()

    @functools.cached_property
    def _shardings(self) -> placement.NamedShardings:
        return placement.NamedShardings(self.storage.shardings)

    @property
    def _fields(self) -> tuple[list[str], list[str]]:
        """The state's fields that hold trees of moments, and those that hold their metadata."""
        names = list(self.rule.moments)
        return names, [f"{name}_meta" for name in names] if self.storage.has_meta else []

    def init(self, params: optax.Params) -> optax.OptState:
        """Returns the state before the first step."""
        flat, (names, metas) = Flat.of(params), self._fields
        count, kinds = jnp.zeros((), jnp.int32), list(self.rule.moments.values())
        initial = self.rule.initial_values(lambda: self.scalars(count))
        columns: dict[str, list[jax.Array | None]] = {field: [] for field in names + metas}
        for path, leaf in zip(flat.paths, flat.leaves, strict=True):
            arrays: Sequence[jax.Array | None] = [None] * len(columns)
            if leaf is not None:
                param = _check_param(path, leaf)
                arrays = self._init_leaf(param, self.storage.for_leaf(path, param, kinds), initial)
            for column, array in zip(columns.values(), arrays, strict=True):
                column.append(array)
        fields = dict.fromkeys(f"{name}_meta" for name in names) | {
            field: placement.fit_boxes(flat.rebuild(column), params)
            for field, column in columns.items()
        }
        version = jnp.full(FORMAT_VERSION, FORMAT_VERSION, jnp.uint8)
        OWNERS.add(version, self)
        return self.rule.state_class(count=count, format=version, **fields)

    def _init_leaf(
        self, param: jax.Array, storage: LeafStorage, initial: tuple[ArrayLike, ...] | None
    ) -> list[jax.Array]:
        """Returns a leaf's moments, and then their metadata."""
        specs = [*storage.values, *[storage.meta] * len(self._fields[1])]
        arrays = [placement.zeros(param, *spec) for spec in specs]
        if initial is not None:
            fills = self._encode_constants(initial, storage)
            for i, fill in enumerate(fills):
                arrays[i] += fill.astype(arrays[i].dtype)
        return paging.to_host(arrays) if self.storage.paged else arrays

    def _encode_constants(
        self, values: tuple[ArrayLike, ...], storage: LeafStorage
    ) -> list[jax.Array]:
        """Returns the one element of each stored array, for moments that are constant."""
        moments = tuple(jnp.asarray(value, jnp.float32) for value in values)
        if storage.codec is None:
            return list(moments)
        pair = Layout((2,), axis=0, blocks_per_row=1, bits=storage.codec.bits)
        arrays = encode_moments(self.rule, [jnp.full(2, moment) for moment in moments], pair)
        return [array[0] for array in arrays]

    def update(
        self,
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        """Returns the updates and the new state. Of the extra arguments it reads ``loss_scale``."""
        if params is None and self.scaling.decay:
            raise ValueError(
                "Weight decay needs the parameters, but params is None. Call "
                "update(grads, state, params), or set weight_decay=0."
            )
        flat, (names, metas) = Flat.of(updates), self._fields
        fix = "Pass gradients with the structure of the parameters."
        flat_params = None if params is None else flat.match(params, "the gradients", "params", fix)
        trees = self._flatten_state(state, flat)
        decays = [self.scaling.decay is not None] * len(flat.leaves)
        if self.scaling.decay and self.scaling.mask is not None:
            decays = mask_leaves(self.scaling.mask, params)
        count = jnp.asarray(state.count).astype(jnp.int32)
        if extra.get("loss_scale") is not None:
            misuse.check_unscaled_once(
                self, not self.has_rate, extra["loss_scale"], flat, flat_params
            )
        skips, pager, recorder = skipping.requests(), paging.Pager(), recording.current()
        scalars = StepScalars(
            self.scalars(count), self.scaling, count, extra.get("loss_scale"), skips
        )

        previous: Sequence[jax.Array] = ()
        for i, (path, grad) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
            if grad is None:
                for field in metas:
                    trees[field].leaves[i] = _mark_as_stepped(trees[field].leaves[i])
                continue
            misuse.check_not_rounded(path, grad)
            given = None if flat_params is None else flat_params.leaves[i]
            grad, param = _check_leaf(path, grad, given, params)
            grad, vector = scalars.for_leaf(grad, decays[i])
            grad = after(previous, grad)
            moments, meta = (tuple(trees[f].leaves[i] for f in fields) for fields in (names, metas))
            x = Operands(vector, scalars.step_count, grad, param, moments, meta)
            leaf = self._leaf_step(path, x, decays[i], skippable=bool(skips))
            x = x._replace(metas=meta if leaf.storage.codec else ())
            new = (
                recorder.update(leaf, x, pager, given, skips) if recorder else leaf.update(x, pager)
            )
            flat.leaves[i] = new.update
            if self.only_moments and new.metas:
                # Such values are computed only to be stored, so one leaf's at a time will do.
                previous = paging.to_device(new.metas) if self.storage.paged else new.metas
            for field, array in zip(names + metas, new.moments + new.metas, strict=False):
                for skip in skips:
                    skip.kept.add(array, trees[field].leaves[i])
                trees[field].leaves[i] = array

        read_count(state)
        fields = {field: tree.rebuild(tree.leaves) for field, tree in trees.items()}
        state = state._replace(count=optax.safe_increment(count), **fields)
        return flat.rebuild(flat.leaves), state

    def _leaf_step(self, path: KeyPath, x: Operands, decays: bool, skippable: bool) -> LeafStep:
        """Checks that a leaf's state is stored as this optimizer would store it."""
        like, kinds = x.grad if x.param is None else x.param, list(self.rule.moments.values())
        storage = self.storage.for_leaf(path, like, kinds, x.moments[:1] + x.metas[:1])
        storage.check(path, x.moments, x.metas)
        return LeafStep(
            path=path,
            rule=self.rule,
            storage=storage,
            backend=self.backend,
            paged=self.storage.paged,
            decay=self.scaling.decay if decays else None,
            skippable=skippable,
            only_moments=self.only_moments,
            has_rate=self.has_rate,
            placed=self._shardings.of(path, like.ndim),
        )

    def _flatten_state(self, state: Any, grads: Flat) -> dict[str, Flat]:
        names = tuple(self.rule.moments)
        if not isinstance(state, self.rule.state_class):
            found = f"{type(state).__module__}.{type(state).__name__}"
            raise TypeError(
                f"This optimizer's state is a quantopt {self.rule.state_class.__name__}, got "
                f"{found}. Restore a checkpoint with the result of init as its target. {CONVERT}"
            )
        check_format(state)
        trees = {}
        for name in names:
            trees[name] = grads.match(getattr(state, name), "the gradients", "the state", CONVERT)
            meta = getattr(state, f"{name}_meta")
            if self.storage.has_meta and meta is not None:
                trees[f"{name}_meta"] = grads.match(meta, "the gradients", "the state", CONVERT)
            elif self.storage.has_meta != (meta is not None) and grads.paths:
                sizes = [jnp.size(leaf) if leaf is not None else 0 for leaf in grads.leaves]
                raise ValueError(
                    f"State for {leaf_name(grads.paths[sizes.index(max(sizes))])} and the other "
                    f"leaves was made with {'float32' if meta is None else 'a blockwise codec'}, "
                    f"but this optimizer has codec={self.storage.codec!r}. {CONVERT}"
                )
        return trees


OWNERS: Notes[FusedOptimizer] = Notes()
"""The optimizer that made each new state, by that state's ``format``."""


def _mark_as_stepped(meta: Any) -> Any:
    """Gives a leaf without a gradient the grid of zeros, so that it cannot pass for a lost one."""
    if getattr(meta, "dtype", None) != jnp.uint32 or jax.typeof(meta).memory_space != Space.Device:
        return meta
    return jnp.where(meta == 0, GRID_OF_ZEROS, meta)


def _check_param(path: KeyPath, leaf: Any) -> Any:
    """Checks a parameter for ``init``, which needs only its shape and dtype."""
    if isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    return as_float_array(path, leaf, "parameter")


def _check_leaf(
    path: KeyPath, grad: Any, param: Any, params: Any
) -> tuple[jax.Array, jax.Array | None]:
    grad = as_float_array(path, grad, "gradient")
    if params is None:
        return grad, None
    param = as_float_array(path, param, "parameter")
    if param.shape != grad.shape:
        raise ValueError(
            f"{leaf_name(path)} has shape {param.shape}, but its gradient has shape {grad.shape}. "
            "Pass the gradients of these parameters."
        )
    return grad, param
