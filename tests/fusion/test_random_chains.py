"""Any chain of links and wrappers moves the weights as plain float32 Optax does, or is refused.

A bare ``update`` may be wrong only outside the trace of its sum, or after ``master_weights``.
"""

import os
import re
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import strategies as st

import quantopt
from quantopt.ops import master
from quantopt.training.master import MasterWeightsState

SIZE, STEPS, RATE, SPACING = 4096, 6, 1e-3, 2.0**-7
RNG = np.random.default_rng(0)
# Weights near 1.5 have one spacing. Gradients and steps are about an eighth of it, so that rounding
# to nearest loses them all, and a link does much the same wherever it stands.
PARAMS = {key: RNG.uniform(1.4, 1.6, SIZE).astype(jnp.bfloat16) for key in "ab"}
GRADS = {key: RNG.uniform(RATE / 2, 2 * RATE, (STEPS, SIZE)).astype(jnp.bfloat16) for key in "ab"}
NORM = 0.8 * RATE * SIZE**0.5


class Pair(NamedTuple):
    """A transformation, its float32 reference, and the code that builds the first."""

    ours: Any
    reference: Any
    text: str

    def __repr__(self):
        return self.text


def twins(name, *args, ours="", **options):
    built = getattr(quantopt, name + ours)(*args, **options), getattr(optax, name)(*args, **options)
    return Pair(*built, f"quantopt.{name}{ours}")


def of_optax(name, *args):
    return Pair(*[getattr(optax, name)(*args)] * 2, f"optax.{name}")


def rounding(name):
    return Pair(getattr(quantopt, name)(), optax.identity(), f"quantopt.{name}")


def chained(pairs):
    ours, reference, text = zip(*pairs, strict=True)
    return Pair(optax.chain(*ours), optax.chain(*reference), f"chain({', '.join(text)})")


INJECTED = optax.inject_hyperparams(quantopt.sgd, hyperparam_dtype=jnp.float32)(1.0)
OPTIMIZERS = [
    twins("sgd", 1.0, 0.3, ours="8bit"),
    twins("adamw", RATE, ours="8bit"),
    twins("lion", RATE),
    twins("rmsprop", RATE / 2, 0.5, eps=1e-10, momentum=0.3),
    twins("lamb", RATE),
    Pair(INJECTED, optax.sgd(1.0), "inject_hyperparams(quantopt.sgd)"),
    chained([of_optax("sgd", 1.0), rounding("round_stochastically")]),
]
LINKS = [
    twins("clip_by_global_norm", NORM),
    twins("trace", 0.3),
    rounding("round_stochastically"),
    rounding("master_weights"),
    of_optax("scale", 0.6),
    of_optax("scale_by_schedule", optax.linear_schedule(1.5, 0.5, STEPS)),
    of_optax("clip", RATE),
    of_optax("ema", 0.5),
]


def jitted(tx):
    tx = optax.with_extra_args_support(tx)
    return optax.GradientTransformationExtraArgs(tx.init, jax.jit(tx.update))


def multi_steps(tx):
    steps = optax.MultiSteps(tx, 2)
    return optax.GradientTransformationExtraArgs(steps.init, steps.update)


def same(tx):
    return tx


WRAPPERS = {
    "in_place": (quantopt.in_place, same),
    "jit": (jitted, same),
    "quantopt.apply_if_finite": (lambda tx: quantopt.apply_if_finite(tx, 3), same),
    "optax.apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 3), same),
    "accumulate": (lambda tx: quantopt.accumulate(tx, 2), multi_steps),
    "accumulate8bit": (lambda tx: quantopt.accumulate(tx, 2, codec="8bit"), multi_steps),
    "MultiSteps": (multi_steps, multi_steps),
    "partition": (lambda tx: optax.partition({"a": tx, "b": tx}, {"a": "a", "b": "b"}),) * 2,
    "ema_weights": (lambda tx: quantopt.ema_weights(tx, 0.9), same),
}


@st.composite
def chains(draw):
    """An optimizer, and round it up to three layers of links and a wrapper."""
    pair, wrappers = draw(st.sampled_from(OPTIMIZERS)), list(WRAPPERS)
    for _ in range(draw(st.integers(1, 3))):
        links = draw(st.lists(st.sampled_from(LINKS), max_size=2))
        pair = chained(draw(st.permutations([pair, *links])))
        if name := draw(st.sampled_from([None, None, None, *wrappers])):
            # A second partition would meet masked leaves, and three windows of two make no step.
            wrappers = [w for w in wrappers if WRAPPERS[w][1] is same or WRAPPERS[name][1] is same]
            ours, reference = WRAPPERS[name]
            pair = Pair(ours(pair.ours), reference(pair.reference), f"{name}({pair.text})")
    return pair


def displacement(tx, dtype, scale, jit):
    """Returns how far each weight has moved, counting what ``master_weights`` holds of it."""

    def step(params, state, grads):
        extra = {"loss_scale": scale} if scale else {}
        updates, state = tx.update(optax.tree.scale(scale or 1, grads), state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, step = (
        jax.tree.map(lambda p: jnp.asarray(p, dtype), PARAMS),
        jax.jit(step) if jit else step,
    )
    state = tx.init(params)
    for i in range(STEPS):
        params, state = step(params, state, {key: g[i].astype(dtype) for key, g in GRADS.items()})
    for node in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, MasterWeightsState)):
        for key, kept in getattr(node, "correction", {}).items():
            if isinstance(kept, jax.Array):
                params[key] = master.join(params[key], kept)
    return np.concatenate([np.float32(params[key]) - np.float32(PARAMS[key]) for key in "ab"])


def is_right(found, expected, dtype):
    if dtype == "float32":  # Only codes differ from the reference.
        return np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
    # A rounding that moves a weight with the chance p has a variance of p at most, in spacings.
    variance = np.abs(expected).mean() * SPACING
    unbiased = 0.02 * np.abs(expected).mean() + 4 * (variance / found.size) ** 0.5
    return abs((found - expected).mean()) < unbiased and (found - expected).var() < 1.2 * variance


@hypothesis.settings(
    max_examples=int(os.environ.get("QUANTOPT_CHAINS", "25")), phases=[hypothesis.Phase.generate]
)
@hypothesis.given(
    pair=chains(),
    dtype=st.sampled_from(["bfloat16", "bfloat16", "float32"]),
    scale=st.sampled_from([None, 1024.0]),
    jit=st.sampled_from([True, True, True, False]),
)
def test_every_chain_is_right_or_refused(pair, dtype, scale, jit):
    expected = displacement(pair.reference, "float32", None, True)
    roundings = re.findall("master_weights|round_stochastically", pair.text)
    for tx in quantopt.in_place(pair.ours), pair.ours:
        is_bare = tx is pair.ours
        try:
            found = displacement(tx, dtype, scale, jit)
        except ValueError as error:
            if "Keep one" in str(error):
                assert "master_weights" in roundings and len(roundings) > 1
                return
            assert is_bare and "in quantopt.in_place" in str(error)
            continue
        if not is_right(found, expected, dtype):
            assert is_bare and (not jit or re.search(r"jit\(|MultiSteps|master_weights", pair.text))
            params, extra = optax.tree.cast(PARAMS, dtype), {"loss_scale": scale} if scale else {}
            for leaf in quantopt.explain(tx, params, **extra).leaves if jit else ():
                named = re.search(r"optax\.(\w+) (gets its|hides its)", leaf.why)
                assert named and named[1] in pair.text
