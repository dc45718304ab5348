"""Builds an optimizer from a name and options as a file or a command line gives them."""

from __future__ import annotations

from typing import Any

import optax

from quantopt import optimizers
from quantopt.migrate import bitsandbytes, colossalai, labml, openai, transformers
from quantopt.migrate.hints import misspelt, spelling, suggest
from quantopt.migrate.options import agree
from quantopt.migrate.parsing import call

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
# Whole recipes, with schedule and clipping. With no prefix, their "sgd" and the like mean ours.
_TRAINER = {f"transformers.{name}": build for name, build in transformers.BUILDERS.items()}
_SAME_RULE = {
    "torch.optim.adamw": "bitsandbytes.AdamW",
    "torch.optim.sgd": "bitsandbytes.SGD",
    "torchao.optim.adamw8bit": "bitsandbytes.AdamW8bit",
}


def from_config(
    optimizer: str | None = None, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer by name.

    Names may be in any letter case. Values may be as YAML, JSON or a command line gives them:
    ``"1e-4"``, ``"true"``, ``"none"``, ``[0.9, 0.99]`` or ``"0.9,0.99"``. A mapping is a
    :class:`Blockwise` for ``codec``, and for a rate it is the arguments of the function in
    :mod:`quantopt.schedules` that its key ``schedule`` names.

    Args:
        optimizer: One of quantopt's, such as ``"lion8bit"``, or another library's with its prefix:
            ``"bitsandbytes.PagedLion8bit"``, ``"labml.RAdam"``, ``"openai.OpenAIAdam"``,
            ``"colossalai.CPUAdam"``, ``"transformers.paged_adamw_8bit"``. Those take that library's
            options and defaults, and ``codec``, ``rounding``, ``backend`` and ``paged``. The name
            may be among the options instead, as the Trainer's ``optim`` or torchtune's
            ``_component_``.
        **options: The optimizer's options. One that it cannot use raises.

    Examples:
        >>> tx = quantopt.from_config("bitsandbytes.Lion8bit", lr="1e-4", betas=[0.9, 0.99])
        >>> tx.init(jnp.ones(4096))[0].mu.dtype.name
        'int8'
    """
    given = {"optimizer": optimizer} | {k: options.pop(k, None) for k in ("optim", "_component_")}
    name = agree({f"{k}={v!r}": _find(k, v) for k, v in given.items() if v is not None})
    if name is None:
        raise TypeError(
            "from_config needs an optimizer's name, such as 'lion8bit'. For TrainingArguments with "
            "no optim, it is 'transformers.adamw_torch'."
        )
    return call(name, (_BUILDERS | _TRAINER)[name], options)


def _in_optax(family: str) -> str:
    for module in optax, optax.contrib:
        if family not in _BUILDERS and callable(getattr(module, family, None)):
            return f" For 8-bit state, pass {module.__name__}.{family} to quantopt.quantize_state."
    return ""


def _hint_for_optimizer(key: str) -> str:
    if key in _SAME_RULE:
        return f" {_SAME_RULE[key]!r} has the same rule and defaults."
    if hint := _in_optax(key.rpartition(".")[2].removesuffix("8bit")):
        return hint
    # A misspelt name with no prefix may be an upstream's own.
    bare = {name.rpartition(".")[2].lower(): name for name in reversed(_BUILDERS)}
    close = misspelt(key, bare)
    return f" Did you mean {bare[close[0]]!r}?" if close else suggest(key, _BUILDERS)


def _find_in_trainer(given: str, optim: str) -> str:
    if optim in transformers.BUILDERS:
        return f"transformers.{optim}"
    if optim in transformers.PLAIN_ADAMW:
        hint = " It is a build of AdamW, so use 'transformers.adamw_torch'."
    else:
        hint = suggest(optim, transformers.BUILDERS) or _in_optax(optim)
    hint = hint or " For 8-bit state, pass an Optax version of it to quantopt.quantize_state."
    raise ValueError(
        f"{given} is not among the Trainer's optimizers that quantopt has.{hint} After "
        f"'transformers.', the names are {list(transformers.BUILDERS)}."
    )


def _find(argument: str, optimizer: object) -> str:
    if not isinstance(optimizer, str):
        raise TypeError(f"{argument} must be a name such as 'lion8bit', got {optimizer!r}.")
    given = optimizer.strip()
    key = spelling(given).replace("bitsandbytes.optim.", "bitsandbytes.")
    if argument == "optim" or key.startswith("transformers."):
        return _find_in_trainer(f"{argument}={optimizer!r}", key.removeprefix("transformers."))
    exact = [name for name in _BUILDERS if name.lower() == key]
    namesakes = [name for name in UPSTREAM if name.lower().endswith(f".{key}")]
    if not exact and key in transformers.BUILDERS:
        namesakes += [f"transformers.{key}", *misspelt(key, optimizers.BY_NAME)]
    if namesakes and (not exact or any(name.endswith(f".{given}") for name in namesakes)):
        raise ValueError(
            f"{argument}={optimizer!r} does not say whose defaults to take, and libraries differ. "
            f"Choose one of {exact + namesakes}."
        )
    if exact:
        return exact[0]
    hint = _hint_for_optimizer(key)
    raise ValueError(
        f"Unknown optimizer {optimizer!r}.{hint} The names are {[*_BUILDERS, *_TRAINER]}."
    )
