"""Muon, AdEMAMix, RMSprop, Adagrad, LAMB and LARS follow Optax, with every argument varied."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, noise_like, normal, relative_error, run, step
from optax.contrib import MuonDimensionNumbers

import quantopt

PARAMS = {"w": normal((24, 203), 1), "stack": normal((6, 3, 10), 2), "b": normal((7,), 3)}
GRADS = noise_like(PARAMS, steps=200)
RATE, DECAY = optax.linear_schedule(1e-2, 1e-3, 150), optax.linear_schedule(0.3, 0.0, 100)
MASK = {"w": True, "stack": False, "b": True}
NUMBERS = {"w": MuonDimensionNumbers(), "stack": MuonDimensionNumbers(2, 0), "b": None}

# fmt: off
VARIED = {
    "rmsprop": [
        {"decay": 0.8, "eps": 0.1, "eps_in_sqrt": False, "momentum": 0.7, "bias_correction": True},
        {"centered": True, "initial_scale": 0.5, "momentum": 0.5, "nesterov": True},
    ],
    "adagrad": [{"initial_accumulator_value": 0.0, "eps": 0.2}],
    "ademamix": [
        {"b1": 0.8, "b2": 0.9, "b3": optax.linear_schedule(0.9, 0.999, 99), "eps": 0.1,
         "alpha": optax.linear_schedule(0.0, 4.0, 50), "eps_root": 0.2, "mu_dtype": jnp.float32,
         "weight_decay": 0.2, "mask": MASK},
    ],
    "lamb": [
        {"b1": 0.8, "b2": 0.9, "eps": 0.1, "eps_root": 0.2, "weight_decay": DECAY, "mask": MASK},
    ],
    "lars": [
        {"trust_coefficient": 0.1},
        {"weight_decay": DECAY, "weight_decay_mask": MASK, "eps": 0.5, "momentum": 0.5,
         "trust_ratio_mask": lambda p: jax.tree.map(lambda x: x.ndim > 1, p), "nesterov": True},
    ],
    "muon": [
        {"weight_decay": 0.2, "adam_weight_decay": 0.1, "adam_learning_rate": 1e-3, "ns_steps": 3,
         "adam_b1": 0.8, "adam_b2": 0.9, "adam_eps_root": 0.1, "mu_dtype": jnp.float32, "eps": 0.1},
        {"ns_coeffs": "dion", "beta": 0.8, "nesterov": False, "adaptive": True,
         "preconditioning": "aol", "muon_weight_dimension_numbers": NUMBERS, "consistent_rms": 0.01,
         "weight_decay": 0.2, "weight_decay_mask": lambda p: jax.tree.map(lambda x: x.ndim > 2, p)},
    ],
}
# fmt: on
each_variation = pytest.mark.parametrize(
    ("name", "options"),
    [pytest.param(name, o, id=f"{name}{i}") for name in VARIED for i, o in enumerate(VARIED[name])],
)
each_name = pytest.mark.parametrize("name", VARIED)


def twin_of(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


@each_name
def test_every_argument_is_optaxs_and_is_varied(name):
    theirs = inspect.signature(twin_of(name)).parameters
    ours = inspect.signature(getattr(quantopt, name)).parameters
    assert list(ours) == [*theirs, "rounding", "codec", "backend", "paged", "shardings"]
    assert all((ours[k].kind, ours[k].default) == (p.kind, p.default) for k, p in theirs.items())
    assert {"learning_rate"}.union(*VARIED[name]) == set(theirs)


@each_variation
def test_follows_its_twin_for_200_steps(name, options):
    twin = run(twin_of(name)(RATE, **options), PARAMS, GRADS)
    ours = run(getattr(quantopt, name)(RATE, **options), PARAMS, GRADS)
    assert_close(ours.params, twin.params, 1e-5)
    assert_close(ours.updates, twin.updates, 1e-4 if name == "muon" else 1e-5)


@each_name
def test_8_bits_step_in_place_under_a_loss_scale(name):
    options, scaled = VARIED[name][0], jax.tree.map(lambda g: 64 * g, GRADS)
    tx = getattr(quantopt, f"{name}8bit")(RATE, **options)
    ours = run(tx, PARAMS, scaled, "apply_gradients", loss_scale=64.0)
    twin = run(twin_of(name)(RATE, **options), PARAMS, GRADS)
    assert relative_error(ours.params["w"] - PARAMS["w"], twin.params["w"] - PARAMS["w"]) < 0.05
    assert all(leaf.in_place for leaf in quantopt.explain(tx, PARAMS).leaves)
    quantopt.check_state(ours.state, tx, PARAMS)


@each_name
@pytest.mark.parametrize(("codec", "most"), [("8bit", 1.07), ("4bit", 0.57)])
def test_bytes_for_each_value(name, codec, most):
    params = jax.ShapeDtypeStruct((768, 3072), jnp.float32)
    state = jax.eval_shape(getattr(quantopt, name)(0.1, codec=codec).init, params)
    (leaf,) = quantopt.memory_report(state).leaves
    assert (leaf.storage, leaf.values % params.size) == (codec, 0)
    assert leaf.nbytes <= most * leaf.values


@each_name
def test_a_running_job_moves_from_optax_and_back(name):
    twin, ours = (
        twin_of(name)(RATE, **VARIED[name][0]),
        getattr(quantopt, name)(RATE, **VARIED[name][0]),
    )
    params, state, _ = run(twin, PARAMS, jax.tree.map(lambda g: g[:5], GRADS))
    grads, update = jax.tree.map(lambda g: g[5], GRADS), jax.jit(step, static_argnums=(0, 1))
    converted = quantopt.convert_state(state, ours, params)
    expected = update(twin, "update", grads, state, params)[0]
    assert_close(update(ours, "update", grads, converted, params)[0], expected, 1e-6)
    back = quantopt.convert_state(converted, twin, params)
    assert_close(update(twin, "update", grads, back, params)[0], expected, 1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (quantopt.sgd(0.1, 0.9), quantopt.lars(0.1)),
        (optax.sgd(0.1, 0.9), quantopt.lars(0.1)),
        (quantopt.lars(0.1), optax.sgd(0.1, 0.9)),
        (optax.rmsprop(0.1), quantopt.rmsprop(0.1, bias_correction=True)),
        (quantopt.lion(0.1), optax.contrib.scale_by_muon()),
    ],
)
def test_moments_that_mean_something_else_are_refused(old, new):
    params = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match=r"of (the same|its own) name"):
        quantopt.convert_state(old.init(params), new, params)


def test_centred_rmsprop_refuses_codes():
    with pytest.raises(ValueError, match=r"centered=True needs codec='float32'.*'8bit'"):
        quantopt.rmsprop8bit(0.1, centered=True)


@pytest.mark.parametrize("name", ["lamb", "lars", "muon"])
def test_norms_span_all_shards_of_a_paged_leaf(name):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
    params, grads = normal((64, 256)), normal((3, 64, 256), 1)
    placed = jax.device_put(params, jax.NamedSharding(mesh, jax.P("a", "b")))
    ours = run(getattr(quantopt, f"{name}8bit")(0.1, paged=True), placed, grads, "apply_gradients")
    twin = run(twin_of(name)(0.1), params, grads)
    assert relative_error(ours.params - params, twin.params - params) < 0.03


def test_muons_temporaries_are_a_layers():
    def temporaries(layers):
        params = jax.ShapeDtypeStruct((layers, 512, 256), jnp.float32)
        tx = quantopt.muon8bit(0.1, muon_weight_dimension_numbers=MuonDimensionNumbers(1, 2))

        def train(params, state):
            return quantopt.apply_gradients(tx, jnp.sin(params), state, params)

        lowered = jax.jit(train, donate_argnums=(0, 1)).lower(
            params, jax.eval_shape(tx.init, params)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes - 4 * params.size

    assert temporaries(32) < 8 * 4 * 512 * 256  # Beyond the gradient itself.


@pytest.mark.parametrize(("name", "field"), [("ademamix", "m2"), ("adagrad", "sum_of_squares")])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.filterwarnings("ignore:quantize_state found")
@pytest.mark.runs_long
def test_slow_averages_neither_stall_nor_drift_in_50000_steps(name, field, fused):
    steady, noise = normal((4096,)), jnp.asarray(normal((1009, 4096), 1))

    def last(tx):
        def body(t, state):
            return tx.update(steady * (1.5 - t / 50_000) + noise[t % 1009], state, steady)[1]

        state = jax.jit(lambda: jax.lax.fori_loop(0, 50_000, body, tx.init(steady)))()
        return np.float64(optax.tree.get(quantopt.decode_state(state, steady), field))

    twin = twin_of(name)(1.0)
    ours, exact = (
        last(getattr(quantopt, f"{name}8bit")(1.0) if fused else quantopt.quantize_state(twin)),
        last(twin),
    )
    assert abs(np.vdot(ours, exact) / np.vdot(exact, exact) - 1) < 0.05
