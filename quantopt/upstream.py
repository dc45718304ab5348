"""Other libraries' optimizers, with their option names, defaults and results.

``UPSTREAM`` maps each name to a function whose signature gives the options that it can use.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import optax

from quantopt import alias, checks, schedules
from quantopt.clipping import clip_by_percentile
from quantopt.combine import chain
from quantopt.driver import Driver
from quantopt.ops.quantized import Blockwise
from quantopt.storage import FLOAT, Codec, Storage
from quantopt.transform import AdamOptions, finish, pace

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
Builder = Callable[..., Optimizer]
Betas = tuple[float, float]
Rate: TypeAlias = optax.ScalarOrSchedule


def _offer(build: Builder, *sources: Callable[..., Any], hide: Iterable[str] = ()) -> Builder:
    """Gives ``build`` the named options of ``sources``, but for those to hide."""
    found = {
        name: option.replace(kind=option.KEYWORD_ONLY)
        for source in sources
        for name, option in inspect.signature(source).parameters.items()
        if option.kind in (option.POSITIONAL_OR_KEYWORD, option.KEYWORD_ONLY) and name not in hide
    }
    offered = functools.partial(build)
    offered.__signature__ = inspect.Signature(list(found.values()))  # type: ignore[attr-defined]
    return offered


def _ours(codec: Codec = FLOAT, backend: str = "auto", paged: bool = False) -> dict[str, Any]:
    """The options that quantopt adds to every optimizer."""
    return {"codec": codec, "backend": backend, "paged": paged}


def _direction(options: AdamOptions, ours: dict[str, Any]) -> Driver:
    ours = _ours(**ours)
    return options.driver(Storage(ours["codec"], paged=ours["paged"]), ours["backend"])


# bitsandbytes


def _bnb_lion(
    lr: Rate = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: float = 0.0, **ours: Any
) -> Optimizer:
    return alias.lion(lr, *betas, weight_decay=weight_decay, **ours)


def _bnb_sgd(
    lr: Rate,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    **ours: Any,
) -> Optimizer:
    kept = None if checks.is_zero(momentum) else momentum
    return alias.sgd(lr, kept, nesterov, dampening=dampening, weight_decay=weight_decay, **ours)


def _bnb_adam(
    lr: Rate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    **ours: Any,
) -> Optimizer:
    return alias.adamw(lr, *betas, eps, weight_decay=weight_decay, amsgrad=amsgrad, **ours)


def _bnb(
    name: str,
    rule: Builder,
    /,
    optim_bits: int | None = None,
    min_8bit_size: int = 4096,
    percentile_clipping: int = 100,
    block_wise: bool = True,
    is_paged: bool | None = None,
    args: None = None,
    **options: Any,
) -> Optimizer:
    if args is not None:
        raise ValueError(
            f"args={args!r} is not supported, since it silently replaces other options. Pass "
            "optim_bits, min_8bit_size, percentile_clipping and block_wise themselves."
        )
    if optim_bits not in (None, 8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, got {optim_bits!r}.")
    codec = options.get("codec")
    bits = _agree(
        {
            name: 8 if name.endswith("8bit") else 32 if name.endswith("32bit") else None,
            f"optim_bits={optim_bits}": optim_bits,
            f"codec={codec!r}": None if codec is None else 32 if codec == FLOAT else 8,
        }
    )
    if bits == 8 and codec in (None, "8bit"):
        options["codec"] = Blockwise(8, 128 if block_wise else None, min_8bit_size)
    elif min_8bit_size != 4096 or not block_wise:
        raise ValueError(
            f"min_8bit_size={min_8bit_size} and block_wise={block_wise} would have no effect with "
            f"codec={codec or FLOAT!r}. Pass optim_bits=8 and no codec, or leave them out."
        )
    paged = options.get("paged")
    asked = {name: name.startswith("Paged") or None, f"is_paged={is_paged}": is_paged}
    tx = rule(**options | {"paged": _agree(asked | {f"paged={paged}": paged}) or False})
    return tx if percentile_clipping == 100 else chain(clip_by_percentile(percentile_clipping), tx)


def _agree(claims: dict[str, Any]) -> Any:
    """Returns the one value that several ways of setting it give, or ``None`` if none does."""
    made = {source: value for source, value in claims.items() if value is not None}
    if len(set(made.values())) > 1:
        raise ValueError(f"{' and '.join(made)} contradict each other. Keep one of them.")
    return next(iter(made.values()), None)


def _bitsandbytes() -> dict[str, Builder]:
    rules: dict[str, Builder] = {
        "Lion": _bnb_lion,
        "SGD": _bnb_sgd,
        "Adam": _bnb_adam,
        "AdamW": functools.partial(_bnb_adam, weight_decay=0.01),
    }
    return {
        name: _offer(
            functools.partial(_bnb, name, rule),
            rule,
            _bnb,
            _ours,
            hide=["is_paged"] if base == "SGD" else [],
        )
        for base, rule in rules.items()
        for prefix in ([""] if base == "SGD" else ["", "Paged"])
        for name in (prefix + base + suffix for suffix in ("", "8bit", "32bit"))
    }


# labml

_LABML_READS = {
    "Adam": set(),
    "AdamW": {"warmup", "scheduled_decay"},
    "AdamWarmupCosineDecay": {"warmup", "total_steps", "scheduled_decay"},
    "Noam": {"warmup", "d_model", "scheduled_decay"},
    "RAdam": {"degenerate_to_sgd"},
    "AdaBelief": {"degenerate_to_sgd", "rectify"},
}


def _labml_sgd(
    learning_rate: float = 0.01, momentum: float = 0.5, weight_decay: float = 0.0, **ours: Any
) -> Optimizer:
    return _bnb_sgd(learning_rate, momentum, weight_decay=weight_decay, **ours)


def _labml_adam(
    name: str,
    /,
    learning_rate: float = 0.01,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_decouple: bool = True,
    weight_decay_absolute: bool = False,
    optimized_adam_update: bool = True,
    amsgrad: bool = False,
    warmup: int = 2000,
    total_steps: int = 10**10,
    degenerate_to_sgd: bool = True,
    rectify: bool = True,
    d_model: int | None = None,
    scheduled_decay: bool = False,
    **ours: Any,
) -> Optimizer:
    checks.non_negative(learning_rate=learning_rate, weight_decay=weight_decay, warmup=warmup)
    rate: Rate = learning_rate
    if name == "AdamW":
        rate = schedules.ramp(learning_rate, warmup)
    elif name == "AdamWarmupCosineDecay":
        rate = schedules.ramp_cosine(learning_rate, warmup, total_steps)
    elif name == "Noam":
        if d_model is None:
            raise ValueError("labml.Noam needs d_model, the model's width.")
        rate = schedules.noam(learning_rate, warmup, d_model)

    mode = _agree(
        {
            "weight_decouple=False": None if weight_decouple else "coupled",
            "weight_decay_absolute=True": "absolute" if weight_decay_absolute else None,
            "scheduled_decay=True": "decoupled" if scheduled_decay else None,
        }
    )
    if mode is None:  # labml scales its decay by the base rate, whatever the schedule does.
        mode, weight_decay = "absolute", learning_rate * weight_decay
    options = AdamOptions(
        *betas,
        eps,
        eps_root=eps if name == "AdaBelief" else 0.0,
        eps_root_mode="raw",
        fold_eps=optimized_adam_update,
        belief=name == "AdaBelief",
        amsgrad=amsgrad,
        rectify=name in ("RAdam", "AdaBelief") and rectify,
        degenerate_to_sgd=degenerate_to_sgd,
        precise=True,
    )
    return finish(_direction(options, ours), pace(rate, weight_decay, None, mode))


def _labml() -> dict[str, Builder]:
    optional = set().union(*_LABML_READS.values())
    return {"SGD": _offer(_labml_sgd, _labml_sgd, _ours)} | {
        name: _offer(
            functools.partial(_labml_adam, name), _labml_adam, _ours, hide=optional - reads
        )
        for name, reads in _LABML_READS.items()
    }


# OpenAI and ColossalAI


def _openai_adam(lr: float, **options: Any) -> Optimizer:
    return alias.openai_adam(lr, **options)


def _cpu_adam(
    lr: Rate = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adamw_mode: bool = True,
    bias_correction: bool = True,
    loss_scale: float = -1.0,
    **ours: Any,
) -> Optimizer:
    checks.loss_scale(loss_scale)
    options = AdamOptions(
        *betas,
        eps,
        bias_correction_mu=bias_correction,
        bias_correction_nu=bias_correction,
        precise=True,
    )
    paced = pace(lr, weight_decay, None, "decoupled" if adamw_mode else "coupled")
    return finish(_direction(options, ours), paced._replace(loss_scale=loss_scale))


UPSTREAM: dict[str, Builder] = {
    **{f"bitsandbytes.{name}": build for name, build in _bitsandbytes().items()},
    **{f"labml.{name}": build for name, build in _labml().items()},
    "openai.OpenAIAdam": _offer(
        _openai_adam, _openai_adam, alias.openai_adam, hide=["learning_rate"]
    ),
    "colossalai.CPUAdam": _offer(_cpu_adam, _cpu_adam, _ours),
}
