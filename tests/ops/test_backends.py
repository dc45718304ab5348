"""The kernels agree with the jax.numpy oracle, and behave as JAX functions should."""

import dataclasses
import functools
import json
import os
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    BY_NAME,
    BY_RULE,
    CODECS,
    assert_close,
    assert_identical,
    decode,
    each_backend,
    each_codec,
    each_path,
    in_new_process,
    init,
    inner,
    noise_like,
    normal,
    run,
    scan,
    step,
)
from jax import lax
from kernel_cases import QUICK

import quantopt
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import Storage
from quantopt.ops import call, rules
from quantopt.ops.backends import cpu
from quantopt.ops.codec import grids, packing
from quantopt.ops.codec.layout import Layout

ISAS = quantopt.backend_info().available_isas
LEAF = normal((21, 203))


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    monkeypatch.setenv("QUANTOPT_ISA", request.param)
    return request.param


def stepper(tx, path):
    return jax.jit(functools.partial(step, tx, path))


def test_the_baseline_instruction_set_is_available():
    assert ISAS[-1:] in [("sse2",), ("neon",)], quantopt.backend_info()


def test_the_kernel_has_every_rule():
    assert set(cpu.load().rules) == {rule.name for rule in rules.ALL}


def test_forced_instruction_set_reaches_the_kernel(isa):
    tx = quantopt.lion8bit(0.1, backend="cpu")
    lowered = stepper(tx, "update").lower(LEAF, jax.eval_shape(tx.init, LEAF), LEAF)
    assert f'isa = "{isa}"' in lowered.as_text()
    assert quantopt.backend_info().isa == isa


@pytest.mark.parametrize(
    ("backend", "platform", "custom_call"),
    [("auto", "cpu", True), ("cpu", "cpu", True), ("xla", "cpu", False), ("auto", "rocm", False)],
)
def test_backend_decides_the_program(backend, platform, custom_call):
    tx = quantopt.lion8bit(0.1, backend=backend)
    traced = stepper(tx, "update").trace(LEAF, jax.eval_shape(tx.init, LEAF), LEAF)
    assert (cpu.TARGET in traced.lower(lowering_platforms=(platform,)).as_text()) == custom_call


# One leaf for each type: short last blocks, rows of merged axes, and more than one thread's task.
RAGGED = {
    "float32": normal((3, 50257), 1),
    "bfloat16": normal((3, 3, 8, 65), 2, jnp.bfloat16),
    "float16": normal((1399, 3), 3, np.float16),
}


def leaves_for(case):
    """Compiling the oracle is slow, so a variant of a rule takes one leaf, and the next another."""
    if case.core or case.name == "sgd-nesterov":
        return RAGGED
    name = list(RAGGED)[rules.ALL.index(case.rule) % len(RAGGED)]
    return {name: RAGGED[name]}


@functools.cache
def trained(case, codec):
    """Returns the next gradients and a state, after gradients that span several decades."""

    def spread(g):
        return (g * np.exp(1.5 * normal(g.shape[1:], 9))).astype(g.dtype)

    grads = jax.tree.map(spread, noise_like(leaves_for(case), steps=7))
    before = run(
        case.make(codec=codec, backend="cpu"),
        leaves_for(case),
        jax.tree.map(lambda g: g[1:], grads),
    )
    return jax.tree.map(lambda g: g[0], grads), before.state


def both_paths(case, codec, backend):
    tx = case.make(codec=codec, backend=backend)

    def both(*args):
        updates, state = tx.update(*args)
        params, state_in_place = quantopt.apply_gradients(tx, *args)
        return updates, params, state, state_in_place

    args = *trained(case, codec), leaves_for(case)
    return jax.device_get(jax.jit(both).lower(*args).compile(QUICK)(*args))


oracle = functools.cache(functools.partial(both_paths, backend="xla"))


def assert_one_code_apart(actual, expected, name, leaf, kind):
    """Compares values, since a block on the edge between two grids may take either."""
    (codes, meta), (their_codes, their_meta) = (
        (getattr(state, name)[leaf], getattr(state, f"{name}_meta")[leaf])
        for state in (actual, expected)
    )
    assert (meta != their_meta).mean() < 0.02
    assert (codes != their_codes).mean() < 0.02

    def value_and_gap(codes, meta):
        layout = Layout.read(RAGGED[leaf].shape, codes.shape, meta.shape)
        top, grid = kind.top_code(layout.bits), grids.Grid.unpack(packing.split_meta(meta, layout))
        codes = packing.split_codes(codes, layout, kind)
        codes = codes if kind.signed else codes & 0xFF
        below, value, above = (
            np.asarray(grids.decode(np.clip(codes + d, -top * kind.signed, top), grid, kind))
            for d in (-1, 0, 1)
        )
        return value, np.maximum(value - below, above - value)

    value, gap = value_and_gap(codes, meta)
    their_value, their_gap = value_and_gap(their_codes, their_meta)
    assert (np.abs(value - their_value) <= np.maximum(gap, their_gap)).all()


@pytest.mark.parametrize(
    ("case", "codec"),
    [
        pytest.param(case, codec, id=f"{rule.name}-{codec}")
        for rule, case in BY_RULE.items()
        for codec in ["float32", *(CODECS if rule.moments else [])]
    ],
)
def test_kernel_agrees_with_xla(case, codec, isa):
    ours, theirs = both_paths(case, codec, "cpu"), oracle(case, codec)
    for leaf, array in leaves_for(case).items():
        tolerance = max(float(jnp.finfo(array.dtype).eps), 2e-6)
        assert_close(ours[0][leaf], theirs[0][leaf], tolerance)
        assert_close(ours[1][leaf], theirs[1][leaf], tolerance)
        for name, kind in case.rule.moments.items():
            actual, expected = inner(ours[2]), inner(theirs[2])
            if codec == "float32":
                assert_close(getattr(actual, name)[leaf], getattr(expected, name)[leaf], 1e-6)
            else:
                assert_one_code_apart(actual, expected, name, leaf, kind)
    assert_identical(ours[3], ours[2])


def test_every_length_of_a_last_vector(isa):
    """Lengths on both sides of each vector width, with state that a stray write would change."""
    params = [normal((2, 64 + n), n) for n in (1, 3, 7, 8, 15, 17, 33)]
    grads = noise_like(params, steps=1)
    tx = quantopt.sgd(1.0, 0.9, codec=quantopt.Blockwise(block_size=64, min_size=0), backend="cpu")
    new = run(tx, params, grads, "apply_gradients")
    state, (kind,) = inner(new.state), BY_NAME["sgd"].rule.moments.values()
    assert_identical(new.params, [p - g[0] for p, g in zip(params, grads, strict=True)])
    for codes, meta, g in zip(state.trace, state.trace_meta, grads, strict=True):
        assert_close(decode(codes, meta, kind), g[0], 0.03)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.runs_long
def test_real_widths_step_in_place_as_through_xla(dtype, isa):
    """Their blocks have 72, 80, 96, 120 and 125 values, and those of 1027 have 128 and 3."""
    found, expected = (real_widths(dtype, backend) for backend in ("cpu", "xla"))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        if ours.dtype == np.float32:
            assert_close(ours, theirs, 1e-6)
        elif ours.size:
            assert (ours != theirs).mean() < 0.01


def real_widths(dtype, backend):
    """Takes one clipped step after forty, by when most second moments keep their grids."""

    def make(backend):
        tx = quantopt.adamw8bit(0.1, b2=0.95, weight_decay=0.1, backend=backend)
        return quantopt.in_place(optax.chain(quantopt.clip_by_global_norm(1.0), tx))

    params = [normal((8, width), width, dtype) for width in (576, 1280, 768, 3840, 1000, 1027)]
    grads = noise_like(params, steps=41)
    before = run(make("cpu"), params, jax.tree.map(lambda g: g[1:], grads))
    last = jax.tree.map(lambda g: g[0], grads)
    return jax.device_get(stepper(make(backend), "update")(last, before.state, before.params)[:2])


def test_rounding_in_registers_keeps_what_is_not_finite(isa):
    """The noise must not carry out of a NaN whose low bits are set."""
    params = np.resize(np.array([np.inf, -np.inf, 1], jnp.bfloat16), (64, 80))
    zeros, nan = np.zeros_like(params), np.uint32(0xFFFFFFFF).view(np.float32)

    @jax.jit
    def stepped(rate):
        tx = quantopt.sgd8bit(rate, 0.9, backend="cpu")
        return quantopt.apply_gradients(tx, zeros, tx.init(params), params)[0]

    assert_identical(stepped(0.1), params)
    assert np.isnan(np.asarray(stepped(nan), np.float32)).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16], ids=["bfloat16", "float16"])
def test_every_half_precision_value_converts(dtype, isa):
    patterns = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = patterns.astype(np.float32)
        # Nothing, both sides of a tie, and the tie itself, as shares of the last place.
        place = np.exp2(np.floor(np.log2(np.maximum(np.abs(exact), jnp.finfo(dtype).tiny))))
        place = np.where(np.isfinite(place), place, 1) * np.float32(jnp.finfo(dtype).eps)
        nudges = np.float32([[0], [0.49], [0.5], [0.51], [-0.5]]) * place
        rounded = (exact + nudges).astype(dtype).astype(np.float32)
    tx = quantopt.sgd(1.0, rounding="nearest", backend="cpu")

    @jax.jit
    def convert(patterns, nudges):
        loaded, _ = tx.update(patterns, tx.init(patterns), jnp.zeros(patterns.shape))
        params = jnp.broadcast_to(patterns, nudges.shape)
        return loaded, quantopt.apply_gradients(tx, -nudges, tx.init(params), params)[0]

    loaded, stored = jax.device_get(convert(patterns, nudges))
    tiny = np.finfo(np.float32).tiny  # XLA flushes float32 denormals to zero.
    np.testing.assert_allclose(-loaded, exact, rtol=0, atol=tiny)
    checked = (place >= 4 * tiny) & ~np.isinf(exact)
    np.testing.assert_array_equal(stored.astype(np.float32)[:, checked], rounded[:, checked])
    infinite = np.isinf(exact)
    np.testing.assert_array_equal(stored.astype(np.float32)[:, infinite], rounded[:, infinite])


THREADS_SCRIPT = """
import glob, hashlib, json
import jax
import quantopt
from cases import noise_like, normal, run

params = normal((37, 30011))
tx = quantopt.adamw8bit(0.01, backend="cpu")
result = run(tx, params, noise_like(params, steps=3), "apply_gradients")
digest = hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(result))).hexdigest()
names = [open(path).read() for path in glob.glob("/proc/self/task/*/comm")]
print(json.dumps([sum("XLAEigen" in name for name in names), digest]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")
def test_results_do_not_depend_on_the_number_of_threads():
    (one, serial), (five, parallel) = (
        json.loads(in_new_process(THREADS_SCRIPT, PJRT_NPROC=n, JAX_NUM_CPU_DEVICES="1"))
        for n in ("1", "5")
    )
    assert (one, five) == (1, 5)
    assert serial == parallel


@pytest.mark.parametrize("columns", [512, 515], ids=["aligned", "ragged"])
def test_a_direction_too_large_for_the_cache_arrives_whole(isa, columns):
    leaf = normal((600, columns))
    tx = quantopt.sgd8bit(0.5, 0.9, backend="cpu")
    assert_identical(jax.jit(tx.update)(leaf, init(tx, leaf))[0], -0.5 * leaf)


def call_handler(**changes):
    """Calls the handler for one step of 8-bit momentum, with these parts of the call replaced."""
    assert cpu.load().problem is None
    codes, meta = np.zeros(256, np.int8), np.zeros(2, np.uint32)
    arguments = {
        "scalars": np.float32([1, 0, -1, 0, 0, 0.9, 1]),
        "step_count": np.uint32(0),
        "grad": np.ones(256, np.float32),
        "param": None,
        "moments0": codes,
        "metas0": meta,
    }
    results = {
        "new_update": np.ones(256, np.float32),
        "new_moments0": codes,
        "new_metas0": meta,
        "new_param": None,
    }
    attributes = {"rule": "momentum", "isa": "", "bits": 8, "segment": 256, "block": 128}
    attributes |= {"output": "direction", "stride": 0, "narrow": np.False_}
    arguments, results, attributes = (
        {key: changes.get(key, value) for key, value in part.items()}
        for part in (arguments, results, attributes)
    )
    shapes = [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in results.values() if r is not None]
    attributes = {k: np.int64(v) if type(v) is int else v for k, v in attributes.items()}
    for attribute, arrays in ("operands", arguments), ("results", results):
        names = (name.removeprefix("new_") for name, array in arrays.items() if array is not None)
        attributes[attribute] = " ".join(names)
    handler = functools.partial(jax.ffi.ffi_call(cpu.TARGET, shapes), **attributes)
    return jax.device_get(jax.jit(handler)(*(a for a in arguments.values() if a is not None)))


def test_handler_accepts_a_good_call():
    direction, codes, _ = call_handler()
    assert (direction == 1).all()
    assert (codes >= 126).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": "newton"}, "no rule 'newton'"),
        ({"isa": "mmx"}, "instruction set 'mmx'"),
        ({"bits": 3}, "bits is 3"),
        ({"rule": "descent"}, "cannot store"),
        ({"block": 0}, "block must be"),
        ({"block": 8192}, "block must be"),
        ({"segment": 0}, "segment must divide"),
        ({"segment": -256}, "segment must divide"),
        ({"segment": 100}, "segment must divide"),
        ({"block": 64}, "metas0 has 2 elements, expected 4"),
        ({"output": "parameter"}, "param is missing"),
        ({"output": "move"}, "param is missing"),
        ({"output": "move", "param": np.ones(256, np.float32)}, "param has an unsupported dtype"),
        ({"output": "momentum"}, "no output"),
        ({"metas0": None}, "metas0 is missing"),
        ({"new_metas0": None}, "metas0 is missing"),
        ({"step_count": np.int32(0)}, "count must be uint32"),
        ({"step_count": np.zeros(2, np.uint32)}, "scalars must be"),
        ({"scalars": np.ones(5, np.float32)}, "scalars must be"),
        ({"scalars": np.ones(7, np.float16)}, "scalars must be"),
        ({"grad": np.ones(256, np.int32)}, "grad has an unsupported dtype"),
        ({"param": np.ones(255, np.float32)}, "param has 255 elements"),
        (
            {
                "param": np.ones(256, np.float16),
                "new_param": np.ones(256, np.float32),
                "output": "parameter",
            },
            "param .* changes its dtype",
        ),
        ({"new_update": np.ones(8, np.float32)}, "update has 8 elements"),
        ({"new_update": np.ones(256, np.int8)}, "update has an unsupported dtype"),
        ({"moments0": np.zeros(128, np.int8)}, "moments0 has 128 elements"),
        ({"new_moments0": np.zeros(128, np.int8)}, "moments0 has 128 elements"),
        ({"moments0": np.zeros(256, np.float32)}, "moments0 has an unsupported dtype"),
        ({"metas0": np.zeros(2, np.uint8)}, "metas0 has an unsupported dtype"),
        ({"new_metas0": np.zeros(1, np.uint32)}, "metas0 has 1 elements"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_handler_refuses_a_bad_call(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"quantopt: .*{message}"):
        call_handler(**changes)


@pytest.fixture(params=["missing", "cannot be used"])
def library_problem(request, monkeypatch, tmp_path):
    """Points the loader at no file, or at one that is no library, and returns the reason."""
    path = tmp_path / "library.so"
    if request.param != "missing":
        path.write_text("not a library")
    monkeypatch.setattr(cpu, "_library_path", lambda: os.fspath(path))
    monkeypatch.setattr(cpu, "load", functools.cache(cpu.load.__wrapped__))
    call._warn_once.cache_clear()
    jax.clear_caches()  # A step that was lowered with the library would be used again.
    yield request.param
    jax.clear_caches()


def test_auto_warns_once_and_trains_without_the_library(library_problem):
    grads = np.ones((2, *LEAF.shape), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        new = run(quantopt.lion8bit(0.25, weight_decay=0.0), LEAF, grads)
        jax.jit(functools.partial(scan, quantopt.adam8bit(0.1))).lower(LEAF, grads)
    assert_close(new.params, LEAF - 0.5)
    (warning,) = (w for w in caught if "quantopt" in str(w.message))
    assert library_problem in str(warning.message)
    info = quantopt.backend_info()
    assert (info.backend, info.isa, info.available_isas) == ("xla", None, ())
    assert library_problem in info.reason


def test_cpu_raises_without_the_library(library_problem):
    with pytest.raises(RuntimeError, match=f"backend='cpu'.*{library_problem}"):
        run(quantopt.lion8bit(0.1, backend="cpu"), LEAF, LEAF[None])


@each_path
@each_codec
@each_backend
def test_undonated_buffers_are_never_written(backend, codec, path):
    tx = quantopt.sgd(0.1, 0.9, codec=codec, backend=backend)
    jitted, grads = stepper(tx, path), jnp.asarray(noise_like(LEAF))
    params, state = jitted(grads, init(tx, LEAF), LEAF)
    copies = jax.tree.map(np.array, (grads, state, params))
    first = jax.tree.map(np.array, jitted(grads, state, params))
    assert_identical(jitted(grads, state, params), first)
    assert_identical((grads, state, params), copies)


@each_path
@each_backend
def test_transformations_equal_a_plain_loop(backend, path):
    def make(rate):
        return quantopt.sgd8bit(rate, 0.5, backend=backend)

    # Powers of two scale exactly, so that fusing a product into a sum changes no bit.
    rates, models = np.float32([0.5, 0.125]), normal((2, *LEAF.shape))
    grads = normal((2, 3, *LEAF.shape), 1)

    def eager(rate, params, grads):
        tx = make(float(rate))
        state = tx.init(params)
        for g in grads:
            params, state = step(tx, path, g, state, params)
        return params, state

    def train(rate, params, grads):
        return scan(make(rate), params, grads, path)[:2]

    def stacked(*results):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

    expected = [eager(*args) for args in zip(rates, models, grads, strict=True)]
    assert_identical(jax.jit(jax.vmap(train))(rates, models, grads), stacked(*expected))
    assert_identical(
        jax.jit(jax.vmap(train, (0, None, None)))(rates, models[0], grads[0]),
        stacked(expected[0], eager(rates[1], models[0], grads[0])),
    )

    @jax.jit
    def skipping(params, grads, taken):
        tx = make(0.5)

        def body(carry, x):
            g, take = x
            return lax.cond(take, lambda p, s: step(tx, path, g, s, p), lambda *c: c, *carry), None

        return lax.scan(body, (params, tx.init(params)), (grads, taken))[0]

    with_gap = np.insert(grads[0], 1, 99.0, axis=0)
    assert_identical(skipping(models[0], with_gap, np.arange(4) != 1), expected[0])


@each_backend
def test_runs_with_jit_disabled(backend):
    tx = quantopt.lion8bit(0.5, weight_decay=0.0, backend=backend)
    with jax.disable_jit():
        params, _ = quantopt.apply_gradients(tx, LEAF, tx.init(LEAF), LEAF)
    assert_identical(params, LEAF - 0.5 * np.sign(LEAF))


def meta_gradient(make, path):
    def loss(rate, params, grads):
        return jnp.sum(scan(make(rate), params, grads, path).params ** 2)

    params = normal((4096,))
    # Adam's derivative is ill-conditioned where a gradient is near zero.
    grads = 1 + np.abs(noise_like(params, steps=3))
    return jax.jit(jax.grad(loss, (0, 1, 2)))(0.1, params, grads)


@each_path
@each_backend
def test_grad_through_float_state_is_the_twins(backend, path):
    ours = meta_gradient(functools.partial(quantopt.adamw, b2=0.9, backend=backend), path)
    assert_close(ours, meta_gradient(functools.partial(optax.adamw, b2=0.9), "update"), 1e-4)


@each_path
@each_codec
@each_backend
def test_grad_through_codes_says_why_not(backend, codec, path):
    with pytest.raises(TypeError, match=r"differentiate.*quantized.*codec='float32'"):
        meta_gradient(functools.partial(quantopt.adamw, codec=codec, backend=backend), path)


@each_path
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_a_first_order_meta_gradient_passes_through_codes(name, dtype, path):
    params, grads = normal((64, 128), 1, dtype), normal((3, 64, 128), 2, dtype)

    def slope(tx):
        return jax.jit(jax.grad(lambda p: scan(tx, p, grads, path).params.sum()))(params)

    found = slope(getattr(quantopt, f"{name}8bit")(0.5, weight_decay=1.0))
    assert_close(found, jnp.full_like(params, 0.5**3), 1e-2)


@dataclasses.dataclass(frozen=True)
class Halving(rules.Momentum):
    """A rule that the C++ kernel does not have, with a moment that does not start at zero."""

    name = "halving"

    def initial_values(self, scalars):
        return (4.0,)

    def step(self, scalars, g, old):
        return old[0], (0.5 * old[0],)


@pytest.mark.parametrize("codec", ["float32", *CODECS])
def test_a_rule_that_the_cpp_kernel_lacks_runs_through_xla(codec):
    tx = FusedOptimizer(Halving(), lambda count: (0.0, 0.0), Storage(codec), "auto")
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="does not have the rule 'halving'"):
        updates = run(tx, LEAF, noise_like(LEAF, steps=2)).updates
    np.testing.assert_allclose(updates.mean((1, 2)), [4, 2], rtol=1e-2)
