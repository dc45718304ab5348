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
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.tree_util import PyTreeDef

from quantopt._version import __version__
from quantopt.ops import backends, partitioner, sharding, vmap
from quantopt.ops.backends import proof, xla
from quantopt.ops.backends.base import BackendName, Target
from quantopt.ops.operands import Operands, Results
from quantopt.ops.step import StepSpec, write_output


def step_leaf(
    spec: StepSpec, backend: BackendName, target: Target, placed: NamedSharding | None, x: Operands
) -> Results:
    """Steps one leaf on ``backend``. ``placed`` is its sharding, if the user has named that."""
    if spec.one_block or (backend in ("auto", "cpu") and target.platform == "cpu"):
        backends.choose(backend, target, spec, x, prove=False)  # Raises before lowering would.
    return _jitted_step(_KernelCall(spec, backend, target, jax.tree.structure(x)), placed, x)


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


@dataclasses.dataclass(frozen=True)
class _KernelCall:
    """The primitive's parameter.

    Attributes:
        spec: The step.
        backend: The user's ``backend``.
        target: What the step is expected to run on.
        tree: The structure of the operands.
        batch: The number of leading axes that come from ``vmap``.
        unsharded: No mesh was in sight, so lowering must still share the leaf out to the devices.
    """

    spec: StepSpec
    backend: BackendName
    target: Target
    tree: PyTreeDef
    batch: int = 0
    unsharded: bool = False


def _sharded_step(call: _KernelCall, placed: NamedSharding | None, x: Operands) -> Results:
    spec, mesh = call.spec, sharding.visible_mesh(x)
    elementwise = not x.metas and (
        call.backend == "xla" or (call.backend, call.target.platform) == ("auto", "tpu")
    )
    if spec.one_block or x.grad.size == 0 or elementwise:
        return xla.step(spec, x)  # Nothing is reshaped, so the partitioner needs no help.
    if placed is None and call.target.platform == "tpu":
        if mesh.empty:
            return _bind(dataclasses.replace(call, unsharded=True), x)
        placed = _guess_sharding(mesh, x)
    runner = functools.partial(partitioner.as_compiled, f"{__version__} {call}")
    if placed is not None:
        runner = functools.partial(sharding.as_named, placed)
    return sharding.per_shard(functools.partial(_bind, call), spec, x, runner)


def _guess_sharding(mesh: AbstractMesh, x: Operands) -> NamedSharding:
    if any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        text = (
            "On several TPUs with automatic mesh axes, quantopt cannot see how the parameters are "
            "sharded. It shards each step by rows, and moves other leaves there and back. Pass "
            "shardings= to the optimizer: a tree of NamedSharding like the parameters."
        )
        _warn_once(backends.Notice("shardings", text))
    return sharding.by_rows(mesh, x)


_differentiable_step = jax.custom_jvp(_sharded_step, nondiff_argnums=(0, 1))


@functools.partial(_differentiable_step.defjvp, symbolic_zeros=True)
def _jvp(
    call: _KernelCall,
    placed: NamedSharding | None,
    primals: tuple[Operands],
    tangents: tuple[Operands],
) -> tuple[Results, Results]:
    (x,), (dx,), spec = primals, tangents, call.spec

    def is_zero(tangent: Any) -> bool:
        return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0

    dense = jax.tree.map(lambda a, da: zero_from_primal(a) if is_zero(da) else da, x, dx)
    if not x.metas:
        return jax.jvp(functools.partial(xla.step, spec), primals, (dense,))
    read_by_rule = dx if spec.coupled_decay else dx._replace(param=None)
    if not all(map(is_zero, jax.tree.leaves(read_by_rule))):
        raise TypeError(
            "Cannot differentiate through an update with quantized state: rounding to codes has no "
            "useful derivative. Use codec='float32', or jax.lax.stop_gradient on the gradients."
        )

    def outputs(param: jax.Array | None) -> dict[str, jax.Array]:
        """The direction is a constant, as in first-order MAML, so its value does not matter."""
        zeros = jnp.zeros_like(x.grad, jnp.float32)
        return write_output(spec, list(x.scalars), zeros, zeros, x._replace(param=param))

    new = _differentiable_step(call, placed, x)
    moved = jax.jvp(outputs, (x.param,), (dense.param,))[1]
    return new, jax.tree.map(zero_from_primal, new)._replace(**moved)


# Leaves of one shape share a trace and a lowering.
_jitted_step = jax.jit(_differentiable_step, static_argnums=(0, 1))


def _bind(call: _KernelCall, x: Operands) -> Results:
    return call.spec.results(x, _kernel.bind(*jax.tree.leaves(x), call=call))


def _result_avals(*avals: Any, call: _KernelCall) -> list[Any]:
    x = jax.tree.unflatten(call.tree, [aval.update(weak_type=False) for aval in avals])
    arrays = {
        name: getattr(x, written.overwrites or "grad").update(dtype=written.dtype)
        for name, written in call.spec.output.arrays(x).items()
    }
    return jax.tree.leaves(Results(x.moments, x.metas, **arrays))


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: _KernelCall
) -> list[jax.Array]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    leading = [
        jax.lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]
    return _kernel.bind(*leading, call=dataclasses.replace(call, batch=call.batch + 1))


@functools.cache
def _warn_once(notice: backends.Notice) -> None:
    warnings.warn(notice.text, RuntimeWarning, stacklevel=2)


def _lower(platform: str | None, ctx: Any, *values: Any, call: _KernelCall) -> Any:
    target = call.target
    platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
    if platform != target.platform:
        target = Target(platform, isa=target.isa, interpret=target.interpret)

    if call.backend != "pallas":
        target = dataclasses.replace(target, interpret="")

    def choose(x: Operands) -> backends.Choice:
        if call.backend == "auto" and ctx.module_context.lowering_parameters.for_export:
            kernel = backends.choose(call.backend, target, call.spec, x, prove=False).backend
            if kernel.platform in ("cpu", "cuda"):
                return backends.slower(
                    "jax.export refuses a kernel that may be missing where the step is loaded"
                )
        return backends.choose(call.backend, target, call.spec, x)

    def run(x: Operands) -> Results:
        choice = choose(
            jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[call.batch :], a.dtype), x)
        )
        if choice.warning:
            _warn_once(choice.warning)

        def one_example(x: Operands) -> Results:
            return choice.backend.step(call.spec, x, target)

        kernel: Any = one_example
        for _ in range(call.batch):  # In a Pallas kernel the examples run one by one.
            in_turn = functools.partial(jax.lax.map, kernel)
            kernel = in_turn if choice.backend.name == "pallas" else jax.vmap(kernel)
        return kernel(x)

    def step(*arrays: jax.Array) -> list[jax.Array]:
        x = jax.tree.unflatten(call.tree, arrays)
        devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
        if not call.unsharded or devices == 1:
            return jax.tree.leaves(run(x))
        mesh = AbstractMesh((devices,), ("devices",), (AxisType.Auto,))
        return jax.tree.leaves(
            sharding.as_named(_guess_sharding(mesh, x), run, call.spec, x, call.batch)
        )

    # Mosaic GPU refuses arrays that vary over a shard_map's devices, which no longer matters here.
    if any(aval.manual_axis_type.varying for aval in ctx.avals_in):
        ins, outs = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        ctx = ctx.replace(avals_in=ins, avals_out=outs)
    with proof.as_default(target):
        return mlir.lower_fun(step, multiple_results=True)(ctx, *values)


@functools.partial(jax.jit, static_argnames="call")
def _compile_and_run(*arrays: jax.Array, call: _KernelCall) -> list[jax.Array]:
    return _kernel.bind(*arrays, call=call)


def _run_eagerly(*arrays: jax.Array, call: _KernelCall) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compile_and_run(*arrays, call=call)


_kernel = Primitive("quantopt_kernel")
_kernel.multiple_results = True
_kernel.def_impl(_run_eagerly)
_kernel.def_abstract_eval(_result_avals)
vmap.register(_kernel, _batch)
for _platform in {None, *(kernel.platform for kernel in backends.KERNELS)}:
    mlir.register_lowering(_kernel, functools.partial(_lower, _platform), _platform)
