"""The TPU back end without a TPU: interpreted, lowered to Mosaic, and sharded on CPU devices."""

import contextlib
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from kernel_cases import QUICK, RULES, assert_agrees_with_xla, operands, sample_of

import quantopt
from quantopt.ops import call, rules
from quantopt.ops.backends import tpu
from quantopt.ops.backends.base import Target
from quantopt.ops.backends.tpu_windows import Windows
from quantopt.ops.codec.layout import Layout
from quantopt.ops.outputs import Parameter
from quantopt.ops.step import StepSpec
from quantopt.ops.stochastic import LATER_STRIDE

V5E = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
interpreted = functools.partial(tpu.step, target=Target("tpu", interpret="tpu"))
pytestmark = pytest.mark.filterwarnings("ignore:quantopt cannot try its")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def lowered(tx, param, mesh=None):
    step = jax.jit(functools.partial(quantopt.apply_gradients, tx))
    with use_abstract_mesh(mesh or AbstractMesh((), (), abstract_device=V5E)):
        traced = step.trace(param, jax.eval_shape(tx.init, param), param)
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.sampled
def test_interpreted_kernel_agrees_with_xla(rule):
    assert_agrees_with_xla(interpreted, *sample_of(rule), QUICK)


@pytest.mark.parametrize(
    ("shape", "block", "bits", "halo"),
    [
        ((2, 130, 768), 128, 8, False),
        ((128, 2501), 512, 4, False),
        ((129, 2 * 1203), 512, 8, True),
        ((128, 2 * 1203), 512, 4, True),
        slow((128, 8 * 333), 64, 4, True),
        slow((128, 50257), 128, 8, False),
        slow((128, 128256), 128, 8, True),
    ],
)
def test_windows_agree_with_xla(shape, block, bits, halo):
    spec = StepSpec(rules.Momentum(), Parameter(rounds_by=LATER_STRIDE), coupled_decay=True)
    x = operands(spec.rule, shape, block, jnp.bfloat16, bits)
    assert bool(Windows.of(x.layout).halo) == halo
    assert_agrees_with_xla(interpreted, [spec], [x], QUICK)


@settings(max_examples=300)
@given(
    columns=st.builds(lambda a, b: a * b, st.integers(64, 9000), st.sampled_from([1, 2, 8, 48])),
    block=st.sampled_from([16, 64, 128, 1024, 4096]),
    bits=st.sampled_from([4, 8]),
)
def test_each_block_lies_within_its_window_and_halo(columns, block, bits):
    layout = Layout.choose((128, columns), block, bits)
    windows = Windows.of(layout)
    column, byte, within = windows.start(np.arange(windows.blocks))
    length = np.minimum(layout.segment - within, layout.block)
    window, place = np.divmod(column, windows.width)
    assert (place + length <= windows.width + windows.halo).all() and windows.halo <= windows.width
    first_byte = byte - window * windows.width * bits // 8
    last_byte = first_byte + (length * bits + 7) // 8
    assert (first_byte >= 0).all() and (
        last_byte <= (windows.width + windows.halo) * bits // 8
    ).all()
    number = np.arange(windows.blocks) - windows.first_block(window)
    assert number.min() == 0 and number.max() == windows.most_blocks - 1
    assert windows.halo or (windows.start(number)[0] == place).all()


@pytest.mark.parametrize(
    ("shape", "codec"),
    [
        ((32, 4096, 1024), "8bit"),
        ((768, 50257), "4bit"),
        ((4096, 128256), "8bit"),
        ((4096, 16), "8bit"),
    ],
)
def test_auto_lowers_the_kernel(shape, codec):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "quantopt steps through XLA")
        text = lowered(quantopt.lion(1e-3, codec=codec), jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    assert text.count("tpu_custom_call") == 1
    assert quantopt.backend_info(V5E).backend == "pallas"


def test_a_host_with_no_tpu_lowers_for_one_through_xla():
    tx, param = quantopt.adamw8bit(1e-3), jax.ShapeDtypeStruct((256, 256), jnp.float32)
    traced = jax.jit(tx.update).trace(param, jax.eval_shape(tx.init, param), param)
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="no kind of TPU is named"):
        assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(("kind", "mebibytes"), [("TPU v3", None), ("TPU v4", 14), ("TPU v5", 48)])
def test_the_kernel_asks_for_no_more_memory_than_its_generation_has(kind, mebibytes):
    device = AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    param, mesh = (
        jax.ShapeDtypeStruct((256, 256), "f4"),
        AbstractMesh((), (), abstract_device=device),
    )
    with warnings.catch_warnings(action="ignore"):
        text = lowered(quantopt.lion8bit(1e-3), param, mesh)
    asked = re.findall(r"size\S*: (\d+)", text) if "tpu_custom_call" in text else [None]
    assert asked == [mebibytes and str(mebibytes << 20)]


def four(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,))


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["rows", "columns"])
@pytest.mark.parametrize("way", ["named", "guessed", "explicit", "no mesh in sight"])
def test_several_tpus_need_no_custom_partitioning_and_gather_nothing(way, spec, monkeypatch):
    """The step is traced as for TPUs, and then partitioned and run on CPU devices."""
    mesh = four(AxisType.Explicit if way == "explicit" else AxisType.Auto)
    placed, values = jax.NamedSharding(mesh, spec), normal((256, 1024))
    tx = quantopt.sgd8bit(0.5, 0.9, shardings=placed if way == "named" else None)
    state = quantopt.sgd8bit(0.5, 0.9).init(jax.device_put(values, placed))
    shardings = placed, jax.tree.map(lambda x: x.sharding if x.ndim == 2 else None, state)
    args = values, jax.device_get(state), values
    if way != "no mesh in sight":
        args = jax.device_put(values, placed), state, jax.device_put(values, placed)
    monkeypatch.setattr(call, "expected_target", lambda array: Target("tpu"))
    call._warn_once.cache_clear()
    step = jax.jit(
        functools.partial(quantopt.apply_gradients, tx),
        in_shardings=(*shardings, placed),
        out_shardings=shardings,
    )
    known = way in ("named", "explicit")
    with contextlib.nullcontext() if known else pytest.warns(RuntimeWarning, match="shardings="):
        jax.clear_caches()
        program = step.lower(*args)
    assert "CustomSPMDPartitioning" not in program.as_text()
    compiled = program.compile()
    assert "all-gather" not in compiled.as_text()
    assert ("all-to-all" in compiled.as_text()) == (not known and spec != jax.P("x"))
    assert_close(compiled(*args)[0], 0.5 * values)


def test_the_kernel_lowers_on_each_of_several_tpus():
    mesh = AbstractMesh((4,), ("x",), (AxisType.Auto,), abstract_device=V5E)
    placed = jax.NamedSharding(mesh, jax.P(None, "x"))
    tx = quantopt.lion8bit(1e-3, shardings={"w": placed})
    text = lowered(tx, {"w": jax.ShapeDtypeStruct((512, 1024), jnp.float32, sharding=placed)}, mesh)
    assert "tpu_custom_call" in text and "tensor<1x512x256xi8>" in text


def test_bad_shardings_are_named():
    placed, params = jax.NamedSharding(four(AxisType.Auto), jax.P(None, "x")), {"b": jnp.ones(8)}
    with pytest.raises(TypeError, match=r"NamedSharding for params\['w'\]"):
        quantopt.lion8bit(1.0, shardings={"w": jax.P("x")})
    for shardings, message in ({"w": placed}, "no entry for"), (placed, "it has 1 axes"):
        tx = quantopt.lion8bit(1.0, shardings=shardings)
        with pytest.raises(ValueError, match=message):
            tx.update(params, tx.init(params), params)
