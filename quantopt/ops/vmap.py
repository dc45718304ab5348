"""Gives our primitives their rules for ``vmap``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching


def register(primitive: Primitive, rule: Callable[..., Sequence[jax.Array]]) -> None:
    """Registers ``rule(arrays, axes, **params)``, whose results must be mapped along axis 0.

    If JAX drops its table of rules, only ``vmap`` fails, and says that the rule is missing.
    """

    def mapped(_: Any, arrays: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if all(axis is None for axis in axes):
            results = primitive.bind(*arrays, **params)
            return results, [None] * len(results)
        results = rule(arrays, axes, **params)
        return results, [0] * len(results)

    getattr(batching, "fancy_primitive_batchers", {})[primitive] = mapped
