"""A Haliax model with stacked layers, on four devices that cut the blocks of its state."""

import equinox as eqx
import haliax as hax
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import quantopt

SIZES = {"batch": 16, "vocab": 301, "embed": 128, "mlp": 384, "layers": 2}
Batch, Vocab, Embed, Mlp, Layers = (hax.Axis(name, size) for name, size in SIZES.items())
MAPPING, STEPS = {"embed": "data"}, 40


class Block(eqx.Module):
    mlp: hax.nn.MLP

    @staticmethod
    def init(key):
        return Block(hax.nn.MLP.init(Embed, Embed, Mlp, depth=1, key=key))

    def __call__(self, x):
        return x + self.mlp(x)


def new_model(key):
    keys = jax.random.split(key, 1 + Layers.size)
    blocks = hax.nn.Stacked.init(Layers, Block)(keys[1:])
    return hax.nn.Embedding.init(Vocab, Embed, key=keys[0]), blocks


def loss(model, tokens):
    table, blocks = model
    logits = table.unembed(blocks.fold(table.embed(tokens)))
    return hax.nn.cross_entropy_loss(logits, Vocab, hax.nn.one_hot(tokens * 7 % 50, Vocab)).scalar()


def start(tx):
    model = hax.named_jit(new_model, MAPPING)(jax.random.key(0))
    return model, hax.named_jit(tx.init, MAPPING)(model)


def train(tx, model, state, first, last):
    @hax.named_jit(axis_resources=MAPPING)
    def step(model, state, tokens):
        updates, state = tx.update(jax.grad(loss)(model, tokens), state, model)
        return eqx.apply_updates(model, updates), state

    for i in range(first, last):
        model, state = step(model, state, hax.random.randint(jax.random.key(i), Batch, 0, 301))
    return model, state


def score(model):
    return float(hax.named_jit(loss, MAPPING)(model, hax.arange(Vocab).rename({"vocab": "batch"})))


def test_it_trains_resumes_and_takes_over_from_optax(tmp_path, manual, compare, on_one_device):
    tx, old_tx = quantopt.adamw8bit(1e-3), optax.adamw(1e-3)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "data")):
        ours, theirs = (train(each, *start(each), 0, STEPS) for each in (tx, old_tx))
        compare(*((on_one_device(state), score(model)) for model, state in (ours, theirs)))
        assert score(ours[0]) < 0.9 * score(start(tx)[0])

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "half", train(tx, *start(tx), 0, STEPS // 2))
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "half", start(tx))
        jax.tree.map(np.testing.assert_array_equal, train(tx, *restored, STEPS // 2, STEPS), ours)

        model, old = train(old_tx, *start(old_tx), 0, STEPS // 2)
        state = manual("Haliax", **globals(), optax_state=old, tx=tx, model=model, mapping=MAPPING)[
            "state"
        ]
        moved = train(tx, model, state, STEPS // 2, STEPS)
        assert score(moved[0]) == pytest.approx(score(theirs[0]), rel=1e-3)
