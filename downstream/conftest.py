"""Runs the manual's code for a trainer, and reports its row of the manual's table."""

import math
import re
from pathlib import Path

import jax
import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "trainers.md").read_text(encoding="utf-8")
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def manual():
    """Runs the code in a section with these names, and returns the names afterwards."""

    def run(section, **names):
        exec(re.search(rf"## {section}\n.*?```py\n(.*?)```", PAGE, re.S)[1], names)
        return names

    return run


@pytest.fixture
def on_one_device():
    def nbytes(tree):
        shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)

    return nbytes


@pytest.fixture
def compare():
    """Checks our (state's bytes, loss) against Optax's."""

    def check(ours, theirs):
        state, loss = (a / b for a, b in zip(ours, theirs, strict=True))
        print(f"\nOver Optax's: state {state:.2f}, loss {loss:.4f}")
        assert state <= 0.4 and abs(loss - 1) <= 0.005

    return check
