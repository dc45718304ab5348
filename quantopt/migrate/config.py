"""Builds an optimizer from a name and options as a file or a command line gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import optax

from quantopt import optimizers
from quantopt.migrate import (
    bitsandbytes,
    colossalai,
    families,
    files,
    labml,
    openai,
    pytorch,
    transformers,
)
from quantopt.migrate.hints import misspelt, spelling, suggest
from quantopt.migrate.options import agree
from quantopt.migrate.parsing import call, with_our_spelling

_LIBRARIES = {
    "bitsandbytes": bitsandbytes,
    "labml": labml,
    "openai": openai,
    "colossalai": colossalai,
    "torch.optim": pytorch,
}
UPSTREAM = {
    f"{prefix}.{name}": build
    for prefix, library in _LIBRARIES.items()
    for name, build in library.BUILDERS.items()
}
_BUILDERS = optimizers.BY_NAME | UPSTREAM
# Whole recipes, with schedule and clipping. With no prefix, their "sgd" and the like mean ours.
_TRAINER = {f"transformers.{name}": build for name, build in transformers.BUILDERS.items()}
_SAME_RULE = {"torchao.optim.adamw8bit": "bitsandbytes.AdamW8bit"}


def from_config(
    optimizer: str | Mapping[str, Any] | None = None, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer by name, or from a trainer's config file.

    Names may be in any letter case. Values may be as YAML, JSON or a command line gives them:
    ``"1e-4"``, ``"true"``, ``"none"``, ``[0.9, 0.99]`` or ``"0.9,0.99"``. A mapping is a
    :class:`Blockwise` for ``codec``, and for a rate it is the arguments of the function in
    :mod:`quantopt.schedules` that its key ``schedule`` names.

    Args:
        optimizer: One of quantopt's, such as ``"lion8bit"``, or another library's with its prefix:
            ``"torch.optim.AdamW"``, ``"bitsandbytes.PagedLion8bit"``, ``"labml.RAdam"``,
            ``"openai.OpenAIAdam"``, ``"colossalai.CPUAdam"``, ``"transformers.paged_adamw_8bit"``.
            Those take that library's options and defaults, and ``codec``, ``rounding``, ``backend``
            and ``paged``. The name may be among the options instead, as the Trainer's ``optim`` or
            torchtune's ``_component_``. Or a whole parsed file of Hugging Face's Trainer, Axolotl,
            LLaMA-Factory or torchtune. Its keys that bear on the optimizer are followed or raise,
            and the others are passed over.
        **options: The optimizer's options, which override a file's. One that it cannot use raises.

    Examples:
        >>> tx = quantopt.from_config("bitsandbytes.Lion8bit", lr="1e-4", betas=[0.9, 0.99])
        >>> tx.init(jnp.ones(4096))[0].mu.dtype.name
        'int8'
    """
    family = None
    if isinstance(optimizer, Mapping):
        saved, options = with_our_spelling(optimizer), with_our_spelling(options)
        family = families.of(options | saved)
        options = files.read(family, saved, options) if family else saved | options
        optimizer = options.pop("optimizer", None)
    given = {"optimizer": optimizer} | {k: options.pop(k, None) for k in ("optim", "_component_")}
    name = agree({f"{k}={v!r}": _find(k, v) for k, v in given.items() if v is not None})
    if name is None:
        raise TypeError(
            "from_config needs an optimizer's name, such as 'lion8bit'. For TrainingArguments with "
            "no optim, pass optim='adamw_torch'."
        )
    build = (_BUILDERS | _TRAINER)[name]
    return call(name, family.around(build) if family else build, options)


def _in_optax(family: str) -> str:
    for module in optax, optax.contrib:
        if family not in _BUILDERS and callable(getattr(module, family, None)):
            return f" For 8-bit state, pass {module.__name__}.{family} to quantopt.quantize_state."
    return ""


def _hint_for_optimizer(key: str) -> str:
    if key in _SAME_RULE:
        return f" {_SAME_RULE[key]!r} has the same rule and defaults."
    if key.endswith((".json", ".yaml", ".yml")):
        return " For a file, pass what json.load or yaml.safe_load returns."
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
    elif optim in optimizers.BY_NAME:
        hint = f" Build quantopt.{optim} yourself, since its options are Optax's."
    else:
        hint = suggest(optim, transformers.BUILDERS) or _in_optax(optim)
    hint = hint or " For 8-bit state, pass an Optax version of it to quantopt.quantize_state."
    raise ValueError(
        f"{given} is not among the Trainer's optimizers that quantopt has.{hint} After "
        f"'transformers.', the names are {list(transformers.BUILDERS)}."
    )


def _find(argument: str, optimizer: object) -> str:
    if not isinstance(optimizer, str):
        raise TypeError(
            f"{argument} must be a name such as 'lion8bit', got a {type(optimizer).__name__}. "
            "TrainingArguments go in as from_config(arguments.to_dict())."
        )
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
