"""Train with the optimizer on the host, as CPUAdam does.

The accelerator holds only half-precision weights and their gradients. The CPU holds the float32
weights and the 8-bit state, and steps them in place with the C++ kernel, which also undoes the
loss scale. Where there is no accelerator, a second CPU device stands in for one.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

import quantopt

try:
    import lm
except ModuleNotFoundError as error:
    sys.exit(f'This example needs {error.name}. Install it with: pip install ".[examples]"')

GROWTH_INTERVAL = 100  # Steps without an overflow before the loss scale doubles.


def describe(name: str, tree: Any) -> str:
    """Says how large a tree of arrays is, and where."""
    leaves = jax.tree.leaves(tree)
    devices = ", ".join(sorted({f"{d.platform}:{d.id}" for x in leaves for d in x.devices()}))
    return f"{name}: {sum(x.nbytes for x in leaves):,} bytes on {devices}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument(
        "--loss-scale", type=float, default=2.0**15, help="to start with; default: %(default)s"
    )
    args = parser.parse_args()
    if args.steps < 2 or not 0 < args.loss_scale < math.inf:
        parser.error("--steps must be at least 2, and --loss-scale positive and finite")

    jax.config.update("jax_num_cpu_devices", 2)
    host, spare = jax.devices("cpu")
    accelerator = spare if jax.default_backend() == "cpu" else jax.devices()[0]
    model, corpus = lm.Transformer(), lm.Corpus.of(lm.default_text())
    rate = optax.warmup_cosine_decay_schedule(0.0, 3e-3, args.steps // 10, args.steps)
    tx = quantopt.adamw8bit(rate, b2=0.99, weight_decay=0.1)

    @jax.jit
    def gradients(half: Any, batch: jax.Array, scale: float) -> tuple[jax.Array, Any, jax.Array]:
        def scaled_loss(half: Any) -> jax.Array:
            logits = model.apply({"params": half}, batch[:, :-1]).astype(jnp.float32)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
            return scale * losses.mean()

        loss, grads = jax.value_and_grad(scaled_loss)(half)
        finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
        return loss / scale, grads, finite

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Any, state: Any, grads: Any, scale: float) -> tuple[Any, Any]:
        return quantopt.apply_gradients(tx, grads, state, weights, loss_scale=scale)

    to_half = jax.jit(lambda weights: optax.tree.cast(weights, jnp.float16))

    with jax.default_device(host):  # The float32 weights never touch the accelerator.
        weights = lm.init_params(model, 0)
        weights, state = jax.device_put((weights, jax.jit(tx.init)(weights)), host)
    half = jax.device_put(to_half(weights), accelerator)
    print(quantopt.backend_info(host))

    scale, streak, skipped = args.loss_scale, 0, 0
    for i, batch in enumerate(itertools.islice(corpus.batches(0), args.steps), 1):
        loss, grads, finite = gradients(half, batch, scale)
        if finite:
            weights, state = step(weights, state, jax.device_put(grads, host), scale)
            half = jax.device_put(to_half(weights), accelerator)
            streak += 1
            scale *= 2 if streak % GROWTH_INTERVAL == 0 else 1
        else:
            scale, streak, skipped = scale / 2, 0, skipped + 1
        if i in (1, args.steps) or i % 50 == 0:
            print(f"step {i}: loss {float(loss):.4f}, loss scale {scale:g}", flush=True)

    print(f"Steps skipped for overflow: {skipped}")
    print(describe("float32 weights", weights))
    print(describe("8-bit state", state))
    print(describe("float16 weights", half))


if __name__ == "__main__":
    main()
