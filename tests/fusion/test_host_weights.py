"""Weights in host memory give the step that they give on the device.

What a GPU's compiler makes of it is checked by tools/compile_gpu.py.
"""

import functools
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import assert_close, assert_identical, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import quantopt
from quantopt._fusion.jaxprs import Graph
from quantopt._inspect import cards

WIDTH, LAYERS = 64, 3
ONE_DEVICE = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())
X = normal((8, WIDTH))
pytestmark = pytest.mark.filterwarnings("ignore:step_in_backward must hold")


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr("quantopt._host.uses.LEAST_SENT", 1024)
    monkeypatch.setattr("quantopt._host.fetcher.AHEAD", 2 * WIDTH * WIDTH)


def weights(dtype=jnp.float32):
    shapes = {"in": (WIDTH, WIDTH), "stack": (LAYERS, WIDTH, WIDTH), "out": (WIDTH, 80)}
    shapes |= {"gain": (WIDTH,), "unread": (WIDTH,)}
    return {k: jnp.asarray(normal(s, i) / 8, dtype) for i, (k, s) in enumerate(shapes.items())}


def layer(x, w):
    return x + jnp.tanh(x @ w.astype(x.dtype)), None


PARTS = {
    "matrix": lambda p, x: jnp.tanh(x @ p["in"]),
    "transposed": lambda p, x: jnp.tanh(x @ p["in"].T.astype(jnp.float32)),
    "gain": lambda p, x: jax.nn.gelu(x * (1 + p["gain"])),
    "scan": lambda p, x: lax.scan(layer, x, p["stack"])[0],
    "checkpointed scan": lambda p, x: lax.scan(jax.checkpoint(layer), x, p["stack"])[0],
    "cast stack": lambda p, x: lax.scan(layer, x, p["stack"].astype(jnp.float32), reverse=True)[0],
    "indices": lambda p, x: lax.fori_loop(0, LAYERS, lambda i, x: layer(x, p["stack"][i])[0], x),
    "checkpoint": lambda p, x: jax.jit(jax.checkpoint(layer))(x, p["in"])[0],
    "branch": lambda p, x: lax.cond(x.sum() > 0, lambda: x @ p["in"], lambda: 2 * x),
    "lookup": lambda p, x: x + p["in"][jnp.arange(8)],
}


def loss_of(parts):
    def loss(params, x):
        x = functools.reduce(lambda x, part: PARTS[part](params, x), parts, x)
        return jnp.mean((x @ params["out"]) ** 2)

    return loss


def clipped(tx):
    return optax.chain(quantopt.clip_by_global_norm(0.1), tx)


ADAMW, PAGED = quantopt.adamw8bit(0.01), quantopt.adamw8bit(0.01, paged=True)
CHAINS = {
    "paged": PAGED,
    "floats": quantopt.adamw(0.01),
    "clipped": clipped(ADAMW),
    "accumulated": quantopt.accumulate(clipped(PAGED), 2, codec="8bit", paged=True),
    "float sum": quantopt.accumulate(clipped(ADAMW), 2),
    "guarded": quantopt.apply_if_finite(PAGED, 2),
    "averaged": quantopt.ema_weights(ADAMW, 0.5),
    "master": optax.chain(ADAMW, quantopt.master_weights()),
    "scaled after": optax.chain(ADAMW, optax.scale(0.5)),
    "Optax": quantopt.in_place(optax.adamw(0.01)),
    "Optax's wrapper": quantopt.in_place(optax.MultiSteps(ADAMW, 2)),
    "quantized Optax": quantopt.quantize_state(optax.adan(0.01)),
    "trust ratio": quantopt.lamb8bit(0.01),
    "Muon": quantopt.muon8bit(0.01),
    "frozen": optax.partition(
        {True: ADAMW, False: optax.set_to_zero()}, {k: k != "in" for k in weights()}
    ),
    "reads new weights": optax.chain(ADAMW, optax.keep_params_nonnegative()),
}


def train(loss, tx, params, *args):
    step = jax.jit(quantopt.step_in_backward(loss, tx, update_norm=True), donate_argnums=(0, 1))
    state = tx.init(params)
    for _ in range(4):
        params, state, metrics = step(params, state, *args)
    return params, metrics


def homes(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree)}


def check(parts, chain, dtype):
    expected = train(loss_of(parts), CHAINS[chain], weights(dtype), X)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "quantopt must fetch")
        found = train(loss_of(parts), CHAINS[chain], quantopt.to_host(weights(dtype)), X)
    assert homes(found[0]) == {"pinned_host"}
    found, expected = jax.device_get((found, expected))
    assert (found[0]["out"] != weights(dtype)["out"]).mean() > 0.5
    assert_close(found[1], expected[1], 1e-5 if dtype == jnp.float32 else 1e-2)
    if dtype == jnp.float32:
        assert_identical(found[0], expected[0])
    else:
        assert_close(found[0], expected[0], 2**-5)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.sampled
def test_every_chain(chain):
    check(
        ["matrix", "checkpointed scan", "gain"],
        chain,
        jnp.bfloat16 if chain == "master" else jnp.float32,
    )


@pytest.mark.wide
@settings(max_examples=int(os.environ.get("QUANTOPT_LOSSES", 6)))
@given(
    parts=st.lists(st.sampled_from(list(PARTS)), min_size=2, max_size=4),
    chain=st.sampled_from(list(CHAINS)),
    dtype=st.sampled_from([jnp.float32, jnp.bfloat16]),
)
def test_random_losses_and_chains(parts, chain, dtype):
    check(parts, chain, dtype)


def test_a_frozen_base_is_fetched_too():
    def loss(adapters, base, x):
        def adapted(x, pair):
            return layer(x, pair[0])[0] + x @ pair[1], None

        return jnp.mean((lax.scan(adapted, x, (base["stack"], adapters))[0] @ base["out"]) ** 2)

    found, expected = (
        train(loss, ADAMW, weights()["stack"], base, X)[0]
        for base in (quantopt.to_host(weights()), weights())
    )
    assert homes(found) == {"device"}
    assert_identical(*jax.device_get((found, expected)))


@pytest.mark.parametrize("is_lora", [False, True])
def test_an_nnx_model(is_lora):
    nnx = pytest.importorskip("flax.nnx")

    def loss(model, x):
        x = nnx.scan(lambda x, each: jnp.tanh(each(x)), out_axes=nnx.Carry)(x, model.layers)
        return jnp.mean(model.norm(model.dropout(x)) ** 3)

    def run(place):
        make = nnx.vmap(lambda key: nnx.LoRALinear(WIDTH, WIDTH, lora_rank=4, rngs=nnx.Rngs(key)))
        model = nnx.Dict(
            layers=make(jax.random.split(jax.random.key(0), LAYERS)),
            dropout=nnx.Dropout(0.1, rngs=nnx.Rngs(0)),
            norm=nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)),
        )
        model = place(model)
        optimizer = nnx.Optimizer(model, PAGED, wrt=nnx.LoRAParam if is_lora else nnx.Param)
        step = nnx.jit(quantopt.nnx.step_in_backward(loss), donate_argnums=(0, 1))
        for _ in range(3):
            step(model, optimizer, X)
        model.eval()
        return nnx.state(model, nnx.Param), jax.jit(quantopt.with_host_weights(loss))(model, X)

    found, expected = run(quantopt.to_host), run(lambda model: model)
    assert homes(found[0]) == {"pinned_host"}
    assert_close(*jax.device_get((found, expected)), 1e-6)


def test_an_evaluation():
    loss = loss_of([part for part in PARTS if part != "indices"])
    evaluate = quantopt.with_host_weights(loss)
    found = jax.jit(evaluate)(quantopt.to_host(weights()), x=X)
    np.testing.assert_allclose(found, loss(weights(), X), rtol=1e-5)
    with pytest.raises(TypeError, match="only under jit"):
        evaluate(quantopt.to_host(weights()), X)


WHOLE = {
    "slice": lambda p, x: (x @ p["stack"][0] @ p["stack"][1]).sum(),
    "scan": lambda p, x: lax.scan(layer, x, p["stack"].swapaxes(1, 2))[0].sum(),
    "checkpoint": jax.checkpoint(loss_of(["matrix", "scan"])),
}


@pytest.mark.parametrize("cause", WHOLE)
def test_what_is_fetched_whole_is_named(cause):
    shapes = quantopt.to_host(jax.eval_shape(weights))
    step, message = quantopt.step_in_backward(WHOLE[cause], ADAMW), f"{cause} fetches"
    assert message in {row.name: row.why for row in step.explain(shapes, X).leaves}["stack"]
    with pytest.warns(RuntimeWarning, match=f"For stack, one \\w*{message}"):
        jax.eval_shape(step, shapes, jax.eval_shape(ADAMW.init, shapes), X)
    frozen = quantopt.step_in_backward(lambda x, base: WHOLE[cause](base, x), ADAMW)
    assert "args[0]['stack']" in repr(frozen.explain(X, shapes))


def test_on_a_gpu_no_copy_can_start_far_ahead_of_its_use():
    def loss(layers, x):
        return functools.reduce(lambda x, w: layer(x, w)[0], layers, x).sum()

    layers = quantopt.to_host([jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)] * 6)
    with cards.aimed_at(cards.CARDS["H100"]):
        jaxpr = jax.make_jaxpr(quantopt.with_host_weights(loss))(layers, X)
    copies = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "device_put"]
    assert len(copies) == 6 and copies[1] in Graph(jaxpr).needed_for(copies[-1:])


@pytest.mark.parametrize("part", ["matrix", "scan"])
def test_large_residuals_go_to_the_host(part, monkeypatch):
    def arrays_on_host():
        params = quantopt.to_host(weights())
        step = quantopt.step_in_backward(loss_of([part]), quantopt.sgd(0.1))
        return str(jax.make_jaxpr(step)(params, quantopt.sgd(0.1).init(params), X)).count("<host>")

    with_residuals = arrays_on_host()
    monkeypatch.setattr("quantopt._host.uses.LEAST_SENT", 1 << 30)
    assert with_residuals > arrays_on_host()


def test_a_usual_model_is_not_warned_of():
    step = quantopt.step_in_backward(loss_of(["matrix", "scan", "gain"]), ADAMW)
    assert "host" not in repr(step.explain(quantopt.to_host(weights()), X))


def test_orbax_restores_to_the_host(tmp_path):
    params = quantopt.to_host(jax.device_get(weights()))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "1", params)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "1", quantopt.to_host(jax.eval_shape(weights)))
    assert homes(train(loss_of(["scan"]), PAGED, restored, X)[0]) == {"pinned_host"}


@pytest.mark.parametrize("place", [quantopt.to_host, lambda x: jax.device_put(x, ONE_DEVICE)])
def test_each_length_of_batch_is_compiled_once(place):
    tx, lowered = CHAINS["accumulated"], []
    step = jax.jit(quantopt.step_in_backward(loss_of(["matrix"]), tx), donate_argnums=(0, 1))
    params = place(weights())
    state = tx.init(params)

    def listen(event, seconds, fun_name="", **_):
        lowered.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for length in 8, 8, 4, 8, 4:
            params, state, _ = step(params, state, X[:length])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(lowered) == 2


def test_outside_jit_they_can_be_stepped_and_averaged():
    def average(params):
        tx = quantopt.ema_weights(optax.adamw(0.01), 0.5)
        params, state = quantopt.apply_gradients(tx, weights(), tx.init(params), params)
        return quantopt.get_ema_weights(state, params)

    found = average(quantopt.to_host(weights()))
    assert homes(found) == {"pinned_host"}
    assert_close(*jax.device_get((found, average(weights()))), 1e-6)


def test_a_mesh_is_refused():
    placed = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P())
    with pytest.raises(ValueError, match="only one device, but gain lies on 2"):
        quantopt.to_host(jax.device_put(weights(), placed))
    params = jax.device_put(weights(), placed.with_memory_kind("pinned_host"))
    with pytest.raises(ValueError, match=r"only one device, but params\['gain'\]"):
        train(loss_of(["scan"]), ADAMW, params, X)
