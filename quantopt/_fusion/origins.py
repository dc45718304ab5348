"""Tells which transformation an equation comes from, so that an explanation can name it."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax

from quantopt._fusion.jaxprs import Equation

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_SUMS = tuple(f"_fusion{os.sep}{name}.py" for name in ("handover", "at_sum"))  # They act as "+".
_OPTAX, _JAX = (f"{Path(module.__file__ or '').parent}{os.sep}" for module in (optax, jax))


def scope(name: str) -> Any:
    """Returns a context that labels the work of our transformation ``name``, in profiles too."""
    return jax.named_scope(f"quantopt.{name}")


def transformation_of(eqn: Equation) -> str:
    """Returns a name such as ``"optax.scale"``, from the innermost update function on the stack."""
    for frame in getattr(eqn.source_info.traceback, "frames", ()):
        if frame.file_name.endswith(_SUMS):
            continue
        if frame.file_name.startswith(_OURS):
            return _scopes(eqn)[-1] if _scopes(eqn) else "a transformation"
        if name := _optax_name(frame.file_name, frame.function_name):
            return name
        if "update" in frame.function_name and not frame.file_name.startswith((_OPTAX, _JAX)):
            return frame.function_name.partition(".")[0]
    return "a transformation"


def optax_callers() -> Iterator[tuple[str, Any]]:
    """Yields the name and the frame of each Optax transformation whose update is running."""
    for frame, _ in traceback.walk_stack(None):
        if name := _optax_name(frame.f_code.co_filename, frame.f_code.co_qualname):
            yield name, frame


def _optax_name(file: str, function: str) -> str | None:
    owner, _, inner = function.partition(".")
    is_update = file.startswith(_OPTAX) and "update" in inner
    return f"optax.{owner}" if is_update and not owner.startswith(("_", "tree")) else None


def _scopes(eqn: Equation) -> list[str]:
    return re.findall(r"quantopt\.\w+", str(eqn.source_info.name_stack))
