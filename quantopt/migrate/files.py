"""Sorts the keys of a trainer's file into those to follow, to refuse and to pass over."""

from __future__ import annotations

import re
from typing import Any

from quantopt.migrate.families import Family, Options
from quantopt.migrate.hints import advice, misspelt
from quantopt.migrate.parsing import is_unset

_SUSPECT = re.compile(
    r"(^|[_.])(lrs?|optim|optimi[sz]ers?|adamw?|betas|momentum)($|[_.\d])"
    r"|learning_?rate|warm_?up|decay|scheduler|grad(ient)?_?(clip|norm|acc)|clip_?grad"
    r"|^(wd|max_norm|accum\w*_steps)$"
)
_WARMUPS = {"warmup_steps", "warmup_ratio"}


def read(family: Family, saved: Options, keywords: Options) -> Options:
    """Returns the options, with the optimizer's name, of a file with ``keywords`` over it."""
    lifted = {key for key in keywords if _would_raise(family, key, saved.get(key))}
    saved = {key: value for key, value in saved.items() if key not in lifted}
    keywords = {k: v for k, v in keywords.items() if not (k in lifted and is_unset(v))}
    if refused := [key for key, value in saved.items() if _would_raise(family, key, value)]:
        raise ValueError(_refusal(family, refused))
    if _WARMUPS & keywords.keys():
        saved = {key: value for key, value in saved.items() if key not in _WARMUPS}
    options = {family.keys[key]: value for key, value in saved.items() if key in family.keys}
    given = {family.keys.get(key, key): value for key, value in keywords.items()}
    # A loop may pass the run's length with any file, whether or not its schedule ends.
    return family.finish(options | given, given.keys() - {"max_steps"}, saved)


def _would_raise(family: Family, key: str, value: Any) -> bool:
    """Whether a key changes the optimization, or looks as if it might, and is not followed."""
    if key in family.keys or key in family.harmless or is_unset(value):
        return False
    if key == "accelerator_config":
        return bool(re.search(r"num_steps\W+\d|\.json$", str(value)))
    return key in family.refused or bool(_SUSPECT.search(key) or misspelt(key, family.keys))


def _refusal(family: Family, keys: list[str]) -> str:
    """Names keys alone, since a file may hold secrets."""
    unknown = " It may change the optimization, and quantopt does not know it."
    lines = [f"{key}:{advice(key, family.keys) or unknown}" for key in keys]
    return "\n  ".join(
        [
            f"from_config cannot follow these keys of the {family.name} file.",
            *lines,
            f"Once you have seen to a key, set it aside by passing it as None: {keys[0]}=None.",
        ]
    )
