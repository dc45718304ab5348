"""The optimizers inside Optax's wrappers, inside other libraries, and in checkpoints."""

import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import (
    CORE,
    assert_close,
    assert_identical,
    each_case,
    make_params,
    noise_like,
    run,
    scan,
)
from flax import nnx
from flax.training.train_state import TrainState

import quantopt

LABELS = {"dense": "train", "scale": "frozen"}
WRAPPERS = {
    "multi_steps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "masked": lambda tx: optax.masked(tx, {"dense": True, "scale": False}),
    "partition": lambda tx: optax.partition({"train": tx, "frozen": optax.set_to_zero()}, LABELS),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 1e-2),
}
CONFIGS = {
    "lion8bit": {"learning_rate": 0.1},
    "sgd8bit": {"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    "adamw8bit": {"learning_rate": {"schedule": "ramp", "learning_rate": 1, "warmup_steps": 4}},
    "labml.AdaBelief": {"codec": "8bit", "amsgrad": True},
    "bitsandbytes.Lion8bit": {"percentile_clipping": 5, "block_wise": False},
    "openai_adam8bit": {"learning_rate": 1, "schedule": "warmup_cosine", "warmup": 0.1}
    | {"t_total": 9, "max_grad_norm": 1, "l2": 0.1},
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_inside_a_wrapper(wrap):
    params = make_params()
    grads = noise_like(params, steps=6)
    expected = run(wrap(optax.adamw(1e-2)), params, grads).params
    assert_close(run(wrap(quantopt.adamw8bit(1e-2)), params, grads).params, expected, 2e-3)


def test_skipped_steps_leave_codes_alone():
    params = jnp.ones(4096, jnp.bfloat16)
    tx = optax.apply_if_finite(optax.MultiSteps(quantopt.lion8bit(0.1), 4), 3)
    update, state = jax.jit(tx.update), tx.init(params)
    for i in range(4):
        updates, after = update(params.at[0].set(jnp.nan), state, params)
        assert_identical(after.inner_state, state.inner_state)
        updates, state = update(params, state, params)
        assert bool(updates.any()) == bool(optax.tree.get(state, "mu").any()) == (i == 3)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
    ],
    ids=["x64", "strict", "rank"],
)
def test_jax_settings_change_nothing(setting):
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), make_params())
    grads = noise_like(params, steps=3)
    group = [quantopt.from_config(name, **options) for name, options in CONFIGS.items()]

    def train():
        return jax.jit(lambda: [scan(tx, params, grads).params for tx in group])()

    expected = train()
    with setting():
        found = train()
    assert_close(found, expected, 1e-2)


def test_injected_hyperparameters_explain_their_traps():
    params = jnp.ones(4096, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(quantopt.adam8bit)(1e-3).init(params)
    options = {"hyperparam_dtype": jnp.float32}
    with pytest.raises(TypeError, match="static_args"):
        optax.inject_hyperparams(quantopt.lion, **options)(1.0, codec=lambda *_: "8bit").init(
            params
        )
    tx = optax.inject_hyperparams(quantopt.lion, "codec", **options)(1.0, codec=lambda *_: "8bit")
    assert jax.jit(tx.update)(params, tx.init(params), params)[0][0] == -1


@pytest.mark.parametrize("name", quantopt.alias.BY_NAME)
def test_every_optimizer_takes_traced_hyperparameters(name):
    build = getattr(quantopt, name)
    args = {"sgd": (0.1, 0.9), "ope": (0.1, "warmup_cosine", 0.5, 4)}.get(name[:3], (0.1,))
    params = make_params()["dense"]["bias"]
    grads = noise_like(params, steps=8)
    injected = run(optax.inject_hyperparams(build)(*args), params, grads).params
    assert_close(injected, run(build(*args), params, grads).params, 1e-3)


def test_lookahead_and_train_state():
    params = make_params()

    def train(inner):
        tx = optax.lookahead(inner, 2, 0.5)
        slow = run(tx, optax.LookaheadParams.init_synced(params), noise_like(params, steps=4))
        state = TrainState.create(apply_fn=None, params=params, tx=inner)
        step = jax.jit(lambda state: state.apply_gradients(grads=noise_like(params)))
        return slow.params.slow, step(step(state)).params

    assert_close(train(quantopt.adamw8bit(1e-2)), train(optax.adamw(1e-2)), 2e-3)


def test_nnx():
    def train(tx):
        model = nnx.Linear(64, 128, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: (m(jnp.eye(64)) ** 2).sum())(model))

        for _ in range(3):
            step(model, optimizer)
        return model.kernel[...], optimizer

    def codec(path, param):
        return "8bit" if path[-1].key == "kernel" else "float32"

    kernel, optimizer = train(quantopt.adamw(1e-2, codec=codec))
    assert_close(kernel, train(optax.adamw(1e-2))[0], 5e-3)
    assert quantopt.memory_report(optimizer.opt_state).quantized_fraction > 0.95


def test_equinox():
    model = eqx.nn.MLP(64, 1, 64, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    grads = eqx.filter_grad(lambda m: m(jnp.ones(64))[0])(model)
    mask = jax.tree.map(lambda p: p.ndim > 1, params)
    ours, twin = (
        tx.update(grads, tx.init(params), params)[0]
        for tx in (quantopt.lion8bit(0.1, mask=mask), optax.lion(0.1, mask=mask))
    )
    assert_close(ours, twin)


def through_orbax(state, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


@each_case(CORE)
def test_a_restored_run_continues_bit_for_bit(case, tmp_path):
    tx, params = case.make(codec="8bit"), make_params()
    five = jax.jit(lambda p, s: scan(tx, p, noise_like(params, steps=5), state=s)[:2])
    params, state = five(params, tx.init(params))
    target = tx.init(params)
    for restored in (
        through_orbax(state, target, tmp_path),
        flax.serialization.from_bytes(target, flax.serialization.to_bytes(state)),
        pickle.loads(pickle.dumps(state)),
    ):
        assert_identical(five(params, restored), five(params, state))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s, p: quantopt.adam(1.0).init(p),
        lambda s, p: quantopt.adam(1.0, codec=quantopt.Blockwise(block_size=64)).init(p),
        lambda s, p: optax.tree.cast(s, jnp.bfloat16),
        lambda s, p: quantopt.adam8bit(1.0).init({"w": p["w"].T}),
    ],
    ids=["codec", "block_size", "cast", "reshaped"],
)
def test_other_state_is_never_misread(spoil):
    tx, params = quantopt.adam8bit(1.0), {"w": np.ones((8, 1024), np.float32)}
    with pytest.raises(ValueError, match=r"params\['w'\].*convert_state"):
        tx.update(params, spoil(tx.init(params), params), params)
