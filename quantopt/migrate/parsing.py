"""Calls a function with options as a file or a command line gives them."""

from __future__ import annotations

import contextlib
import inspect
import json
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from quantopt import schedules
from quantopt.migrate.hints import refusal, spelling, suggest
from quantopt.ops.quantized import Blockwise

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_NOTHING = ("none", "null", "~", "")


def call(name: str, build: Callable[..., Any], options: Mapping[Any, Any]) -> Any:
    """Calls ``build`` with ``options`` parsed, and raises unless they fit its signature."""
    accepted = inspect.signature(build).parameters
    if unknown := [str(key) for key in options if spelling(key) not in accepted]:
        raise ValueError(refusal(name, unknown, accepted))
    values = {
        key: parse(key, value, accepted[key].default)
        for key, value in with_our_spelling(options).items()
    }
    missing = [
        k for k, option in accepted.items() if option.default is option.empty and k not in values
    ]
    if missing:
        raise ValueError(f"{name} needs the options {missing}, which have no default.")
    return build(**values)


def with_our_spelling(options: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the options under the keys that our tables have."""
    values: dict[str, Any] = {}
    for given, value in options.items():
        if (key := spelling(given)) in values:
            raise ValueError(f"The option {key!r} is given twice, once as {given!r}. Keep one.")
        values[key] = value
    return values


def is_nothing(value: Any) -> bool:
    """Whether a value is ``None``, or a file's word for it."""
    return value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def is_unset(value: Any) -> bool:
    """Whether a value is nothing, false or empty. The number zero is none of these."""
    return is_nothing(value) or str(value).strip().lower() in (
        "false",
        "no",
        "off",
        "[]",
        "{}",
        "()",
    )


def parse(key: str, value: Any, default: Any) -> Any:
    """An option that ``_PARSERS`` does not list is a flag if its default is, or else a number."""
    if is_nothing(value) and (default is None or key == "block_size"):
        return None
    if key == "betas":
        return _numbers(key, value, default)
    return _PARSERS.get(key, _flag if isinstance(default, bool) else _number)(key, value)


def _word(key: str, value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _flag(key: str, value: Any) -> bool:
    word = _word(key, str(value))
    if word not in _BOOLEANS:
        raise ValueError(f"{key} must be true or false, got {value!r}.")
    return _BOOLEANS[word]


def _numbers(key: str, value: Any, example: Sequence[float]) -> tuple[Any, ...]:
    parts = value.strip(" ()[]").replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(parts, Sequence | np.ndarray) or len(parts) != len(example):
        count = {2: "two", 3: "three"}[len(example)]
        raise ValueError(f"{key} must be {count} numbers, such as {list(example)}, got {value!r}.")
    return tuple(_number(key, part) for part in parts)


def _coefficients(key: str, value: Any) -> Any:
    """Muon's: a preset's name, three numbers, or three for each step."""
    if isinstance(value, str) and value.strip().isalpha():
        return _word(key, value)
    if np.ndim(value) == 2:
        return tuple(_coefficients(key, row) for row in value)
    return _numbers(key, value, (3.4445, -4.775, 2.0315))


def _whole_number(key: str, value: Any) -> int:
    number = _number(key, value)
    if not isinstance(number, numbers.Real) or not float(number).is_integer():
        raise ValueError(f"{key} must be a whole number, got {value!r}.")
    return int(float(number))


def _mask(key: str, value: Any) -> Any:
    return jax.tree.map(lambda leaf: _flag(key, leaf) if isinstance(leaf, str) else leaf, value)


def _rate(key: str, value: Any) -> Any:
    return _schedule(key, value) if isinstance(value, Mapping) else _number(key, value)


def _codec(key: str, value: Any) -> Any:
    return call("Blockwise", Blockwise, value) if isinstance(value, Mapping) else _word(key, value)


def _pairs(key: str, value: Any) -> Mapping[Any, Any]:
    """A mapping, its JSON, or text such as ``"alpha=5, beta3=0.999"``."""
    pairs = value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            items = (item.split("=") for item in value.split(","))
            pairs = json.loads(value) if value.lstrip().startswith("{") else dict(items)
    if not isinstance(pairs, Mapping):
        raise ValueError(f"{key} must be a mapping, or text such as 'a=1, b=2'.")
    return pairs


def _number(key: str, value: Any) -> Any:
    """Parses text. Anything else but nothing or a boolean is the optimizer's to check."""
    if not isinstance(value, str | bool | None):
        return value
    try:
        return float(str(value))
    except ValueError:
        raise ValueError(
            f"{key} must be a number, such as 0.001 or '1e-3', got {value!r}."
        ) from None


def _schedule(key: str, config: Mapping[Any, Any]) -> optax.Schedule:
    options = {str(k).lower(): v for k, v in config.items()}
    name = str(options.pop("schedule", None)).strip().lower()
    if name not in schedules.__all__:
        raise ValueError(
            f"{key} is a mapping, so its key 'schedule' must be one of {schedules.__all__}, got "
            f"{name!r}.{suggest(name, schedules.__all__)}"
        )
    return call(name, getattr(schedules, name), options)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "ns_coeffs": _coefficients,
    "muon_weight_dimension_numbers": lambda key, value: value,
    "codec": _codec,
    **dict.fromkeys(["is_paged", "fused", "foreach"], _flag),
    **dict.fromkeys(["warmup_type", "decay_type"], _word),
    **dict.fromkeys(["num_warmup_steps", "num_stable_steps", "num_decay_steps"], _whole_number),
    **dict.fromkeys(["learning_rate", "lr", "weight_decay"], _rate),
    **dict.fromkeys(["adam_learning_rate", "adam_weight_decay"], _rate),
    **dict.fromkeys(["ns_steps", "t_alpha", "t_beta3"], _whole_number),
    **dict.fromkeys(["bits", "block_size", "min_size"], _whole_number),
    **dict.fromkeys(["optim_bits", "min_8bit_size", "percentile_clipping"], _whole_number),
    **dict.fromkeys(["backend", "decay_mode", "schedule", "args", "shardings", "rounding"], _word),
    **dict.fromkeys(
        ["mu_dtype", "accumulator_dtype", "preconditioning", "lr_scheduler_type"], _word
    ),
    **dict.fromkeys(["max_steps", "gradient_accumulation_steps"], _whole_number),
    **dict.fromkeys(["optim_args", "lr_scheduler_kwargs", "lr_scheduler"], _pairs),
    **dict.fromkeys(["mask", "weight_decay_mask", "trust_ratio_mask"], _mask),
}
