"""The other libraries in the speed table, each at the settings under which it is fastest."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from contenders import FAMILIES, RATE, Contender, Optimizer, Workload, jitted


class Absent(NamedTuple):
    """A peer that did not run, and why."""

    name: str
    reason: str


def _flashoptim(name: str, make: Any, options: dict[str, Any], work: Workload) -> Contender:
    # Its fused kernel is Triton's, and its error correction is only for 16-bit parameters.
    tx = make(RATE, **options, fused=jax.default_backend() == "gpu", master_weight_bits=None)
    return jitted(Optimizer(name, tx, "step"), work)


def _rollfast(name: str, make: Any, options: dict[str, Any], work: Workload) -> Contender:
    return jitted(Optimizer(name, make(RATE, **options)), work)


def _tensor_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's codes pose as one float tensor.
        return sum(getattr(tensor, part).nbytes for part in tensor.__tensor_flatten__()[0])
    return getattr(tensor, "nbytes", 0)


def _pytorch(name: str, make: Any, options: dict[str, Any], work: Workload) -> Contender:
    import torch

    if jax.default_backend() != "cpu":
        raise RuntimeError("the PyTorch peers are timed on CPUs only")
    # By default it leaves each core's second hardware thread idle, which XLA does not.
    torch.set_num_threads(cores())
    params = []
    for grad in (torch.tensor(np.asarray(g)) for g in work.inputs[0]):
        params.append(torch.nn.Parameter(2 * grad))
        params[-1].grad = grad
    optimizer = make(params, lr=RATE, **options)
    optimizer.step()  # Allocates the state, and for torchao compiles a step for each shape.
    state = sum(_tensor_bytes(x) for leaf in optimizer.state.values() for x in leaf.values())
    return Contender(name, "step", optimizer.step, state)


class Peer(NamedTuple):
    """A library's optimizers, by family, and how to build a contender from one."""

    label: str
    package: str
    module: str
    names: dict[str, str]
    build: Callable[[str, Any, dict[str, Any], Workload], Contender]
    options: tuple[tuple[str, Any], ...] = ()


# fmt: off
PEERS = [
    Peer("PyTorch fused", "torch", "torch.optim", {"adamw": "AdamW", "sgd": "SGD"}, _pytorch,
         (("fused", True),)),
    Peer("bitsandbytes", "bitsandbytes", "bitsandbytes.optim",
         {"lion": "Lion8bit", "adamw": "AdamW8bit", "sgd": "SGD8bit"}, _pytorch),
    Peer("torchao", "torchao", "torchao.optim", {"adamw": "AdamW8bit"}, _pytorch),
    Peer("torchao", "torchao", "torchao.optim", {"adamw": "AdamW4bit"}, _pytorch),
    Peer("flashoptim-jax", "flashoptim-jax", "flashoptim_jax",
         {"lion": "flash_lion", "adamw": "flash_adamw", "sgd": "flash_sgd"}, _flashoptim),
    Peer("rollfast", "rollfast", "rollfast", {"adamw": "adamw8"}, _rollfast),
]
# fmt: on


def cores() -> int:
    """Returns the number of hardware threads that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def versions() -> Iterator[str]:
    """Yields the name and version of each peer that is installed."""
    for package in dict.fromkeys(peer.package for peer in PEERS):
        try:
            yield f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            continue


def enter(family: str, work: Workload) -> Iterator[Contender | Absent]:
    """Yields each peer that has an optimizer of this family, ready to race or with its excuse."""
    for peer in PEERS:
        if family not in peer.names:
            continue
        name = f"{peer.label} {peer.names[family]}"
        try:
            make = getattr(importlib.import_module(peer.module), peer.names[family])
            contender = peer.build(name, make, FAMILIES[family] | dict(peer.options), work)
        except ImportError as error:
            yield Absent(name, f'{error}: `pip install ".[peers]"`')
        except Exception as error:  # Whatever breaks in a peer must not cost the other rows.
            yield Absent(name, f"{type(error).__name__}: {error}".splitlines()[0])
        else:
            yield dataclasses.replace(contender, peer=True)
