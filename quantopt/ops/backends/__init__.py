"""The table of back ends, and the one function that chooses from it."""

from __future__ import annotations

import typing
from typing import NamedTuple

from quantopt.ops.backends import cpu, mosaic_gpu, tpu, triton, xla
from quantopt.ops.backends.base import Backend, BackendName, Target
from quantopt.ops.operands import Operands
from quantopt.ops.step import StepSpec

KERNELS: tuple[Backend, ...] = (cpu.BACKEND, mosaic_gpu.BACKEND, triton.BACKEND, tpu.BACKEND)
"""The fused kernels, best first. Whatever none of them takes goes through XLA."""

_HARDWARE = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU"}


class Choice(NamedTuple):
    """A back end, and why it was chosen.

    Attributes:
        backend: The back end.
        reason: A clause to follow the word "because".
        warn: Whether a faster kernel was passed over, which the user should hear about.
    """

    backend: Backend
    reason: str
    warn: bool = False


def check_name(name: object) -> None:
    """Raises unless ``name`` is a value for ``backend=``."""
    names = list(typing.get_args(BackendName))
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"backend must be one of {names}, got {name!r}.")


def choose(
    name: BackendName, target: Target, leaf: tuple[StepSpec, Operands] | None = None
) -> Choice:
    """Returns the back end for a step. One that is asked for by name runs or raises.

    Args:
        name: The user's ``backend``.
        target: What the step is compiled for.
        leaf: The step and the shapes of its operands, or ``None`` for a usual quantized leaf.
    """
    if name == "xla":
        return Choice(xla.BACKEND, "backend='xla' asks for it")
    if leaf and (reason := _only_xla_serves(name, *leaf)):
        return Choice(xla.BACKEND, reason)
    kernels = _candidates(name, target)
    if not kernels:
        device = target.kind or target.platform
        return Choice(xla.BACKEND, f"there is no fused kernel for a {device}")
    if name == "auto" and leaf and (reason := kernels[0].declines(leaf[1])):
        return Choice(xla.BACKEND, reason)

    problems = []
    for kernel in sorted(kernels, key=lambda kernel: kernel.unproved(target) is not None):
        problem = (name == "auto" and kernel.unproved(target)) or kernel.device_problem(target)
        if leaf and not problem:
            spec, x = leaf
            problem = (
                kernel.rule_problem(spec)
                or kernel.shard_problem(x)
                or kernel.refusal(spec, x, target)
            )
        if not problem:
            return Choice(kernel, kernel.summary)
        problems.append(problem)
    reason = ", and ".join(dict.fromkeys(problems))
    if name != "auto":
        raise RuntimeError(f"backend={name!r} cannot run, because {reason}. Use backend='auto'.")
    return Choice(xla.BACKEND, reason, warn=True)


def _only_xla_serves(name: BackendName, spec: StepSpec, x: Operands) -> str | None:
    if spec.one_block:
        if name != "auto":
            raise ValueError(
                f"backend={name!r} cannot serve Blockwise(block_size=None), which takes two "
                "passes over a leaf. Use backend='auto' or 'xla', or give a block size."
            )
        return "Blockwise(block_size=None) takes two passes"
    return "the leaf is empty" if x.grad.size == 0 else None


def _candidates(name: BackendName, target: Target) -> list[Backend]:
    named = [kernel for kernel in KERNELS if name in ("auto", kernel.name)]
    native = [kernel for kernel in named if kernel.platform == target.platform]
    if name == "pallas" and target.interpret:
        return [kernel for kernel in named if kernel.kernel == target.interpret]
    if native or name == "auto":
        return native
    hardware = " or ".join(dict.fromkeys(_HARDWARE[str(kernel.platform)] for kernel in named))
    raise RuntimeError(
        f"backend={name!r} runs only on {hardware}, but this step is being compiled for "
        f"{target.platform!r}. Use backend='auto', or move the arrays there."
    )
