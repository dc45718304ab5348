"""A kernel that fails its trial never touches a weight. The C++ kernel stands in for a GPU's."""

import dataclasses
import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, normal, step
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import RULES, moves_of, sample_of

import quantopt
from quantopt.ops import backends, call, rules
from quantopt.ops.backends import cpu, mosaic_gpu, proof, samples
from quantopt.ops.backends.base import INTERPRET_VARIABLE, Target
from quantopt.ops.backends.tpu_windows import Windows
from quantopt.ops.outputs import Parameter
from quantopt.ops.step import StepSpec

HERE = Target.of(jax.devices()[0])


def does_not_compile(spec, x, target):
    missing = jax.ffi.ffi_call("no_such_handler", jax.ShapeDtypeStruct(x.grad.shape, x.grad.dtype))
    return cpu.step(spec, x._replace(grad=missing(x.grad)), target)


def raises_when_run(spec, x, target):
    def launch(grad):
        raise RuntimeError("the launch failed")

    return cpu.step(spec, x._replace(grad=jax.pure_callback(launch, x.grad, x.grad)), target)


def is_one_percent_off(spec, x, target):
    rate = np.arange(len(x.scalars)) == 2
    return cpu.step(spec, x._replace(scalars=x.scalars * (1 + 0.01 * rate)), target)


def forgets_its_last_row(spec, x, target):
    new = cpu.step(spec, x, target)
    return new._replace(moments=(new.moments[0].at[-1].set(0), *new.moments[1:]))


def loses_nan(spec, x, target):
    new = cpu.step(spec, x, target)
    return new._replace(param=jnp.nan_to_num(new.param))


def fails_only_when_large(spec, x, target):
    return (does_not_compile if x.grad.shape[0] != 137 else cpu.step)(spec, x, target)


SABOTAGE = {
    does_not_compile: "does not run",
    raises_when_run: "does not run",
    is_one_percent_off: "param disagrees",
    loses_nan: "param disagrees",
    forgets_its_last_row: "moments0 disagrees",
    fails_only_when_large: "does not compile for",
}


@pytest.fixture
def stand_in(monkeypatch):
    def install(kernel):
        untrusted = dataclasses.replace(cpu.BACKEND, step=kernel, trusted=False)
        monkeypatch.setattr(backends, "KERNELS", (untrusted,))
        call._warn_once.cache_clear()
        jax.clear_caches()

    yield install
    jax.clear_caches()


def trained(backend, dtype=jnp.float32, axes=None):
    """Returns the weights after a step of two kinds of leaf, and the warnings."""
    params = [normal((64, 256), 1, dtype), normal((32, 203), 2, dtype)]
    if axes:
        mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, axes),))
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("x")))
    tx = quantopt.adamw8bit(0.5, backend=backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        new = jax.jit(functools.partial(step, tx, "update"))(params, tx.init(params), params)[0]
    return new, [str(each.message) for each in caught]


@pytest.mark.parametrize("axes", [None, "Auto", "Explicit"])
@pytest.mark.parametrize("kernel", SABOTAGE, ids=lambda kernel: kernel.__name__)
@pytest.mark.sampled
def test_xla_takes_over_from_a_broken_kernel_with_one_warning(kernel, axes, stand_in):
    stand_in(kernel)
    found, (warning,) = trained("auto", axes=axes)
    assert_close(found, trained("xla")[0], 1e-6)
    assert "steps through XLA" in warning and SABOTAGE[kernel] in warning


def test_one_percent_shows_in_bfloat16_too(stand_in):
    stand_in(is_one_percent_off)
    assert "param disagrees" in trained("auto", jnp.bfloat16)[1][0]


def test_a_broken_kernel_raises_if_it_is_named_or_there_are_several_processes(
    stand_in, monkeypatch
):
    stand_in(is_one_percent_off)
    with pytest.raises(RuntimeError, match=r"backend='cpu' cannot run, because.*disagrees"):
        trained("cpu")
    assert quantopt.backend_info().backend == "xla"
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(RuntimeError, match=r"On process 0.*disagrees.*backend='xla'"):
        trained("auto")


def test_a_transformer_needs_few_trials_and_a_sound_kernel_is_used_in_silence(stand_in):
    stand_in(functools.partial(cpu.step))
    widths = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (50257, 768), (1024, 768), (768,)]
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in widths * 2]
    tx, before = quantopt.adamw8bit(1e-3), proof._trial_failure.cache_info().misses
    with warnings.catch_warnings(action="error"):
        jitted = jax.jit(functools.partial(step, tx, "update"))
        assert cpu.TARGET in jitted.lower(params, jax.eval_shape(tx.init, params), params).as_text()
    assert 1 <= proof._trial_failure.cache_info().misses - before <= 4


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.sampled
def test_a_sound_kernel_passes_for_every_rule_and_output(rule):
    steps = list(zip(*sample_of(rule), strict=True))
    steps += zip(*moves_of(rule), strict=True) if rule == rules.Adam() else []
    assert [proof.failure(cpu.BACKEND, spec, x, HERE) for spec, x in steps] == [None] * len(steps)


@settings(max_examples=300)
@given(
    shape=st.lists(st.integers(2, 3000), min_size=1, max_size=3).map(tuple),
    block=st.sampled_from([16, 64, 128, 4096]),
    bits=st.sampled_from([4, 8]),
)
def test_a_sample_has_its_leafs_tile(shape, block, bits):
    x = samples.shapes_of(StepSpec(rules.Lion(), Parameter()), shape, bits=bits, block_size=block)
    sample = samples.like(x)
    assert sample.layout.describes(sample.moments[0].shape, sample.metas[0].shape)
    assert (sample.layout.block, sample.layout.bits) == (x.layout.block, x.layout.bits)
    assert mosaic_gpu.Tile.of(sample.layout) == mosaic_gpu.Tile.of(x.layout)


def test_a_misspelt_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv(INTERPRET_VARIABLE, "mosiac_gpu")
    with pytest.raises(ValueError, match=f"{INTERPRET_VARIABLE} must be one of.*'mosiac_gpu'"):
        quantopt.backend_info()


def test_the_command_checks_and_times_the_kernel():
    command = [sys.executable, "-m", "quantopt", "--millions", "0.5"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert report.count("agrees with XLA") == 3 and f"jax {jax.__version__}" in report
    rows = [line.split() for line in report.splitlines()[-4:]]
    assert [row[0].split(".")[1] for row in rows] == ["adamw", "adamw8bit", "lion", "lion8bit"]
    assert all(float(row[1]) > 0 for row in rows)


@settings(max_examples=300)
@given(
    width=st.integers(64, 60_000), bits=st.sampled_from([4, 8]), block=st.sampled_from([64, 128])
)
def test_a_tpus_sample_has_the_leafs_halo_and_a_second_window(width, bits, block):
    for columns in width, 11008, 8 * width:
        x = samples.shapes_of(backends.usual_step()[0], (4096, columns), jnp.float32, bits, block)
        leaf, sample = (Windows.of(each.layout) for each in (x, samples.like(x, "tpu")))
        assert sample.count >= min(leaf.count, 2) and (sample.halo or not leaf.halo)


def test_a_gpu_kernel_is_lowered_with_its_gpu_as_the_default_device(monkeypatch):
    """Under ``jax.default_device(cpu)``, Mosaic would compile for an H100 and abort a T4."""
    monkeypatch.setattr(proof, "device_like", lambda target: jax.devices()[1])
    with jax.default_device(jax.devices()[0]), proof.as_default(Target("cuda", "Tesla T4")):
        assert jnp.zeros(()).device == jax.devices()[1]
