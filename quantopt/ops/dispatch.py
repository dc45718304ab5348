"""Picks the back end for a leaf's step, and says why."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from quantopt.ops import cpu, deferred, pallas, sharding, xla
from quantopt.ops.step import Operands, Plan, Results

BACKENDS = ("auto", "cpu", "pallas", "xla")
_HOMES = {"cpu": ("cpu", "a CPU"), "pallas": ("cuda", "an NVIDIA GPU")}

# Cards by name, for a step that is compiled for a GPU that is not in this machine.
_OLD_CARDS = re.compile(r"\b(T4|T4G|V100S?|P100|P40?|K80|M60|GTX|TITAN|RTX 20\d\d|Quadro)\b", re.I)


class Choice(NamedTuple):
    """The back end that ``"auto"`` takes on a device, and the reason."""

    backend: str
    reason: str


def _is_cuda(device: Any) -> bool:
    version = getattr(getattr(device, "client", None), "platform_version", "")
    return device.platform == "cuda" or (device.platform == "gpu" and "rocm" not in version.lower())


def _pallas_problem(device: Any) -> str | None:
    """Returns why the Pallas kernel cannot run on a CUDA device, which may be unknown."""
    name = getattr(device, "device_kind", "")
    capability = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    if capability:
        too_old = (int(capability[1]), int(capability[2])) < pallas.MIN_CAPABILITY
    else:
        too_old = bool(_OLD_CARDS.search(name))
    if too_old:
        return f"Pallas needs compute capability 8.0 or more, which the {name} does not have"
    return pallas.problem()


def choose(device: Any) -> Choice:
    """Returns what ``"auto"`` means for a step compiled for ``device``."""
    if device.platform == "cpu":
        problem = cpu.load().problem
        return Choice("xla", problem) if problem else Choice("cpu", "the C++ kernel is loaded")
    if not _is_cuda(device):
        return Choice("xla", f"there is no fused kernel for a {device.device_kind}")
    problem = _pallas_problem(device)
    return Choice("xla", problem) if problem else Choice("pallas", "Triton supports this card")


def check_backend(backend: object) -> None:
    """Raises unless ``backend`` names one."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {list(BACKENDS)}, got {backend!r}.")


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(
        f"quantopt steps through XLA here, which is slower than its fused kernels, because "
        f"{problem}. Pass backend='xla' to accept this.",
        RuntimeWarning,
        stacklevel=2,
    )


def _target_gpu(x: Operands) -> Any:
    """Returns the GPU that a step would be compiled for: the mesh's, or this machine's oldest."""
    local = [device for device in jax.local_devices() if _is_cuda(device)]
    for mesh in (jax.sharding.get_abstract_mesh(), jax.typeof(x.grad).sharding.mesh):
        named = mesh.abstract_device
        if named is not None and _is_cuda(named):
            return next((d for d in local if d.device_kind == named.device_kind), named)
    return next((d for d in local if _pallas_problem(d)), local[0] if local else None)


@dataclasses.dataclass(frozen=True)
class _Route:
    """Everything outside the arrays that decides which code is traced.

    Attributes:
        backend: The back end on every platform, or ``"auto"`` for the next two.
        on_cpu: The back end for a CPU.
        on_cuda: The back end for an NVIDIA GPU.
        has_gpu: Whether the step may be compiled for one.
    """

    backend: str
    on_cpu: str = "xla"
    on_cuda: str = "xla"
    isa: str = ""
    interpret: bool = False
    has_gpu: bool = False


def _route(plan: Plan, x: Operands, backend: str) -> _Route:
    if plan.one_block and backend not in ("auto", "xla"):
        raise ValueError(
            f"backend={backend!r} cannot serve Blockwise(block_size=None), which takes two "
            "passes over a leaf. Use backend='auto' or 'xla', or give a block size."
        )
    if backend == "xla" or plan.one_block or x.grad.size == 0:
        return _Route("xla")
    gpu = _target_gpu(x)
    if backend == "pallas":
        problem = pallas.problem() if pallas.interpreted() else _pallas_problem(gpu)
    else:
        problem = cpu.load().problem
    if problem and backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run, because {problem}.")
    if backend == "pallas":
        return _Route("pallas", interpret=pallas.interpreted())
    isa = "" if problem else cpu.forced_isa()
    if backend == "cpu":
        return _Route("cpu", isa=isa)

    gpu_problem = _pallas_problem(gpu)
    if problem and jax.default_backend() == "cpu":
        _warn_once(problem)
    if gpu_problem and gpu is not None and x.metas:
        _warn_once(gpu_problem)
    # XLA fuses float state with the code around it, which a kernel of ours would only prevent.
    on_cuda = "pallas" if x.metas and not gpu_problem else "xla"
    return _Route("auto", "xla" if problem else "cpu", on_cuda, isa, has_gpu=gpu is not None)


def fused_step(plan: Plan, x: Operands, backend: str) -> Results:
    """Steps one leaf on ``backend``."""
    return _run(plan, _route(plan, x, backend), x)


def _lower_at_home(ctx: Any, value: Any, *, backend: str) -> list[Any]:
    home, hardware = _HOMES[backend]
    if others := [p for p in ctx.platforms or ctx.module_context.platforms if p != home]:
        raise RuntimeError(
            f"backend={backend!r} runs only on {hardware}, but this step is being compiled for "
            f"{others[0]!r}. Use backend='auto', or move the arrays there."
        )
    return [value]


# The identity. A step's platform is known only when it is lowered, so that is where it is checked.
_only_at_home = Primitive("quantopt_only_at_home")
_only_at_home.def_impl(lambda value, backend: value)
_only_at_home.def_abstract_eval(lambda value, backend: value)
batching.defvectorized(_only_at_home)
mlir.register_lowering(_only_at_home, _lower_at_home)


def _route_for_shard(route: _Route, x: Operands) -> _Route:
    if "pallas" not in (route.backend, route.on_cuda) or pallas.addressable(x):
        return route
    problem = f"Pallas cannot address a shard of shape {x.grad.shape}"
    if route.backend == "pallas":
        raise ValueError(f"{problem}. Split that leaf over more devices, or use backend='auto'.")
    if route.has_gpu:
        _warn_once(problem)
    return dataclasses.replace(route, on_cuda="xla")


def _local_step(plan: Plan, route: _Route, x: Operands) -> Results:
    route = _route_for_shard(route, x)
    kernels = {
        "xla": functools.partial(xla.step, plan),
        "cpu": functools.partial(cpu.step, plan, isa=route.isa),
        "pallas": functools.partial(pallas.step, plan, interpret=route.interpret),
    }
    if route.backend in _HOMES and not route.interpret:
        x = x._replace(step_count=_only_at_home.bind(x.step_count, backend=route.backend))
    if route.backend != "auto":
        return kernels[route.backend](x)
    others = {"cuda": kernels[route.on_cuda], "default": kernels["xla"]}
    if not route.has_gpu and jax.default_backend() == "cpu":  # Only an export would need them.
        others = {name: functools.partial(deferred.step, plan, f) for name, f in others.items()}
    return lax.platform_dependent(x, cpu=kernels[route.on_cpu], **others)


def _step(plan: Plan, route: _Route, x: Operands) -> Results:
    if route.backend == "xla" and (plan.one_block or not x.metas):
        return xla.step(plan, x)  # Nothing is reshaped, so the partitioner needs no help.
    # One trace serves both the whole leaf and, on one device, its only shard.
    return sharding.per_shard(functools.partial(_shared_local_step, plan, route), x)


_shared_local_step = jax.jit(_local_step, static_argnums=(0, 1))
_differentiable = jax.custom_jvp(_step, nondiff_argnums=(0, 1))


@_differentiable.defjvp
def _jvp(
    plan: Plan, route: _Route, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Results, Results]:
    if primals[0].metas:
        raise TypeError(
            "Cannot differentiate through an update with quantized state: rounding to codes has no "
            "useful derivative. Use codec='float32', or jax.lax.stop_gradient on its inputs."
        )
    return jax.jvp(functools.partial(xla.step, plan), primals, tangents)


# Leaves of one shape share a trace and a lowering.
_run = jax.jit(_differentiable, static_argnums=(0, 1))
