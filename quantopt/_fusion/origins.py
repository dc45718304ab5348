"""Tells which transformation an equation comes from, so that an explanation can name it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import jax
import optax

from quantopt._fusion import handover
from quantopt._fusion.jaxprs import Equation

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_OPTAX, _JAX = (f"{Path(module.__file__ or '').parent}{os.sep}" for module in (optax, jax))


def scope(name: str) -> Any:
    """Returns a context that labels the work of our transformation ``name``, in profiles too."""
    return jax.named_scope(f"quantopt.{name}")


def is_inside_ours(eqn: Equation) -> bool:
    """Whether one of our transformations emitted this, or something that it wraps."""
    return bool(_scopes(eqn))


def transformation_of(eqn: Equation) -> str:
    """Returns a name such as ``"optax.scale"``, from the innermost update function on the stack."""
    for frame in getattr(eqn.source_info.traceback, "frames", ()):
        if frame.file_name == handover.__file__:  # It stands in for a plain sum.
            continue
        if frame.file_name.startswith(_OURS):
            return _scopes(eqn)[-1] if _scopes(eqn) else "a transformation"
        owner, _, inner = frame.function_name.partition(".")
        if frame.file_name.startswith(_OPTAX):
            if "update" in inner and not owner.startswith(("_", "tree")):
                return f"optax.{owner}"
        elif "update" in frame.function_name and not frame.file_name.startswith(_JAX):
            return owner
    return "a transformation"


def _scopes(eqn: Equation) -> list[str]:
    return re.findall(r"quantopt\.\w+", str(eqn.source_info.name_stack))
