"""NVIDIA cards that need not be in this machine, and what it takes to compile for them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import unittest.mock
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    use_abstract_mesh,
)

from quantopt.ops import backends
from quantopt.ops.backends.base import GPU_KERNEL, Target


@dataclasses.dataclass(frozen=True)
class Card:
    """What the compiler needs to know about a GPU."""

    kind: str
    capability: tuple[int, int]
    cores: int
    threads_per_core: int
    shared_kib: int
    gibibytes: float
    gigabytes_per_second: int

    @property
    def memory(self) -> int:
        """Its bytes."""
        return int(self.gibibytes * 2**30)

    @property
    def config(self) -> str:
        """The card as XLA's ``GpuTargetConfigProto``."""
        return f"""
            platform_name: "CUDA" device_description_str: "{self.kind}"
            gpu_device_info {{
              cuda_compute_capability {{
                major: {self.capability[0]} minor: {self.capability[1]}
                feature_extension: {"ACCELERATED_FEATURES" if self.capability >= (9, 0) else "NONE"}
              }}
              threads_per_warp: 32 threads_per_block_limit: 1024
              threads_per_core_limit: {self.threads_per_core}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
              shared_memory_per_block: 49152
              shared_memory_per_block_optin: {self.shared_kib * 1024}
              shared_memory_per_core: {self.shared_kib * 1024}
              core_count: {self.cores} fpus_per_core: 64 clock_rate_ghz: 1.5
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              l2_cache_size: 4194304 device_memory_size: {self.memory}
              memory_bandwidth: {self.gigabytes_per_second * 10**9}
            }}"""


# The memory is CUDA's total, as public out-of-memory reports give it. nvidia-smi shows more.
CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 1024, 64, 14.56, 320),
    "L4": Card("NVIDIA L4", (8, 9), 58, 1536, 99, 22.03, 300),
    "RTX3090": Card("NVIDIA GeForce RTX 3090", (8, 6), 82, 1536, 99, 23.56, 936),
    "RTX4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 1536, 99, 23.52, 1008),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 99, 31.35, 1792),
    "A10040GB": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 2048, 163, 39.38, 1555),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163, 79.14, 2039),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227, 79.10, 3350),
    "H200": Card("NVIDIA H200", (9, 0), 132, 2048, 227, 139.72, 4800),
}
OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
"""Choosing kernels for matrix products takes a real card."""

_FIRST: dict[str, tuple[int, int]] = {}


def named(name: object) -> Card:
    """Returns a card, by a name such as ``"RTX 4090"``. Raises if JAX cannot compile for it."""

    def plain(text: str) -> str:
        return re.sub(
            r"NVIDIA|GEFORCE|TESLA|RTX|SXM4|80GB|HBM3|[\W_]", "", text.upper().replace(" ", "")
        )

    card = {plain(key): card for key, card in CARDS.items()}.get(plain(str(name)))
    if card is None:
        raise ValueError(
            f"card must be one of {', '.join(CARDS)}, got {name!r}. Leave it out to compile for "
            "this machine's own device."
        )
    require_compiler(card)
    return card


@contextlib.contextmanager
def aimed_at(card: Card, count: int = 1) -> Iterator[None]:
    """Makes JAX trace and lower for ``count`` such cards."""
    device = AbstractDevice(device_kind=card.kind, num_cores=None, platform="cuda")
    mesh = AbstractMesh((count,), ("x",), (AxisType.Auto,), abstract_device=device)
    with use_abstract_mesh(mesh), contextlib.ExitStack() as patches:
        patches.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "quantopt cannot try its")
        if GPU_KERNEL == "mosaic_gpu":  # With no card, Mosaic assumes an H100.
            module = "utils" if jax.__version_info__ >= (0, 11, 2) else "core"
            infer = f"jax.experimental.mosaic.gpu.{module}._infer_arch"
            patches.enter_context(unittest.mock.patch(infer, lambda: card.capability))
        yield


@contextlib.contextmanager
def counting_for(card: Card) -> Iterator[bool]:
    """Like :func:`aimed_at`, but with XLA's path where the kernel cannot be compiled. Says which.

    Mosaic GPU serves only the first compute capability that a process compiles for. If the machine
    has a card, that turn is kept for it.
    """
    local = Target.of(jax.local_devices()[0])
    served = _FIRST.setdefault(
        "capability", (local if local.platform == "cuda" else card).capability
    )
    has_kernel = GPU_KERNEL != "mosaic_gpu" or served == card.capability
    with aimed_at(card), backends.without_kernel(None if has_kernel else "cuda"):
        yield has_kernel


@functools.cache
def mesh_of(card: Card, count: int = 1) -> Mesh:
    """Returns a mesh of cards that are only described."""
    from jax.experimental import topologies

    shape = f"1x1x{count}"
    found = topologies.get_topology_desc("t", "cuda", target_config=card.config, topology=shape)
    return Mesh(np.array(found.devices), ("x",), axis_types=(AxisType.Auto,))


def sharding_on(card: Card, memory: str = "device") -> NamedSharding:
    """Returns the place of an array in one of the card's memories. This needs the CUDA plugin."""
    # A card that is only described has no memories, and a sharding on it forgets its kind.
    mesh = mesh_of(card) if memory == "device" else mesh_of(card).abstract_mesh
    return NamedSharding(mesh, PartitionSpec(), memory_kind=memory)


def require_compiler(card: Card) -> None:
    """Raises with the command to run, unless JAX can compile for a card."""
    try:
        mesh_of(card)
    except (RuntimeError, NotImplementedError) as error:
        raise RuntimeError(
            f"Compiling for the {card.kind} needs NVIDIA's compiler, though no card. Run: "
            f'pip install "jax[cuda13]=={jax.__version__}", which is for Linux. On a machine '
            f"with no NVIDIA card, also start Python with JAX_PLATFORMS=cpu. ({error})"
        ) from None


def peak_of(used: Any, host: bool = False) -> int:
    """Returns the bytes of arguments, results and temporaries in a compiler's memory analysis."""
    argument, output, alias, temp = (
        getattr(used, f"{'host_' * host}{name}_size_in_bytes")
        for name in ("argument", "output", "alias", "temp")
    )
    return int(argument + output - alias + temp)
