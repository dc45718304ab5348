"""Updates that land on a 16-bit weight's neighbours, and the way back to the exact ones."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._fusion import facts, handover
from quantopt._fusion.primitive import Args, Operation, bind
from quantopt._fusion.stepped import Selective, Stepped
from quantopt._trees import leaf_name, leaf_seed
from quantopt.ops import master, outputs, reductions, stochastic
from quantopt.ops.codec.dither import GOLDEN
from quantopt.ops.sharding import placed_like


class Rounding(enum.IntEnum):
    """Who rounds a 16-bit weight without bias. Where a chain has several, the greatest counts."""

    OPTIMIZER = 1
    ROUND_STOCHASTICALLY = 2
    MASTER_WEIGHTS = 3

    @property
    def stride(self) -> int:
        """The stride of its random bits."""
        own = self is Rounding.OPTIMIZER
        return stochastic.OPTIMIZER_STRIDE if own else stochastic.LATER_STRIDE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Moving(Selective[*Args]):
    """An operation that moves a weight. With no ``rounding``, ``optax.apply_updates`` rounds it."""

    rounding: Rounding | None


class RoundOperands(NamedTuple):
    """What :class:`Round` reads, under the names that a kernel's operands have."""

    update: jax.Array
    param: jax.Array
    step_count: jax.Array
    seed: Any
    correction: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Round(Moving[RoundOperands]):
    """Rounds a weight that any transformation has made an update for."""

    def __call__(self, x: RoundOperands) -> Stepped:
        assert self.rounding is not None
        step, dtype = placed_like(x.update, x.param).astype(jnp.float32), x.param.dtype
        count = jnp.astype(x.step_count, jnp.uint32)
        key = stochastic.Key(self.rounding.stride, count, x.seed, step)
        if x.correction is None:
            exact, correction = x.param.astype(jnp.float32) + step, None
            new = stochastic.round_to(exact, dtype, key)
        else:
            exact = master.join(x.param, placed_like(x.correction, x.param)) + step
            new, correction = master.split(exact, dtype, key)
        update = outputs.difference(new, x.param).astype(x.update.dtype)
        stepped = Stepped(update=update, param=new.astype(dtype), correction=correction)
        return self.finished(stepped._replace(squares=reductions.sum_of_squares(step)), x)


@dataclasses.dataclass(frozen=True)
class AfterMaster(Operation[jax.Array, jax.Array, jax.Array]):
    """Stands before a transformation that changes what ``master_weights`` has already counted."""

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
    """The fact that an update is ``exact``, rounded for ``param``."""

    exact: jax.Array
    rounding: Rounding
    param: jax.Array
    step_count: jax.Array


def usual_results(*operands: Any) -> frozenset[str]:
    """Returns the update's name, and the parameter's too if that can be handed over."""
    traced = any(isinstance(x, jax.core.Tracer) for x in operands)
    return frozenset({"update", "param"} if traced and handover.works() else {"update"})


def announce(new: Stepped, exact: Any, rounding: Rounding | None, x: Any) -> None:
    """Records what later transformations and ``optax.apply_updates`` can use about an update."""
    if new.update is not None and exact is not None and rounding is not None:
        facts.add(new.update, Rounded(exact, rounding, x.param, x.step_count))
    if new.update is not None and new.param is not None and handover.works():
        handover.attach(new.update, x.param, new.param, lands=rounding is not None)


def with_update_dtype(new: Stepped, dtype: Any, param: Any) -> Stepped:
    """Casts an update, and keeps what is known about it."""
    if new.update is None or jax.typeof(new.update).dtype == dtype:
        return new
    update, known = new.update.astype(dtype), facts.get(new.update, Rounded)
    if known:
        facts.add(update, known._replace(exact=known.exact.astype(dtype)))
    if new.param is not None and handover.works():
        handover.attach(update, param, new.param, lands=known is not None)
    return new._replace(update=update)


class Shifts:
    """Gives fresh draws to a rounding whose own count may stand still while the weights move.

    Inside ``accumulate`` an optimizer counts only real steps, but momentum after that wrapper moves
    the weights on every call. So the draws also follow the other counters in ``state``. While all
    of them agree, the shift is zero.
    """

    def __init__(self, state: Any) -> None:
        leaves = jax.tree.leaves(state)
        self._counters = [
            x for x in leaves if getattr(x, "dtype", None) == jnp.int32 and not x.ndim
        ]
        self._made: dict[int, tuple[Any, Any]] = {}

    def of(self, count: Any) -> Any:
        """Returns what to add to the seeds of the leaves that are rounded by ``count``."""
        if id(count) not in self._made:
            shift = jnp.uint32(0)
            for other in self._counters:
                shift = (shift + jnp.astype(other - count, jnp.uint32)) * GOLDEN
            self._made[id(count)] = shift, count
        return self._made[id(count)][0]


def round_update(
    path: KeyPath,
    rounding: Rounding,
    update: jax.Array,
    param: jax.Array,
    step_count: jax.Array,
    correction: jax.Array | None = None,
    wanted: frozenset[str] | None = None,
    shift: Any = None,
) -> Stepped:
    """Rounds a 16-bit weight. If ``update`` is rounded already, this starts from the exact one.

    A rounding that has been moved away from its link needs a ``shift`` from :class:`Shifts`.
    """
    if earlier := facts.get(update, Rounded):
        check_one_rounding(path, earlier.rounding, rounding)
        update = earlier.exact
    op = Round(rounding=rounding, wanted=usual_results(update) if wanted is None else wanted)
    seed = leaf_seed(path) if shift is None else shift + leaf_seed(path)
    x = RoundOperands(update, param, step_count, seed, correction)
    new = bind(op, x, path=path)
    announce(new, update, rounding, x)
    return new


def check_one_rounding(path: KeyPath, first: Rounding, second: Rounding) -> None:
    """Raises if one of two roundings of a leaf would be asked for and then ignored."""
    if max(first, second) is Rounding.MASTER_WEIGHTS and min(first, second) > Rounding.OPTIMIZER:
        raise ValueError(
            f"{first.name.lower()}() and {second.name.lower()}() both round the update of "
            f"{leaf_name(path)}. Keep one."
        )
