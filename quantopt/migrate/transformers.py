"""What Hugging Face's Trainer makes of TrainingArguments: their names, defaults and results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import optax

from quantopt._engine import checks
from quantopt._engine.storage import FLOAT, Codec
from quantopt._trees import Mask
from quantopt.clipping import clip_by_global_norm
from quantopt.migrate import transformers_rules as rules
from quantopt.migrate.options import Optimizer, agree, offer, our_options
from quantopt.migrate.parsing import call
from quantopt.migrate.transformers_leaves import decay_mask, spare_embeddings
from quantopt.migrate.transformers_schedules import schedule
from quantopt.optimizers.naming import Builder
from quantopt.training import micro_batch
from quantopt.training.accumulation import accumulate

_NAMES: dict[Builder, list[str]] = {
    rules.adamw: [
        *("adamw_torch", "adamw_torch_fused", "adamw_torch_8bit", "adamw_torch_4bit"),
        *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    ],
    rules.lion: ["lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"],
    rules.ademamix: ["ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"],
    rules.rmsprop: ["rmsprop", "rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"],
    rules.sgd: ["sgd"],
    rules.adagrad: ["adagrad"],
}
ADAM = ["adam_beta1", "adam_beta2", "adam_epsilon"]
_UNREAD = {rules.adamw: [], rules.ademamix: [], rules.lion: ["adam_epsilon"]}

PLAIN_ADAMW = [
    *("adamw_torch_xla", "adamw_torch_npu_fused", "adamw_anyprecision"),
    *("adamw_apex_fused", "adamw_hf"),
]
"""Other builds of AdamW that the Trainer has or had, which no run here was checked against."""


def _build(
    name: str,
    rule: Builder,
    /,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    mask: Mask = None,
    max_grad_norm: float = 1.0,
    gradient_accumulation_steps: int = 1,
    weighted: bool = False,
    optim_args: Mapping[str, Any] | None = None,
    **options: Any,
) -> Optimizer:
    checks.fractions(adam_beta1=adam_beta1, adam_beta2=adam_beta2)
    checks.non_negative(adam_epsilon=adam_epsilon, max_grad_norm=max_grad_norm)
    checks.rates(weight_decay=weight_decay)
    if not checks.is_zero(weight_decay):
        mask = decay_mask if mask is None else mask
    elif mask is not None:
        raise ValueError("mask would have no effect with weight_decay=0. Set that, or drop mask.")

    timing = {k: options.pop(k) for k in inspect.signature(schedule).parameters if k in options}
    paged = options.get("paged")
    options |= {
        "weight_decay": weight_decay,
        "mask": mask,
        "codec": _codec(name, options.get("codec")),
        "paged": agree({name: name.startswith("paged") or None, f"paged={paged}": paged}) or False,
    }
    shared = rules.Shared(schedule(**timing), adam_beta1, adam_beta2, adam_epsilon, options)
    tx = call(f"In optim_args, {name}", functools.partial(rule, shared), optim_args or {})
    return with_clipping_and_accumulation(tx, max_grad_norm, gradient_accumulation_steps, weighted)


def with_clipping_and_accumulation(
    tx: Optimizer, max_norm: float, micro_batches: int, weighted: bool
) -> Optimizer:
    """Returns a trainer's whole step around an optimizer. A ``max_norm`` of zero clips nothing."""
    checks.positive(gradient_accumulation_steps=micro_batches)
    if not checks.is_zero(max_norm):
        tx = optax.chain(clip_by_global_norm(max_norm), tx)
    if micro_batches == 1:
        return micro_batch.one_for_each_step(tx, weighted)
    return accumulate(tx, micro_batches, weighted=weighted)


def _codec(name: str, codec: Codec | None) -> Codec:
    bits = name.rpartition("_")[2]
    is_coded = {"4bit": True, "8bit": True, "32bit": False}.get(bits)
    if codec is not None:
        agree({name: is_coded, f"codec={codec!r}": codec != FLOAT})
        return codec
    if not is_coded:
        return FLOAT
    return bits if name.startswith("adamw_torch") else spare_embeddings


BUILDERS = {
    name: offer(
        functools.partial(_build, name, rule),
        schedule,
        _build,
        our_options,
        hide=_UNREAD.get(rule, ADAM),
    )
    for rule, names in _NAMES.items()
    for name in names
}
