"""The C++ back end: loads the library, registers its handler and calls it."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops.backends.base import ISA_VARIABLE, Backend, Target
from quantopt.ops.operands import Operands, Results, leaf_names
from quantopt.ops.outputs import Direction, Update
from quantopt.ops.step import StepSpec, gradient, write_output

TARGET = "quantopt_step"
_LIBRARY = "libquantopt_cpu.so"
_NAN_SIGN = -128


class Library(NamedTuple):
    """What the compiled library offers, or the problem that keeps it from loading.

    Attributes:
        isas: The instruction sets that run on this machine, best first.
        rules: The names of the rules that it has.
        problem: A clause to follow the word "because".
    """

    isas: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    problem: str | None = None


def _library_path() -> str:
    path = str(importlib.resources.files("quantopt.ops") / _LIBRARY)
    if not os.path.exists(path):
        # Python started in a checkout imports the source there, whose build is the installed one.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed = importlib.metadata.distribution("quantopt")
            return str(installed.locate_file(f"quantopt/ops/{_LIBRARY}"))
    return path


def _digest_of_sources() -> str | None:
    """Returns what CMakeLists.txt computes, or ``None`` outside a checkout."""
    folder = Path(__file__).parents[1] / "csrc"
    sources = sorted([*folder.glob("*.cc"), *folder.glob("*.h")])
    digests = "".join(hashlib.sha256(source.read_bytes()).hexdigest() for source in sources)
    return hashlib.sha256(digests.encode()).hexdigest() if sources else None


@functools.cache
def load() -> Library:
    """Registers the handler, once."""
    path = _library_path()
    if not os.path.exists(path):
        return Library(
            problem=f"the compiled library {path} is missing. Install a C++17 compiler (GCC or "
            "Clang) and reinstall quantopt; in a source checkout, use `pip install -e .`",
        )
    try:
        library = ctypes.CDLL(path)
        library.QuantoptSources.restype = ctypes.c_char_p
        if _digest_of_sources() not in (None, library.QuantoptSources().decode()):
            raise RuntimeError("it was built from other sources than this checkout's")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.QuantoptStep), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        return Library(
            problem=f"{path} cannot be used here ({error}). Reinstall quantopt from source"
        )
    library.QuantoptIsas.restype = library.QuantoptRules.restype = ctypes.c_char_p
    isas, rules = library.QuantoptIsas().decode(), library.QuantoptRules().decode()
    return Library(tuple(isas.split()), tuple(rules.split()))


def _problem(spec: StepSpec, x: Operands, target: Target) -> str | None:
    library = load()
    if target.isa and not library.problem and target.isa not in library.isas:
        raise ValueError(
            f"{ISA_VARIABLE}={target.isa!r} does not run on this machine. Unset it, or choose one "
            f"of {list(library.isas)}."
        )
    if library.problem or spec.rule.name in library.rules:
        return library.problem
    return f"the C++ kernel does not have the rule {spec.rule.name!r}"


def step(spec: StepSpec, x: Operands, target: Target) -> Results:
    """Steps one leaf. Unless one is forced, the instruction set is chosen when the step runs."""
    output, sign = spec.output, spec.rule.direction_is_sign
    if not isinstance(output, Update) or not (sign or output.dtype == jnp.float32):
        return _call(spec, x, target.isa)
    # XLA reads the parameter anyway to add the update, and applies the rate and decay on the way.
    # So the kernel writes only the direction, and a sign takes one byte.
    direction = Direction(np.dtype(np.int8 if sign else np.float32), output.over_gradient)
    new = _call(dataclasses.replace(spec, output=direction), x, target.isa)
    values = new.update.astype(jnp.float32)
    if sign:
        values = jnp.where(new.update == _NAN_SIGN, np.float32("nan"), values)
    scalars = list(x.scalars)
    return new._replace(**write_output(spec, scalars, values, gradient(spec, scalars, x), x))


def _call(spec: StepSpec, x: Operands, isa: str) -> Results:
    x = x if spec.reads_param else x._replace(param=None)
    types, layout = spec.result_types(x), x.layout if x.metas else None
    call = jax.ffi.ffi_call(
        TARGET,
        jax.tree.leaves(types),
        input_output_aliases=spec.aliases(x),
        vmap_method="broadcast_all",
    )
    results = call(
        *jax.tree.leaves(x),
        operands=" ".join(leaf_names(x)),
        results=" ".join(leaf_names(types)),
        rule=spec.rule.name,
        output=spec.output.name,
        stride=np.int64(spec.output.stride),
        isa=isa,
        bits=np.int64(layout.bits if layout else 0),
        segment=np.int64(layout.segment if layout else 0),
        block=np.int64(layout.block if layout else 0),
        narrow=np.bool_(spec.narrow),
    )
    return spec.results(x, results)


BACKEND = Backend(
    name="cpu",
    kernel="cpp",
    platform="cpu",
    summary="the C++ kernel is loaded",
    step=step,
    problem=_problem,
    trusted=True,
)

load()  # A serialized executable needs the handler, and traces nothing that would register it.
