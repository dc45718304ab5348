"""The operations that run a kernel on one leaf: an optimizer's step, and accumulation."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from quantopt._fusion.rounding import Moving, Rounding
from quantopt._fusion.selective import TOTALS, Selective
from quantopt.ops import call, paging, reductions, streaming, sums
from quantopt.ops.backends.base import BackendName, Target
from quantopt.ops.operands import Operands, Results, Stepped
from quantopt.ops.outputs import Direction, Master, Move, Nothing, Output, Parameter, Update
from quantopt.ops.rules import Rule
from quantopt.ops.sharding import placed_like
from quantopt.ops.step import StepSpec, gradient, write_output

Decay = Literal["coupled", "decoupled"] | None
"""Coupled weight decay is added to the gradient, and decoupled decay to the update."""

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel(Selective[Operands, Any]):
    """An operation that overwrites a leaf's moments. Its fields are all static.

    Attributes:
        rule: The recurrence.
        storage: The codec's name, for ``explain``.
        one_block: Whether a whole moment is one block, with one grid.
        narrow: The leaf's last axis is so short that each block spans all of it.
        backend: The user's ``backend``.
        target: The device that it is expected to run on.
        placed: The parameter's sharding, if the user has given it.
        paged: Whether its state is stored in host memory.
        update_dtype: The dtype of its update.
        decay: The weight decay that applies to it.
        has_rate: True if a learning rate or decay is applied. If not, the update is the direction.
        skippable: Whether the scalars include a flag that skips the step.
        over_gradient: Whether the update may take the gradient's memory.
    """

    rule: Rule
    storage: str
    one_block: bool
    narrow: bool
    backend: BackendName
    target: Target
    placed: NamedSharding | None
    paged: bool
    update_dtype: np.dtype
    decay: Decay = None
    has_rate: bool = False
    skippable: bool = False
    over_gradient: bool = False

    def __call__(self, x: Operands, earlier: Any) -> Stepped:
        """Steps a leaf or a slice of one.

        ``earlier`` is a previous kernel's result. Paged state is not fetched until that exists.
        """
        x = x._replace(step_count=jnp.astype(x.step_count, jnp.uint32))
        is_stored = paging.is_on_host(x) or isinstance(x.grad, streaming.Coded)
        if is_stored or self.writes_to_measure(x):
            return streaming.stream(self._whole, x, earlier, self.skippable)
        return self._whole(x)

    @property
    def may_use_host(self) -> bool:
        return self.paged

    def writes_to_measure(self, x: Operands) -> bool:
        """Whether the update is written only to find its norm, or to check that it is finite."""
        return bool(self.wanted & TOTALS) and "update" not in self.wanted

    def spec(self, output: Output) -> StepSpec:
        """Returns what the kernel is compiled for."""
        coupled = self.decay == "coupled"
        return StepSpec(self.rule, output, self.one_block, coupled, self.skippable, self.narrow)

    def _whole(self, x: Operands) -> Stepped:
        """Steps arrays that are all on the device."""
        raise NotImplementedError

    def _update(self) -> Update:
        return Update(self.update_dtype, self.decay == "decoupled", self.over_gradient)

    def _unrounded(self, x: Operands) -> Stepped:
        """Returns the state, and the update that Optax would give."""
        output: Output = self._update()
        if self.update_dtype not in KERNEL_DTYPES:
            new = self._run(Direction(), x)
            return _stepped(new)._replace(**self._in_xla(output, new.update, x))
        is_direction = not self.has_rate and not self.rule.direction_is_sign
        if is_direction and self.update_dtype == jnp.float32:
            output = Direction(over_gradient=self.over_gradient)
        return _stepped(self._run(output, x))

    def _in_xla(self, output: Output, direction: jax.Array, x: Operands) -> dict[str, Any]:
        if isinstance(output, Update) and output.dtype == jnp.float64:
            direction = direction.astype(jnp.float64)
        direction, correction = (placed_like(a, x.param) for a in (direction, x.correction))
        spec, scalars = self.spec(output), list(x.scalars)
        g = placed_like(gradient(spec, scalars, x), x.param)
        return write_output(spec, scalars, direction, g, x._replace(correction=correction))

    def _run(self, output: Output, x: Operands) -> Results:
        spec = self.spec(output)
        x = x._replace(
            grad=_for_kernel(x.grad),
            param=_for_kernel(x.param) if spec.reads_param and x.param is not None else None,
            correction=x.correction if "correction" in output.arrays(x) else None,
            seed=x.seed if output.stride else None,
        )
        return call.step_leaf(spec, self.backend, self.target, self.placed, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulate(Kernel):
    """Adds a gradient to an accumulator. The sum is also returned in the ``update`` field."""

    def writes_to_measure(self, x: Operands) -> bool:
        return bool(x.metas) and super().writes_to_measure(x)

    def _whole(self, x: Operands) -> Stepped:
        if not x.metas:
            total = sums.add(x)
            return self.finished(Stepped(moments=(total,), update=total), x)
        new = self._unrounded(x) if self.wanted else _stepped(self._run(Nothing(), x))
        return self.finished(new, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(Kernel, Moving[Operands, Any]):
    """An optimizer's step, which picks its kernel by the results that are wanted.

    Attributes:
        rounds: Whether the user's optimizer is set to round stochastically. This can be true for
            any leaf, whereas the inherited ``Moving.rounding`` is set only for 16-bit ones.
    """

    rounds: bool

    def _whole(self, x: Operands) -> Stepped:
        lands = self.rounding is not None and self.lands
        wanted = {"exact" if name == "update" and not lands else name for name in self.wanted}
        is_in_kernel = x.param is not None and x.param.dtype in KERNEL_DTYPES
        moves = bool(wanted & {"update", "param"}) or x.correction is not None
        if not wanted and not moves:
            new = _stepped(self._run(Nothing(), x)) if x.moments else Stepped()
        elif wanted <= {"param"} and is_in_kernel:
            new = _stepped(self._run(self._weight(), x))
        elif "squares" in wanted and is_in_kernel:
            new = self._from_direction(x)
        elif self.rounding is None or not moves:
            new = self._unrounded(x)
            new = new._replace(exact=new.update)
        elif "exact" in wanted or self.update_dtype not in KERNEL_DTYPES:
            new = self._from_direction(x)
        else:
            new = _stepped(
                self._run(Move(self._weight(), self.update_dtype, self.over_gradient), x)
            )
        if "param" in wanted and new.param is None:
            assert x.param is not None
            # JAX does not promote a float8 parameter by itself, so cast it before the addition.
            new = new._replace(
                param=(x.param.astype(new.update.dtype) + new.update).astype(x.param.dtype)
            )
        return self.finished(new if lands else new._replace(update=new.exact), x)

    def _weight(self) -> Parameter | Master:
        decays = self.decay == "decoupled"
        if self.rounding is Rounding.MASTER_WEIGHTS:
            return Master(decays)
        return Parameter(decays, self.rounding.stride if self.rounding else 0)

    def _from_direction(self, x: Operands) -> Stepped:
        """The kernel writes only a float32 direction, and XLA computes the results from that."""
        new = self._run(Direction(), x)
        wide = Update(np.dtype(np.float32), self.decay == "decoupled")
        return _stepped(new)._replace(
            squares=reductions.sum_of_squares(self._in_xla(wide, new.update, x)["update"]),
            exact=self._in_xla(self._update(), new.update, x)["update"],
            **self._in_xla(Move(self._weight(), self.update_dtype), new.update, x)
            | self._in_xla(self._weight(), new.update, x),
        )


def _stepped(new: Results) -> Stepped:
    return Stepped(**new._asdict())


def _for_kernel(x: jax.Array) -> jax.Array:
    return x if x.dtype in KERNEL_DTYPES else x.astype(jnp.float32)
