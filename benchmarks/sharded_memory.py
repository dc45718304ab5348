"""Compile an optimizer step for a 70-billion-parameter transformer on 64 devices.

Nothing is allocated: the step is compiled for CPU devices from abstract values, and the bytes on
each device come from the compiler's memory analysis.
"""

from __future__ import annotations

import argparse
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import quantopt

# The shapes of Llama 2 70B.
LAYERS, WIDTH, HIDDEN, KEYS, VOCABULARY = 80, 8192, 28672, 1024, 32000
MESH = {"data": 8, "model": 8}
_COLLECTIVE = r"\b(all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(-start)?\("


def transformer(mesh: Mesh, stacked: bool) -> dict[str, Any]:
    """Returns abstract float32 parameters, with every matrix split along both axes."""

    def leaf(shape: tuple[int, ...], *names: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*names)))

    widen, narrow = ("data", "model"), ("model", "data")
    layer = {
        "query": ((WIDTH, WIDTH), widen),
        "key": ((WIDTH, KEYS), widen),
        "value": ((WIDTH, KEYS), widen),
        "mix": ((WIDTH, WIDTH), narrow),
        "gate": ((WIDTH, HIDDEN), widen),
        "up": ((WIDTH, HIDDEN), widen),
        "down": ((HIDDEN, WIDTH), narrow),
        "attention_norm": ((WIDTH,), (None,)),
        "mlp_norm": ((WIDTH,), (None,)),
    }
    if stacked:
        layers = [{k: leaf((LAYERS, *shape), None, *names) for k, (shape, names) in layer.items()}]
    else:
        layers = [{k: leaf(shape, *names) for k, (shape, names) in layer.items()}] * LAYERS
    return {
        "embed": leaf((VOCABULARY, WIDTH), *narrow),
        "layers": layers,
        "norm": leaf((WIDTH,)),
        "head": leaf((WIDTH, VOCABULARY), *widen),
    }


def measure(tx: optax.GradientTransformation, params: Any, fused: bool) -> tuple[int, ...]:
    """Returns a device's bytes of state, of temporaries and in all, and the step's collectives."""
    init = jax.jit(tx.init, keep_unused=True).lower(params).compile()
    placed = init.output_shardings
    if not isinstance(tx, quantopt.combine.Fused):  # Optax's zeros do not follow the parameters.
        whole = NamedSharding(params["norm"].sharding.mesh, P())
        placed = optax.tree_map_params(
            tx, lambda _, p: p.sharding, init.out_info, params, transform_non_params=lambda _: whole
        )
    state = jax.tree.map(lambda x, s: x.update(sharding=s), jax.eval_shape(tx.init, params), placed)

    def step(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        if fused:
            return quantopt.apply_gradients(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(1, 2)).lower(params, state, params).compile()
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
    print("| Optimizer | Through | State | Temporaries | Whole step | Collectives |")
    print("|---|---|--:|--:|--:|--:|")
    for family in ("adamw", "lion"):
        twin, ours = getattr(optax, family)(1e-4), getattr(quantopt, f"{family}8bit")(1e-4)
        for name, tx, fused in [
            (f"optax.{family}", twin, False),
            (f"quantopt.{family}8bit", ours, False),
            (f"quantopt.{family}8bit", ours, True),
        ]:
            *sizes, collectives = measure(tx, params, fused)
            cells = " | ".join(f"{size / 1e6:,.0f}" for size in sizes)
            path = "apply_gradients" if fused else "update"
            print(f"| `{name}` | `{path}` | {cells} | {collectives} |", flush=True)


if __name__ == "__main__":
    main()
