"""The Mosaic GPU back end without a GPU. ``tools/compile_gpu.py`` also runs its real PTX."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh
from kernel_cases import QUICK, RULES, assert_agrees_with_xla, sample_of

import quantopt
from quantopt._inspect.cards import CARDS, aimed_at
from quantopt.ops import call
from quantopt.ops.backends import mosaic_gpu
from quantopt.ops.backends.base import GPU_KERNEL, Target

needs_mosaic = pytest.mark.skipif(GPU_KERNEL != "mosaic_gpu", reason="this JAX takes Triton")


def lowered(tx, card, shape=(64, 256), wrap=lambda f: f):
    param = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    step = jax.jit(wrap(lambda p: quantopt.apply_gradients(tx, p, tx.init(p), p)))
    with aimed_at(CARDS[card]):
        return step.trace(param).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_interpreted_kernel_agrees_with_xla(rule):
    kernel = functools.partial(mosaic_gpu.step, target=Target("cuda", interpret="mosaic_gpu"))
    assert_agrees_with_xla(kernel, *sample_of(rule), QUICK)


@needs_mosaic
@pytest.mark.parametrize("shape", [(64, 256), (32, 4096, 20000), (80, 8192, 8192)])
@pytest.mark.parametrize("card", ["H100", "T4"])
def test_auto_takes_it_at_any_size(shape, card):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "mosaic_gpu" in lowered(quantopt.lion8bit(1e-3), card, shape)


@needs_mosaic
def test_it_lowers_under_vmap():
    assert "mosaic_gpu" in lowered(quantopt.lion8bit(1e-3), "H100", (2, 64, 256), jax.vmap)


@needs_mosaic
@pytest.mark.parametrize("check_vma", [True, False])
def test_it_lowers_on_each_shard(check_vma):
    card = AbstractDevice(device_kind=CARDS["H100"].kind, num_cores=None, platform="cuda")
    mesh = AbstractMesh((4,), ("x",), (AxisType.Explicit,), abstract_device=card)
    param = jax.ShapeDtypeStruct((256, 256), "f4", sharding=jax.NamedSharding(mesh, jax.P("x")))
    tx = quantopt.lion8bit(1e-3)

    def step(param):
        return quantopt.apply_gradients(tx, param, tx.init(param), param)[0]

    call._warn_once.cache_clear()
    with use_abstract_mesh(mesh), pytest.warns(RuntimeWarning, match="cannot try its") as said:
        for each in step, jax.shard_map(step, out_specs=jax.P("x"), check_vma=check_vma):
            assert (
                "mosaic_gpu"
                in jax.jit(each).trace(param).lower(lowering_platforms=("cuda",)).as_text()
            )
    assert len(said) == 1


@needs_mosaic
def test_an_older_card_takes_xla():
    card = AbstractDevice(device_kind="Tesla V100-SXM2-16GB", num_cores=None, platform="cuda")
    assert "needs a T4 or a later GPU" in quantopt.backend_info(card).reason
