"""One leaf's step, ready to run, and the outputs that it can be asked for."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.tree_util import KeyPath

from quantopt._engine.storage import LeafStorage
from quantopt._trees import leaf_seed
from quantopt.ops import call, stochastic
from quantopt.ops.backends.base import BackendName
from quantopt.ops.operands import Operands, Results
from quantopt.ops.outputs import Direction, Master, Nothing, Output, Parameter, Update
from quantopt.ops.paging import Pager
from quantopt.ops.rules import Rule
from quantopt.ops.step import StepSpec, write_output

Decay = Literal["coupled", "decoupled"] | None
"""Coupled weight decay is added to the gradient, and decoupled decay to the update."""

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
# XLA fits smaller updates into gaps. Tying one to its gradient's memory can raise the peak.
_LARGE = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class LeafStep:
    """What an optimizer has decided about one leaf. The arrays come apart from it, as operands.

    Attributes:
        path: The leaf's place in the parameters.
        rule: The recurrence.
        storage: How this leaf's moments are kept.
        backend: The user's ``backend``.
        paged: Whether its state rests in host memory.
        decay: The weight decay that applies to it.
        skippable: Whether a wrapper may ask it to skip a step.
        only_moments: Whether its update is never read.
        has_rate: Whether its update is anything but the rule's direction.
        placed: The parameter's sharding, if the user has named it.
    """

    path: KeyPath
    rule: Rule
    storage: LeafStorage
    backend: BackendName
    paged: bool
    decay: Decay
    skippable: bool
    only_moments: bool
    has_rate: bool
    placed: NamedSharding | None

    def update(self, x: Operands, pager: Pager) -> Results:
        """Steps the moments, and returns the update with them."""
        if self.only_moments:
            return self.moments(x, pager)
        # A gradient that was computed in this trace is dead after its step, and its memory is
        # free. XLA would have to copy one that is an argument.
        computed = getattr(x.grad, "parent", None) is not None
        output = self.update_output(x, over_gradient=computed and x.grad.size >= _LARGE)
        if not self.has_rate and output.dtype == jnp.float32 and not self.rule.direction_is_sign:
            return self._run(Direction(over_gradient=output.over_gradient), x, pager)
        if output.dtype in KERNEL_DTYPES:
            return self._run(output, x, pager)
        return self._finish_in_xla([output], x, pager)

    def moments(self, x: Operands, pager: Pager) -> Results:
        """Steps the moments alone, and returns zeros as the update."""
        new = self._run(Nothing(), x, pager) if x.moments else Results((), ())
        return new._replace(update=jnp.zeros_like(x.grad, self.update_output(x).dtype))

    def parameter(self, x: Operands, pager: Pager, rounds: bool, read: bool) -> Results:
        """Steps the moments and the parameter, and returns the update too.

        Args:
            x: The operands. If they include a correction, it is stepped with the parameter.
            pager: Pages the state.
            rounds: Round a 16-bit parameter stochastically.
            read: The update is known to be read. If not, it comes from a second call of the
                kernel, which JAX drops unless something reads the update after all.
        """
        assert x.param is not None
        if read or x.param.dtype not in KERNEL_DTYPES:
            outputs = [self._parameter_output(x, rounds), self.update_output(x)]
            return self._finish_in_xla(outputs, x, pager)
        return self.parameter_alone(x, pager, rounds)._replace(
            update=self.update(x, Pager()).update
        )

    def parameter_alone(self, x: Operands, pager: Pager, rounds: bool) -> Results:
        """Steps the moments and the parameter. For a part of the leaf, ``x.seed`` says which."""
        return self._run(self._parameter_output(x, rounds), x, pager)

    def _parameter_output(self, x: Operands, rounds: bool) -> Output:
        assert x.param is not None
        decays = self.decay == "decoupled"
        if x.correction is not None:
            return Master(decays)
        rounds = rounds and x.param.dtype in stochastic.HALF_TYPES
        return Parameter(decays, stochastic.LINK_STRIDE if rounds else 0)

    def update_output(self, x: Operands, over_gradient: bool = False) -> Update:
        """Returns the output that is this leaf's update."""
        return Update(_update_dtype(x.grad, x.param), self.decay == "decoupled", over_gradient)

    def spec(self, output: Output) -> StepSpec:
        """Returns what the kernel is compiled for."""
        codec = self.storage.codec
        return StepSpec(
            rule=self.rule,
            output=output,
            one_block=codec is not None and codec.block_size is None,
            coupled_decay=self.decay == "coupled",
            skippable=self.skippable,
        )

    def _run(self, output: Output, x: Operands, pager: Pager) -> Results:
        spec = self.spec(output)
        param = _for_kernel(x.param) if spec.reads_param and x.param is not None else None
        seed: Any = leaf_seed(self.path) if x.seed is None else leaf_seed(self.path) + x.seed
        seed = seed if output.stride else None
        correction = x.correction if isinstance(output, Master) else None
        x = x._replace(grad=_for_kernel(x.grad), param=param, correction=correction, seed=seed)
        kernel = functools.partial(call.step_leaf, spec, backend=self.backend, placed=self.placed)
        return pager.run(kernel, x) if self.paged else kernel(x)

    def _finish_in_xla(self, outputs: list[Output], x: Operands, pager: Pager) -> Results:
        """Has the kernel write the direction, and makes ``outputs`` of that in jax.numpy."""
        new = self._run(Direction(), x, pager)
        direction, x = new.update, x._replace(seed=jnp.asarray(leaf_seed(self.path)))
        if _update_dtype(x.grad, x.param) == jnp.float64:
            direction = direction.astype(jnp.float64)
        for output in outputs:
            new = new._replace(**write_output(self.spec(output), list(x.scalars), direction, x))
        return new


def _for_kernel(x: jax.Array) -> jax.Array:
    return x if x.dtype in KERNEL_DTYPES else x.astype(jnp.float32)


def _update_dtype(grad: jax.Array, param: jax.Array | None) -> jnp.dtype:
    """The wider of the two dtypes, as in Optax."""
    if param is None:
        # The parameter may be float32, and a small step would underflow in float16.
        return jnp.dtype(jnp.float32) if grad.dtype == jnp.float16 else grad.dtype
    if grad.dtype == param.dtype:
        return grad.dtype
    return jnp.dtype(jnp.float64 if jnp.float64 in (grad.dtype, param.dtype) else jnp.float32)
