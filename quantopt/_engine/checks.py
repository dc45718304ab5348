"""Checks of hyperparameters. A traced one has no value yet, so only its type is checked."""

from __future__ import annotations

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def known(name: str, value: Any) -> float | None:
    """Returns a scalar's value, or ``None`` if it is traced."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
        if real and value.ndim == 0:
            return None if isinstance(value, jax.core.Tracer) else float(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    raise TypeError(f"{name} must be a real number, got {value!r}.")


def is_zero(value: Any) -> bool:
    """Whether a checked scalar or schedule is known to be zero."""
    return not callable(value) and not isinstance(value, jax.core.Tracer) and float(value) == 0


def non_negative(**values: Any) -> None:
    """Raises unless each value is a finite number, 0 or more."""
    for name, value in values.items():
        number = known(name, value)
        if number is not None and not 0 <= number < math.inf:
            raise ValueError(f"{name} must be finite and 0 or more, got {number}.")


def whole(**values: Any) -> None:
    """Raises unless each value is a whole number."""
    for name, value in values.items():
        number = known(name, value)
        if number is not None and not number.is_integer():
            raise ValueError(f"{name} must be a whole number, got {value!r}.")


def finite(**values: Any) -> None:
    """Raises unless each value is a finite number."""
    for name, value in values.items():
        number = known(name, value)
        if number is not None and not math.isfinite(number):
            raise ValueError(f"{name} must be finite, got {number}.")


def rates(**values: Any) -> None:
    """Raises unless each value is a schedule or a finite number."""
    finite(**{name: value for name, value in values.items() if not callable(value)})


def decays(**values: Any) -> None:
    """Raises unless each value is finite, and has the precision that one near 1 needs."""
    finite(**values)
    for name, value in values.items():
        if getattr(value, "dtype", None) in (jnp.bfloat16, jnp.float16):
            raise TypeError(
                f"{name} has type {value.dtype}, too coarse for a value near 1 (bfloat16 rounds "
                "0.999 to 1). Pass it as float32; with optax.inject_hyperparams, which takes the "
                "parameters' type, set hyperparam_dtype=jnp.float32."
            )


def shares(**values: Any) -> None:
    """Raises unless each value passes :func:`decays` and lies in [0, 1]."""
    decays(**values)
    for name, value in values.items():
        if not 0 <= (known(name, value) or 0) <= 1:
            raise ValueError(f"{name} must be from 0 to 1, got {value}.")


def fractions(**values: Any) -> None:
    """Raises unless each value passes :func:`decays` and lies in [0, 1)."""
    decays(**values)
    for name, value in values.items():
        if not 0 <= (known(name, value) or 0) < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, got {value}.")


def share_of_training(**values: Any) -> None:
    """Raises unless each value lies in [0, 1], and so cannot be a number of steps."""
    for name, value in values.items():
        if not 0 <= (known(name, value) or 0) <= 1:
            raise ValueError(
                f"{name} must be a share of the training steps, from 0 to 1, got {value}. Divide a "
                "number of steps by their total."
            )


def steps(**values: Any) -> None:
    """Raises unless each value is 0, or 1 or more, and so cannot be a share of training."""
    non_negative(**values)
    for name, value in values.items():
        if 0 < (known(name, value) or 0) < 1:
            raise ValueError(
                f"{name} must be a number of steps, got {value}. Multiply a share by their total."
            )


def flags(**values: Any) -> None:
    """Raises unless each value is a Python or NumPy boolean."""
    for name, value in values.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {value!r}.")


def positive(**values: Any) -> None:
    """Raises unless each value is a finite number above 0."""
    for name, value in values.items():
        number = known(name, value)
        if number is not None and not 0 < number < math.inf:
            raise ValueError(f"{name} must be finite and above 0, got {number}.")


def loss_scale(value: Any) -> Any:
    """Returns what the gradients were multiplied by. ``None`` means 1, and so does CPUAdam's -1."""
    if value is None or known("loss_scale", value) == -1:
        return 1.0
    positive(loss_scale=value)
    scale = jnp.asarray(value, jnp.float32)
    return jnp.where(scale < 0, 1.0, scale)


def transformation(name: str, value: Any) -> None:
    """Raises unless ``value`` has ``init`` and ``update``, as ``optax.MultiSteps`` does too."""
    if not all(callable(getattr(value, method, None)) for method in ("init", "update")):
        raise TypeError(
            f"{name} must be an optax.GradientTransformation, got {value!r}. Call each optimizer, "
            "as in quantopt.adamw8bit(1e-3), and pass them one by one."
        )
