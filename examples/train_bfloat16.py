"""Train the example model with bfloat16 weights, at a rate whose steps bfloat16 cannot hold.

Three runs see the same batches: float32 throughout, bfloat16 weights, and bfloat16 weights with
quantopt, which rounds them stochastically. Each computes its loss in float32, so only storage
differs.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import lm
import optax
from tqdm import tqdm

import quantopt


def train(tx: Any, dtype: Any, corpus: lm.Corpus, steps: int, seed: int) -> tuple[float, float]:
    """Returns the held-out loss, and the bytes of weights and state for each parameter."""
    model = lm.Transformer()

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        return lm.loss(model, optax.tree.cast(params, jnp.float32), batch)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    params = optax.tree.cast(lm.init_params(model, seed), dtype)
    state = jax.jit(tx.init)(params)
    for batch in tqdm(itertools.islice(corpus.batches(seed), steps), total=steps, disable=None):
        params, state = jax.block_until_ready(step(params, state, batch))
    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves((params, state)))
    held_out = lm.held_out_loss(model, optax.tree.cast(params, jnp.float32), corpus)
    return held_out, nbytes / optax.tree.size(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.steps < 1 or not args.rate > 0:
        parser.error("--steps and --rate must be positive")

    corpus = lm.Corpus.of(lm.default_text())
    twin = optax.lion(args.rate, weight_decay=0.1)
    ours = quantopt.lion8bit(args.rate, weight_decay=0.1)
    print(f"{'':44}{'held-out loss':>14}{'bytes a parameter':>19}")
    for name, tx, dtype in [
        ("float32, optax.lion", twin, jnp.float32),
        ("bfloat16, optax.lion", twin, jnp.bfloat16),
        ("bfloat16, quantopt.lion8bit", ours, jnp.bfloat16),
    ]:
        loss, nbytes = train(tx, dtype, corpus, args.steps, args.seed)
        print(f"{name:44}{loss:14.4f}{nbytes:19.2f}", flush=True)


if __name__ == "__main__":
    main()
