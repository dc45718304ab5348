"""What to tell someone whose name or option is not one of ours."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable

# The same option in another library. Spelling alone would not find these.
_SYNONYMS = [
    {"lr", "learning_rate"},
    {"betas", "b1", "beta1", "adam_beta1"},
    {"betas", "b2", "beta2", "adam_beta2"},
    {"e", "eps", "epsilon", "adam_eps"},
    {"e", "eps", "adam_eps", "adam_epsilon"},  # Beside the last, epsilon is GRPO's clipping.
    {"is_paged", "paged"},
    {"l2", "wd", "weight_decay"},
    {"t_total", "total_steps", "max_steps", "num_training_steps"},
    {"warmup_steps", "num_warmup_steps"},
    {"lr_scheduler", "lr_scheduler_type"},
    {"clip_grad_norm", "max_grad_norm"},
    {"loss_scale", "div_scale"},
    {"optimized_update", "optimized_adam_update", "fold_eps"},
]
# Keys that recipes keep beside the optimizer's own, and what takes their place.
_ADVICE = {
    key: advice
    for keys, advice in {
        ("num_train_epochs", "num_epochs", "epochs"): (
            "An optimizer cannot see the data, so remove it. A schedule's length, the Trainer's "
            "max_steps, is ceil(epochs * ceil(batches in an epoch / gradient_accumulation_steps))."
        ),
        ("fused", "foreach"): "Remove it: quantopt chooses its own kernel, or takes backend=.",
        ("gradient_accumulation_steps",): "Wrap the optimizer in quantopt.accumulate(tx, steps).",
        ("max_grad_norm", "clip_grad_norm"): "Chain quantopt.clip_by_global_norm in front.",
        ("lr_scheduler", "lr_scheduler_type", "warmup_steps", "warmup_ratio"): (
            "Give the rate as a schedule, or choose a 'transformers.' optimizer."
        ),
        ("adam_beta1", "adam_beta2", "adam_epsilon"): (
            "The Trainer ignores it with such an optimizer, so remove it."
        ),
        ("optimizer_in_bwd",): "Take your steps with quantopt.step_in_backward.",
        ("bf16_stochastic_round",): "Pass rounding='stochastic' or 'nearest' to from_config.",
        ("block_size",): "Pass codec={'bits': ..., 'block_size': ...} to from_config.",
        ("deepspeed",): "Its file may replace the optimizer, the schedule and the clipping.",
        ("accelerator_config",): "It may replace gradient_accumulation_steps. Pass that itself.",
        ("adafactor",): "Pass optax.adafactor to quantopt.quantize_state.",
        ("use_muon",): "Build quantopt.muon8bit yourself.",
        ("use_galore", "use_apollo", "use_badam", "use_adam_mini", "optim_target_modules"): (
            "It belongs to an optimizer that quantopt does not have."
        ),
        ("jagged_restart_steps", "cosine_constant_lr_ratio", "lr_quadratic_warmup"): (
            "Write that schedule with Optax, and pass it as learning_rate."
        ),
        ("relora", "relora_steps"): "Merge the adapters and call tx.init again in your own loop.",
        ("unfrozen_parameters", "lisa_n_layers"): (
            "Freeze leaves with optax.partition and optax.set_to_zero."
        ),
        ("cosine_min_lr_ratio",): (
            "Pass lr_scheduler_type='cosine_with_min_lr' and "
            "lr_scheduler_kwargs={'min_lr_rate': ...} to a 'transformers.' optimizer."
        ),
    }.items()
    for key in keys
}


_GROUP_RATE = re.compile(
    r"^(?!(min|max|end|final|base|peak|init|start)).+_lr($|_)|^lr_groups$|layer.*decay"
)
_BY_GROUP = (
    "For a rate of some leaves, put an optax.partition behind one clipping, as the manual's recipe "
    "'Rates by group and by layer' does."
)


def spelling(key: object) -> str:
    """Returns a name or an option as our tables spell it."""
    return (key if isinstance(key, str) else str(key)).strip().lower().replace("-", "_")


def misspelt(word: str, names: Iterable[str]) -> list[str]:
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


def suggest(word: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the valid word meant, or nothing."""
    lowered = {name.lower(): name for name in valid}
    same = sorted({name for group in _SYNONYMS if word in group for name in group & set(lowered)})
    close = same or misspelt(word, lowered)
    return f" Did you mean {' and '.join(repr(lowered[name]) for name in close)}?" if close else ""


def advice(key: str, accepted: Iterable[str]) -> str:
    """Returns a sentence on what to do about an option that is not accepted, or nothing."""
    known = _ADVICE.get(key) or (_BY_GROUP if _GROUP_RATE.search(key) else "")
    return suggest(key, accepted) or (known and f" {known}")


def refusal(name: str, keys: Collection[str], accepted: Collection[str]) -> str:
    """Returns one message for all the options that ``name`` cannot use.

    It gives no values, since an unknown one may be a secret.
    """
    fixes = {key: advice(spelling(key), accepted) for key in keys}
    valid = f"Its options are {list(accepted)}." if accepted else "It has no options."
    if len(fixes) == 1:
        [(key, hint)] = fixes.items()
        return f"{name} cannot use the option {key}.{hint} {valid}"
    lines = [f"{key}:{hint}" for key, hint in fixes.items() if hint]
    if rest := [key for key, hint in fixes.items() if not hint]:
        lines.append(f"{', '.join(rest)}: Remove these, or see to them outside the optimizer.")
    return "\n  ".join([f"{name} cannot use {len(fixes)} of these options.", *lines, valid])
