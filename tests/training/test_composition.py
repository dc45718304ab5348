"""The optimizers inside Optax's wrappers and inside other libraries."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    CODECS,
    OPTIMIZERS,
    assert_close,
    assert_identical,
    each_backend,
    each_codec,
    init,
    make_params,
    noise_like,
    normal,
    relative_error,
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
    "lion": {"learning_rate": 0.1, "codec": "4bit"},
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


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_keeps_its_types_inside_all_the_wrappers(name):
    """Tracing is enough: a wrapper's ``cond`` and the ``scan`` both refuse a changed type."""
    params = optax.LookaheadParams.init_synced(make_params())
    for codec in CODECS:
        tx = getattr(quantopt, name)(**OPTIMIZERS[name], codec=codec)
        for wrapper in ("partition", "masked", "schedule_free", "multi_steps", "apply_if_finite"):
            tx = WRAPPERS[wrapper](tx)
        grads = noise_like(params.fast, steps=2)
        end = jax.eval_shape(functools.partial(scan, optax.lookahead(tx, 2, 0.5)), params, grads)
        assert optax.tree.get_all_with_path(end.state, "format")


@each_codec
def test_frozen_leaves_take_no_state(codec):
    ours = quantopt.adamw(1e-2, codec=codec)
    params = {"dense": make_params()["dense"], "scale": normal((64, 128))}
    end = run(WRAPPERS["partition"](ours), params, noise_like(params, steps=2))
    alone = jax.eval_shape(ours.init, params["dense"])
    assert [x.shape for x in jax.tree.leaves(end.state)] == [
        x.shape for x in jax.tree.leaves(alone)
    ]
    assert_identical(end.params["scale"], params["scale"])


@each_codec
@each_backend
def test_a_bad_step_leaves_the_state_as_it_was(backend, codec):
    tx = optax.apply_if_finite(quantopt.adamw(0.1, codec=codec, backend=backend), 3)
    params = normal((21, 203))
    update = jax.jit(tx.update, donate_argnums=1)
    _, state = update(params, init(tx, params), params)
    before = jax.tree.map(np.array, state.inner_state)
    updates, state = update(np.where(params > 3, np.nan, params), state, params)
    assert not np.any(updates)
    assert_identical(state.inner_state, before)


@each_backend
def test_skipped_steps_leave_codes_alone(backend):
    params = jnp.ones(4096, jnp.bfloat16)
    tx = optax.apply_if_finite(optax.MultiSteps(quantopt.lion8bit(0.1, backend=backend), 4), 3)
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


def test_a_changed_rate_or_beta_compiles_nothing_with_codes():
    tx, params = optax.inject_hyperparams(quantopt.lion8bit)(1e-3), np.zeros(4096, np.float32)
    ones = np.ones_like(params)
    update = jax.jit(chex.assert_max_traces(lambda g, state: tx.update(g, state, params), n=1))
    _, state = update(ones, init(tx, params))
    for rate, b1, expected in [(0.5, 0.999, -0.5), (0.25, 0.5, 0.25)]:
        changed = optax.tree.set(state, learning_rate=jnp.float32(rate), b1=jnp.float32(b1))
        assert_identical(update(-ones, changed)[0], expected * ones)


def test_injected_hyperparameters_explain_their_traps():
    params = jnp.ones(4096, jnp.bfloat16)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(quantopt.adam8bit)(1e-3).init(params)
    options = {"hyperparam_dtype": jnp.float32}
    tx = optax.inject_hyperparams(quantopt.lion, "codec", **options)
    tx = tx(1.0, weight_decay=0.0, codec=lambda *_: "8bit")
    assert (jax.jit(tx.update)(params, tx.init(params), params)[0] == -1).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_traced_hyperparameters_with_codes(name):
    build, args = getattr(quantopt, f"{name}8bit"), OPTIMIZERS[name]
    params = make_params()["dense"]["kernel"]
    grads = noise_like(params, steps=4)
    injected = run(optax.inject_hyperparams(build)(**args), params, grads)
    assert quantopt.memory_report(injected.state).quantized_fraction == 1
    plain = run(build(**args), params, grads)
    assert relative_error(injected.params - params, plain.params - params) < 0.02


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
