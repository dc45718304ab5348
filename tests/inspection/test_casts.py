"""A leaf that a restore has cast between floats and codes never makes a finite, wrong step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical, normal, step

import quantopt
from quantopt import Blockwise

FLOATS, CODES = (lambda path, param: "float32"), Blockwise(min_size=0)
each_direction = pytest.mark.parametrize(
    ("saved", "restored"), [(FLOATS, CODES), (CODES, FLOATS)], ids=["to codes", "to floats"]
)
BUILDERS = {
    "adamw": functools.partial(quantopt.adamw, 1e-3),
    "lion xla": functools.partial(quantopt.lion, 1e-3, backend="xla"),
    "paged sgd": functools.partial(quantopt.sgd, 1e-3, 0.9, paged=True),
    "rmsprop": functools.partial(quantopt.rmsprop, 1e-3),
    "quantize_state": functools.partial(quantopt.quantize_state, optax.adan(1e-3)),
}
PARAMS = {"row": normal((8192,)), "table": normal((8, 1024), 1), "tiny": normal((5,), 2)}


def cast(old, new, params):
    """Returns a trained state of ``old``, cast as Orbax casts it for a target from ``new``."""
    state = jax.device_get(jax.jit(old.update)(params, old.init(params), params)[1])
    return jax.tree.map(
        lambda x, like: jax.device_put(x.astype(like.dtype), like.sharding), state, new.init(params)
    )


@each_direction
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_its_updates_are_nan_and_the_cause_can_still_be_found(build, saved, restored):
    tx = build(codec=restored)
    state = cast(build(codec=saved), tx, PARAMS)
    with pytest.raises(ValueError, match=r"params\['row'\] holds \w+ that were cast"):
        tx.update(PARAMS, state, PARAMS)
    update = jax.jit(tx.update)
    for _ in range(2):
        updates, state = update(PARAMS, state, PARAMS)
        assert all(np.isnan(x).all() for x in jax.tree.leaves(updates))
    with pytest.raises(ValueError, match=r"params\['row'\] holds \w+ that were cast"):
        quantopt.check_state(state, tx, PARAMS)


@each_direction
@pytest.mark.parametrize("way", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh_that_takes_no_collective(way, saved, restored):
    kind = jax.sharding.AxisType.Explicit if way == "Explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((8,), ("x",), (kind,))
    params = jax.device_put(PARAMS["table"], jax.NamedSharding(mesh, jax.P(None, "x")))
    tx = quantopt.adamw(1e-3, codec=restored)
    state = cast(quantopt.adamw(1e-3, codec=saved), tx, jnp.asarray(PARAMS["table"]))
    state = jax.device_put(jax.device_get(state), quantopt.state_shardings(tx, params))
    work = functools.partial(step, tx, "apply_gradients")
    if way == "Manual":
        specs = jax.tree.map(lambda x: x.sharding.spec, (params, state, params))
        work = jax.shard_map(work, mesh=mesh, in_specs=specs, out_specs=specs[:2])
    compiled = jax.jit(work).lower(params, state, params).compile()
    assert not any(name in compiled.as_text() for name in ("all-", "collective-"))
    assert np.isnan(compiled(params, state, params)[0]).all()


@pytest.mark.parametrize("codec", [FLOATS, CODES], ids=["floats", "codes"])
def test_a_zeroed_state_is_valid_with_any_count(codec):
    tx = quantopt.adamw(1e-3, codec=codec)
    fresh = (tx.init(PARAMS)[0]._replace(count=jnp.int32(7)),)
    zeroed = (optax.tree.zeros_like(fresh[0])._replace(count=jnp.int32(7)),)
    found, expected = (jax.jit(tx.update)(PARAMS, state, PARAMS) for state in (zeroed, fresh))
    assert_close(found[0], expected[0])
    assert_identical(found[1], expected[1])
