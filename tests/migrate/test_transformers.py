"""TrainingArguments give the runs that tools/record_transformers.py took from the real Trainer."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import quantopt
from quantopt import from_config
from quantopt.migrate.transformers import BUILDERS
from quantopt.migrate.transformers_leaves import decay_mask

FOLDER = Path(__file__).parents[1] / "data" / "transformers"
SMALL, WIDE = (dict(np.load(FOLDER / f"{name}.npz")) for name in ("small", "wide"))
CONFIG = json.loads(str(SMALL["config"]))
# Where a Flax model keeps the recorded model's weights.
IN_FLAX = {
    "tokens.weight": ("tokens", "embedding"),
    "ln.weight": ("ln", "scale"),
    "ln.bias": ("ln", "bias"),
    "head.weight": ("head", "kernel"),
    "head.bias": ("head", "bias"),
}
ATOL = 3e-6


def tree(arrays, prefix):
    nested = {}
    for name, (module, leaf) in IN_FLAX.items():
        nested.setdefault(module, {})[leaf] = np.float32(arrays[f"{prefix}/{name}"])
    return nested


def vector(params):
    return jnp.concatenate(
        [params[m][leaf].ravel() for m, leaf in map(IN_FLAX.get, CONFIG["order"])]
    )


def replay(arguments, arrays=SMALL):
    """Returns the weights after each optimizer step."""
    tx, params = from_config(**arguments), tree(arrays, "params0")

    def step(carry, grads):
        params, state = quantopt.apply_gradients(tx, grads, carry[1], carry[0])
        return (params, state), vector(params)

    _, history = jax.lax.scan(step, (params, tx.init(params)), tree(arrays, "grads"))
    every = arguments.get("gradient_accumulation_steps", 1)
    return np.asarray(history)[every - 1 :: every][: arguments["max_steps"]]


def coded_leaves(tx):
    state = jax.eval_shape(tx.init, tree(WIDE, "params0"))
    leaves = jax.tree.leaves_with_path(state)
    codes = [jax.tree_util.keystr(p) for p, x in leaves if x.dtype.itemsize == 1 and x.size > 64]
    return [k for k, (m, leaf) in IN_FLAX.items() if any(f"['{m}']['{leaf}']" in c for c in codes)]


@pytest.mark.parametrize("name", CONFIG["runs"])
def test_recorded_run(name):
    recorded = SMALL[f"run/{name}"]
    assert np.abs(recorded[-1] - recorded[0]).max() > 50 * ATOL
    np.testing.assert_allclose(replay(CONFIG["runs"][name]), recorded, atol=ATOL, rtol=0)


@pytest.mark.parametrize("name", ["paged_adamw_8bit", "adamw_torch_8bit"])
def test_recorded_run_with_codes(name):
    ours, theirs = replay(CONFIG["runs"][name] | {"max_steps": 6}, WIDE)[-1], WIDE[f"run/{name}"]
    moved = np.linalg.norm(theirs - vector(tree(WIDE, "params0")))
    assert np.linalg.norm(ours - theirs) < 0.03 * moved


@pytest.mark.parametrize(
    ("arguments", "rates"), list(zip(CONFIG["schedules"], SMALL["rates"], strict=True))
)
def test_recorded_rates(arguments, rates):
    arguments = arguments | {"weight_decay": 0, "max_grad_norm": 0}
    if arguments["lr_scheduler_type"].startswith(("constant", "inverse")):
        del arguments["max_steps"]
    tx, g = from_config(**arguments), jnp.ones(())
    _, updates = jax.lax.scan(lambda s, _: tx.update(g, s, g)[::-1], tx.init(g), length=len(rates))
    np.testing.assert_allclose(-updates, rates, atol=1e-8)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_same_leaves_hold_codes(name):
    assert coded_leaves(from_config(optim=name, max_steps=9)) == CONFIG["coded"][name]


def test_storage_follows_the_name_and_codec_overrides_it(monkeypatch):
    def size(name):
        return quantopt.memory_report(from_config(optim=name, max_steps=9).init(jnp.ones(8192)))

    def is_paged(name, **options):
        state = from_config(optim=name, max_steps=9, **options).init(jnp.ones(8192))
        return "pinned_host" in [x.sharding.memory_kind for x in jax.tree.leaves(state)]

    monkeypatch.setattr("quantopt.ops.ordering._platform", lambda: "cuda")  # Pages floats too.
    assert is_paged("paged_adamw_32bit") and is_paged("lion_8bit", paged=True)
    assert not is_paged("lion_8bit")
    assert size("adamw_torch_4bit").nbytes < 0.6 * size("adamw_torch_8bit").nbytes
    for name in "adamw_8bit", "adamw_torch":
        tx = from_config(optim=name, max_steps=9, codec="8bit")
        assert coded_leaves(tx) == ["tokens.weight", "head.weight"]


@pytest.mark.parametrize("model", CONFIG["decayed"])
def test_the_same_weights_of_real_models_decay(model):
    recorded = CONFIG["decayed"][model]
    params = {name: np.ones((2,) * ndim) for name, (ndim, _) in recorded.items()}
    assert decay_mask(params) == {name: decays for name, (_, decays) in recorded.items()}


@pytest.mark.parametrize("model", CONFIG["decayed"])
def test_stacking_the_layers_changes_no_decay(model):
    recorded = CONFIG["decayed"][model]
    params = {name: np.ones((3,) + (2,) * ndim) for name, (ndim, _) in recorded.items()}
    assert decay_mask(params) == {name: decays for name, (_, decays) in recorded.items()}


def test_a_stacked_norm_is_known_by_its_bias_or_its_name():
    gain, matrix = np.ones((3, 2)), np.ones((3, 2, 2))
    norms = {"odd": {"weight": gain, "bias": gain}, "norm2": {"weight": gain}}
    assert not any(jax.tree.leaves(decay_mask(norms | {"ln_f": {"weight": gain}})))
    dense = decay_mask({"ln_proj": {"weight": matrix, "bias": gain}, "kiln": {"weight": matrix}})
    assert dense["ln_proj"]["weight"] and dense["kiln"]["weight"]


def test_an_nnx_model_decays_its_kernels_and_embeddings():
    nnx = pytest.importorskip("flax.nnx")
    ones = {"bias_init": nnx.initializers.ones, "rngs": nnx.Rngs(0)}
    model = nnx.Dict(
        tokens=nnx.Embed(2, 2, rngs=nnx.Rngs(0)),
        ln=nnx.LayerNorm(2, **ones),
        head=nnx.Linear(2, 2, **ones),
    )
    before = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    tx = from_config(optim="adamw_8bit", learning_rate=1, weight_decay=0.5, max_steps=9)
    grads = jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param))
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, grads)
    after = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    assert jax.tree.map(lambda a, b: float((a / b).mean()), after, before) == {
        "tokens": {"embedding": 0.5},
        "ln": {"scale": 1, "bias": 1},
        "head": {"kernel": 0.5, "bias": 1},
    }


@pytest.mark.parametrize(("mask", "expected"), [(True, [-1, -1]), ({"bias": 1, "w": 0}, [-1, 0])])
def test_a_mask_replaces_the_rule(mask, expected):
    params = {"bias": jnp.ones(()), "w": jnp.ones(())}
    tx = from_config(optim="sgd", learning_rate=1, weight_decay=1, max_steps=9, mask=mask)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert jax.tree.leaves(updates) == expected


def test_every_name_of_the_trainer_works_or_shows_a_way_out():
    assert set(BUILDERS) < set(CONFIG["names"]) and set(BUILDERS) < set(CONFIG["runs"])
    for name in set(CONFIG["names"]) - set(BUILDERS):
        with pytest.raises(ValueError, match=f"{name}.*(quantize_state|use 'transformers.adamw)"):
            from_config(f"transformers.{name}")
