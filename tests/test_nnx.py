"""The NNX step gives what nnx.grad and optimizer.update give, for all that a model holds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, in_new_process, normal
from flax import nnx

import quantopt

X = normal((16, 64))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.dense = nnx.Linear(64, 64, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(64, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.norm(self.dense(x))))


class Model(nnx.Module):
    def __init__(self):
        self.first = Block(nnx.Rngs(0))
        self.stack = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(1), 3)
        )

    def __call__(self, x):
        layers = nnx.scan(nnx.remat(lambda x, block: block(x)), out_axes=nnx.Carry)
        return layers(self.first(x), self.stack)


def loss_fn(model, x, rngs, average):
    y = model(x + 0.1 * rngs.normal(x.shape))
    model.mean = nnx.Intermediate(y.mean())  # A variable that the first step creates.
    loss = jnp.mean((y - 1) ** 2)
    average.update(values=loss)
    return loss, y[0]


def arrays(*objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return jax.tree.map(plain, nnx.as_pure(nnx.state(objects)))


@pytest.mark.parametrize(
    "wrt", [nnx.Param, nnx.All(nnx.Param, nnx.PathContains("stack"))], ids=["all", "some"]
)
def test_dropout_batch_norm_and_arguments_are_kept(wrt):
    tx = optax.chain(quantopt.clip_by_global_norm(0.1), quantopt.adamw(1e-2, eps=1e-3))
    early = quantopt.nnx.step_in_backward(loss_fn, has_aux=True)

    def plain(model, optimizer, *args):
        gradient = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, wrt), has_aux=True)
        (loss, aux), grads = gradient(model, *args)
        optimizer.update(model, grads)
        return loss, aux, optax.tree.norm(grads)

    def train(step):
        model, rngs, average = Model(), nnx.Rngs(2), nnx.metrics.Average()
        optimizer = nnx.Optimizer(model, tx, wrt=wrt)
        step = nnx.jit(step, donate_argnums=(0, 1))
        metrics = [step(model, optimizer, X, rngs, average)[:3] for _ in range(3)]
        return metrics, arrays(model, optimizer, rngs, average)

    ours = train(early)
    assert_close(ours, train(plain), 1e-4)
    assert not np.array_equal(ours[0][0][1] == 0, ours[0][1][1] == 0)
    model = Model()
    args = nnx.Optimizer(model, tx, wrt=wrt), X, nnx.Rngs(2), nnx.metrics.Average()
    assert early.explain(model, *args).leaves[-1].when == "layer by layer"


def test_misuse_is_named():
    @nnx.remat
    def setting(model, x):
        model.kernel[...] *= 2
        return model(x).sum()

    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, quantopt.lion8bit(0.1), wrt=nnx.Param)
    step = quantopt.nnx.step_in_backward(setting)
    with pytest.raises(TypeError, match=r"nnx\.jit"):
        step(model, optimizer, X)
    with pytest.raises(TypeError, match=r"must be an nnx\.Optimizer"):
        step(model, X)
    with pytest.raises(ValueError, match="loss_fn sets kernel"):
        nnx.jit(step)(model, optimizer, X)
    with pytest.raises(TypeError, match="keyword 'x' would go to the optimizer"):
        nnx.jit(step)(model, optimizer, x=X)
    with pytest.raises(TypeError, match="must be a function of the model"):
        quantopt.nnx.step_in_backward(None)


def test_a_plain_attribute_that_the_loss_sets_is_kept():
    def loss_fn(model, x):
        model.seen = True
        return model(x).sum()

    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    optimizer, model.seen = nnx.Optimizer(model, quantopt.lion8bit(0.1), wrt=nnx.Param), False
    nnx.jit(quantopt.nnx.step_in_backward(loss_fn))(model, optimizer, X)
    assert model.seen


def test_explain_takes_shapes():
    def build():
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, quantopt.lion8bit(0.1), wrt=nnx.Param)

    step = quantopt.nnx.step_in_backward(lambda model, x: model(x).sum())
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert step.explain(*nnx.eval_shape(build), shape) == step.explain(*build(), X)


def test_reaching_it_does_not_import_flax():
    script = "import sys, quantopt; quantopt.nnx.step_in_backward; print('flax' in sys.modules)"
    assert in_new_process(script).strip() == "False"
