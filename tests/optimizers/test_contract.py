"""What Optax demands of its own optimizers, demanded of each of ours, with each codec."""

import inspect
import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from cases import BY_RULE, OPTIMIZERS, assert_identical
from kernel_cases import WITHOUT_OPTIMIZER

import quantopt
from quantopt.ops import rules

CODECS = ["float32", quantopt.Blockwise(8, 16, 0), quantopt.Blockwise(4, 16, 0)]
TARGET = np.linspace(-1, 1, 24, dtype=np.float32)
each_name = pytest.mark.parametrize("name", OPTIMIZERS)


def build(name, codec):
    return getattr(quantopt, name)(**OPTIMIZERS[name], codec=codec)


def test_the_table_has_every_optimizer():
    assert {name + bits for name in OPTIMIZERS for bits in ("", "8bit")} == {
        *quantopt.optimizers.BY_NAME
    }
    assert set(quantopt.optimizers.BY_NAME) < set(quantopt.__all__)
    assert set(BY_RULE) == set(rules.ALL) - set(WITHOUT_OPTIMIZER)


@pytest.mark.parametrize("name", quantopt.optimizers.BY_NAME)
def test_its_help_stands_alone(name):
    build = getattr(quantopt, name)
    assert build.__name__ == name and pickle.loads(pickle.dumps(build)) is build
    assert f">>> tx = quantopt.{name}(" in build.__doc__
    for argument in inspect.signature(build).parameters:
        assert f"\n    {argument}: " in build.__doc__


@each_name
def test_it_finds_a_minimum(name):
    def minimize(tx):
        def body(_, carry):
            x, state = carry
            # Other transformations' extra arguments must be tolerated.
            updates, state = tx.update(2 * (x - TARGET), state, x, value=0.0, unknown=None)
            return optax.apply_updates(x, updates), state

        return jax.lax.fori_loop(0, 1500, body, (jnp.ones(24), tx.init(TARGET)))[0]

    for end in jax.jit(lambda: [minimize(build(name, codec)) for codec in CODECS])():
        np.testing.assert_allclose(end, TARGET, atol=3e-2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@each_name
def test_types_and_structure_never_change(name, dtype):
    params = {"a": jnp.ones(24, dtype), "b": None, "c": optax.MaskedNode()}
    for codec in CODECS:
        tx = build(name, codec)
        state = jax.eval_shape(tx.init, params)
        updates, after = jax.eval_shape(tx.update, params, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes((updates, after), (params, state))


@each_name
def test_tree_utils_find_the_fields(name):
    tx, params = build(name, CODECS[1]), {"a": TARGET, "b": np.float32(1)}
    state = optax.tree.set(tx.init(params), count=jnp.int32(5))
    assert {int(count) for _, count in optax.tree.get_all_with_path(state, "count")} == {5}
    if name == "muon":  # As in Optax, partition masks what map_params would have to match.
        return
    labels = optax.tree.map_params(
        tx, lambda _, label: label, state, {"a": "A", "b": "B"}, transform_non_params=lambda _: "-"
    )
    leaves = "".join(jax.tree.leaves(labels))
    assert re.fullmatch(r"-+(AB)+-+", leaves)


def test_the_count_saturates():
    tx = build("adam", CODECS[1])
    state = optax.tree.set(tx.init(TARGET), count=jnp.int32(2**31 - 1))
    updates, state = tx.update(TARGET, state)
    assert state[0].count == 2**31 - 1 and np.isfinite(updates).all()


class Variants(parameterized.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    @parameterized.parameters(*OPTIMIZERS)
    def test_one_step(self, name):
        tx = build(name, CODECS[1])
        state = self.variant(tx.init)(TARGET)
        assert_identical(state, tx.init(TARGET))
        updates, _ = self.variant(tx.update)(TARGET, state, TARGET)
        twin = build(name, "float32")
        expected, _ = twin.update(TARGET, twin.init(TARGET), TARGET)
        # Adagrad's first step already reads a rounded value: its initial sum.
        chex.assert_trees_all_close(updates, expected, rtol=1e-3 if name == "adagrad" else 1e-4)
