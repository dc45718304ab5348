"""The table of back ends, and the one function that chooses from it."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import typing
from collections.abc import Iterator
from typing import NamedTuple

import jax

from quantopt.ops import rules
from quantopt.ops.backends import cpu, mosaic_gpu, proof, samples, tpu, triton, xla
from quantopt.ops.backends.base import GPU_KERNEL, Backend, BackendName, Target
from quantopt.ops.operands import Operands
from quantopt.ops.outputs import Parameter
from quantopt.ops.step import StepSpec

_PALLAS = {each.kernel: each for each in (mosaic_gpu.BACKEND, triton.BACKEND, tpu.BACKEND)}

KERNELS: tuple[Backend, ...] = (cpu.BACKEND, _PALLAS[GPU_KERNEL], tpu.BACKEND)
"""Each platform's fused kernel. Whatever it does not take goes through XLA."""

_SET_ASIDE = contextvars.ContextVar[str | None]("set_aside", default=None)
_HARDWARE = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU"}


@dataclasses.dataclass(frozen=True)
class Notice:
    """A warning. Those on one ``topic`` count as the same, so that only the first is shown."""

    topic: str
    text: str = dataclasses.field(compare=False)


class Choice(NamedTuple):
    """A back end, and why it was chosen.

    Attributes:
        backend: The back end.
        reason: A clause to follow the word "because".
        warning: What the user should hear about it.
    """

    backend: Backend
    reason: str
    warning: Notice | None = None


def slower(reason: str, topic: str | None = None) -> Choice:
    """Returns XLA, in place of a faster kernel."""
    text = (
        f"quantopt steps through XLA here, which is slower than its fused kernels, because "
        f"{reason}. Pass backend='xla' to accept this."
    )
    return Choice(xla.BACKEND, reason, Notice(topic or reason, text))


def check_name(name: object) -> None:
    """Raises unless ``name`` is a value for ``backend=``."""
    names = list(typing.get_args(BackendName))
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"backend must be one of {names}, got {name!r}.")


def choose(
    name: BackendName, target: Target, spec: StepSpec, x: Operands, prove: bool = True
) -> Choice:
    """Returns the back end for a step. One that is asked for by name runs or raises.

    Args:
        name: The user's ``backend``.
        target: What the step is compiled for.
        spec: The step.
        x: The shapes of its operands.
        prove: ``False`` leaves out the kernel's trial, which takes seconds.
    """
    if name == "xla":
        return Choice(xla.BACKEND, "backend='xla' asks for it")
    if reason := _only_xla_serves(name, spec, x):
        return Choice(xla.BACKEND, reason)
    if name == "pallas" and target.interpret:
        return Choice(_PALLAS[target.interpret], "its interpreter is asked for")
    kernel = _kernel_for(name, target)
    if kernel is None:
        return Choice(
            xla.BACKEND, f"there is no fused kernel for a {target.kind or target.platform}"
        )
    if name == "auto" and (reason := kernel.declines(x)):
        return Choice(xla.BACKEND, reason)
    if reason := kernel.problem(spec, x, target):
        return _instead(name, slower(reason))
    if kernel.trusted or not prove:
        return Choice(kernel, kernel.summary)
    if reason := proof.failure(kernel, spec, x, target):
        if jax.process_count() > 1:
            raise RuntimeError(
                f"On process {jax.process_index()}, {reason}. All processes must compile the same "
                "program, so this one cannot change its back end alone. Pass backend='xla'."
            )
        return _instead(name, slower(reason, topic=kernel.kernel))
    if proof.device_like(target) is not None:
        return Choice(kernel, f"{kernel.summary}, and it agrees with XLA on this device")
    text = (
        f"quantopt cannot try its {kernel.kernel} kernel before it is used, since this process has "
        f"no {target.kind or target.platform}. Run `python -m quantopt` once on that device."
    )
    return Choice(kernel, kernel.summary, Notice("untried", text))


def usual_step() -> tuple[StepSpec, Operands]:
    """Returns a step of 8-bit Adam, to ask about when there is no leaf at hand."""
    spec = StepSpec(rules.Adam(), Parameter())
    return spec, samples.shapes_of(spec, (256, 1024))


def _instead(name: BackendName, choice: Choice) -> Choice:
    if name != "auto":
        raise RuntimeError(
            f"backend={name!r} cannot run, because {choice.reason}. Use backend='auto'."
        )
    return choice


def _only_xla_serves(name: BackendName, spec: StepSpec, x: Operands) -> str | None:
    if spec.one_block:
        if name != "auto":
            raise ValueError(
                f"backend={name!r} cannot serve Blockwise(block_size=None), which takes two "
                "passes over a leaf. Use backend='auto' or 'xla', or give a block size."
            )
        return "Blockwise(block_size=None) takes two passes"
    return "the leaf is empty" if x.grad.size == 0 else None


@contextlib.contextmanager
def without_kernel(platform: str | None) -> Iterator[None]:
    """Has ``backend="auto"`` take XLA on a platform, as if that had no kernel."""
    token = _SET_ASIDE.set(platform)
    try:
        yield
    finally:
        _SET_ASIDE.reset(token)


def _kernel_for(name: BackendName, target: Target) -> Backend | None:
    if name == "auto" and target.platform == _SET_ASIDE.get():
        return None
    named = [kernel for kernel in KERNELS if name in ("auto", kernel.name)]
    native = next((kernel for kernel in named if kernel.platform == target.platform), None)
    if native or name == "auto":
        return native
    hardware = " or ".join(dict.fromkeys(_HARDWARE[str(kernel.platform)] for kernel in named))
    raise RuntimeError(
        f"backend={name!r} runs only on {hardware}, but this step is being compiled for "
        f"{target.platform!r}. Use backend='auto', or move the arrays there."
    )
