"""A whole NNX fine-tune, using nothing but what the manual teaches.

It has bfloat16 weights, dropout, clipping, accumulation, an average of the weights, and a resume
from an Orbax checkpoint that is taken in the middle of an accumulation window.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import quantopt

WIDTH, HIDDEN, DEPTH, BATCH = 64, 128, 2, 32
RATE, MAX_NORM, DECAY, WINDOW = 2e-3, 0.5, 0.9, 4
MICRO_BATCHES = 30 * WINDOW
SAVED_AT = 10 * WINDOW + 2


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(WIDTH, HIDDEN, param_dtype=jnp.bfloat16, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, param_dtype=jnp.bfloat16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.dropout(nnx.gelu(self.up(x))))


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.blocks = nnx.List([Block(rngs) for _ in range(DEPTH)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def batch(index, size=BATCH):
    mixing = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
    x = np.random.default_rng([1, index]).normal(size=(size, WIDTH))
    return np.float32(x), np.float32(x + np.tanh(x @ mixing))


def loss_fn(model, x, y):
    return jnp.mean((model(x) - y) ** 2)


def weights_of(model):
    return nnx.as_pure(nnx.state(model, nnx.Param))


def held_out_loss(weights):
    model = Model(0)
    nnx.update(model, weights)
    model.eval()
    return float(nnx.jit(loss_fn)(model, *batch(MICRO_BATCHES, 512)))


@nnx.jit
def average_of(model, optimizer):
    return quantopt.get_ema_weights(nnx.as_pure(optimizer.opt_state), weights_of(model))


TX = optax.chain(quantopt.clip_by_global_norm(MAX_NORM), quantopt.adamw8bit(RATE))
TX = quantopt.accumulate(TX, WINDOW, codec="8bit")
TX = quantopt.ema_weights(TX, decay=DECAY)
STEP = nnx.jit(quantopt.nnx.step_in_backward(loss_fn), donate_argnums=(0, 1))


def start(seed):
    model = Model(seed)
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param)


def train(model, optimizer, first, last):
    for index in range(first, last):
        STEP(model, optimizer, *batch(index))


def distance(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return sum(np.sum((np.float32(x) - np.float32(y)) ** 2) for x, y in pairs) ** 0.5


def bits(model, optimizer):
    def of(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return str(x.dtype), np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

    leaves = jax.tree.leaves_with_path(nnx.state((model, optimizer)))
    return {jax.tree_util.keystr(path): of(x) for path, x in leaves}


@pytest.fixture(scope="module")
def uninterrupted():
    model, optimizer = start(0)
    train(model, optimizer, 0, MICRO_BATCHES)
    return model, optimizer


def test_a_run_resumed_inside_a_window_is_the_same_bit_for_bit(uninterrupted, tmp_path):
    model, optimizer = start(0)
    train(model, optimizer, 0, SAVED_AT)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", nnx.state((model, optimizer)))
        checkpointer.wait_until_finished()
        # Another seed, so the weights and the dropout keys can come only from the checkpoint.
        model, optimizer = start(1)
        restored = checkpointer.restore(tmp_path / "run", nnx.state((model, optimizer)))
    nnx.update((model, optimizer), restored)
    assert optax.tree.get(nnx.as_pure(optimizer.opt_state), "mini_step") == SAVED_AT % WINDOW != 0

    train(model, optimizer, SAVED_AT, MICRO_BATCHES)
    assert bits(model, optimizer) == bits(*uninterrupted)


def test_the_held_out_loss_of_the_average_falls(uninterrupted):
    before = held_out_loss(weights_of(Model(0)))
    after = held_out_loss(average_of(*uninterrupted))
    assert after < 0.5 * before


def average_with_optax(after_step):
    model = Model(0)
    nnx.update(model, optax.tree.cast(weights_of(model), jnp.float32))
    tx = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adamw(RATE))
    optimizer = nnx.Optimizer(model, optax.MultiSteps(tx, WINDOW), wrt=nnx.Param)
    average = weights_of(model)
    for index in range(MICRO_BATCHES):
        optax_step(model, optimizer, *batch(index))
        if (index + 1) % WINDOW == 0:
            nnx.update(model, jax.tree.map(after_step, weights_of(model)))
            average = optax.incremental_update(weights_of(model), average, 1 - DECAY)
    return average


@nnx.jit
def optax_step(model, optimizer, x, y):
    optimizer.update(model, nnx.grad(loss_fn)(model, x, y))


def test_the_result_is_as_close_to_float32_as_rounding_at_random_allows(uninterrupted):
    rng = np.random.default_rng(0)

    def rounded(x):
        bits = np.asarray(x).view(np.uint32) + rng.integers(2**16, size=x.shape, dtype=np.uint32)
        return jnp.asarray((bits & 0xFFFF0000).view(np.float32))

    expected, ideal = average_with_optax(lambda x: x), average_with_optax(rounded)
    average = average_of(*uninterrupted)
    assert distance(average, expected) < 1.1 * distance(ideal, expected)
    assert distance(ideal, expected) < 0.05 * distance(weights_of(Model(0)), expected)
    assert held_out_loss(average) == pytest.approx(held_out_loss(expected), rel=0.01)
