"""With float32 state, each optimizer is its Optax twin."""

import functools
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    BY_NAME,
    CASES,
    CORE,
    assert_close,
    assert_identical,
    each_backend,
    each_case,
    each_codec,
    each_path,
    init,
    inner,
    is_coded,
    make_params,
    moments,
    noise_like,
    normal,
    relative_error,
    run,
    scan,
    step,
)

import quantopt

PARAMS = make_params()
GRADS = noise_like(PARAMS, steps=100)
LEAF, LEAF_GRADS = PARAMS["dense"]["kernel"], GRADS["dense"]["kernel"]
_WITHOUT_MOMENTS = "apply_if_finite", "chain", "clip_by_global_norm", "schedules"
OPTIMIZERS = [name for name in quantopt.__all__ if hasattr(optax, name.removesuffix("8bit"))]
OPTIMIZERS = [name for name in OPTIMIZERS if name not in _WITHOUT_MOMENTS]


@functools.cache
def twin_run(case):
    return run(case.make_twin(), PARAMS, GRADS)


@each_path
@each_backend
@each_case(CASES)
def test_follows_twin_for_100_steps(case, backend, path):
    ours, twin = run(case.make(backend=backend), PARAMS, GRADS, path), twin_run(case)
    assert_close(ours.params, twin.params, case.tolerance)
    if path == "update":
        assert_close(ours.updates, twin.updates, case.tolerance)
    assert inner(ours.state).count == 100
    for name in case.rule.moments:
        assert_close(*(getattr(inner(r.state), name) for r in (ours, twin)), case.tolerance)


@each_codec
@each_backend
@each_case(CORE)
def test_coded_state_stays_near_twin(case, backend, codec):
    ours = run(case.make(backend=backend, codec=codec), LEAF, LEAF_GRADS, "apply_gradients")
    twin = twin_run(case)
    limit = 0.08 if case.name == "lion" else 0.05  # A sign that flips is wrong by two whole steps.
    # 4-bit codes lie 18 times as far apart.
    limit, moment_limit = (
        (limit, 0.1) if codec == "8bit" else (8 * limit, 1.5 if case.name == "lion" else 0.9)
    )
    assert relative_error(ours.params - LEAF, twin.params["dense"]["kernel"] - LEAF) < limit
    for name, value in moments(case.rule, ours.state, shape=LEAF.shape).items():
        expected = getattr(inner(twin.state), name)["dense"]["kernel"]
        assert relative_error(value, expected) < moment_limit
        # Noise this large would hide a moment of zeros, so its part along Optax's must be whole.
        assert np.vdot(value, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.2)


@each_backend
@each_case(CORE)
def test_half_precision_first_moment(case, backend):
    name, *others = case.rule.moments
    option = {"accumulator_dtype" if name == "trace" else "mu_dtype": jnp.bfloat16}
    ours = run(case.make(backend=backend, **option), LEAF, LEAF_GRADS)
    twin = twin_run(case)
    state = inner(ours.state)
    assert getattr(state, name).dtype == jnp.bfloat16
    assert all(getattr(state, other).dtype == jnp.float32 for other in others)
    # Optax rounds beta itself to bfloat16, so the float32 twin is the better reference.
    assert (
        relative_error(getattr(state, name), getattr(inner(twin.state), name)["dense"]["kernel"])
        < 0.02
    )
    assert relative_error(ours.params - LEAF, twin.params["dense"]["kernel"] - LEAF) < 0.03


def torch_style_sgd(p, grads, rate, momentum, dampening, weight_decay, nesterov):
    p, trace = p.astype(np.float64), None
    for g in grads:
        g = g + weight_decay * p
        if momentum is not None:
            trace = g if trace is None else momentum * trace + (1 - dampening) * g
            g = g + momentum * trace if nesterov else trace
        p = p - rate * g
    return p.astype(np.float32)


@each_path
@each_backend
@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov"), [(0.9, 0.3, False), (0.9, 0.0, True), (None, 0.0, False)]
)
def test_sgd_dampening_and_coupled_decay(momentum, dampening, nesterov, backend, path):
    params, grads = {"decays": LEAF, "kept": LEAF}, {"decays": LEAF_GRADS, "kept": LEAF_GRADS}
    mask = {"decays": True, "kept": False}
    tx = quantopt.sgd(
        0.01, momentum, nesterov, dampening=dampening, weight_decay=0.2, mask=mask, backend=backend
    )
    expected = {
        name: torch_style_sgd(LEAF, LEAF_GRADS, 0.01, momentum, dampening, 0.2 * flag, nesterov)
        for name, flag in mask.items()
    }
    assert_close(run(tx, params, grads, path).params, expected)


@each_backend
@each_case(CORE)
def test_injected_hyperparameters_change_without_a_new_trace(case, backend):
    beta = "momentum" if "momentum" in case.kwargs else "b1"
    tx = optax.inject_hyperparams(case.ours)(**case.kwargs, backend=backend)
    traces = []

    @jax.jit
    def train(state):
        traces.append(1)
        return scan(tx, LEAF, LEAF_GRADS[:10], state=state).params

    state = init(tx, LEAF)
    for changes in [{"learning_rate": 0.01, beta: 0.9}, {"learning_rate": 0.03, beta: 0.5}]:
        state.hyperparams.update({name: np.float32(value) for name, value in changes.items()})
        assert_close(train(state), run(case.make_twin(**changes), LEAF, LEAF_GRADS[:10]).params)
    assert len(traces) == 1


@each_backend
def test_traced_hyperparameters_with_coded_state(backend):
    def train(rate, b1, b2, decay):
        tx = quantopt.adamw8bit(rate, b1, b2, weight_decay=decay, backend=backend)
        return scan(tx, LEAF, LEAF_GRADS[:3], "apply_gradients").params

    values = (0.125, 0.75, 0.875, 0.25)
    twin = run(optax.adamw(*values[:3], weight_decay=values[3]), LEAF, LEAF_GRADS[:3])
    assert relative_error(jax.jit(train)(*values) - LEAF, twin.params - LEAF) < 0.02


@each_path
@each_backend
def test_loss_scale_is_divided_out_before_decay(backend, path):
    tx = quantopt.sgd(0.01, 0.9, weight_decay=0.2, backend=backend)
    scaled = run(quantopt.in_place(tx), LEAF, 1024 * LEAF_GRADS, path, loss_scale=1024.0)
    assert_close(scaled.params, torch_style_sgd(LEAF, LEAF_GRADS, 0.01, 0.9, 0.0, 0.2, False))


@each_path
def test_chain_equals_optax_chain(path):
    parts = optax.clip_by_global_norm(1.0), optax.ema(0.5), quantopt.sgd8bit(0.1, 0.9)
    ours = run(quantopt.chain(*parts), LEAF, LEAF_GRADS[:5], path)
    plain = run(optax.chain(*parts), LEAF, LEAF_GRADS[:5])
    assert_close(ours.params, plain.params, 1e-6)
    assert_identical(ours.state, plain.state)


def test_chain_may_end_in_an_optax_transformation():
    tx = quantopt.chain(
        quantopt.scale_by_adam(), optax.add_decayed_weights(0.1), optax.scale(-0.01)
    )
    assert_close(run(tx, PARAMS, GRADS).params, twin_run(BY_NAME["adamw"]).params)


def test_nested_chains_pass_on_extra_arguments():
    tx = quantopt.chain(optax.scale(2.0), quantopt.chain(optax.scale(3.0), quantopt.sgd(1.0)))
    new = run(tx, LEAF, LEAF_GRADS[:1], "apply_gradients", loss_scale=12.0, unknown=1)
    assert_close(new.params, LEAF - LEAF_GRADS[0] / 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_signature_extends_that_of_optax(name):
    ours = inspect.signature(getattr(quantopt, name)).parameters
    theirs = inspect.signature(getattr(optax, name.removesuffix("8bit"))).parameters
    assert list(ours)[: len(theirs)] == list(theirs)
    for key, parameter in ours.items():
        if key not in theirs:
            assert parameter.kind is inspect.Parameter.KEYWORD_ONLY, key
        else:
            assert (parameter.kind, parameter.default) == (theirs[key].kind, theirs[key].default)
    assert ours["codec"].default == ("8bit" if name.endswith("8bit") else "float32")
    assert ours["backend"].default == "auto"


@each_backend
def test_codec_for_each_leaf(backend):
    def codec(path, param):
        if path[0].key == "embedding":
            return "float32"
        return quantopt.Blockwise(block_size=32, min_size=0) if param.ndim == 1 else "8bit"

    params = {"embedding": LEAF, "kernel": LEAF, "bias": normal((96,))}
    grads = noise_like(params, steps=5)
    ours = run(quantopt.sgd(0.1, 0.9, codec=codec, backend=backend), params, grads)
    twin = run(optax.sgd(0.1, 0.9), params, grads)
    state = inner(ours.state)
    assert jax.tree.map(is_coded, state.trace) == {"embedding": False, "kernel": True, "bias": True}
    assert (state.trace_meta["kernel"].shape, state.trace_meta["bias"].shape) == ((21, 2), (3,))
    assert_close(ours.updates["embedding"], twin.updates["embedding"])
    for name in ["kernel", "bias"]:
        assert 1e-4 < relative_error(ours.updates[name], twin.updates[name]) < 0.02


@pytest.mark.parametrize(
    ("block_size", "backend", "blocks"),
    [(16, "cpu", 513), (16, "xla", 513), (4096, "cpu", 3), (4096, "xla", 3), (None, "auto", 1)],
)
def test_block_sizes(block_size, backend, blocks):
    params = normal((8193,))
    grads = noise_like(params, steps=10)
    codec = quantopt.Blockwise(block_size=block_size)
    ours = run(quantopt.sgd(0.1, 0.9, codec=codec, backend=backend), params, grads)
    assert inner(ours.state).trace_meta.shape == (blocks,)
    expected = torch_style_sgd(params, grads, 0.1, 0.9, 0.0, 0.0, False)
    assert 1e-4 < relative_error(ours.params - params, expected - params) < 0.03


@pytest.mark.parametrize(("min_size", "coded"), [(100, True), (101, False)])
def test_min_size_is_the_smallest_coded_leaf(min_size, coded):
    tx = quantopt.lion(0.1, codec=quantopt.Blockwise(min_size=min_size))
    assert is_coded(inner(jax.eval_shape(tx.init, normal((100,)))).mu) == coded


@each_path
def test_any_pytree(path):
    class Layer(NamedTuple):
        kernel: np.ndarray
        rest: list

    params = (Layer(LEAF, [{}, (normal((7,)),)]), [])
    grads = noise_like(params, steps=3)
    assert_close(
        run(quantopt.adamw(0.1), params, grads, path).params,
        run(optax.adamw(0.1), params, grads).params,
    )


def test_update_needs_no_parameters_without_decay():
    tx = quantopt.lion8bit(0.5, weight_decay=0.0)
    updates, _ = jax.jit(tx.update)(LEAF, init(tx, LEAF))
    assert_identical(updates, -0.5 * np.sign(LEAF))


def test_count_saturates():
    tx = quantopt.sgd(0.1)
    last = np.int32(2**31 - 1)
    state = (inner(tx.init(LEAF))._replace(count=jnp.asarray(last)),)
    assert inner(step(tx, "update", LEAF, state, LEAF)[1]).count == last


@pytest.mark.parametrize("options", [{"mode": "smooth", "smooth_beta": 3.0}, {"mode": "refined"}])
@each_backend
def test_lion_modes_follow_optax(backend, options):
    params = make_params()
    grads = jax.tree.map(lambda g: 10 * g, noise_like(params, steps=20))
    ours = run(quantopt.scale_by_lion(**options, backend=backend), params, grads)
    assert_close(ours.updates, run(optax.scale_by_lion(**options), params, grads).updates)


def test_amsgrad_maximum_does_not_ratchet_on_rounding_noise():
    """After loud early steps the true maximum stands still, while the second moment is rounded."""
    params = normal((64, 64))
    grads = normal((2000, 64, 64), 1) * np.where(np.arange(2000) < 50, 4, 1)[:, None, None]
    grads = (grads * np.exp(params)).astype(np.float32)
    tx, twin = quantopt.amsgrad(0.0, codec="8bit"), optax.amsgrad(0.0)
    ours = quantopt.convert_state(run(tx, params, grads).state, twin, params)
    ratio = ours[0].nu_max / run(twin, params, grads).state[0].nu_max
    assert 0.97 < np.median(ratio) < 1.03
