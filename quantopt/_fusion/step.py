"""One leaf's step as an operation, which picks its kernel by the results that are wanted."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath

from quantopt._fusion import facts, gradients, history, streaming
from quantopt._fusion.primitive import bind
from quantopt._fusion.rounding import TOTALS, Moving, Rounding, Stepped, announce
from quantopt._trees import leaf_seed
from quantopt.ops import call, paging, reductions, sums
from quantopt.ops.backends.base import BackendName, Target
from quantopt.ops.operands import Operands, Results, SharedScalars
from quantopt.ops.outputs import Direction, Master, Move, Nothing, Output, Parameter, Update
from quantopt.ops.rules import Rule
from quantopt.ops.sharding import placed_like
from quantopt.ops.step import StepSpec, gradient, write_output

Decay = Literal["coupled", "decoupled"] | None
"""Coupled weight decay is added to the gradient, and decoupled decay to the update."""

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
# XLA fits smaller updates into gaps. Tying one to its gradient's memory can raise the peak.
_LARGE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Step(Moving[Operands, Any]):
    """What an optimizer has decided about one leaf. Leaves that are treated alike share it.

    Attributes:
        rule: The recurrence.
        storage: The name of the way that the moments are kept, for tables.
        one_block: All of a moment's codes share one scale.
        narrow: Each block of codes mixes all of the leaf's last axis.
        backend: The user's ``backend``.
        target: The device that it is expected to run on.
        placed: The parameter's sharding, if the user has named it.
        paged: Whether its state rests in host memory.
        decay: The weight decay that applies to it.
        has_rate: Whether its update is anything but the rule's direction.
        update_dtype: The dtype of that update.
        rounds: Whether its optimizer rounds 16-bit weights, even if this parameter is wider.
        skippable: Whether its scalars can ask it to skip the step.
        over_gradient: Whether the update may take the gradient's memory.
        gathers: Whether it adds to an accumulator, so that its update is also its one moment.
    """

    rule: Rule
    storage: str
    one_block: bool
    narrow: bool
    backend: BackendName
    target: Target
    placed: NamedSharding | None
    paged: bool
    decay: Decay
    has_rate: bool
    update_dtype: np.dtype
    rounds: bool
    skippable: bool = False
    over_gradient: bool = False
    gathers: bool = False

    def __call__(self, x: Operands, earlier: Any) -> Stepped:
        """Steps a leaf, or the part of one that ``x.seed`` says. See ``Pager`` for ``earlier``."""
        x = x._replace(step_count=jnp.astype(x.step_count, jnp.uint32))
        is_stored = paging.is_on_host(x) or isinstance(x.grad, streaming.Coded)
        if is_stored or self.writes_to_measure(x):
            return streaming.stream(self._on_device, x, earlier, self.skippable)
        return self._on_device(x)

    @property
    def may_use_host(self) -> bool:
        return self.paged

    def writes_to_measure(self, x: Operands) -> bool:
        """Whether a kernel writes an update out only for its totals. Floats add up without one."""
        is_measured = bool(self.wanted & TOTALS) and "update" not in self.wanted
        return is_measured and not (self.gathers and not x.metas)

    def _on_device(self, x: Operands) -> Stepped:
        run = functools.partial(self._run, x=x)
        is_in_kernel = x.param is not None and x.param.dtype in KERNEL_DTYPES
        moves = bool(self.wanted & {"update", "param"}) or x.correction is not None
        if self.gathers and not x.metas:
            total = sums.add(x)
            new = Stepped(moments=(total,), update=total)
        elif not self.wanted and not moves:
            new = _stepped(run(Nothing())) if x.moments else Stepped()
        elif self.wanted <= {"param"} and is_in_kernel:
            new = _stepped(run(self._weight()))
        elif "squares" in self.wanted and is_in_kernel:
            new = self._from_direction(x)
        elif self.rounding is None:
            new = self._unrounded(x)
        elif not moves:
            new = self._unrounded(x)
            new = new._replace(exact=new.update)
        elif "exact" in self.wanted or self.update_dtype not in KERNEL_DTYPES:
            new = self._from_direction(x)
        else:
            new = _stepped(run(Move(self._weight(), self.update_dtype, self.over_gradient)))
        if "param" in self.wanted and new.param is None:
            new = new._replace(param=optax.apply_updates(x.param, new.update))
        return self.finished(new, x)

    def spec(self, output: Output) -> StepSpec:
        """Returns what the kernel is compiled for."""
        coupled = self.decay == "coupled"
        return StepSpec(self.rule, output, self.one_block, coupled, self.skippable, self.narrow)

    def _weight(self) -> Parameter | Master:
        decays = self.decay == "decoupled"
        if self.rounding is Rounding.MASTER_WEIGHTS:
            return Master(decays)
        return Parameter(decays, self.rounding.stride if self.rounding else 0)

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

    def _from_direction(self, x: Operands) -> Stepped:
        """Has the kernel write a float32 direction, and makes every result of that in XLA."""
        new = self._run(Direction(), x)
        wide = Update(np.dtype(np.float32), self.decay == "decoupled")
        return _stepped(new)._replace(
            squares=reductions.sum_of_squares(self._in_xla(wide, new.update, x)["update"]),
            exact=self._in_xla(self._update(), new.update, x)["update"],
            **self._in_xla(Move(self._weight(), self.update_dtype), new.update, x)
            | self._in_xla(self._weight(), new.update, x),
        )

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


def update_dtype(grad: jax.Array, param: jax.Array | None) -> jnp.dtype:
    """Returns the wider of the two dtypes, as in Optax."""
    if param is None:
        # The parameter may be float32, and a small step would underflow in float16.
        return jnp.dtype(jnp.float32) if grad.dtype == jnp.float16 else grad.dtype
    if grad.dtype == param.dtype:
        return grad.dtype
    return jnp.dtype(jnp.float64 if jnp.float64 in (grad.dtype, param.dtype) else jnp.float32)


def _stepped(new: Results) -> Stepped:
    return Stepped(**new._asdict())


def _for_kernel(x: jax.Array) -> jax.Array:
    return x if x.dtype in KERNEL_DTYPES else x.astype(jnp.float32)


class Stepper:
    """Emits the steps of one update in turn, with any scaling of a gradient folded into each."""

    def __init__(self, grads: Any = (), skip: jax.Array | None = None) -> None:
        """Takes all the gradients, and a boolean scalar that is true to skip every step."""
        self._skip, self._pager, self._order = (
            skip,
            paging.Pager(),
            history.WeightOrder(grads, skip),
        )
        # Each entry also holds the arrays that key it, so that no other can take their identities.
        self._folded: dict[tuple[int, int], tuple[jax.Array, Any, Any]] = {}

    def __call__(
        self, path: KeyPath, step: Step, x: Operands, factor: jax.Array | None = None
    ) -> Stepped:
        """Steps the leaf at ``path``, whose gradient is ``x.grad`` times any ``factor``."""
        source, earlier = gradients.as_product(x.grad)
        if earlier is not None:
            factor = earlier if factor is None else earlier * factor
        step = dataclasses.replace(
            step,
            skippable=step.skippable or self._skip is not None,
            over_gradient=history.is_computed(source) and source.size >= _LARGE,
        )
        scalars = self._fold(x.scalars, factor)
        if "param" in step.wanted and step.target.platform == "cpu":
            scalars = self._order.after_readers(path, x.param, scalars)
        x = x._replace(grad=source, scalars=scalars, seed=cast(jax.Array, leaf_seed(path)))
        waits = step.paged and paging.is_on_host(x)
        new = bind(step, x, self._pager.earlier if waits else (), path=path)
        if step.paged and new.moments and not isinstance(new.moments[0], jax.core.Tracer):
            # Outside jit, state that was restored to the device can go back to the host.
            moments, metas = paging.to_host((new.moments, new.metas))
            new = new._replace(moments=moments, metas=metas)
        elif waits:
            self._pager.sent((new.moments, new.metas))
        if step.gathers and step.wanted >= TOTALS | {"update"}:
            facts.add(new.update, gradients.Totals(new.squares, new.finite))
        announce(new, new.exact, step.rounding, x)
        return new

    def _fold(self, scalars: jax.Array, factor: jax.Array | None) -> jax.Array:
        """Returns one new vector for all the leaves that share these scalars and this factor."""
        if factor is None and self._skip is None:
            return scalars
        key = id(scalars), id(factor)
        if key not in self._folded:
            folded = scalars
            if factor is not None:
                folded = with_scalar(folded, "grad_scale", lambda scale: scale * factor)
            if self._skip is not None:
                folded = with_scalar(folded, "skip", lambda skip: jnp.where(self._skip, 1.0, skip))
            self._folded[key] = folded, scalars, factor
        return self._folded[key][0]


def with_scalar(scalars: jax.Array, name: str, change: Any) -> jax.Array:
    """Returns a step's scalars, with ``change`` applied to the shared one of this name."""
    i = SharedScalars._fields.index(name)
    return jnp.concatenate([scalars[:i], change(scalars[i : i + 1]), scalars[i + 1 :]])
