"""What every back end provides."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any, Literal

import jax

from quantopt.ops.operands import Operands, Results
from quantopt.ops.step import StepSpec

BackendName = Literal["auto", "cpu", "pallas", "xla"]

ISA_VARIABLE = "QUANTOPT_ISA"
INTERPRET_VARIABLE = "QUANTOPT_PALLAS_INTERPRET"

# For a step that is compiled for a GPU that is not in this machine.
_OLD_CARDS = {
    r"\b(T4G?|RTX 20\d\d|Quadro)\b": (7, 5),
    r"\b(V100S?|P100|P40?|K80|M60|GTX|TITAN)\b": (7, 0),
}

GPU_KERNEL = "mosaic_gpu" if jax.__version_info__ >= (0, 11) else "triton"
"""The one that serves this JAX. Before 0.11, Mosaic GPU aborts on GPUs older than an H100."""


def _interpreted() -> str:
    value = os.environ.get(INTERPRET_VARIABLE, "")
    kernels = {"": "", "0": "", "1": GPU_KERNEL} | {k: k for k in ("triton", "mosaic_gpu", "tpu")}
    if value.strip().lower() not in kernels:
        raise ValueError(f"{INTERPRET_VARIABLE} must be one of {list(kernels)}, got {value!r}.")
    return kernels[value.strip().lower()]


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a step is compiled for, and what the environment asks of the kernels.

    Attributes:
        platform: ``"cpu"``, ``"cuda"``, ``"rocm"``, ``"tpu"`` or another of JAX's.
        kind: The device's name, if it is known.
        capability: A CUDA GPU's compute capability. An unknown GPU is taken to be recent.
        isa: The instruction set that the C++ kernel must use, or ``""`` for the best.
        interpret: The Pallas kernel to run in its interpreter, or ``""`` for none.
    """

    platform: str
    kind: str = ""
    capability: tuple[int, int] = (9, 0)
    isa: str = ""
    interpret: str = ""

    @classmethod
    def of(cls, device: Any) -> Target:
        """Describes a ``jax.Device``, or the abstract device of a mesh."""
        platform, kind = device.platform, device.device_kind
        if platform == "gpu":
            version = getattr(getattr(device, "client", None), "platform_version", "")
            platform = "rocm" if "rocm" in version.lower() else "cuda"
        target = cls(
            platform,
            kind,
            isa=os.environ.get(ISA_VARIABLE, ""),
            interpret=_interpreted(),
        )
        if stated := re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", ""))):
            return dataclasses.replace(target, capability=(int(stated[1]), int(stated[2])))
        named = (known for names, known in _OLD_CARDS.items() if re.search(names, kind, re.I))
        return dataclasses.replace(target, capability=next(named, target.capability))


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to step a leaf.

    Attributes:
        name: The value of ``backend=`` that asks for it.
        kernel: Its own name, since several kernels answer to ``"pallas"``.
        platform: The only platform that it runs on, or ``None`` for any.
        summary: Why ``"auto"`` takes it, to follow the word "because".
        step: Steps one leaf, or one shard of it.
        problem: Says why it cannot take a step, where no trial could safely show that.
        declines: Says why XLA serves a shard as well. ``"auto"`` then takes XLA.
        trusted: It need not prove itself, since the tests run it on real hardware.
    """

    name: BackendName
    kernel: str
    platform: str | None
    summary: str
    step: Callable[[StepSpec, Operands, Target], Results]
    problem: Callable[[StepSpec, Operands, Target], str | None] = lambda spec, x, target: None
    declines: Callable[[Operands], str | None] = lambda x: None
    trusted: bool = False


def float_state(x: Operands) -> str | None:
    """Declines leaves with float moments."""
    return None if x.metas else "XLA fuses float state with the code around it"
