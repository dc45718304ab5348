"""One leaf's step, ready to run, and the outputs that it can be asked for."""

from __future__ import annotations

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._engine.paging import Pager
from quantopt._engine.storage import LeafStorage
from quantopt.ops import call, stochastic
from quantopt.ops.backends.base import BackendName
from quantopt.ops.operands import Operands, Results, SharedScalars
from quantopt.ops.outputs import Direction, Output, Parameter, to_update
from quantopt.ops.rules import Rule
from quantopt.ops.step import StepSpec

Decay = Literal["coupled", "decoupled"] | None
"""Coupled weight decay is added to the gradient, and decoupled decay to the update."""

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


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
    """

    path: KeyPath
    rule: Rule
    storage: LeafStorage
    backend: BackendName
    paged: bool
    decay: Decay

    def update(self, x: Operands, shared: SharedScalars, pager: Pager) -> Results:
        """Steps the moments, and returns the update with them."""
        dtype = _update_dtype(x.grad, x.param)
        new = self._run(Direction(), x, pager)
        update = self._finish(new.update, x, shared)
        if self.decay == "decoupled" and dtype in stochastic.HALF_TYPES:
            update = stochastic.round_to(update, dtype, x.step_count, salt=stochastic.UPDATE_SALT)
        return new._replace(update=update.astype(dtype))

    def parameter(self, x: Operands, shared: SharedScalars, pager: Pager, rounds: bool) -> Results:
        """Steps the moments and the parameter."""
        assert x.param is not None
        if x.param.dtype in KERNEL_DTYPES:
            output = Parameter(stochastic=rounds and x.param.dtype in stochastic.HALF_TYPES)
            return self._run(output, x, pager)
        new = self._run(Direction(), x, pager)
        update = self._finish(new.update, x, shared)
        return new._replace(param=(x.param.astype(update.dtype) + update).astype(x.param.dtype))

    def _finish(self, direction: jax.Array, x: Operands, shared: SharedScalars) -> jax.Array:
        """Kernels compute in float32. A float64 parameter takes its decay in its own precision."""
        if _update_dtype(x.grad, x.param) == jnp.float64:
            direction = direction.astype(jnp.float64)
        return to_update(shared, direction, x.param if self.decay == "decoupled" else None)

    def spec(self, output: Output) -> StepSpec:
        """Returns what the kernel is compiled for."""
        codec = self.storage.codec
        return StepSpec(
            rule=self.rule,
            output=output,
            one_block=codec is not None and codec.block_size is None,
            coupled_decay=self.decay == "coupled",
        )

    def _run(self, output: Output, x: Operands, pager: Pager) -> Results:
        spec = self.spec(output)
        param = _for_kernel(x.param) if spec.reads_param and x.param is not None else None
        x = x._replace(grad=_for_kernel(x.grad), param=param)
        kernel = functools.partial(call.step_leaf, spec, backend=self.backend)
        return pager.run(kernel, x) if self.paged else kernel(x)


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
