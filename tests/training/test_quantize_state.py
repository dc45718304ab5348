"""Any Optax optimizer, with its moments as codes."""

import functools
import pickle
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical, normal, relative_error, run
from every_optax import EVERY_OPTAX, with_extras

import quantopt
from quantopt._engine.moments import our_states

pytestmark = pytest.mark.filterwarnings("ignore:quantize_state found")

# Each letter of Python's language reference is predicted from the one before.
TEXT = np.frombuffer("".join(topics[name] for name in sorted(topics)).encode(), np.uint8) % 128
PAIRS = np.stack([TEXT[:-1], TEXT[1:]], 1)[np.random.default_rng(0).permutation(len(TEXT) - 1)]
HELD_OUT, BATCHES = PAIRS[:4096], PAIRS[4096 : 4096 + 200 * 64].reshape(200, 64, 2)
PARAMS = {"in": 0.3 * normal((128, 64), 1), "out": 0.1 * normal((64, 128), 2)}
# What the design leaves in floats, or has no moments at all.
UNROUNDED = {
    "cocob",
    "dog",
    "dowg",
    "fromage",
    "lbfgs",
    "madgrad",
    "noisy_sgd",
    "polyak_sgd",
    "rprop",
}
UNROUNDED |= {"sign_sgd", "signum", "optimistic_gradient_descent", "schedule_free_sgd"}
RATES = {"adadelta": 10.0, "adagrad": 0.3, "sm3": 0.1, "sgd": 0.3, "lars": 3.0, "momo": 1.0}
RATES |= {"acprop": 3e-3}
RATES |= {"prodigy": 1.0, "dadapt_adamw": 0.1, "lion": 2e-3, "simplified_ademamix": 1e-4}
OPTIONS = {"dadapt_adamw": {"estim_lr0": 0.05}}


def loss(params, pairs):
    logits = jnp.tanh(params["in"][pairs[:, 0]]) @ params["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, pairs[:, 1]).mean()


def train(tx, batches):
    tx = optax.with_extra_args_support(tx)

    def body(held, batch):
        objective = functools.partial(loss, pairs=batch)
        value, grads = jax.value_and_grad(objective)(held[0])
        updates, state = tx.update(grads, held[1], held[0], value=value, obj_fn=objective)
        return (optax.apply_updates(held[0], updates), state), None

    return jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), batches)[0][0]


@pytest.mark.parametrize("name", EVERY_OPTAX)
@pytest.mark.runs_long
@pytest.mark.sampled
def test_every_optax_optimizer_trains_as_in_float32(name):
    build = EVERY_OPTAX[name]
    plain = build.func(RATES.get(name, *build.args), **build.keywords | OPTIONS.get(name, {}))
    ours = quantopt.quantize_state(plain)
    leaves = quantopt.memory_report(jax.eval_shape(ours.init, PARAMS)).leaves
    assert bool(leaves) == (name not in UNROUNDED)
    if not leaves:  # The same program gives the same bits.
        programs = (jax.make_jaxpr(functools.partial(train, tx))(BATCHES) for tx in (ours, plain))
        assert len(set(map(str, programs))) == 1
        return
    assert all(leaf.nbytes <= 1.07 * leaf.values for leaf in leaves if leaf.values > 1)
    both = jax.jit(lambda batches: [loss(train(tx, batches), HELD_OUT) for tx in (ours, plain)])
    coded, exact = both(BATCHES)
    assert exact < 4.5 and coded < 1.01 * exact


@pytest.mark.parametrize(
    "name", ["adan", "yogi", "adamax", "adadelta", "schedule_free_adamw", "prodigy"]
)
def test_a_donated_step_needs_less_memory(name):
    params = [jax.ShapeDtypeStruct((512, 1024), jnp.float32)] * 8

    def peak(tx):
        def step(params, state, grads):
            return quantopt.apply_gradients(tx, grads, state, params)

        state = jax.eval_shape(tx.init, params)
        used = (
            jax.jit(step, donate_argnums=(0, 1))
            .lower(params, state, params)
            .compile()
            .memory_analysis()
        )
        held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
        return held + used.temp_size_in_bytes

    plain = EVERY_OPTAX[name]()
    assert peak(quantopt.quantize_state(plain)) < peak(plain)


class Own(NamedTuple):
    mean: Any
    anchor: Any


OWN = optax.GradientTransformation(
    lambda params: Own(optax.tree.zeros_like(params), params),
    lambda grads, state, params: (
        (mean := optax.incremental_update(grads, state.mean, 0.1)),
        Own(mean, state.anchor),
    ),
)


def test_fields_describes_a_users_state_and_explain_lists_the_rest():
    tx = quantopt.quantize_state(OWN, "4bit", fields={Own: {"mean": "signed"}}, paged=True)
    grads = jax.tree.map(lambda x: np.stack([x] * 20), PARAMS)
    ours, exact = run(tx, PARAMS, grads), run(OWN, PARAMS, grads)
    assert relative_error(ours.updates["in"], exact.updates["in"]) < 0.3
    assert_identical(ours.state.anchor, PARAMS)
    row = quantopt.explain(tx, PARAMS).leaves[0]
    assert row.codec == "4bit" and row.why.endswith("kept as floats: anchor")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {Own: {"maen": "signed"}}}, r"'maen'.*\['mean', 'anchor'\]"),
        ({"fields": {Own: {"mean": "average"}}}, r"'average'.*'signed'"),
        ({"fields": {optax.EmaState: {"ema": "signed"}}}, r"\['EmaState'\], which the state"),
        ({"codec": "float32"}, "would quantize nothing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(quantopt.quantize_state(OWN, **options).init, PARAMS)


def test_it_points_to_a_fused_optimizer():
    with pytest.warns(UserWarning, match="ScaleByLionState.*lion"):
        jax.eval_shape(quantopt.quantize_state(optax.lion(0.1)).init, PARAMS)


def test_its_state_is_read_edited_converted_and_pickled():
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adamax(0.1))
    tx, exact = quantopt.quantize_state(plain), plain.update(PARAMS, plain.init(PARAMS))[1]
    with pytest.raises(ValueError, match=r"ScaleByAdamState\.mu.*convert_state"):
        tx.update(PARAMS, exact)
    state = pickle.loads(pickle.dumps(quantopt.convert_state(exact, tx, PARAMS)))
    assert len(our_states(state)) == 2
    quantopt.check_state(state, tx, PARAMS)
    assert_close(quantopt.decode_state(state, PARAMS), exact, 0.03)
    assert_close(quantopt.convert_state(state, plain, PARAMS), exact, 0.03)
    reset = quantopt.map_moments(lambda path, name, x: x * (name == "nu"), state, tx, PARAMS)
    moments = quantopt.decode_state(reset, PARAMS)[1][0]
    assert not moments.mu["in"].any() and moments.nu["in"].all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_no_optimizers_state_changes_its_dtypes(dtype):
    params = jnp.ones((64, 64), dtype)
    for name, build in EVERY_OPTAX.items():
        plain = build()
        tx = quantopt.quantize_state(plain)
        step = functools.partial(with_extras, tx)
        try:
            old = jax.eval_shape(tx.init, params)
            new = jax.eval_shape(step, params, old, params)[1]
        except (ValueError, TypeError):  # Then Optax must refuse these weights too.
            with pytest.raises((ValueError, TypeError)):
                with_extras(plain, params, plain.init(params), params)
            continue
        before, after = ([x.dtype for x in jax.tree.leaves(state)] for state in (old, new))
        assert before == after, name
