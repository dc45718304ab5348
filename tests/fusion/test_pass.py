"""What the pass finds in a traced update, and what ``explain`` makes of it."""

import jax
import jax.numpy as jnp
import optax
import pytest

import quantopt
from quantopt._fusion import facts
from quantopt._fusion.emit import emission
from quantopt._fusion.jaxprs import Graph
from quantopt._fusion.plan import find
from quantopt._fusion.primitive import operation_of
from quantopt._fusion.rounding import Rounding
from quantopt._fusion.traced import TracedUpdate

PARAMS = jnp.ones(4096, jnp.bfloat16)
SGD, CLIP = quantopt.sgd8bit(0.1, 0.9), quantopt.clip_by_global_norm(1.0)
ROUND, MASTER = quantopt.round_stochastically(), quantopt.master_weights()
JITTED = optax.GradientTransformation(SGD.init, jax.jit(SGD.update))


def plan_of(*links, params=PARAMS):
    tx = optax.chain(*links)
    return find(TracedUpdate.of(tx.update, params, tx.init(params), params))


def operations(jaxpr):
    """Prints our equations that are needed for a jaxpr's results."""
    needed = Graph(jaxpr).needed_for(jaxpr.outvars)
    ops = [operation_of(eqn) for eqn in jaxpr.eqns if not needed.isdisjoint(eqn.outvars)]

    def printed(op):
        details = sorted(getattr(op, "wanted", ()))
        details += [op.rounding.name] if getattr(op, "rounding", None) else []
        return " ".join([type(op).__name__, *details, *["skip"] * getattr(op, "skippable", 0)])

    return [printed(op) for op in ops if op]


@pytest.mark.parametrize(
    ("links", "expected"),
    [
        ((SGD,), ["Step param OPTIMIZER"]),
        ((CLIP, SGD, ROUND), ["SumOfSquares", "Step param ROUND_STOCHASTICALLY"]),
        ((MASTER, SGD), ["Step param MASTER_WEIGHTS"]),
        ((SGD, MASTER, optax.scale(2.0)), ["Step exact", "Round param MASTER_WEIGHTS"]),
        ((SGD, optax.snapshot("norm", optax.tree.norm)), ["Step exact param OPTIMIZER"]),
        ((MASTER, CLIP, CLIP, SGD), ["SumOfSquares", "SumOfSquares", "Step param MASTER_WEIGHTS"]),
        (
            (CLIP, JITTED),
            ["SumOfSquares", "Step param OPTIMIZER"],
        ),
        (
            (quantopt.accumulate(optax.chain(CLIP, SGD), 2),),
            ["Accumulate squares update skip", "Step param OPTIMIZER skip"],
        ),
        ((SGD, optax.set_to_zero()), ["Step"]),
        (
            (quantopt.apply_if_finite(SGD, 3), MASTER),
            ["AllFinite", "Step param MASTER_WEIGHTS skip"],
        ),
        (
            (quantopt.accumulate(SGD, 2), ROUND),
            ["Accumulate update skip", "Step param ROUND_STOCHASTICALLY skip"],
        ),
    ],
    ids=[
        "alone",
        "round",
        "master first",
        "scaled",
        "read",
        "factors",
        "jit",
        "totals",
        "dropped",
        "finite",
        "accumulate",
    ],
)
def test_the_rewritten_update(links, expected, monkeypatch):
    def rewritten(params):
        plan = plan_of(*links, params=params)
        monkeypatch.setattr(facts, "get", lambda *_: None)  # The plan alone must be enough.
        return emission(plan, frozenset({"param"})).as_params()

    assert operations(jax.make_jaxpr(rewritten)(PARAMS)) == expected


def test_factors_from_both_sides_of_a_jit_reach_the_kernel():
    second = quantopt.clip_by_global_norm(0.5)
    second = optax.GradientTransformation(second.init, jax.jit(second.update))
    tx, params = optax.chain(CLIP, second, SGD), jnp.ones(4096)
    new, _ = jax.jit(lambda p: quantopt.apply_gradients(tx, p, tx.init(p), p))(params)
    assert float(optax.tree.norm(new - params)) == pytest.approx(0.1 * 0.5, rel=1e-3)


def test_a_rounding_inside_a_branch_is_postponed():
    plan = plan_of(optax.apply_if_finite(optax.chain(SGD, MASTER), 3))
    (leaf,) = plan.leaves.values()
    assert leaf.step is None and leaf.request.rounding is Rounding.MASTER_WEIGHTS
    assert [type(operation_of(eqn)).__name__ for eqn in plan.postponed] in (
        ["Step", "Round"],
        ["Round", "Step"],
    )


def test_explain_gives_one_answer_for_a_jitted_update():
    assert quantopt.explain(JITTED, PARAMS) == quantopt.explain(JITTED, PARAMS)
    assert quantopt.explain(JITTED, PARAMS) == quantopt.explain(SGD, PARAMS)


@pytest.mark.parametrize(
    ("tx", "extra", "why"),
    [
        (optax.chain(JITTED, optax.ema(0.9)), {}, "optax.ema gets its update after rounding"),
        (optax.MultiSteps(optax.chain(SGD, optax.ema(0.9)), 2), {}, "optax.ema gets its update"),
        (optax.MultiSteps(optax.chain(quantopt.trace(0.9), optax.scale(0.1)), 2), {}, "to nearest"),
        (
            optax.chain(optax.MultiSteps(SGD, 3), CLIP),
            {},
            "optax.MultiSteps hides its exact update from quantopt.clip_by_global_norm",
        ),
        (optax.chain(SGD, MASTER), {}, "rounds it outside its kernel"),
        (optax.chain(MASTER, SGD), {}, "refused after master_weights"),
        (SGD, {"loss_scale": 8.0}, "to take loss_scale"),
        (
            optax.chain(optax.clip(1.0), quantopt.accumulate(SGD, 2)),
            {"loss_scale": 8.0},
            "to take loss_scale",
        ),
    ],
    ids=[
        "jit",
        "MultiSteps",
        "no rate",
        "branch",
        "master",
        "master first",
        "loss scale",
        "earlier link",
    ],
)
def test_explain_names_what_a_bare_update_cannot_see(tx, extra, why):
    (bare,) = quantopt.explain(tx, PARAMS, **extra).leaves
    (wrapped,) = quantopt.explain(quantopt.in_place(tx), PARAMS, **extra).leaves
    assert why in bare.why and "quantopt.in_place" in bare.why
    assert "in_place" not in wrapped.why


@pytest.mark.parametrize(
    "tx",
    [
        optax.MultiSteps(SGD, 2),
        optax.apply_if_finite(SGD, 2),
        optax.chain(SGD, CLIP),
        optax.chain(SGD, optax.ema(0.9)),
        optax.chain(quantopt.trace(0.9), optax.scale(0.1)),
    ],
    ids=["MultiSteps", "apply_if_finite", "ours", "Optax's", "no rate"],
)
def test_explain_asks_for_no_wrapper_that_would_change_nothing(tx):
    assert "in_place" not in quantopt.explain(tx, PARAMS).leaves[0].why
