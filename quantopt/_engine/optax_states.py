"""What quantopt knows about each class of Optax's states.

The fields that are safe to round decide the structure of a quantized state, so one can never be
added or dropped: saved states would no longer fit. Anything else is named through ``fields=``.
"""

from __future__ import annotations

import functools
import operator
from typing import Literal, NamedTuple

import optax

from quantopt.ops import rules

FieldKind = Literal["signed", "positive", "float"]


@functools.cache
def optax_class(name: str) -> type:
    """Returns a class such as ``"contrib.MuonState"``, or an unused one if Optax has dropped it."""
    try:
        return operator.attrgetter(name)(optax)
    except AttributeError:
        return type(name, (), {})


# Optax does not export the state class of RMSprop with bias correction.
CORRECTED_RMS_STATE = "_src.transform.ScaleByRmsWithCountState"


class OptaxState(NamedTuple):
    """One class of state.

    Attributes:
        signed: The fields that are safe to round as averages, with spaces between them.
        positive: Those that are safe to round as divisors.
        rule: Our rule that keeps the same moments, if there is one.
        optimizers: Our optimizers that such a state may belong to.
    """

    signed: str = ""
    positive: str = ""
    rule: rules.Rule | None = None
    optimizers: str = ""

    @property
    def fields(self) -> dict[str, FieldKind]:
        """The kind of each field that is safe to round."""
        kinds: dict[FieldKind, str] = {"signed": self.signed, "positive": self.positive}
        return {name: kind for kind, names in kinds.items() for name in names.split()}


_PRODIGY = OptaxState("exp_avg grad_sum", "exp_avg_sq")
_BY_NAME = {
    "TraceState": OptaxState("trace", "", rules.Momentum(), "sgd or lars"),
    "ScaleByLionState": OptaxState("mu", "", rules.Lion(), "lion"),
    "ScaleByAdamState": OptaxState("mu", "nu", rules.Adam(), "adam, adamw, radam or lamb"),
    "ScaleByBeliefState": OptaxState("mu", "nu", rules.Adam(belief=True), "adabelief"),
    "ScaleByAmsgradState": OptaxState("mu", "nu nu_max", rules.Adam(amsgrad=True), "amsgrad"),
    "ScaleByAdanState": OptaxState("m v g", "n"),
    "ScaleByAdaDeltaState": OptaxState("", "e_g e_x"),
    "ScaleByNovogradState": OptaxState("mu"),
    "ScaleBySM3State": OptaxState("nu"),
    "ScaleByRmsState": OptaxState("", "nu", rules.Rms(), "rmsprop"),
    CORRECTED_RMS_STATE: OptaxState("", "nu", rules.Rms(), "rmsprop"),
    "ScaleByRssState": OptaxState("", "sum_of_squares", rules.Rms(adagrad=True), "adagrad"),
    "FactoredState": OptaxState("", "v"),
    "contrib.MuonState": OptaxState("mu", "", rules.Average(), "muon"),
    "contrib.SophiaState": OptaxState("mu nu"),
    "contrib.ScaleByAdemamixState": OptaxState("m1 m2", "nu", rules.Ademamix(), "ademamix"),
    "contrib.ScaleBySimplifiedAdEMAMixState": OptaxState("m", "n"),
    "contrib.MomoState": OptaxState("exp_avg"),
    "contrib.MomoAdamState": OptaxState("exp_avg", "exp_avg_sq"),
    "contrib.DAdaptAdamWState": _PRODIGY,
    "contrib.ProdigyState": _PRODIGY,
}
OPTAX_STATES = {optax_class(name): state for name, state in _BY_NAME.items()}
