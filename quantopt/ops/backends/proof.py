"""Has a kernel prove itself on the user's device before it is given a weight.

It must compile for the shard at hand, and agree with XLA on a small sample of the same kind. That
cannot show a fault of size, a race or an illegal address: each kernel's own limits see to those.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from quantopt.ops.backends import samples, xla
from quantopt.ops.backends.base import Backend, Target
from quantopt.ops.operands import Operands
from quantopt.ops.step import StepSpec


def device_like(target: Target) -> Any:
    """Returns a device of this process that is of the target's kind, or ``None``."""
    for device in jax.local_devices():
        own = Target.of(device)
        if (own.platform, own.kind) == (target.platform, target.kind):
            return device
    return None


def as_default(target: Target) -> Any:
    """Returns a context for lowering. Mosaic GPU compiles for JAX's default device, or an H100."""
    device = device_like(target) if target.platform == "cuda" else None
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def failure(kernel: Backend, spec: StepSpec, x: Operands, target: Target) -> str | None:
    """Returns how a kernel fails at a step of these shapes, or ``None`` if it does not.

    With no device to run it on, this only lowers it.
    """
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), x)
    sample, device = samples.like(shapes, target.platform), device_like(target)
    if device is None:
        return _lowering_failure(kernel, spec, sample, target)
    return _trial_failure(kernel, spec, sample, target, device) or _compile_failure(
        kernel, spec, shapes, target, device
    )


def _outcome(attempt: Callable[[], str | None], failing: str) -> str | None:
    """Returns what ``attempt`` does, or else ``failing`` with the first line of what it raises.

    It runs in a thread of its own, which is outside the caller's trace and mesh.
    """
    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "Some donated buffers")
        done = pool.submit(attempt)
        error = done.exception()
    if error is None:
        return done.result()
    return f"{failing} ({f'{type(error).__name__}: {error}'.splitlines()[0][:300]})"


@functools.cache
def _lowering_failure(kernel: Backend, spec: StepSpec, x: Operands, target: Target) -> str | None:
    def attempt() -> None:
        device = AbstractDevice(device_kind=target.kind, num_cores=1, platform=target.platform)
        mesh = AbstractMesh((), (), abstract_device=device)
        with use_abstract_mesh(mesh) if target.kind else contextlib.nullcontext():
            traced = jax.jit(lambda x: kernel.step(spec, x, target)).trace(x)
            traced.lower(lowering_platforms=(target.platform,))

    return _outcome(attempt, f"JAX {jax.__version__} does not lower the {kernel.kernel} kernel")


def _compiled(kernel: Backend, spec: StepSpec, x: Operands, target: Target, device: Any) -> Any:
    placed = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    shapes = jax.tree.map(lambda shape: shape.update(sharding=placed), x)
    step = jax.jit(lambda x: kernel.step(spec, x, target), donate_argnums=0, keep_unused=True)
    with as_default(target):
        return step.lower(shapes).compile()


@functools.cache
def _compile_failure(
    kernel: Backend, spec: StepSpec, x: Operands, target: Target, device: Any
) -> str | None:
    def attempt() -> None:
        _compiled(kernel, spec, x, target, device)

    return _outcome(attempt, f"the {kernel.kernel} kernel does not compile for {x.grad.shape}")


@functools.cache
def _trial_failure(
    kernel: Backend, spec: StepSpec, sample: Operands, target: Target, device: Any
) -> str | None:
    def attempt() -> str | None:
        ours, oracle = (_compiled(k, spec, sample, target, device) for k in (kernel, xla.BACKEND))

        def run(step: Any, x: Operands) -> Any:
            return jax.device_get(step(jax.device_put(x, device)))

        # A step from zero makes a state with true grids.
        state = run(oracle, samples.filled(spec, sample, seed=0))
        x = samples.with_nans(samples.filled(spec, sample, seed=1))
        x = x._replace(moments=state.moments, metas=state.metas)
        name = samples.differing(run(ours, x), run(oracle, x), x)
        return name and f"the {kernel.kernel} kernel's {name} disagrees with XLA's on a sample"

    return _outcome(attempt, f"the {kernel.kernel} kernel does not run on this {target.kind}")
