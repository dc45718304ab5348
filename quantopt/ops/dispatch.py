"""Picks the back end for a leaf's step, and says why."""

from __future__ import annotations

import functools
import warnings
from typing import NamedTuple

import jax
from jax import lax

from quantopt.ops import cpu, xla
from quantopt.ops.step import Operands, Plan, Results

BACKENDS = ("auto", "cpu", "xla")


class Choice(NamedTuple):
    """The back end that ``"auto"`` takes on a platform, and the reason."""

    backend: str
    reason: str


def choose(platform: str) -> Choice:
    """Returns what ``"auto"`` means for a step compiled for ``platform``."""
    if platform != "cpu":
        return Choice("xla", f"there is no fused kernel for {platform}")
    if problem := cpu.load().problem:
        return Choice("xla", problem)
    return Choice("cpu", "the C++ kernel is loaded")


def check_backend(backend: object) -> None:
    """Raises unless ``backend`` names one."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {list(BACKENDS)}, got {backend!r}.")


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(
        f"quantopt steps through XLA on this CPU, which is several times slower than its C++ "
        f"kernel, because {problem}. Pass backend='xla' to accept this.",
        RuntimeWarning,
        stacklevel=2,
    )


def fused_step(plan: Plan, x: Operands, backend: str) -> Results:
    """Steps one leaf on ``backend``."""
    if backend == "xla" or plan.one_block:
        if backend not in ("auto", "xla"):
            raise ValueError(
                f"backend={backend!r} cannot serve Blockwise(block_size=None), which takes two "
                "passes over a leaf. Use backend='auto' or 'xla', or give a block size."
            )
        return _run(plan, "xla", "", x)
    if problem := cpu.load().problem:
        if backend == "cpu":
            raise RuntimeError(f"backend='cpu' cannot run, because {problem}.")
        if jax.default_backend() == "cpu":
            _warn_once(problem)
        return _run(plan, "xla", "", x)
    return _run(plan, backend, cpu.forced_isa(), x)


def _kernel(plan: Plan, backend: str, isa: str, x: Operands) -> Results:
    if backend == "xla":
        return xla.step(plan, x)
    on_cpu = functools.partial(cpu.step, plan, isa=isa)
    if backend == "cpu":
        return on_cpu(x)
    return lax.platform_dependent(x, cpu=on_cpu, default=functools.partial(xla.step, plan))


_differentiable = jax.custom_jvp(_kernel, nondiff_argnums=(0, 1, 2))


@_differentiable.defjvp
def _jvp(
    plan: Plan, backend: str, isa: str, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Results, Results]:
    if primals[0].metas:
        raise TypeError(
            "Cannot differentiate through an update with quantized state: rounding to codes has no "
            "useful derivative. Use codec='float32', or jax.lax.stop_gradient on its inputs."
        )
    return jax.jvp(functools.partial(xla.step, plan), primals, tangents)


# Leaves of one shape share a trace and a lowering.
_run = jax.jit(_differentiable, static_argnums=(0, 1, 2))
