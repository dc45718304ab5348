"""The optimizers, under Optax's names, with its arguments and defaults."""

from quantopt.optimizers import adam, adam_variants, ademamix, lion, muon, rms, sgd, trust
from quantopt.optimizers.naming import Builder

BY_NAME: dict[str, Builder] = {
    name: getattr(family, name)
    for family in (lion, sgd, adam, adam_variants, muon, ademamix, rms, trust)
    for eight_bit in vars(family)
    if eight_bit.endswith("8bit")
    for name in (eight_bit.removesuffix("8bit"), eight_bit)
}
"""Every optimizer, beside its ``8bit`` name."""
