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

from quantopt._engine import boxes, casts, inputs, owners, placement
from quantopt._engine.scalars import RateAndDecay
from quantopt._engine.storage import LeafStorage, Storage, encode_moments
from quantopt._fusion.gradients import as_product
from quantopt._fusion.rounding import Rounding, usual_results
from quantopt._fusion.step import Kernel, Step
from quantopt._fusion.stepper import Stepper
from quantopt._trees import Flat, as_float_array, leaf_name, mask_leaves
from quantopt.ops import backends, call, paging
from quantopt.ops.backends.base import BackendName
from quantopt.ops.codec.grids import GRID_OF_ZEROS
from quantopt.ops.codec.layout import Layout, is_narrow
from quantopt.ops.operands import Operands, Stepped
from quantopt.ops.ordering import after
from quantopt.ops.outputs import update_dtype
from quantopt.ops.rules import Rule
from quantopt.ops.stochastic import HALF_TYPES
from quantopt.state import FORMAT_VERSION, Variant, read_count, saturated, variant_of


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
        variant: What it writes in its state's ``format``.
        only_moments: It only keeps its moments, and returns ``None`` for each update.
        rounds: A 16-bit parameter plus its update is rounded stochastically.
        lands: Its updates are rounded for that, which a direction with no learning rate cannot be.
    """

    rule: Rule
    scalars: Callable[[jax.Array], Sequence[ArrayLike]]
    storage: Storage
    backend: BackendName
    scaling: RateAndDecay = dataclasses.field(default_factory=RateAndDecay)
    optax_state: type | None = None
    variant: Variant = Variant.UNSAID
    only_moments: bool = False
    rounds: bool = False
    lands: bool = True

    def __post_init__(self) -> None:
        backends.check_name(self.backend)

    @property
    def has_rate(self) -> bool:
        """Whether it returns finished updates, and not only the rule's direction."""
        return self.scaling != RateAndDecay()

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
                param = inputs.checked_param(path, leaf)
                arrays = self._init_leaf(param, self.storage.for_leaf(path, param, kinds), initial)
            for column, array in zip(columns.values(), arrays, strict=True):
                column.append(array)
        fields = dict.fromkeys(f"{name}_meta" for name in names) | {
            field: boxes.fit_boxes(flat.rebuild(column), params, field in self.rule.moments)
            for field, column in columns.items()
        }
        version = jnp.full(FORMAT_VERSION, int(self.variant), jnp.uint8)
        return self.rule.state_class(count=count, format=owners.signed(version, self), **fields)

    def _init_leaf(
        self, param: jax.Array, storage: LeafStorage, initial: tuple[ArrayLike, ...] | None
    ) -> list[jax.Array]:
        """Returns a leaf's moments, and then their metadata."""
        specs = [*storage.values, *[storage.meta] * len(self._fields[1])]
        fills: list[Any] = [] if initial is None else self._encode_constants(initial, storage)
        unsaid = [0] * len(storage.values) + [0 if storage.codec else casts.MARK] * len(specs)
        return [
            placement.full(param, *spec, fill, self.storage.paged)
            for spec, fill in zip(specs, fills + unsaid[len(fills) :], strict=False)
        ]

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
        state: Any,
        params: optax.Params | None = None,
        **extra: Any,
    ) -> tuple[optax.Updates, optax.OptState]:
        """Returns the updates and the new state."""
        return self.step(updates, state, params)

    def step(
        self, updates: optax.Updates, state: Any, params: Any, skip: Any = None
    ) -> tuple[optax.Updates, optax.OptState]:
        """Like :meth:`update`. If the scalar ``skip`` is true, the state stays as it was."""
        if params is None and self.scaling.decay:
            raise ValueError(
                "Weight decay needs the parameters, but params is None. Call "
                "update(grads, state, params), or set weight_decay=0."
            )
        flat, (names, metas) = Flat.of(updates), self._fields
        fix = "Pass gradients with the structure of the parameters."
        weights = None if params is None else flat.match(params, "the gradients", "params", fix)
        trees = inputs.flatten_state(state, flat, self.rule, self.storage)
        decays = [self.scaling.decay is not None] * len(flat.leaves)
        if self.scaling.decay and self.scaling.mask is not None:
            decays = mask_leaves(self.scaling.mask, params)
        count, stepper = saturated(state.count), Stepper(updates, skip)
        # The pass knows a count by its identity, so an array goes into each step as it came.
        given = state.count if isinstance(state.count, jax.Array) else count
        state, poison = self._claimed(state)
        vector = functools.cache(
            functools.partial(self.scaling.vector, self.scalars(count), count, poison)
        )

        previous: Sequence[jax.Array] = ()
        for i, (path, grad) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
            if grad is None:
                for field in metas:
                    trees[field].leaves[i] = _mark_as_stepped(trees[field].leaves[i])
                continue
            if weights is None:
                grad, param = as_float_array(path, grad, "gradient"), None
            else:
                grad, param = inputs.checked_pair(path, grad, weights.leaves[i])
            moments, meta = (tuple(trees[f].leaves[i] for f in fields) for fields in (names, metas))
            x = Operands(vector(decays[i]), given, after(previous, grad), param, moments, meta)
            new = self._step_leaf(stepper, path, x, decays[i])
            flat.leaves[i] = new.update
            if self.only_moments and new.metas:
                # Such values are computed only to be stored, so one leaf's at a time will do.
                previous = paging.to_device(new.metas) if self.storage.paged else new.metas
            for field, array in zip(names + metas, new.moments + new.metas, strict=False):
                trees[field].leaves[i] = array

        read_count(state)
        fields = {field: tree.rebuild(tree.leaves) for field, tree in trees.items()}
        later = optax.safe_increment(count)
        later = later if skip is None else jnp.where(skip, count, later)
        return flat.rebuild(flat.leaves), state._replace(count=later, **fields)

    def _claimed(self, state: Any) -> tuple[Any, jax.Array | None]:
        """Tags a state as this variant's. Also returns 1, or NaN if it is another variant's."""
        if self.variant is Variant.UNSAID:
            return state, None
        (tag,), tree = jax.tree.flatten(state.format)
        if not isinstance(tag, jax.core.Tracer):
            self.variant.check(variant_of(state))
        tag = jnp.where(tag > int(Variant.UNSAID), tag, int(self.variant))
        poison = jnp.where(tag[0] == int(self.variant), 1.0, jnp.nan)
        return state._replace(format=jax.tree.unflatten(tree, [tag])), poison

    def _step_leaf(self, stepper: Stepper, path: KeyPath, x: Operands, decays: bool) -> Stepped:
        """Checks that a leaf's state is stored as this optimizer would store it, and steps it."""
        like, kinds = x.grad if x.param is None else x.param, list(self.rule.moments.values())
        storage = self.storage.for_leaf(path, like, kinds, x.moments[:1] + x.metas[:1])
        storage.check(path, x.moments, x.metas)
        metas, blocks = x.metas, self.storage.block_sizes
        doubtful = bool(metas) and casts.could_be_cast(like.shape, x.moments[0], metas[0], blocks)
        if doubtful:
            if not isinstance(metas[0], jax.core.Tracer) and (problem := casts.problem(metas)):
                raise ValueError(f"State for {leaf_name(path)} {problem}. {casts.RESTORE}")
            moments, guarded = casts.poisoned(x.moments, metas)
            x = x._replace(moments=moments, metas=guarded)
        x = x._replace(metas=x.metas if storage.codec else ())
        step = self._operation(
            x,
            rule=self.rule,
            storage=storage.name,
            one_block=storage.codec is not None and storage.codec.block_size is None,
            narrow=storage.codec is not None and is_narrow(like.shape),
            backend=self.backend,
            target=call.expected_target(x.grad),
            placed=self._shardings.of(path, like.ndim),
            paged=self.storage.paged,
            decay=self.scaling.decay if decays else None,
            has_rate=self.has_rate,
            update_dtype=update_dtype(x.grad, x.param),
        )
        if self.storage.paged:
            paging.warn_if_left_on_device(x)
        source, factor = as_product(x.grad)
        factors = factor, self.scaling.clipping(x.grad)
        new = stepper(stepper.prepared(path, step, x._replace(grad=source), factors))
        return new._replace(metas=casts.after_step(metas, new.metas)) if doubtful else new

    def _operation(self, x: Operands, **kernel: Any) -> Kernel:
        """Returns what is done to a leaf, given the fields that every ``Kernel`` has."""
        is_half = x.param is not None and x.param.dtype in HALF_TYPES
        rounding = Rounding.OPTIMIZER if self.rounds and is_half else None
        wanted = frozenset({"update"}) if x.param is None else usual_results(x.grad, x.scalars)
        wanted |= {"exact"} if rounding and self.lands else set()
        wanted = frozenset() if self.only_moments else wanted
        return Step(
            **kernel, rounds=self.rounds, rounding=rounding, lands=self.lands, wanted=wanted
        )


def _mark_as_stepped(meta: Any) -> Any:
    """Gives a leaf without a gradient the grid of zeros, so that it cannot pass for a lost one."""
    is_words = getattr(meta, "dtype", None) == jnp.uint32
    if not is_words or jax.typeof(meta).memory_space != paging.Space.Device:
        return meta
    return jnp.where(meta == 0, GRID_OF_ZEROS, meta)
