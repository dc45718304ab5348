"""One leaf's step as a JAX function: its ``jit``, derivative and ``vmap``, and each shard's kernel.

A step's platform is known only when it is lowered, so the kernel call is a primitive that chooses
its back end then. No other platform's kernel is ever traced, and a call whose results are unused
costs next to nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from quantopt.ops import backends, sharding
from quantopt.ops.backends import xla
from quantopt.ops.backends.base import BackendName, Target
from quantopt.ops.operands import Operands, Results
from quantopt.ops.step import StepSpec


def step_leaf(spec: StepSpec, x: Operands, backend: BackendName) -> Results:
    """Steps one leaf on ``backend``."""
    target = expected_target(x.grad)
    if spec.one_block or (backend in ("auto", "cpu") and target.platform == "cpu"):
        backends.choose(backend, target, (spec, x))  # Raises now what lowering would raise later.
    return _jitted_step(spec, backend, target, x)


def expected_target(array: jax.Array) -> Target:
    """Returns the device that a step will most likely run on: its mesh's, or this process's oldest.

    Lowering has the last word on the platform, but knows nothing else about the device.
    """
    local = _local_targets(Target.of(jax.local_devices()[0]))
    for mesh in (jax.sharding.get_abstract_mesh(), jax.typeof(array).sharding.mesh):
        if mesh.abstract_device is not None:
            named = Target.of(mesh.abstract_device)
            return next((target for target in local if target.kind == named.kind), named)
    return local[0]


@functools.cache
def _local_targets(first: Target) -> list[Target]:
    """``first`` keys the cache, since it changes with the environment."""
    return sorted(map(Target.of, jax.local_devices()), key=lambda target: target.capability)


def _sharded_step(spec: StepSpec, backend: BackendName, target: Target, x: Operands) -> Results:
    if spec.one_block or x.grad.size == 0 or (backend == "xla" and not x.metas):
        return xla.step(spec, x)  # Nothing is reshaped, so the partitioner needs no help.
    return sharding.per_shard(functools.partial(_bind, spec, backend, target), spec, x)


_differentiable_step = jax.custom_jvp(_sharded_step, nondiff_argnums=(0, 1, 2))


@_differentiable_step.defjvp
def _jvp(
    spec: StepSpec,
    backend: BackendName,
    target: Target,
    primals: tuple[Operands],
    tangents: tuple[Operands],
) -> tuple[Results, Results]:
    if primals[0].metas:
        raise TypeError(
            "Cannot differentiate through an update with quantized state: rounding to codes has no "
            "useful derivative. Use codec='float32', or jax.lax.stop_gradient on its inputs."
        )
    return jax.jvp(functools.partial(xla.step, spec), primals, tangents)


# Leaves of one shape share a trace and a lowering.
_jitted_step = jax.jit(_differentiable_step, static_argnums=(0, 1, 2))


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter. ``batch`` counts the leading axes that come from ``vmap``."""

    spec: StepSpec
    backend: BackendName
    target: Target
    tree: PyTreeDef
    batch: int = 0


def _bind(spec: StepSpec, backend: BackendName, target: Target, x: Operands) -> Results:
    leaves, tree = jax.tree.flatten(x)
    return spec.results(x, _kernel.bind(*leaves, call=_Call(spec, backend, target, tree)))


def _result_avals(*avals: Any, call: _Call) -> list[Any]:
    x = jax.tree.unflatten(call.tree, [aval.update(weak_type=False) for aval in avals])
    arrays = {
        name: getattr(x, written.overwrites or "grad").update(dtype=written.dtype)
        for name, written in call.spec.output.arrays(x).items()
    }
    return jax.tree.leaves(Results(x.moments, x.metas, **arrays))


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    leading = [
        jax.lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    results = _kernel.bind(*leading, call=dataclasses.replace(call, batch=call.batch + 1))
    return results, [0] * len(results)


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(
        f"quantopt steps through XLA here, which is slower than its fused kernels, because "
        f"{problem}. Pass backend='xla' to accept this.",
        RuntimeWarning,
        stacklevel=2,
    )


def _lower(platform: str | None, ctx: Any, *values: Any, call: _Call) -> Any:
    target = call.target
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    if platform != target.platform:
        target = Target(platform, isa=target.isa, interpret=target.interpret)

    def step(*arrays: jax.Array) -> list[jax.Array]:
        x = jax.tree.unflatten(call.tree, arrays)
        choice = backends.choose(call.backend, target, (call.spec, x))
        if choice.warn:
            _warn_once(choice.reason)
        return jax.tree.leaves(choice.backend.step(call.spec, x, target))

    for _ in range(call.batch):
        step = jax.vmap(step)
    with warnings.catch_warnings():
        # A user cannot act on this notice: "auto" outlives Triton.
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        return mlir.lower_fun(step, multiple_results=True)(ctx, *values)


@functools.partial(jax.jit, static_argnames="call")
def _compile_and_run(*arrays: jax.Array, call: _Call) -> list[jax.Array]:
    return _kernel.bind(*arrays, call=call)


def _run_eagerly(*arrays: jax.Array, call: _Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compile_and_run(*arrays, call=call)


_kernel = Primitive("quantopt_kernel")
_kernel.multiple_results = True
_kernel.def_impl(_run_eagerly)
_kernel.def_abstract_eval(_result_avals)
batching.primitive_batchers[_kernel] = _batch
for _platform in {None, *(kernel.platform for kernel in backends.KERNELS)}:
    mlir.register_lowering(_kernel, functools.partial(_lower, _platform), _platform)
