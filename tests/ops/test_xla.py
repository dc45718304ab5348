"""The XLA back end steps a large leaf in chunks, and is traced only where it is used."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_cases import (
    QUICK,
    RULES,
    assert_agree,
    assert_agrees_with_xla,
    operands,
    sample_of,
    together,
)

import quantopt
from quantopt.ops import rules
from quantopt.ops.backends import xla
from quantopt.ops.backends.base import Target
from quantopt.ops.outputs import Direction, Parameter
from quantopt.ops.step import StepSpec
from quantopt.ops.stochastic import OPTIMIZER_STRIDE


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("shape", [(23, 203), (2, 2501)], ids=["rows", "parts-of-rows"])
def test_xla_in_chunks_agrees_with_xla_at_once(shape, in_place, monkeypatch):
    spec = StepSpec(rules.Adam(), Parameter() if in_place else Direction())
    x = operands(spec.rule, shape, 128)
    whole = together(xla.step, [spec]).lower([x])
    monkeypatch.setattr(xla, "CHUNK_VALUES", 500)
    chunked = together(xla.step, [spec]).lower([x])
    assert "while" in chunked.as_text() and "while" not in whole.as_text()
    assert_agree(*chunked.compile(QUICK)([x]), *whole.compile(QUICK)([x]))


def test_parts_of_a_row_are_rounded_with_the_random_bits_of_their_place(monkeypatch):
    spec = StepSpec(rules.Lion(), Parameter(rounds_by=OPTIMIZER_STRIDE))
    x = operands(spec.rule, (2, 2501), 128, dtype=jnp.bfloat16)
    (whole,) = together(xla.step, [spec])([x])
    monkeypatch.setattr(xla, "CHUNK_VALUES", 500)
    (chunked,) = together(xla.step, [spec])([x])
    assert np.mean(chunked.param != x.param) > 0.5
    assert np.mean(chunked.param != whole.param) < 0.001


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.sampled
def test_an_accelerators_two_passes_agree_with_one(rule):
    two_passes = functools.partial(xla.step, target=Target("rocm"))
    assert_agrees_with_xla(two_passes, *sample_of(rule), QUICK)


def test_xla_temporaries_stay_small():
    tx = quantopt.adamw8bit(1e-3, backend="xla")
    params = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(50257, 2048), (8192, 8192)]]
    state = jax.eval_shape(tx.init, params)
    step = jax.jit(lambda p, s, g: quantopt.apply_gradients(tx, g, s, p), donate_argnums=(0, 1))
    memory = step.lower(params, state, params).compile(QUICK).memory_analysis()
    assert memory.temp_size_in_bytes < quantopt.memory_report(state).nbytes / 4


@pytest.mark.parametrize("wrap", ["vmap", "shard_map", "explicit mesh"])
def test_another_platforms_step_is_traced_only_for_an_export(wrap, monkeypatch):
    tx, traced, original = quantopt.adamw8bit(1e-3), [], xla._step_blocks
    monkeypatch.setattr(xla, "_step_blocks", lambda *args: traced.append(args) or original(*args))
    mesh, rows = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,)), jax.P("x")
    param = np.ones((2, 40, 136 + len(wrap)), np.float32)  # A shape that nothing has traced yet.
    if wrap != "vmap":
        param = jax.device_put(param, jax.NamedSharding(mesh, rows))

    def step(param):
        return quantopt.apply_gradients(tx, param, tx.init(param), param)[0]

    wrapped = {
        "vmap": jax.vmap(step),
        "shard_map": jax.shard_map(step, mesh=mesh, in_specs=rows, out_specs=rows),
        "explicit mesh": step,
    }
    staged = jax.jit(wrapped[wrap]).trace(param)
    assert "quantopt_step" in staged.lower().as_text()
    assert not traced
    assert "quantopt_step" not in staged.lower(lowering_platforms=("rocm",)).as_text() and traced
