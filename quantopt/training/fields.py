"""The fields of Optax's states that are safe to round.

This list decides the structure of a quantized state, so an entry can never be added or dropped:
saved states would no longer fit. Anything else is named through ``fields=``.
"""

from __future__ import annotations

from typing import Literal

import optax
from optax import contrib

from quantopt.optimizers.rms import CORRECTED_RMS_STATE

FieldKind = Literal["signed", "positive", "float"]


def _fields(signed: str = "", positive: str = "") -> dict[str, FieldKind]:
    kinds: dict[FieldKind, str] = {"signed": signed, "positive": positive}
    return {name: kind for kind, names in kinds.items() for name in names.split()}


_PRODIGY = _fields("exp_avg grad_sum", "exp_avg_sq")
KNOWN: dict[type, dict[str, FieldKind]] = {
    optax.TraceState: _fields("trace"),
    optax.ScaleByLionState: _fields("mu"),
    optax.ScaleByAdamState: _fields("mu", "nu"),
    optax.ScaleByBeliefState: _fields("mu", "nu"),
    optax.ScaleByAmsgradState: _fields("mu", "nu nu_max"),
    optax.ScaleByAdanState: _fields("m v g", "n"),
    optax.ScaleByAdaDeltaState: _fields(positive="e_g e_x"),
    optax.ScaleByNovogradState: _fields("mu"),
    optax.ScaleBySM3State: _fields("nu"),
    optax.ScaleByRmsState: _fields(positive="nu"),
    CORRECTED_RMS_STATE: _fields(positive="nu"),
    optax.ScaleByRssState: _fields(positive="sum_of_squares"),
    optax.FactoredState: _fields(positive="v"),
    contrib.MuonState: _fields("mu"),
    contrib.SophiaState: _fields("mu nu"),
    contrib.ScaleByAdemamixState: _fields("m1 m2", "nu"),
    contrib.ScaleBySimplifiedAdEMAMixState: _fields("m", "n"),
    contrib.MomoState: _fields("exp_avg"),
    contrib.MomoAdamState: _fields("exp_avg", "exp_avg_sq"),
    contrib.DAdaptAdamWState: _PRODIGY,
    contrib.ProdigyState: _PRODIGY,
}

FUSED: dict[type, str] = {
    optax.TraceState: "sgd or lars",
    optax.ScaleByLionState: "lion",
    optax.ScaleByAdamState: "adam, adamw, radam or lamb",
    optax.ScaleByBeliefState: "adabelief",
    optax.ScaleByAmsgradState: "amsgrad",
    optax.ScaleByRmsState: "rmsprop",
    optax.ScaleByRssState: "adagrad",
    contrib.MuonState: "muon",
    contrib.ScaleByAdemamixState: "ademamix",
}
"""The optimizers of ours that a state of each class may belong to."""
