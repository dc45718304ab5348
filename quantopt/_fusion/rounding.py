"""Rounds 16-bit parameters stochastically, and records what each update was before rounding."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath

from quantopt._fusion import at_sum, facts, handover
from quantopt._fusion.primitive import Args, Operation, Switch, bind
from quantopt._fusion.selective import Selective
from quantopt._trees import leaf_name, leaf_seed
from quantopt.ops import master, outputs, reductions, stochastic
from quantopt.ops.codec.dither import GOLDEN
from quantopt.ops.operands import Stepped
from quantopt.ops.sharding import placed_like


class Rounding(enum.IntEnum):
    """Which transformation rounds a 16-bit parameter. In a chain, the highest value wins."""

    OPTIMIZER = 1
    ROUND_STOCHASTICALLY = 2
    MASTER_WEIGHTS = 3

    @property
    def stride(self) -> int:
        """A constant that gives this kind of rounding its own sequence of random bits."""
        own = self is Rounding.OPTIMIZER
        return stochastic.OPTIMIZER_STRIDE if own else stochastic.LATER_STRIDE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moving(Selective[*Args]):
    """An operation that moves a parameter.

    Attributes:
        rounding: Which stochastic rounding its new ``param`` gets. ``None`` rounds to nearest.
        lands: Whether its ``update`` is the rounded one, ``new param - param``, or the exact one.
    """

    rounding: Rounding | None
    lands: bool = True

    def switched(self) -> Self:
        # A new correction is valid only beside the parameter that was rounded with it.
        is_master = self.rounding is Rounding.MASTER_WEIGHTS
        return self if is_master else dataclasses.replace(self, lands=False)


class RoundOperands(NamedTuple):
    """What :class:`Round` reads. The names match those of a kernel's operands."""

    update: jax.Array
    param: jax.Array
    step_count: jax.Array
    seed: Any
    correction: jax.Array | None
    counters: tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Round(Moving[RoundOperands]):
    """Adds an update from any transformation to a 16-bit parameter, and rounds the sum."""

    @functools.partial(jax.jit, static_argnums=0)  # Leaves of one shape are lowered once.
    def __call__(self, x: RoundOperands) -> Stepped:
        assert self.rounding is not None
        step, dtype = placed_like(x.update, x.param).astype(jnp.float32), x.param.dtype
        count, shift = jnp.astype(x.step_count, jnp.uint32), jnp.uint32(0)
        for counter in x.counters:
            shift = (shift + jnp.astype(counter, jnp.uint32) - count) * GOLDEN
        key = stochastic.Key(self.rounding.stride, count, shift + x.seed, step)
        if x.correction is None:
            exact, correction = x.param.astype(jnp.float32) + step, None
            new = stochastic.round_to(exact, dtype, key)
        else:
            exact = master.join(x.param, placed_like(x.correction, x.param)) + step
            new, correction = master.split(exact, dtype, key)
        update = outputs.difference(new, x.param).astype(x.update.dtype) if self.lands else x.update
        stepped = Stepped(update=update, param=new.astype(dtype), correction=correction)
        return self.finished(stepped._replace(squares=reductions.sum_of_squares(step)), x)


@dataclasses.dataclass(frozen=True)
class AfterMaster(Operation[jax.Array, jax.Array, jax.Array]):
    """Marks an update that is changed after ``master_weights``. A pass must remove it."""

    name: str
    path: KeyPath

    def __call__(self, update: jax.Array, param: jax.Array) -> jax.Array:
        return update

    def check(self) -> None:
        raise ValueError(
            f"{self.name} comes after master_weights(), which has already moved "
            f"{leaf_name(self.path)}. Put master_weights() last, or wrap the chain in "
            "quantopt.in_place."
        )


class Rounded(NamedTuple):
    """A fact about a rounded update: ``exact`` is what it was before the rounding."""

    exact: jax.Array
    rounding: Rounding
    step_count: jax.Array


def usual_results(*operands: Any) -> frozenset[str]:
    """Returns the results to ask of a step: the update, and under ``jit`` the parameter too."""
    traced = any(isinstance(x, jax.core.Tracer) for x in operands)
    return frozenset({"update", "param"} if traced and handover.works() else {"update"})


def with_update_dtype(new: Stepped, dtype: Any, param: Any) -> jax.Array:
    """Casts a step's update, and copies its facts to the result."""
    if jax.typeof(new.update).dtype == dtype:
        return new.update
    update, known = new.update.astype(dtype), facts.get(new.update, Rounded)
    if known:
        facts.add(update, known._replace(exact=known.exact.astype(dtype)))
    if new.param is not None and handover.works():
        handover.mark(update, handover.Sum(param, new.param, is_rounded=known is not None))
    return update


class Rounder:
    """Emits the operations of one ``update`` that move a parameter, and records their facts.

    The random bits of a :class:`Round` must change on every call. An optimizer's count does not
    when it is inside ``accumulate``, so the bits are also seeded by other counters in the state.

    Args:
        state: A state that holds such counters.
    """

    def __init__(self, state: Any = ()) -> None:
        self._state, self._call = state, Switch()

    @functools.cached_property
    def _counters(self) -> tuple[jax.Array, ...]:
        """Up to eight int32 scalars of the state. Any named ``count`` come last, as they repeat."""
        pairs = jax.tree.leaves_with_path(self._state)
        pairs.sort(key=lambda pair: pair[0][-1:] == (GetAttrKey("count"),))
        found = [x for _, x in pairs if getattr(x, "dtype", None) == jnp.int32 and not x.ndim]
        return tuple(found[:8])

    def round(
        self, path: KeyPath, rounding: Rounding, update: jax.Array, *operands: Any
    ) -> Stepped:
        """Like :meth:`apply`. If ``update`` is rounded already, this starts from the exact one."""
        if earlier := facts.get(update, Rounded):
            check_one_rounding(path, earlier.rounding, rounding)
            update = earlier.exact
        op = Round(rounding=rounding, wanted=usual_results(update))
        return self.apply(path, op, update, *operands)

    def apply(
        self, path: KeyPath, op: Round, update: Any, param: Any, count: Any, correction: Any = None
    ) -> Stepped:
        """Rounds a 16-bit parameter plus its exact update."""
        x = RoundOperands(update, param, count, leaf_seed(path), correction, self._counters)
        return self.bind(path, op, x)

    def bind(self, path: KeyPath, op: Moving[*tuple[Any, ...]], x: Any, *others: Any) -> Stepped:
        """Emits ``op``, and marks its results for later transformations and ``apply_updates``."""
        given = x.update if isinstance(op, Round) else x.grad
        lands, switch = op.rounding is not None and op.lands, None
        # An earlier step of this parameter may need the overridden + to set its switch. A handover
        # would bypass that +. If our update is rounded, take_over sets the switch instead.
        hands_over = lands or not op.rounding or not at_sum.steps_of(x.param)
        if op.rounding and "update" in op.wanted:
            switch = Switch(self._call)
            if lands:
                at_sum.take_over(x.param, given)
            counts, rounded = (x.step_count, *self._counters), functools.partial(_rounded_sum, path)
            at_sum.expect(x.param, switch, rounded, counts)
        new = bind(op, x, *others, path=path, switch=switch)
        exact = given if isinstance(op, Round) else new.exact
        if new.update is not None and exact is not None and op.rounding and lands:
            facts.add(new.update, Rounded(exact, op.rounding, x.step_count))
        if new.update is not None and new.param is not None and hands_over and handover.works():
            handover.mark(new.update, handover.Sum(x.param, new.param, op.rounding is not None))
        return new


def _rounded_sum(path: KeyPath, update: Any, param: Any, count: Any, *counters: Any) -> jax.Array:
    op = Round(rounding=Rounding.ROUND_STOCHASTICALLY, wanted=frozenset({"param"}))
    x = RoundOperands(update, param, count, leaf_seed(path), None, counters)
    return bind(op, x, path=path).param


def check_one_rounding(path: KeyPath, first: Rounding, second: Rounding) -> None:
    """Raises if a leaf has ``master_weights`` and another explicit rounding. Only one can act."""
    if max(first, second) is Rounding.MASTER_WEIGHTS and min(first, second) > Rounding.OPTIMIZER:
        raise ValueError(
            f"{first.name.lower()}() and {second.name.lower()}() both round the update of "
            f"{leaf_name(path)}. Keep one."
        )
