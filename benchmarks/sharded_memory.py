"""Compile an optimizer step for a 70-billion-parameter transformer on 64 devices.

Nothing is allocated: the step is compiled for CPU devices from abstract values, and the bytes on
each device come from the compiler's memory analysis.
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import quantopt

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
import llama

LLAMA_70B = llama.Sizes(layers=80, width=8192, key_width=1024, mlp_width=28672, vocabulary=32000)
MESH = {"data": 8, "model": 8}
_COLLECTIVE = r"\b(all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(-start)?\("


def transformer(mesh: Mesh, stacked: bool) -> dict[str, Any]:
    """Returns abstract float32 parameters, with every matrix split along both axes."""

    def leaf(path: Any, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        name = path[-1].key
        axes = ("model", "data") if name in ("embed", "o", "down") else ("data", "model")
        spec = P() if name.endswith("norm") else P(*[None] * (like.ndim - 2), *axes)
        return like.update(dtype=jnp.float32, sharding=NamedSharding(mesh, spec))

    return jax.tree.map_with_path(
        leaf, LLAMA_70B.shapes() if stacked else LLAMA_70B.unrolled_shapes()
    )


def measure(tx: optax.GradientTransformation, params: Any) -> tuple[int, ...]:
    """Returns a device's bytes of state, of temporaries and in all, and the step's collectives."""
    placed = quantopt.state_shardings(tx, params)
    state = jax.tree.map(lambda x, s: x.update(sharding=s), jax.eval_shape(tx.init, params), placed)

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    used: Any = compiled.memory_analysis()
    weights = sum(4 * np.prod(p.sharding.shard_shape(p.shape)) for p in jax.tree.leaves(params))
    fresh = used.output_size_in_bytes - used.alias_size_in_bytes
    return (
        used.argument_size_in_bytes - 2 * int(weights),
        used.temp_size_in_bytes,
        used.argument_size_in_bytes + used.temp_size_in_bytes + fresh,
        len(re.findall(_COLLECTIVE, compiled.as_text() or "")),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--unstacked", action="store_true", help="a leaf for each layer, not stacked as for scan"
    )
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", int(np.prod(list(MESH.values()))))
    mesh = Mesh(np.reshape(jax.devices("cpu"), list(MESH.values())), tuple(MESH))
    params = transformer(mesh, not args.unstacked)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{count:,} float32 parameters on {MESH}, JAX {jax.__version__}. MB on each device:\n")
    print("| Optimizer | State | Temporaries | Whole step | Collectives |")
    print("|---|--:|--:|--:|--:|")
    for family in ("adamw", "lion"):
        for library, name in (optax, family), (quantopt, f"{family}8bit"):
            *sizes, collectives = measure(getattr(library, name)(1e-4), params)
            cells = " | ".join(f"{size / 1e6:,.0f}" for size in sizes)
            print(f"| `{library.__name__}.{name}` | {cells} | {collectives} |", flush=True)


if __name__ == "__main__":
    main()
