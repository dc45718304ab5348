"""The Mosaic GPU back end without a GPU. ``tools/compile_gpu.py`` also runs its real PTX."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from kernel_cases import QUICK, RULES, assert_agrees_with_xla, sample_of
from targets import CARDS, aimed_at

import quantopt
from quantopt.ops import backends, call
from quantopt.ops.backends import mosaic_gpu
from quantopt.ops.backends.base import Target

needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < mosaic_gpu.PROVED, reason="needs a newer JAX"
)
only_where_proved = pytest.mark.skipif(
    jax.__version_info__ != mosaic_gpu.PROVED, reason="auto takes another kernel on this JAX"
)


def lowered(tx, card, shape=(64, 256), wrap=lambda f: f):
    param = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    step = jax.jit(wrap(lambda p: quantopt.apply_gradients(tx, p, tx.init(p), p)))
    with aimed_at(CARDS[card]):
        return step.trace(param).lower(lowering_platforms=("cuda",)).as_text()


@needs_mosaic
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_interpreted_kernel_agrees_with_xla(rule):
    kernel = functools.partial(mosaic_gpu.step, target=Target("cuda", interpret="mosaic_gpu"))
    assert_agrees_with_xla(kernel, *sample_of(rule), QUICK)


@only_where_proved
@pytest.mark.parametrize("shape", [(64, 256), (32, 4096, 20000), (80, 8192, 8192)])
def test_auto_takes_it_in_silence_at_any_size(shape):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "mosaic_gpu" in lowered(quantopt.lion8bit(1e-3), "H100", shape)


@only_where_proved
def test_it_lowers_under_vmap():
    assert "mosaic_gpu" in lowered(quantopt.lion8bit(1e-3), "H100", (2, 64, 256), jax.vmap)


@needs_mosaic
def test_a_t4_has_it_by_name():
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="backend='pallas' tries it"):
        assert "mosaic_gpu" not in lowered(quantopt.lion8bit(1e-3), "T4")
    assert "mosaic_gpu" in lowered(quantopt.lion8bit(1e-3, backend="pallas"), "T4")


@pytest.mark.parametrize("version", [(0, 10, 2), (0, 13, 0)])
def test_auto_takes_it_only_where_it_is_proved(version, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    assert backends.choose("auto", Target("cuda")).backend is not mosaic_gpu.BACKEND
