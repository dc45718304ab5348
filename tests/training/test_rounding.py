"""16-bit weights keep moving, by default and whatever the order of a chain's links."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_identical, each_path, make_params, noise_like, normal, run, step

import quantopt
from quantopt.ops import stochastic
from quantopt.ops.backends.base import INTERPRET_VARIABLE

each_kernel = pytest.mark.parametrize("backend", ["cpu", "xla", "pallas"])


@pytest.fixture(autouse=True)
def _interpret(monkeypatch):
    monkeypatch.setenv(INTERPRET_VARIABLE, "1")


def means(tx, path, params, grads, steps=1000):
    def body(_, carry):
        return step(tx, path, grads, carry[1], carry[0])

    end, _ = jax.jit(lambda: jax.lax.fori_loop(0, steps, body, (params, tx.init(params))))()
    return np.array([np.float64(leaf).mean() for leaf in end])


@each_path
@each_kernel
def test_small_steps_add_up(backend, path):
    params = [jnp.ones(4096, jnp.bfloat16), jnp.ones(999, jnp.bfloat16), -jnp.ones(999, "float16")]
    tx = quantopt.lion8bit(1e-4, weight_decay=0.0, backend=backend)
    np.testing.assert_allclose(means(tx, path, params, params), [0.9, 0.9, -0.9], atol=1e-3)


@each_path
def test_rounding_to_nearest_loses_them(path):
    params = [jnp.ones(4096, jnp.bfloat16)]
    assert means(quantopt.lion8bit(1e-4, rounding="nearest"), path, params, params) == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32], ids=["half", "wide"])
def test_the_exact_update_is_there_for_a_float32_copy(dtype):
    params, grads = jnp.ones(4096, jnp.bfloat16), jnp.ones(4096, dtype)
    for tx, given in [
        (quantopt.sgd8bit(2**-12, 0.9, rounding="nearest"), params),
        (quantopt.sgd8bit(2**-12, 0.9), None),
    ]:
        total = jax.jit(lambda p, tx=tx, given=given: p + tx.update(grads, tx.init(p), given)[0])
        assert (jax.jit(tx.update)(grads, tx.init(params), given)[0] == -(2**-12)).all()
        assert (total(params) == dtype(1 - 2**-12)).all()


@each_path
@pytest.mark.parametrize("name", ["lamb", "lars", "muon", "rmsprop"])
def test_optimizers_of_several_stages_round_in_their_last(name, path):
    options = {"rmsprop": {"momentum": 0.5}, "lars": {"trust_coefficient": 1.0}}.get(name, {})
    ours = getattr(quantopt, name)(1e-4, **options)
    twin = getattr(optax.contrib if name == "muon" else optax, name)(1e-4, **options)
    wide = [jnp.full((64, 64), 1.5), jnp.full(4096, 1.5)]
    half = optax.tree.cast(wide, "bfloat16")
    moved = 1.5 - means(ours, path, half, half, 100), 1.5 - means(twin, path, wide, wide, 100)
    np.testing.assert_allclose(*moved, rtol=0.03, atol=2e-5)


ADAM, HALVE = quantopt.adam8bit(2e-3), optax.scale(0.5)
ROUND, MASTER = quantopt.round_stochastically(), quantopt.master_weights()


@pytest.mark.parametrize(
    "links",
    [
        (ADAM, HALVE),
        (ADAM, MASTER, HALVE),
        (ROUND, optax.sgd(2e-3), optax.scale_by_schedule(lambda count: 0.5)),
        (MASTER, ADAM, quantopt.clip_by_global_norm(1e-3 * 8192**0.5)),
        (optax.apply_if_finite(optax.chain(ADAM, MASTER), 3), HALVE),
        (optax.GradientTransformation(ADAM.init, jax.jit(ADAM.update)), HALVE),
    ],
    ids=["scale", "master", "first", "master first", "branch", "jit"],
)
def test_in_place_rounds_once_at_the_end(links):
    params = [jnp.ones(8192, jnp.bfloat16)]
    tx = quantopt.in_place(optax.chain(*links))
    assert means(tx, "update", params, params, 200) == pytest.approx(0.8, abs=3e-3)


def test_a_later_rounding_draws_apart_from_the_optimizers():
    """With the same draws, the weights that the first rounding moves would all move again."""
    params, tx = [jnp.ones(1 << 16, jnp.bfloat16)], optax.chain(ADAM, optax.scale(0.25), ROUND)
    for steps in 1, 100:
        assert 1 - means(tx, "update", params, params, steps) == pytest.approx(5e-4 * steps, 0.04)


@pytest.mark.parametrize(("library", "path"), [(optax, "apply_gradients"), (quantopt, "update")])
def test_weights_that_move_between_real_steps_get_fresh_draws(library, path):
    """With one draw for a whole window, a few weights would make all of everyone's moves."""
    tx = optax.chain(quantopt.accumulate(quantopt.sgd(1e-4), 64), library.trace(1.0))
    params = jnp.ones(4096, jnp.bfloat16)

    def body(_, held):
        return step(tx, path, params, held[1], held[0])

    end = np.float32(jax.lax.fori_loop(0, 127, body, (params, tx.init(params)))[0])
    assert 1 - end.mean() == pytest.approx(6.4e-3, rel=0.05) and end.std() < 2 * 2**-8


def test_a_link_that_adds_the_update_itself_gets_the_rounded_sum():
    def project(updates, params):
        new = [jnp.clip(weights, 0.9, 1) for weights in optax.apply_updates(params, updates)]
        return optax.tree.sub(new, params)

    params, tx = [jnp.ones(8192, jnp.bfloat16)], optax.chain(ADAM, optax.stateless(project))
    assert means(tx, "apply_gradients", params, params, 25) == pytest.approx(0.95, abs=2e-3)


def test_a_snapshot_under_in_place_logs_the_norm_that_optax_logs():
    params, log = normal((64, 128), 1, jnp.bfloat16), optax.snapshot("norm", optax.tree.norm)

    def logged(tx, params):
        state = jax.jit(tx.update)(params, tx.init(params), params)[1]
        return float(optax.tree.get(state, "norm"))

    expected = logged(optax.chain(optax.adamw(2e-5), log), np.float32(params))
    tx = optax.chain(quantopt.adamw8bit(2e-5), log)
    assert logged(quantopt.in_place(tx), params) == pytest.approx(expected, rel=0.01)
    assert "optax.snapshot gets its update after rounding" in str(quantopt.explain(tx, params))


def test_bad_rounding_is_named():
    with pytest.raises(ValueError, match=r"rounding must be one of \['stochastic', 'nearest'\]"):
        quantopt.adamw8bit(1e-3, rounding="none")
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        ROUND.update(jnp.ones(8), ROUND.init(()), jnp.ones(8, jnp.float8_e4m3fn))


@each_path
def test_decay_survives_beside_a_larger_step(path):
    """Lion's sign and a decay of 1e-3 times the weight do not fit one bfloat16 update."""
    params = [jnp.ones(1 << 16, jnp.bfloat16)]

    def end(decay):
        tx = quantopt.lion8bit(2**-9, weight_decay=decay)
        return means(tx, path, params, [-params[0]], steps=400)

    assert end(0.0) - end(1e-3) == pytest.approx(400 * 2**-9 * 1e-3 * 1.39, rel=0.2)


def test_it_follows_any_optimizer():
    params = [jnp.ones(999, jnp.bfloat16)]
    tx = optax.chain(optax.sgd(1e-4), quantopt.round_stochastically())
    assert means(tx, "update", params, params) == pytest.approx(0.9, abs=1e-3)
    with pytest.raises(ValueError, match="params is None"):
        tx.update(params, tx.init(params))


@each_path
@each_kernel
def test_values_that_need_no_rounding_stay(backend, path):
    """Every finite 16-bit value with no gradient, and float32 parameters with any."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    halves = [patterns.view(jnp.bfloat16), patterns.view(np.float16)]
    with np.errstate(invalid="ignore"):
        sizes = [np.abs(np.float32(x)) for x in halves]
        halves = [x[(s < np.inf) & (s > 2e-38)] for x, s in zip(halves, sizes, strict=True)]
    params = [halves, make_params()]
    grads = [[np.zeros_like(x) for x in halves], noise_like(params[1])]
    plain = quantopt.sgd(0.1, backend=backend)
    ours, expected = (
        jax.jit(lambda tx=tx: step(tx, path, grads, tx.init(params), params)[0])()
        for tx in (plain, quantopt.sgd(0.1, rounding="nearest", backend=backend))
    )
    assert_identical(ours, [halves, expected[1]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("value", [1.0003, -0.99991, 3.3e-7, 2e-8, -1234.567])
def test_each_result_is_a_neighbour_and_the_mean_is_right(value, dtype):
    x = jnp.full(1 << 16, value, jnp.float32)
    rounded = np.asarray(stochastic.round_to(x, dtype, stochastic.Key(1, jnp.uint32(3), None, x)))
    low, high = np.unique(rounded).astype(dtype)
    assert np.nextafter(low, high) == high and np.float32(low) < value < np.float32(high)
    assert abs(np.float64(rounded).mean() - value) < 0.01 * (float(high) - float(low))


def test_the_one_pass_step_needs_three_bytes_a_parameter():
    tx = quantopt.lion8bit(1e-4)
    params = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    train = jax.jit(lambda p, s, g: quantopt.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
    memory = (
        train.lower(params, jax.eval_shape(tx.init, params), params).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < 4096 and memory.output_size_in_bytes < 3.04 * params.size


def test_leaves_draw_apart_and_back_ends_draw_alike():
    params = [jnp.ones(4096, jnp.bfloat16)] * 4

    def went_down(backend, wrap):
        sgd = quantopt.sgd8bit(2.0**-9, 0.9, backend=backend)  # Half of the last place below 1.
        tx = wrap(optax.chain(sgd, quantopt.round_stochastically()))
        step = jax.jit(lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
        return np.array([leaf < 1 for leaf in step(params)])

    found = went_down("cpu", quantopt.in_place)
    assert_identical(found, went_down("xla", quantopt.in_place))
    for each in found, went_down("cpu", lambda tx: tx):
        assert np.abs(np.corrcoef(each) - np.eye(4)).max() < 0.1


SLOW = quantopt.sgd(1e-3)
INDIRECT = {
    "flatten": (optax.flatten(optax.chain(SLOW, optax.scale(0.25))), 0.025),
    "flatten, then more": (
        optax.chain(optax.flatten(SLOW), optax.clip(1e-3), quantopt.master_weights()),
        0.1,
    ),
    "lookahead": (optax.lookahead(SLOW, 5, 0.5), 0.05),
}


@pytest.mark.parametrize("other", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("name", INDIRECT)
def test_weights_that_a_wrapper_moves_at_one_remove_are_rounded_at_the_end(name, other):
    (tx, distance), params = INDIRECT[name], [jnp.ones(8192, jnp.bfloat16), jnp.ones(64, other)]
    grads = [np.ones((100, *x.shape), x.dtype) for x in params]
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    assert "in_place" in quantopt.explain(tx, params).leaves[0].why
    for new in run(quantopt.in_place(tx), params, grads), run(tx, params, grads, "apply_gradients"):
        for leaf in jax.tree.leaves(new.params)[::2]:
            np.testing.assert_allclose(1 - np.float32(leaf).mean(), distance, rtol=0.03)


@pytest.mark.parametrize("last", [quantopt.master_weights, quantopt.round_stochastically])
@pytest.mark.parametrize("wrap", [lambda tx: tx, quantopt.in_place], ids=["bare", "in_place"])
def test_rounding_has_the_derivative_of_a_cast(wrap, last):
    tx, params = wrap(optax.chain(quantopt.sgd(0.25), last())), jnp.ones(8, jnp.bfloat16)

    def total(grads):
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]).sum()

    assert (jax.grad(total)(params) == -0.25).all()
