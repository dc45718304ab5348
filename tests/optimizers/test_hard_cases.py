"""Values, shapes and types that have broken low-bit optimizers, on leaves that are quantized."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    BY_NAME,
    CORE,
    assert_close,
    assert_identical,
    decode,
    each_backend,
    each_case,
    each_codec,
    each_path,
    inner,
    is_coded,
    moments,
    noise_like,
    normal,
    relative_error,
    run,
    runner,
    step,
)

import quantopt
from quantopt.ops.codec import grids
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import Layout

SIZE, STEPS = 4096, 500
PARAMS, NOISE = normal((SIZE,)), normal((STEPS, SIZE), 1)
ADAM, LION = BY_NAME["adamw"], BY_NAME["lion"]
# What "the codec's rounding" allows: as a multiple of 8 bits', and beside a loud value.
COARSENESS = {"8bit": 1, "4bit": 8}
NEIGHBOURS = {"8bit": 0.15, "4bit": 0.6}


@functools.cache
def _runner(case, backend, codec):
    if backend is None:
        return runner(case.make_twin(**case.no_decay))
    return runner(case.make(backend=backend, codec=codec, **case.no_decay))


def both(case, backend, codec, grads):
    """Runs an optimizer and its twin without decay. Gradients of one shape share a compilation."""
    ours, twin = (_runner(case, *key)(PARAMS, grads) for key in [(backend, codec), (None, None)])
    assert all(is_coded(getattr(inner(ours.state), name)) for name in case.rule.moments)
    return ours, twin


def assert_updates_near(case, codec, ours, twin):
    """Checks that updates differ by no more than the codec's rounding."""
    if case is LION:
        assert (np.sign(ours) != np.sign(twin)).mean() < 0.04 * COARSENESS[codec]
    else:
        assert relative_error(ours, twin) < 0.05 * COARSENESS[codec]


@each_codec
@each_backend
class TestValues:
    @each_case(CORE)
    def test_weights_without_gradients_never_move(self, case, backend, codec):
        idle = np.arange(SIZE) % 2 == 0
        ours, _ = both(case, backend, codec, np.where(idle, np.float32(0), NOISE))
        assert_identical(ours.params[idle], PARAMS[idle])
        assert (ours.updates[:, ~idle] != 0).all()

    @each_case(CORE)
    def test_zero_gradients_at_first_or_in_one_block(self, case, backend, codec):
        grads = NOISE.copy()
        grads[0], grads[:, 128:256] = 0, 0
        with jax.debug_nans(True):
            ours, twin = both(case, backend, codec, grads)
        assert not ours.updates[0].any()
        assert not ours.updates[:, 128:256].any()
        assert_updates_near(case, codec, ours.updates, twin.updates)
        for value in moments(case.rule, ours.state, shape=(SIZE,)).values():
            assert np.isfinite(value).all()
            assert not value[128:256].any()

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    @each_case(CORE)
    def test_one_bad_gradient_harms_only_its_weight(self, case, bad, backend, codec):
        grads = NOISE.copy()
        grads[20, 5] = bad
        ours, twin = both(case, backend, codec, grads)
        np.testing.assert_array_equal(np.isfinite(ours.updates[20]), np.isfinite(twin.updates[20]))
        others, their_others = (np.delete(r.updates, 5, axis=1) for r in (ours, twin))
        assert np.isfinite(others).all()
        for steps in [slice(20, 30), slice(30, None)]:
            assert_updates_near(case, codec, others[steps, :127], their_others[steps, :127])

    @pytest.mark.parametrize("size", [1e-30, 1e30, 1e-40])
    @each_case(CORE)
    def test_extreme_gradients(self, case, size, backend, codec):
        signed_sizes = np.sign(NOISE[0]) * (1 + np.abs(NOISE).astype(np.float64))
        ours, twin = both(case, backend, codec, np.float32(size * signed_sizes))
        finite = np.isfinite(twin.updates)
        assert finite.any()
        assert np.isfinite(ours.updates[finite]).all()
        np.testing.assert_array_equal(np.sign(ours.updates[finite]), np.sign(twin.updates[finite]))

    def test_loud_neighbours_do_not_blow_up_adam_steps(self, backend, codec):
        grads = NOISE.copy()
        grads[:, ::32] *= 1000
        ours, twin = both(ADAM, backend, codec, grads)
        assert np.abs(ours.updates[:200]).max() <= 1.5 * np.abs(twin.updates[:200]).max()
        assert relative_error(ours.updates[:200], twin.updates[:200]) < NEIGHBOURS[codec]

    @each_case(CORE)
    def test_neighbours_of_a_spike_keep_training(self, case, backend, codec):
        grads = 1e-3 * (NOISE + np.sign(NOISE[0]))
        grads[100, ::128] = 1e3
        others = np.arange(SIZE) % 128 != 0
        ours, twin = (r.updates[100:, others] for r in both(case, backend, codec, grads))
        assert relative_error(ours.sum(0), twin.sum(0)) < NEIGHBOURS[codec]
        if case is ADAM:
            assert relative_error(ours, twin) < NEIGHBOURS[codec]

    @pytest.mark.runs_long
    def test_the_second_moment_does_not_stall(self, backend, codec):
        scale = np.where(np.arange(6000) < 1000, np.float32(1), np.float32(0.1))
        ours, twin = both(ADAM, backend, codec, scale[:, None] * NOISE[0])
        ours, twin = (np.abs(r.updates[1000:]).reshape(10, -1).mean(1) for r in (ours, twin))
        np.testing.assert_allclose(ours, twin, rtol=0.05)

    @each_path
    def test_lion_decays_outside_the_sign(self, path, backend, codec):
        tx = quantopt.lion(0.1, weight_decay=0.1, backend=backend, codec=codec)
        new = run(tx, np.ones(SIZE, np.float32), np.full((1, SIZE), -0.01, np.float32), path)
        np.testing.assert_allclose(new.params - 1, 0.09, rtol=1e-5)

    @each_path
    def test_adamw_decays_the_old_parameter(self, path, backend, codec):
        tx = quantopt.adamw(0.5, weight_decay=0.5, backend=backend, codec=codec)
        twin = run(optax.adamw(0.5, weight_decay=0.5), PARAMS, NOISE[:1])
        assert_close(run(tx, PARAMS, NOISE[:1], path).params, twin.params)


@pytest.mark.parametrize("kind", MomentKind)
def test_every_code_survives_decoding_and_encoding(kind):
    top = kind.top_code(8)
    codes = np.arange(-top * kind.signed, top + 1, dtype=np.int32)
    # Blocks of every size, from nearly constant to spanning many decades.
    scales = 10.0 ** np.array([-25, -8, 0, 8, 25])[:, None, None]
    spreads = np.array([0, 0.1, 1, 3])[:, None]
    blocks = np.float32(scales * np.exp(spreads * normal((128,))))

    @jax.jit
    def there_and_back(blocks):
        grid = grids.Grid.unpack(grids.choose(blocks, kind, 8).grid.pack())
        values = grids.decode(codes, grid, kind)
        largest = grids.to_bits(values.max(-1, keepdims=True))
        return values, grids.encode(values, grids.Choice(grid, largest, None), kind, 8)

    values, again = jax.device_get(there_and_back(blocks))
    assert np.isfinite(values).all()
    assert (np.diff(values) > 0).all()
    np.testing.assert_array_equal(again, np.broadcast_to(codes, again.shape))


SHAPES = [(), (0,), (0, 5), (4097,), (50257, 3), (3, 50257), (3, 3, 64, 65)]


@each_codec
@each_backend
class TestShapesAndTypes:
    @each_path
    def test_awkward_shapes(self, path, backend, codec):
        params = [normal(shape) for shape in SHAPES]
        grads = noise_like(params, steps=3)
        ours = run(quantopt.sgd(0.1, 0.9, backend=backend, codec=codec), params, grads, path)
        twin = run(optax.sgd(0.1, 0.9), params, grads)
        assert_close(ours.params, twin.params, 3e-3 if codec == "8bit" else 3e-3 * 127 / 7)
        state = inner(ours.state)
        for param, codes, meta in zip(params, state.trace, state.trace_meta, strict=True):
            assert is_coded(codes) == (param.size >= SIZE)
            if is_coded(codes):
                assert codes.nbytes + meta.nbytes <= 1.07 * param.size

    @each_path
    def test_mixed_types(self, path, backend, codec):
        """``scan`` itself refuses parameters or state whose types change between steps."""
        pairs = [
            ("bfloat16", "bfloat16"),
            ("float16", "float16"),
            ("float64", "float64"),
            ("float32", "bfloat16"),
            ("bfloat16", "float32"),
            ("float16", "bfloat16"),
        ]
        params = [PARAMS.astype(jnp.dtype(p)) for p, _ in pairs]
        grads = [NOISE[:3].astype(jnp.dtype(g)) for _, g in pairs]
        tx = quantopt.sgd(0.1, 0.9, weight_decay=0.1, backend=backend, codec=codec)
        twin = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9))
        expected = run(twin, PARAMS, NOISE[:3]).params
        with jax.enable_x64(True):
            ours = run(tx, params, grads, path)
        for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
            assert ours.params[i].dtype == param.dtype
            assert relative_error(ours.params[i], expected) < 0.01 * COARSENESS[codec]
            if path == "update":
                assert ours.updates[i].dtype == jnp.promote_types(param.dtype, grad.dtype)

    @each_path
    def test_float64_parameters_keep_their_precision(self, path, backend, codec):
        tx = quantopt.lion(1e-12, weight_decay=0.0, backend=backend, codec=codec)
        with jax.enable_x64(True):
            new = run(tx, np.ones(SIZE), np.ones((3, SIZE)), path)
        np.testing.assert_allclose(new.params - 1, -3e-12, rtol=1e-3)

    @each_path
    @each_case(CORE)
    def test_types_never_change(self, case, path, backend, codec):
        tx = case.make(backend=backend, codec=codec)
        for dtype in [jnp.bfloat16, jnp.float16, jnp.float64]:
            with jax.enable_x64(dtype == jnp.float64):
                params = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(SIZE,), (3,)]]
                state = jax.eval_shape(tx.init, params)
                new = jax.eval_shape(functools.partial(step, tx, path), params, state, params)
            assert new == (params, state)

    @each_path
    def test_none_and_masked_leaves_pass_through(self, path, backend, codec):
        params = {"w": PARAMS, "none": None, "masked": optax.MaskedNode()}
        grads = params | {"w": NOISE[:1]}
        ours = run(quantopt.lion(0.1, backend=backend, codec=codec), params, grads, path)
        assert_close(ours.params, run(optax.lion(0.1), params, grads).params)

    @pytest.mark.parametrize("dtype", ["int32", "bool", "complex64", "key"])
    def test_other_leaves_are_refused_by_name(self, dtype, backend, codec):
        odd = jax.random.key(0) if dtype == "key" else np.ones(SIZE, dtype)
        tx = quantopt.adamw(0.1, backend=backend, codec=codec)
        with pytest.raises(TypeError, match=r"params\['odd'\]"):
            tx.init({"w": PARAMS, "odd": odd})
        good = {"odd": np.ones(odd.shape, np.float32)}
        state = jax.eval_shape(tx.init, good)
        for grads, params in [({"odd": odd}, good), (good, {"odd": odd})]:
            with pytest.raises(TypeError, match=r"params\['odd'\]"):
                jax.eval_shape(tx.update, grads, state, params)

    @each_path
    @each_case(CORE)
    def test_a_leaf_past_32_bit_indices_lowers(self, case, path, backend, codec):
        leaf = jax.ShapeDtypeStruct((2**31 + 256,), jnp.bfloat16)
        tx = case.make(backend=backend, codec=codec)
        state = jax.eval_shape(tx.init, leaf)
        lowered = jax.jit(functools.partial(step, tx, path)).lower(leaf, state, leaf)
        assert lowered.out_info[0].shape == leaf.shape
        assert ("quantopt_step" in lowered.as_text()) == (backend == "cpu")
        assert quantopt.memory_report(state).quantized_fraction == 1


@pytest.mark.slow
def test_a_leaf_past_32_bit_indices_is_right_in_its_last_block():
    """Takes about 11 GB. Only the C++ kernel runs it: XLA's temporaries would not fit."""
    size = 2**31 + 256
    tail = normal((256,), dtype=jnp.bfloat16)
    tx = quantopt.sgd8bit(0.5, 0.5, backend="cpu")
    params = jnp.zeros(size, jnp.bfloat16)
    grads = jax.jit(lambda tail: jax.lax.pad(tail, jnp.bfloat16(1), [(size - 256, 0, 0)]))(tail)
    state = jax.jit(tx.init)(params)
    jitted = jax.jit(functools.partial(quantopt.apply_gradients, tx), donate_argnums=(1, 2))
    for _ in range(2):
        params, state = jitted(grads, state, params)

    # NumPy's views share the buffers, and its indices have 64 bits.
    params, state = np.asarray(params), jax.tree.map(np.asarray, inner(state))
    assert_close(np.float32(params[-256:]), -1.25 * np.float32(tail), 0.02)
    np.testing.assert_allclose(np.float32(params[: -256 : 2**20 + 1]), -1.25, rtol=0.02)
    np.testing.assert_allclose(np.float32(params[:256]), -1.25, rtol=0.02)
    last = Layout.read((size,), state.trace.shape, state.trace_meta.shape).segment % 128 or 128
    trace = decode(state.trace[-last:], state.trace_meta[-1:], MomentKind.VALUE)
    assert_close(trace, 1.5 * np.float32(tail[-last:]), 0.04)


@each_codec
@each_backend
@each_case(CORE)
def test_rounding_noise_never_feeds_on_itself(case, backend, codec):
    """Blocks that span 30 decades have coarse grids, on which noise could grow without bound."""
    grads = NOISE * np.float32(10.0 ** (-30 * np.random.default_rng(2).random(SIZE)))
    ours, twin = both(case, backend, codec, grads)
    for name, value in moments(case.rule, ours.state, shape=(SIZE,)).items():
        assert np.abs(value).max() < 2 * np.abs(getattr(inner(twin.state), name)).max()
