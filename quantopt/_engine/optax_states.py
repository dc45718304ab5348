"""What quantopt knows about each class of Optax's states.

The fields that are safe to round decide the structure of a quantized state, so one can never be
added or dropped: saved states would no longer fit. Anything else is named through ``fields=``.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import jax
import optax
from optax import contrib

from quantopt.ops import rules

FieldKind = Literal["signed", "positive", "float"]

# Optax does not export the state class of RMSprop with bias correction. Making a real one here
# would start JAX's back end on import, before the user has configured it.
CORRECTED_RMS_STATE = type(jax.eval_shape(optax.scale_by_rms(bias_correction=True).init, ()))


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
OPTAX_STATES: dict[type, OptaxState] = {
    optax.TraceState: OptaxState("trace", "", rules.Momentum(), "sgd or lars"),
    optax.ScaleByLionState: OptaxState("mu", "", rules.Lion(), "lion"),
    optax.ScaleByAdamState: OptaxState("mu", "nu", rules.Adam(), "adam, adamw, radam or lamb"),
    optax.ScaleByBeliefState: OptaxState("mu", "nu", rules.Adam(belief=True), "adabelief"),
    optax.ScaleByAmsgradState: OptaxState("mu", "nu nu_max", rules.Adam(amsgrad=True), "amsgrad"),
    optax.ScaleByAdanState: OptaxState("m v g", "n"),
    optax.ScaleByAdaDeltaState: OptaxState("", "e_g e_x"),
    optax.ScaleByNovogradState: OptaxState("mu"),
    optax.ScaleBySM3State: OptaxState("nu"),
    optax.ScaleByRmsState: OptaxState("", "nu", rules.Rms(), "rmsprop"),
    CORRECTED_RMS_STATE: OptaxState("", "nu", rules.Rms(), "rmsprop"),
    optax.ScaleByRssState: OptaxState("", "sum_of_squares", rules.Rms(adagrad=True), "adagrad"),
    optax.FactoredState: OptaxState("", "v"),
    contrib.MuonState: OptaxState("mu", "", rules.Average(), "muon"),
    contrib.SophiaState: OptaxState("mu nu"),
    contrib.ScaleByAdemamixState: OptaxState("m1 m2", "nu", rules.Ademamix(), "ademamix"),
    contrib.ScaleBySimplifiedAdEMAMixState: OptaxState("m", "n"),
    contrib.MomoState: OptaxState("exp_avg"),
    contrib.MomoAdamState: OptaxState("exp_avg", "exp_avg_sq"),
    contrib.DAdaptAdamWState: _PRODIGY,
    contrib.ProdigyState: _PRODIGY,
}
