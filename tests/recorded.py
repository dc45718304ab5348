"""Loads and replays the runs in data/reference."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import quantopt

FOLDER = Path(__file__).parent / "data" / "reference"
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


class Recording:
    def __init__(self, name):
        self.arrays = np.load(FOLDER / f"{name}.npz")
        self.config = json.loads(str(self.arrays["config"]))

    def tree(self, prefix):
        return {leaf: self.arrays[f"{prefix}/{leaf}"] for leaf in "wb"}

    def optimizer(self, **changes):
        source = self.config["source"].replace("torch", "bitsandbytes")
        name, kwargs = f"{source}.{self.config['optimizer']}", self.config["kwargs"] | changes
        if "overrides" not in self.config:
            return quantopt.from_config(name, **kwargs)
        groups = {
            leaf: quantopt.from_config(name, **kwargs | self.config["overrides"].get(leaf, {}))
            for leaf in "wb"
        }
        return optax.partition(groups, {leaf: leaf for leaf in "wb"})

    def errors(self, tx, in_place=False):
        """Returns the largest distance from the recording after each step."""
        dtypes = self.config.get("dtypes", {"params": "float32", "grads": "float32"})
        params = jax.tree.map(lambda x: jnp.asarray(x, dtypes["params"]), self.tree("params0"))
        grads = jax.tree.map(lambda x: jnp.asarray(x, dtypes["grads"]), self.tree("grads"))

        def step(carry, g):
            params, state = carry
            if in_place:
                params, state = quantopt.apply_gradients(tx, g, state, params)
            else:
                updates, state = tx.update(g, state, params)
                params = optax.apply_updates(params, updates)
            return (params, state), params

        _, history = jax.lax.scan(step, (params, tx.init(params)), grads)
        gaps = [np.abs(np.float32(history[k]) - v) for k, v in self.tree("params").items()]
        return np.max([gap.reshape(len(gap), -1).max(1) for gap in gaps], axis=0)
