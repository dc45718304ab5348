"""NVIDIA cards that need not be in this machine, and optimizer steps compiled for them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import unittest.mock
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    PartitionSpec,
    use_abstract_mesh,
)

from quantopt.ops.backends.base import GPU_KERNEL


@dataclasses.dataclass(frozen=True)
class Card:
    """What the compiler needs to know about a GPU."""

    kind: str
    capability: tuple[int, int]
    cores: int
    threads_per_core: int
    shared_kib: int
    memory: int
    gigabytes_per_second: int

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


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 163, 80 << 30, 2039),
    "L4": Card("NVIDIA L4", (8, 9), 58, 1536, 99, 24 << 30, 300),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 227, 80 << 30, 3350),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 1536, 99, 32 << 30, 1792),
    "T4": Card("Tesla T4", (7, 5), 40, 1024, 64, 16 << 30, 320),
}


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


@functools.cache
def mesh_of(card: Card, count: int = 1) -> Mesh:
    """Returns a mesh of cards that are only described."""
    shape = f"1x1x{count}"
    found = topologies.get_topology_desc("t", "cuda", target_config=card.config, topology=shape)
    return Mesh(np.array(found.devices), ("x",), axis_types=(AxisType.Auto,))


def place(card: Card, tree: Any, memory: str = "device") -> Any:
    """Returns the shapes of ``tree``, in one of the card's memories. This needs the CUDA plugin."""
    # A card that is only described has no memories, and a sharding on it forgets its kind.
    mesh = mesh_of(card) if memory == "device" else mesh_of(card).abstract_mesh
    sharding = NamedSharding(mesh, PartitionSpec(), memory_kind=memory)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def require_compiler() -> None:
    """Ends the program with the command to run, unless JAX can compile for a card."""
    try:
        place(CARDS["H100"], ())
    except (RuntimeError, NotImplementedError) as error:
        wheels = " ".join(f"jax-cuda13-{part}=={jax.__version__}" for part in ("plugin", "pjrt"))
        sys.exit(f"JAX's CUDA compiler did not load ({error}). Run: pip install {wheels}")


def compile_donated(card: Card, step: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Compiles a step with its first two arguments donated."""
    # Choosing kernels for matrix products takes a real card.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    with aimed_at(card):
        return jax.jit(step, donate_argnums=(0, 1)).lower(*place(card, args)).compile(options)


def peak_of(compiled: Any) -> int:
    """Returns the bytes of a compiled step's arguments, results and temporaries."""
    used = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return int(held + used.temp_size_in_bytes)
