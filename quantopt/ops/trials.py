"""Tries what JAX does not promise before we rely on it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax


def trial(lost: str, fix: str) -> Callable[[Callable[[], None]], Any]:
    """Makes a function that raises into one that says whether it ran. It runs and warns once."""

    def decorate(attempt: Callable[[], None]) -> Any:
        @functools.cache
        def works() -> bool:
            try:
                with ThreadPoolExecutor(1) as thread:  # It has none of the caller's mesh or trace.
                    thread.submit(attempt).result()
            except Exception as error:  # Whatever has changed in JAX, training must go on.
                message = f"quantopt cannot {lost} on JAX {jax.__version__} ({error!r}). {fix}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                return False
            return True

        return works

    return decorate
