"""Builds an optimizer from a name and options as a file or a command line gives them."""

from __future__ import annotations

import difflib
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from quantopt import optimizers, schedules
from quantopt.migrate import bitsandbytes, colossalai, labml, openai
from quantopt.ops.quantized import Blockwise

_LIBRARIES = {
    "bitsandbytes": bitsandbytes,
    "labml": labml,
    "openai": openai,
    "colossalai": colossalai,
}
UPSTREAM = {
    f"{prefix}.{name}": build
    for prefix, library in _LIBRARIES.items()
    for name, build in library.BUILDERS.items()
}
_BUILDERS = optimizers.BY_NAME | UPSTREAM
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_NOTHING = ("none", "null", "~", "")
# The same option in another library. Spelling alone would not find these.
_SYNONYMS = [
    {"lr", "learning_rate"},
    {"betas", "b1", "beta1"},
    {"betas", "b2", "beta2"},
    {"e", "eps", "epsilon", "adam_eps", "adam_epsilon"},
    {"is_paged", "paged"},
    {"l2", "wd", "weight_decay"},
    {"t_total", "total_steps"},
    {"loss_scale", "div_scale"},
    {"optimized_update", "optimized_adam_update", "fold_eps"},
]


def from_config(optimizer: str, **options: Any) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer by name.

    Names may be in any letter case. Values may be as YAML, JSON or a command line gives them:
    ``"1e-4"``, ``"true"``, ``"none"``, ``[0.9, 0.99]`` or ``"0.9,0.99"``. A mapping is a
    :class:`Blockwise` for ``codec``, and for a rate it is the arguments of the function in
    :mod:`quantopt.schedules` that its key ``schedule`` names.

    Args:
        optimizer: One of quantopt's, such as ``"lion8bit"``, or another library's with its prefix:
            ``"bitsandbytes.PagedLion8bit"``, ``"labml.RAdam"``, ``"openai.OpenAIAdam"``,
            ``"colossalai.CPUAdam"``. Those take that library's options and defaults, and
            ``codec``, ``rounding``, ``backend`` and ``paged``.
        **options: The optimizer's options. One that it cannot use raises.

    Examples:
        >>> tx = quantopt.from_config("bitsandbytes.Lion8bit", lr="1e-4", betas=[0.9, 0.99])
        >>> tx.init(jnp.ones(4096))[0].mu.dtype.name
        'int8'
    """
    name = _find(optimizer)
    return _call(name, _BUILDERS[name], options)


def _misspelt(word: str, names: Iterable[str]) -> list[str]:
    """Returns the one name that is a slip of one letter away, if there is such a name.

    Any further off, or with another digit, a name means something else, as ``adam_eps_root`` does
    beside ``adam_eps``, and ``adam8bit`` beside ``adam4bit``.
    """

    def is_slip(name: str) -> bool:
        same = sum(
            run.size for run in difflib.SequenceMatcher(a=word, b=name).get_matching_blocks()
        )
        digits = [list(filter(str.isdigit, each)) for each in (word, name)]
        return same >= max(len(word), len(name), 4) - 1 and digits[0] == digits[1]

    close = list(filter(is_slip, names))
    return close if len(close) == 1 else []


def _hint_for_optimizer(key: str) -> str:
    family = key.rpartition(".")[2].removesuffix("8bit")
    for module in optax, optax.contrib:
        if family not in _BUILDERS and callable(getattr(module, family, None)):
            return f" For 8-bit state, pass {module.__name__}.{family} to quantopt.quantize_state."
    # A misspelt name with no prefix may be an upstream's own.
    bare = {name.rpartition(".")[2].lower(): name for name in reversed(_BUILDERS)}
    close = _misspelt(key, bare)
    return f" Did you mean {bare[close[0]]!r}?" if close else _suggest(key, _BUILDERS)


def _suggest(word: str, valid: Iterable[str]) -> str:
    lowered = {name.lower(): name for name in valid}
    same = [name for group in _SYNONYMS if word in group for name in sorted(group & set(lowered))]
    close = same or _misspelt(word, lowered)
    return f" Did you mean {' and '.join(repr(lowered[name]) for name in close)}?" if close else ""


def _find(optimizer: object) -> str:
    if not isinstance(optimizer, str):
        raise TypeError(f"optimizer must be a name such as 'lion8bit', got {optimizer!r}.")
    given = optimizer.strip()
    key = given.lower().replace("-", "_")
    exact = [name for name in _BUILDERS if name.lower() == key]
    namesakes = [name for name in UPSTREAM if name.lower().endswith(f".{key}")]
    if namesakes and (not exact or any(name.endswith(f".{given}") for name in namesakes)):
        raise ValueError(
            f"optimizer={optimizer!r} does not say whose defaults to take, and libraries differ. "
            f"Choose one of {exact + namesakes}."
        )
    if exact:
        return exact[0]
    hint = _hint_for_optimizer(key)
    raise ValueError(f"Unknown optimizer {optimizer!r}.{hint} The names are {list(_BUILDERS)}.")


def _call(name: str, build: Callable[..., Any], options: Mapping[Any, Any]) -> Any:
    accepted = inspect.signature(build).parameters
    values: dict[str, Any] = {}
    for given, value in options.items():
        key = str(given).strip().lower().replace("-", "_")
        if key not in accepted:
            raise ValueError(
                f"{name} cannot use the option {given}={value!r}.{_suggest(key, accepted)} "
                f"Its options are {list(accepted)}."
            )
        if key in values:
            raise ValueError(f"The option {key!r} is given twice, once as {given!r}. Keep one.")
        values[key] = _parse(key, value, accepted[key].default)
    missing = [
        k for k, option in accepted.items() if option.default is option.empty and k not in values
    ]
    if missing:
        raise ValueError(f"{name} needs the options {missing}, which have no default.")
    return build(**values)


def _parse(key: str, value: Any, default: Any) -> Any:
    """An option that ``_PARSERS`` does not list is a flag if its default is, or else a number."""
    is_nothing = value is None or (isinstance(value, str) and _word(key, value) in _NOTHING)
    if is_nothing and (default is None or key == "block_size"):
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
    return _call("Blockwise", Blockwise, value) if isinstance(value, Mapping) else _word(key, value)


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
            f"{name!r}.{_suggest(name, schedules.__all__)}"
        )
    return _call(name, getattr(schedules, name), options)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "ns_coeffs": _coefficients,
    "muon_weight_dimension_numbers": lambda key, value: value,
    "codec": _codec,
    "is_paged": _flag,
    **dict.fromkeys(["learning_rate", "lr", "weight_decay"], _rate),
    **dict.fromkeys(["adam_learning_rate", "adam_weight_decay"], _rate),
    **dict.fromkeys(["ns_steps", "t_alpha", "t_beta3"], _whole_number),
    **dict.fromkeys(["bits", "block_size", "min_size"], _whole_number),
    **dict.fromkeys(["optim_bits", "min_8bit_size", "percentile_clipping"], _whole_number),
    **dict.fromkeys(["backend", "decay_mode", "schedule", "args", "shardings", "rounding"], _word),
    **dict.fromkeys(["mu_dtype", "accumulator_dtype", "preconditioning"], _word),
    **dict.fromkeys(["mask", "weight_decay_mask", "trust_ratio_mask"], _mask),
}
