"""The Triton back end without a GPU: interpreted, lowered, and chosen where it should be."""

import contextlib
import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, make_params, noise_like, scan
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh
from kernel_cases import (
    QUICK,
    RULES,
    assert_agrees_with_xla,
    steps_of,
    together,
)

import quantopt
from quantopt.ops.backends import triton
from quantopt.ops.backends.base import GPU_KERNEL, INTERPRET_VARIABLE, Target

TRITON = re.compile(r"custom_call @\S*triton.*")
H100, T4 = "NVIDIA H100 80GB HBM3", "Tesla T4"

each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
each_part = pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
pytestmark = [
    pytest.mark.skipif(GPU_KERNEL != "triton", reason="this JAX takes Mosaic GPU"),
    pytest.mark.filterwarnings("ignore:quantopt cannot try its"),
]


def card(kind):
    return AbstractDevice(device_kind=kind, num_cores=None, platform="cuda")


def aimed_at(kind):
    return use_abstract_mesh(AbstractMesh((), (), abstract_device=card(kind)))


def lowered(tx, platform="cuda", kind=H100, shape=(64, 256)):
    param = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    step = jax.jit(functools.partial(quantopt.apply_gradients, tx))
    with aimed_at(kind) if platform == "cuda" else contextlib.nullcontext():
        traced = step.trace(param, jax.eval_shape(tx.init, param), param)
        return traced.lower(lowering_platforms=(platform,)).as_text()


def part_of(rule, part):
    """Each part has every codec. From rule to rule it takes each type and way to step in turn."""
    specs, inputs = steps_of(rule)
    turn = RULES.index(rule) + part
    chosen = [i for i in range(len(specs)) if i % 6 == (i // 6 + turn) % 6]
    return [specs[i] for i in chosen], [inputs[i] for i in chosen]


@each_rule
@each_part
@pytest.mark.sampled
def test_interpreted_kernel_agrees_with_xla(rule, part):
    kernel = functools.partial(triton.step, target=Target("cuda", interpret="triton"))
    assert_agrees_with_xla(kernel, *part_of(rule, part), QUICK)


@each_rule
@each_part
@pytest.mark.sampled
def test_kernel_lowers_for_cuda(rule, part, triton_modules):
    specs, inputs = part_of(rule, part)
    with aimed_at(H100):
        step = (
            together(functools.partial(triton.step, target=Target("cuda")), specs)
            .trace(inputs)
            .lower(lowering_platforms=("cuda",))
        )
    assert len(TRITON.findall(step.as_text())) == len(triton_modules) == len(specs)
    # The interpreter has no threads to race, so it cannot show that this order matters.
    for text in triton_modules:
        before, after = text.split("gpu.barrier")
        # Pallas lowers a store as a swap, whose load is dead.
        assert "tt.store" not in before and after.count("tt.load") <= after.count("tt.store")


def test_auto_takes_triton_on_an_h100_in_place():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "quantopt steps through XLA")
        (call,) = TRITON.findall(lowered(quantopt.adamw8bit(1e-3)))
    assert sorted(re.findall(r"operand_index = (\d)", call)) == list("34567")
    assert quantopt.backend_info(card(H100)).backend == "pallas"


@pytest.mark.parametrize("platform", ["rocm"])
def test_auto_exports_no_kernel_for_other_platforms(platform):
    tx, param = quantopt.adamw8bit(1e-3), jax.ShapeDtypeStruct((64, 256), jnp.float32)
    exported = jax.export.export(jax.jit(tx.update), platforms=[platform])
    assert "custom_call" not in exported(param, jax.eval_shape(tx.init, param), param).mlir_module()


@pytest.mark.filterwarnings("ignore:quantopt steps through XLA")
def test_a_t4_takes_xla_and_says_why():
    assert "custom_call" not in lowered(quantopt.lion8bit(1e-3), kind=T4)
    info = quantopt.backend_info(card(T4))
    assert info.backend == "xla" and "From JAX 0.11 on" in info.reason
    with pytest.raises(RuntimeError, match=r"compute capability is below 8\.0"):
        lowered(quantopt.lion8bit(1e-3, backend="pallas"), kind=T4)


@pytest.mark.parametrize(
    ("backend", "platform"),
    [("pallas", "cpu"), ("pallas", "rocm"), ("cpu", "cuda"), ("cpu", "tpu")],
)
def test_a_backend_on_the_wrong_platform_is_explained(backend, platform, monkeypatch):
    monkeypatch.delenv(INTERPRET_VARIABLE, raising=False)
    with pytest.raises(RuntimeError, match=f"backend='{backend}' runs only on.*backend='auto'"):
        lowered(quantopt.lion8bit(1e-3, backend=backend), platform)


def test_state_continues_on_another_backend(monkeypatch):
    monkeypatch.setenv(INTERPRET_VARIABLE, "1")
    params = make_params()["dense"]
    grads = noise_like(params, 3)

    def train(*backends):
        now, state = params, None
        for backend, path in zip(backends, ["update", "apply_gradients", "update"], strict=True):
            now, state, _ = scan(quantopt.adamw8bit(1e-2, backend=backend), now, grads, path, state)
        return now

    relay, plain = jax.jit(lambda: (train("cpu", "pallas", "xla"), train(*["cpu"] * 3)))()
    assert_close(relay, plain, 2e-4)
    assert np.abs(plain["kernel"] - params["kernel"]).mean() > 1e-2


def test_offsets_of_a_huge_leaf_do_not_wrap(triton_modules):
    tx = quantopt.lion8bit(1e-3)
    assert TRITON.search(lowered(tx, shape=(2**16 + 8, 2**16)))
    offsets = re.findall(r"tt\.addptr.*ptr<(?:i8|bf16)>>, tensor<\w+x(i\d+)>", triton_modules[-1])
    assert len(offsets) == 5 and set(offsets) == {"i64"}
    # Here Pallas would give the codes signed 32-bit offsets.
    awkward = (2**15 + 8, 2**16)
    with pytest.warns(RuntimeWarning, match=r"cannot address a shard of shape \(32776, 65536\)"):
        assert not TRITON.search(lowered(tx, shape=awkward))
    with pytest.raises(RuntimeError, match="unless it is sharded further"):
        lowered(quantopt.lion8bit(1e-3, backend="pallas"), shape=awkward)
