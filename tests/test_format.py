"""State saved in format version 1 opens, and steps to the values that it gave then.

data/format1.pickle holds real saved states. Never write it again: add a file for a new version.
"""

import pickle
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from cases import assert_close

import quantopt
from quantopt import Blockwise

ROOT = Path(__file__).parent.parent
CODECS = {
    "float32": "float32",
    "8bit": Blockwise(8, 128, 100),
    "4bit": Blockwise(4, 64, 100),
    "one_scale": Blockwise(8, None, 100),
}


def optimizer(codec):
    return optax.chain(
        quantopt.clip_by_percentile(50),
        optax.partition(
            {
                "lion": quantopt.lion(0.1, codec=codec),
                "sgd": quantopt.sgd(0.1, 0.9, codec=codec),
                "adam": quantopt.adam(0.1, codec=codec),
                "amsgrad": quantopt.amsgrad(0.1, codec=codec),
            },
            lambda params: {name: name for name in params},
        ),
        quantopt.round_stochastically(),
    )


@pytest.fixture(scope="module")
def saved():
    return pickle.loads((ROOT / "tests" / "data" / "format1.pickle").read_bytes())


@pytest.mark.parametrize("name", CODECS)
def test_saved_state_steps_to_the_same_values(saved, name):
    tx, state = optimizer(CODECS[name]), saved[name]["state"]
    assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(tx.init, saved["params"]))
    updates, _ = jax.jit(tx.update)(saved["grads"], state, saved["params"])
    assert_close(updates, saved[name]["updates"], 1e-5)


@pytest.mark.parametrize("name", ["8bit", "4bit", "one_scale"])
def test_the_documented_decoder_reads_it(saved, name):
    page = (ROOT / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    manual = {}
    exec(re.search(r"^import math\n.*?^(?=grad =)", page, re.S | re.M)[0], manual)
    state = saved[name]["state"]
    floats = quantopt.convert_state(state, optimizer("float32"), saved["params"])
    (coded,), (expected,) = (s[1].inner_states["adam"].inner_state for s in (state, floats))
    for i, param in enumerate(saved["params"]["adam"][:3]):
        ratio, nu = (
            manual["decode"](codes["adam"][i], meta["adam"][i], param.shape, signed)
            for codes, meta, signed in [
                (coded.mu, coded.mu_meta, True),
                (coded.nu, coded.nu_meta, False),
            ]
        )
        np.testing.assert_array_equal(nu, expected.nu["adam"][i])
        np.testing.assert_array_equal(manual["adam_mu"](ratio, nu), expected.mu["adam"][i])


def test_a_later_format_is_refused():
    tx, params = quantopt.lion8bit(0.1), np.ones(4096, np.float32)
    later = (tx.init(params)[0]._replace(format=np.full(2, 2, np.uint8)),)
    with pytest.raises(ValueError, match="upgrade quantopt"):
        tx.update(params, later, params)
    with pytest.raises(ValueError, match="upgrade quantopt"):
        quantopt.convert_state(later, tx, params)
