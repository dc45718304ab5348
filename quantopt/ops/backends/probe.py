"""Finds out whether a Pallas kernel works with this JAX, by lowering or compiling it.

A module can outlive its lowering, so that it imports proves nothing.
"""

from __future__ import annotations

import concurrent.futures
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from quantopt.ops.backends.base import Target
from quantopt.ops.operands import Operands, Results, SharedScalars
from quantopt.ops.outputs import Parameter
from quantopt.ops.rules import Momentum
from quantopt.ops.step import StepSpec

Kernel = Callable[[StepSpec, Operands, Target], Results]


def _failure(attempt: Callable[[], object]) -> str | None:
    """Returns the first line of what ``attempt`` raises.

    It runs in a thread of its own, which is outside the caller's trace and mesh.
    """
    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("ignore", DeprecationWarning)
        error = pool.submit(attempt).exception()
    return None if error is None else f"{type(error).__name__}: {error}".splitlines()[0][:300]


@functools.cache
def lowering_problem(name: str, step: Kernel, target: Target) -> str | None:
    """Returns why a small step does not lower for ``target``, or ``None`` if it does."""

    def attempt() -> None:
        def array(dtype: Any, *shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, dtype)

        values = array(jnp.float32, 128, 128)
        x = Operands(
            scalars=array(jnp.float32, len(SharedScalars._fields + Momentum.Scalars._fields)),
            step_count=array(jnp.uint32),
            grad=values,
            param=values,
            moments=(array(jnp.int8, 128, 128),),
            metas=(array(jnp.uint32, 128, 2),),
        )
        jitted = jax.jit(lambda x: step(StepSpec(Momentum(), Parameter()), x, target))
        if target.interpret:
            jitted.trace(x)
            return
        kind = target.kind or {"cuda": "NVIDIA H100", "tpu": "TPU v5 lite"}[target.platform]
        device = AbstractDevice(device_kind=kind, num_cores=1, platform=target.platform)
        with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
            jitted.trace(x).lower(lowering_platforms=(target.platform,))

    failure = _failure(attempt)
    return failure and f"JAX {jax.__version__} does not lower {name} kernels here ({failure})"


def compiler_refusal(step: Kernel, spec: StepSpec, x: Operands, target: Target) -> str | None:
    """Returns why this process's device, if it is the target, will not compile this very step."""
    device = jax.local_devices()[0]
    if target.interpret or Target.of(device).platform != target.platform:
        return None
    on_device = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_device), x)
    return _compiler_refusal(step, spec, shapes, target)


@functools.cache
def _compiler_refusal(step: Kernel, spec: StepSpec, x: Operands, target: Target) -> str | None:
    jitted = jax.jit(lambda x: step(spec, x, target), donate_argnums=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers")
        failure = _failure(lambda: jitted.lower(x).compile())
    return failure and f"the compiler refuses the kernel for shape {x.grad.shape} ({failure})"
