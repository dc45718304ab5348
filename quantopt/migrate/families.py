"""The keys of each trainer's config files, and how they become the options of a recipe."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from quantopt.migrate import torchtune, transformers
from quantopt.migrate.hints import spelling
from quantopt.migrate.parsing import is_nothing, is_unset, parse
from quantopt.migrate.transformers_schedules import ENDLESS, check_length, warmup_of
from quantopt.optimizers.naming import Builder

Options = dict[str, Any]


class Family(NamedTuple):
    """One trainer's files.

    Attributes:
        name: For messages.
        keys: The option that each key sets.
        finish: Takes those options, the names of the ones that came as keywords and so must not be
            dropped, and the whole file. Returns the options for ``from_config``.
        refused: Keys that change the optimization in a way that no recipe here follows.
        harmless: Keys that look as if they might, but by themselves do not.
        around: Puts the rest of the recipe around the builder that the options name.
    """

    name: str
    keys: dict[str, str]
    finish: Callable[[Options, Collection[str], Options], Options]
    refused: Collection[str] = ()
    harmless: Collection[str] = ()
    around: Callable[[Builder], Builder] = lambda build: build


def of(file: Options) -> Family | None:
    """Returns the family of a file, or ``None`` if it has the signs of none."""

    def has(section: str, key: str) -> bool:
        return isinstance(file.get(section), Mapping) and key in file[section]

    if has("optimizer", "_component_"):
        return _TORCHTUNE
    if has("optimizer", "type") or has("scheduler", "type") or _DEEPSPEED_SIGNS & file.keys():
        raise ValueError(
            "This is a DeepSpeed file, which from_config does not read: most leave their values to "
            "the Trainer, and its schedules are its own. Pass the Trainer's arguments instead, or "
            "from_config('torch.optim.AdamW', **file['optimizer']['params'])."
        )
    if "base_model" in file:
        return _AXOLOTL
    if "finetuning_type" in file or {"stage", "template"} <= file.keys():
        return _LLAMA_FACTORY
    return _TRAINER if _TRAINER_SIGNS & file.keys() and "optimizer" not in file else None


def _trainer(options: Options, strict: Collection[str], file: Options) -> Options:
    """A saved file has every default, so this drops the keys that the Trainer would not read."""
    if "max_grad_norm" in options and is_nothing(options["max_grad_norm"]):
        options["max_grad_norm"] = 0
    options = {"optim": "adamw_torch_fused"} | _without_empty(options)
    builder = transformers.BUILDERS.get(spelling(options["optim"]))
    unread = set(transformers.ADAM) - set(inspect.signature(builder).parameters if builder else ())
    if _schedule(options) == "constant":
        unread |= {"warmup_steps", "warmup_ratio"}
    elif _number(options, "warmup_steps"):
        unread.add("warmup_ratio")
    if _schedule(options) in ENDLESS:
        kept = options.keys() - (unread - set(strict))
        warmup = (_number(options, k) if k in kept else 0 for k in ("warmup_steps", "warmup_ratio"))
        unread |= set() if warmup_of(*warmup)[1] else {"max_steps"}
    return {key: value for key, value in options.items() if key in strict or key not in unread}


def _axolotl(options: Options, strict: Collection[str], file: Options) -> Options:
    options = {"lr_scheduler_type": "cosine"} | _without_empty(options)
    if "gradient_accumulation_steps" not in options and not is_unset(file.get("batch_size")):
        micro_batch = _number(_without_empty(file), "micro_batch_size") or 1
        options["gradient_accumulation_steps"] = _number(file, "batch_size") // micro_batch
    if (floor := options.pop("cosine_min_lr_ratio", None)) is not None:
        if _schedule(options) != "cosine":
            raise ValueError("cosine_min_lr_ratio needs lr_scheduler: cosine. Remove one of them.")
        kwargs = {**_schedule_kwargs(options), "min_lr_rate": floor}
        options |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": kwargs}
    if _schedule(options) != "constant":
        options["warmup_steps"] = _axolotl_warmup(options)
        options.pop("warmup_ratio", None)
    return _trainer(options, strict, file)


def _axolotl_warmup(options: Options) -> float:
    """It rounds a ratio down, takes 3% of the run by default, and never warms up for one step."""
    steps, ratio = _number(options, "warmup_steps"), _number(options, "warmup_ratio")
    if steps and ratio:
        raise ValueError("Axolotl refuses warmup_steps beside warmup_ratio. Keep one of them.")
    if "warmup_steps" not in options:
        check_length(length := _number(options, "max_steps", -1), "Axolotl's warmup")
        warmup_of(0, ratio)
        steps = int(ratio * length) if "warmup_ratio" in options else min(int(0.03 * length), 100)
    return 2 if steps == 1 else steps


def _llama_factory(options: Options, strict: Collection[str], file: Options) -> Options:
    options = _trainer(options, strict, file)
    if _schedule(options) == "warmup_stable_decay":
        check_length(length := _number(options, "max_steps", -1), "warmup_stable_decay")
        steps, ratio = warmup_of(_number(options, "warmup_steps"), _number(options, "warmup_ratio"))
        rest = length - (steps or math.ceil(ratio * length))
        lengths = {"num_stable_steps": rest // 3, "num_decay_steps": rest - rest // 3}
        options["lr_scheduler_kwargs"] = {**lengths, **_schedule_kwargs(options)}
    return options


def _torchtune(options: Options, strict: Collection[str], file: Options) -> Options:
    block = {spelling(key): value for key, value in options.pop("optimizer").items()}
    options = block | _without_empty(options)
    for key, value in options.items():
        if "${" in str(value):
            raise ValueError(
                f"{key} holds a ${{reference}}. Read the file with OmegaConf.load to resolve it."
            )
    return options


def _without_empty(options: Options) -> Options:
    return {key: value for key, value in options.items() if not is_nothing(value)}


def _number(options: Options, key: str, default: float = 0) -> Any:
    return parse(key, options.get(key, default), default)


def _schedule(options: Options) -> str:
    return spelling(options.get("lr_scheduler_type", "linear"))


def _schedule_kwargs(options: Options) -> Mapping[str, Any]:
    return parse("lr_scheduler_kwargs", options.get("lr_scheduler_kwargs"), None) or {}


def _as_they_are(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


_DEEPSPEED_SIGNS = {"zero_optimization", "train_micro_batch_size_per_gpu"}
_TRAINER_SIGNS = {"optim", "lr_scheduler_type", "num_train_epochs", "per_device_train_batch_size"}
_SHARED = _as_they_are(
    *("optim_args", "learning_rate", "weight_decay", "max_grad_norm", *transformers.ADAM),
    *("lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "max_steps"),
    "gradient_accumulation_steps",
)
_TRAINER = Family(
    "Trainer",
    _SHARED | _as_they_are("optim", "lr_scheduler_type"),
    _trainer,
    # A file of LLaMA-Factory's need not have that family's signs.
    refused=["deepspeed", "adafactor", "use_galore", "use_apollo", "use_badam", "use_muon"],
    harmless=["loraplus_lr_embedding"],  # It acts only with loraplus_lr_ratio.
)
_LLAMA_FACTORY = _TRAINER._replace(
    name="LLaMA-Factory",
    finish=_llama_factory,
)
_AXOLOTL = Family(
    "Axolotl",
    _SHARED
    | {"optimizer": "optim", "lr_scheduler": "lr_scheduler_type"}
    | _as_they_are("cosine_min_lr_ratio"),
    _axolotl,
    refused=[
        *_TRAINER.refused,
        *("jagged_restart_steps", "relora", "relora_steps", "lisa_n_layers", "unfrozen_parameters"),
        *("grokfast_alpha", "grokfast_lamb", "spectrum_top_fraction"),
    ],
    harmless=_TRAINER.harmless,
)
_TORCHTUNE = Family(
    "torchtune",
    _as_they_are("optimizer", "lr_scheduler", "clip_grad_norm", "gradient_accumulation_steps"),
    _torchtune,
    harmless=["optimizer_in_bwd"],  # It changes only memory.
    around=torchtune.recipe,
)
