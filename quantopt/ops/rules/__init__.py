"""The update rules. ``csrc/rules.h`` computes the same in C++.

Optimizers that share a rule differ only in the scalars that they feed to it.
"""

from quantopt.ops.rules.adam import Adam
from quantopt.ops.rules.ademamix import Ademamix
from quantopt.ops.rules.average import Average
from quantopt.ops.rules.base import Rule
from quantopt.ops.rules.lion import Lion
from quantopt.ops.rules.rms import Rms
from quantopt.ops.rules.sgd import Descent, Momentum, UpdateMomentum
from quantopt.ops.rules.store import Store

ALL: tuple[Rule, ...] = (
    Descent(),
    Lion(),
    Lion(sign=False),
    Momentum(),
    Momentum(nesterov=True),
    *(Adam(belief, amsgrad) for belief in (False, True) for amsgrad in (False, True)),
    Ademamix(),
    Rms(),
    Rms(adagrad=True),
    Average(),
    Store(),
    Store(signed=False),
)
"""Every rule. The tests run each on every back end."""

BY_STATE_CLASS: dict[type, Rule] = {
    rule.state_class: rule for rule in (UpdateMomentum(), *reversed(ALL))
}
"""A rule for each state class. Rules that share a class store their moments alike."""
