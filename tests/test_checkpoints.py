"""Saved state continues bit for bit in another process, and is never misread by another codec."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import (
    CODECS,
    CORE,
    assert_identical,
    in_new_process,
    init,
    make_params,
    noise_like,
    scan,
)

import quantopt

FORMATS = ["orbax", "flax", "pickle"]
GROUP = {f"{case.name} {codec}": case.make(codec=codec) for case in CORE for codec in CODECS}


def save(kind, path, tree):
    if kind == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
    else:
        path.write_bytes((flax.serialization.to_bytes if kind == "flax" else pickle.dumps)(tree))


def restore(kind, path, target):
    if kind == "orbax":
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path, target)
    if kind == "flax":
        return flax.serialization.from_bytes(target, path.read_bytes())
    return pickle.loads(path.read_bytes())


@jax.jit
def fresh():
    """Returns the parameters and state of each rule with each codec."""
    params = make_params()
    return {name: (params, tx.init(params)) for name, tx in GROUP.items()}


@jax.jit
def five_steps(runs):
    grads = noise_like(make_params(), steps=5)
    return {name: scan(GROUP[name], p, grads, state=s)[:2] for name, (p, s) in runs.items()}


def test_a_run_continues_bit_for_bit_in_a_new_process(tmp_path):
    half_way = five_steps(fresh())
    for kind in FORMATS:
        save(kind, tmp_path / kind, half_way)
    script = f"""
from pathlib import Path
from test_checkpoints import FORMATS, five_steps, fresh, jax, restore, save
folder = Path({str(tmp_path)!r})
runs = [jax.device_get(restore(kind, folder / kind, fresh())) for kind in FORMATS]
save("pickle", folder / "ends", [five_steps(run) for run in runs])
"""
    in_new_process(script)
    assert_identical(restore("pickle", tmp_path / "ends", None), [five_steps(half_way)] * 3)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("saved", "wanted"),
    [
        ("8bit", "float32"),
        ("float32", "8bit"),
        ("4bit", "8bit"),
        (quantopt.Blockwise(block_size=64), "8bit"),
    ],
    ids=["to float32", "from float32", "bits", "block_size"],
)
def test_a_checkpoint_of_another_codec_is_never_misread(saved, wanted, kind, tmp_path):
    tx, params = quantopt.adam(1.0, codec=wanted), {"w": np.ones((8, 1024), np.float32)}
    save(kind, tmp_path / "state", init(quantopt.adam(1.0, codec=saved), params))
    if kind == "flax" and saved == "float32":
        # Flax cannot fill a target's metadata from None, so this reads it with no target.
        loaded = flax.serialization.msgpack_restore((tmp_path / "state").read_bytes())
        state = (quantopt.state.AdamState(**loaded["0"]),)
    elif kind == "orbax":  # It compares shapes and structure before the optimizer can.
        with pytest.raises(ValueError, match=r"stored shape|structures do not match"):
            restore(kind, tmp_path / "state", init(tx, params))
        return
    else:
        state = restore(kind, tmp_path / "state", init(tx, params))
    with pytest.raises(ValueError, match=r"params\['w'\].*convert_state"):
        tx.update(params, state, params)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s, p: optax.tree.cast(s, jnp.bfloat16),
        lambda s, p: quantopt.adam8bit(1.0).init({"w": p["w"].T}),
    ],
    ids=["cast", "reshaped"],
)
def test_altered_state_is_never_misread(spoil):
    tx, params = quantopt.adam8bit(1.0), {"w": np.ones((8, 1024), np.float32)}
    with pytest.raises(ValueError, match=r"params\['w'\].*convert_state"):
        tx.update(params, spoil(tx.init(params), params), params)
