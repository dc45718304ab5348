"""The C++ back end: loads the library, registers its handler and calls it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.resources
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.rules import Lion
from quantopt.ops.step import Operands, Plan, Results

TARGET = "quantopt_step"
ISA_VARIABLE = "QUANTOPT_ISA"
_LIBRARY = "libquantopt_cpu.so"
_NAN_SIGN = -128


class Library(NamedTuple):
    """The instruction sets that run here, best first, or why there are none."""

    isas: tuple[str, ...]
    problem: str | None = None


def _library_path() -> str:
    path = str(importlib.resources.files("quantopt.ops") / _LIBRARY)
    if not os.path.exists(path):
        # Python started in a checkout imports the source there, whose build is the installed one.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed = importlib.metadata.distribution("quantopt")
            return str(installed.locate_file(f"quantopt/ops/{_LIBRARY}"))
    return path


@functools.cache
def load() -> Library:
    """Registers the handler, once."""
    path = _library_path()
    if not os.path.exists(path):
        return Library(
            (),
            f"the compiled library {path} is missing. Install a C++17 compiler (GCC or Clang) and "
            "reinstall quantopt; in a source checkout, use `pip install -e .`",
        )
    try:
        # With the back end already up, a refused handler raises here and not at JAX's start.
        jax.local_devices(backend="cpu")
        library = ctypes.CDLL(path)
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.QuantoptStep), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return Library((), f"{path} cannot be used here ({error}). Reinstall quantopt from source")
    library.QuantoptIsas.restype = ctypes.c_char_p
    return Library(tuple(library.QuantoptIsas().decode().split()))


def forced_isa() -> str:
    """Returns the instruction set that the environment asks for, or an empty string."""
    forced, available = os.environ.get(ISA_VARIABLE, ""), load().isas
    if forced and forced not in available:
        raise ValueError(
            f"{ISA_VARIABLE}={forced!r} does not run on this machine. Unset it, or choose one of "
            f"{list(available)}."
        )
    return forced


def step(plan: Plan, x: Operands, isa: str = "") -> Results:
    """Steps one leaf. Without ``isa``, the best instruction set is chosen when the step runs."""
    # Through `update` the output is the main cost, and a sign fits in a byte.
    as_sign = plan.rule == Lion() and not plan.in_place
    types = x.result_types(plan)
    if as_sign:
        types = types._replace(out=types.out.update(dtype=jnp.int8))
    layout = x.layout if x.metas else None
    call = jax.ffi.ffi_call(
        TARGET,
        jax.tree.leaves(types),
        input_output_aliases=x.aliases(plan),
        vmap_method="broadcast_all",
    )
    result, *new = call(
        *jax.tree.leaves(x),
        rule=plan.rule.name,
        isa=isa,
        bits=np.int64(layout.bits if layout else 0),
        segment=np.int64(layout.segment if layout else 0),
        block=np.int64(layout.block if layout else 0),
        in_place=plan.in_place,
        stochastic=plan.stochastic,
    )
    if as_sign:
        result = jnp.where(result == _NAN_SIGN, np.float32("nan"), result.astype(jnp.float32))
    return x.results([result, *new])
