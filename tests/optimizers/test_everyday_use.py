"""What people do to an Optax optimizer gives the twin's result, or an error that says why not."""

import functools
import pickle
import shutil
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import (
    assert_close,
    each_backend,
    each_path,
    in_new_process,
    noise_like,
    normal,
    run,
    step,
)
from jax.experimental import serialize_executable

import quantopt
from quantopt.ops import call
from quantopt.ops.backends import cpu

LEAF = normal((21, 203))
GRADS = noise_like(LEAF, steps=4)


@pytest.mark.parametrize(
    "count", [1000, np.int64(1000), np.int32(1000)], ids=lambda x: type(x).__name__
)
def test_the_count_can_be_set_to_any_integer(count):
    rate = optax.linear_schedule(1.0, 0.0, 2000)
    ours, twin = (
        tx.update(LEAF, optax.tree.set(tx.init(LEAF), count=count))
        for tx in (quantopt.adam8bit(rate), optax.adam(rate))
    )
    assert_close(ours[0], twin[0])
    assert ours[1][0].count.dtype == jnp.int32


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adamw", {"learning_rate": -1e-2, "weight_decay": -0.1}),
        ("sgd", {"learning_rate": 0.1, "momentum": 1.0}),
        ("sgd", {"learning_rate": 0.1, "momentum": -0.5}),
        ("lion", {"learning_rate": 0.1, "b2": 1.0}),
    ],
)
def test_what_optax_accepts_works(name, options):
    ours, twin = (run(getattr(lib, name)(**options), LEAF, GRADS) for lib in (quantopt, optax))
    assert_close(ours.params, twin.params)


def test_mu_dtype_applies_to_the_leaves_that_stay_float():
    (state,) = quantopt.adamw8bit(1e-3, mu_dtype=jnp.bfloat16).init([LEAF, LEAF[0]])
    assert [mu.dtype for mu in state.mu] == [jnp.int8, jnp.bfloat16]


def test_complex_parameters_are_sent_to_optaxs_wrapper():
    params, tx = (LEAF + 1j).astype(np.complex64), quantopt.adam8bit(0.1)
    with pytest.raises(TypeError, match=r"optax\.contrib\.split_real_and_imaginary"):
        tx.init(params)
    ours, twin = (optax.contrib.split_real_and_imaginary(each) for each in (tx, optax.adam(0.1)))
    found, expected = (each.update(params, each.init(params))[0] for each in (ours, twin))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_batch_of_states_and_a_later_format_are_named():
    tx = quantopt.adam8bit(0.1)
    later = (tx.init(LEAF[0])[0]._replace(format=np.full(2, 2, np.uint8)),)
    for state, cause in (jax.vmap(tx.init)(GRADS), "vmap"), (later, "upgrade quantopt"):
        for use in (
            tx.update,
            lambda _, s: quantopt.convert_state(s, tx, LEAF),
            lambda _, s: quantopt.check_state(s, tx, LEAF),
        ):
            with pytest.raises(ValueError, match=cause):
                use(LEAF, state)


def test_only_flax_boxes_are_hidden_from_paths():
    class Attention(NamedTuple):
        key: np.ndarray
        value: np.ndarray

    tx = quantopt.lion(1.0, codec=lambda path, p: "8bit" if path[-1].name == "value" else "float32")
    params = Attention(LEAF, LEAF)
    mu = tx.update(params, tx.init(params), params)[1][0].mu
    assert (mu.key.dtype, mu.value.dtype) == (jnp.float32, jnp.int8)


@each_path
@pytest.mark.parametrize("backend", ["cpu", "xla", "1", "mosaic_gpu", "tpu"])
def test_a_stored_mask_stays_minus_infinity(backend, path, monkeypatch):
    monkeypatch.setenv("QUANTOPT_PALLAS_INTERPRET", "" if backend in ("cpu", "xla") else backend)
    tx = quantopt.sgd8bit(0.1, 0.9, backend=backend if backend in ("cpu", "xla") else "pallas")
    mask = np.where(normal((64, 64)) > 0, np.float32(0), -np.inf)
    new = jax.jit(lambda p: step(tx, path, jnp.zeros_like(p), tx.init(p), p)[0])(mask)
    np.testing.assert_array_equal(new, mask)


@each_backend
def test_cut_blocks_are_refused_when_shard_map_hides_the_sharding(backend):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("x", "y"))
    tx, placed = (
        quantopt.sgd8bit(1.0, 0.9, backend=backend),
        jax.NamedSharding(mesh, jax.P("x", "y")),
    )
    params = jax.device_put(normal((128, 32)), placed)
    specs = placed.spec, jax.tree.map(lambda s: s.spec, quantopt.state_shardings(tx, params))
    update = jax.shard_map(tx.update, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    with pytest.raises(ValueError, match="outside shard_map"):
        jax.eval_shape(update, params, tx.init(params))


def test_a_step_can_be_exported():
    tx = quantopt.lion8bit(0.5, weight_decay=0.0)
    train, args = (
        jax.jit(functools.partial(quantopt.apply_gradients, tx)),
        (LEAF, tx.init(LEAF), LEAF),
    )
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=r"jax\.export"):
        exported = jax.export.export(train)(*args)
    assert_close(exported.call(*args)[0], LEAF - 0.5 * np.sign(LEAF))


def test_a_serialized_executable_runs_after_a_bare_import(tmp_path):
    tx = quantopt.lion8bit(0.5, weight_decay=0.0)
    train = jax.jit(lambda p: quantopt.apply_gradients(tx, p, tx.init(p), p)[0])
    compiled = train.lower(np.ones(4096, np.float32)).compile()
    (tmp_path / "step").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    script = f"""
import pickle, jax, numpy as np, quantopt
from jax.experimental.serialize_executable import deserialize_and_load
saved = pickle.load(open({str(tmp_path / "step")!r}, "rb"))
print(deserialize_and_load(*saved, execution_devices=jax.devices()[:1])(np.ones(4096, "f4"))[0])
"""
    assert in_new_process(script).strip() == "0.5"


def test_a_library_built_from_other_sources_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "__file__", str(tmp_path / "backends" / "cpu.py"))
    (tmp_path / "csrc").mkdir()
    shutil.copy(__file__, tmp_path / "csrc" / "kernel.cc")
    assert "built from other sources" in cpu.load.__wrapped__().problem


@pytest.mark.parametrize("mask", ["false", {"w": "No"}])
def test_a_mask_typed_as_text_means_what_it_says(mask):
    tx, params = quantopt.from_config("adamw", learning_rate=1, mask=mask), {"w": jnp.ones(2)}
    assert not tx.update({"w": jnp.zeros(2)}, tx.init(params), params)[0]["w"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": "matrices"}, "mask must be true or false"),
        (
            {
                "learning_rate": {
                    "schedule": "warmup_cosine",
                    "warmup_fraction": 500,
                    "total_steps": 9000,
                }
            },
            "a share",
        ),
        ({"learning_rate": {"schedule": "ramp", "warmup_steps": "0.1"}}, "a number of steps"),
        ({"b2": 999}, "b2 must be"),
        ({"mu_dtype": "bf16"}, "mu_dtype must be"),
    ],
)
def test_an_option_that_cannot_mean_what_it_says_raises(options, message):
    if "learning_rate" in options:
        options["learning_rate"]["learning_rate"] = 1
    with pytest.raises(ValueError, match=message):
        quantopt.from_config("adamw", **{"learning_rate": 1} | options)
