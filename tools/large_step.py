"""Runs a real train step of the 8B model on this device, and prints its peak memory and time."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import llama
import optax

import quantopt
from quantopt._inspect.cards import peak_of

SMALL = llama.Sizes(layers=2, width=256, key_width=128, mlp_width=512, vocabulary=1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, help="default: 512, or 4096 with --paged")
    parser.add_argument("--paged", action="store_true", help="the recipe for a 24 GB card")
    parser.add_argument("--host", action="store_true", help="that, with the weights on the host")
    parser.add_argument("--small", action="store_true", help="a tiny model, for a rehearsal")
    args = parser.parse_args()
    args.paged |= args.host
    sizes = SMALL if args.small else llama.LLAMA_8B
    tx = optax.chain(quantopt.clip_by_global_norm(1.0), quantopt.adamw8bit(1e-4, paged=args.paged))
    if args.paged:
        tx = quantopt.accumulate(tx, 1, accumulator_dtype=jnp.bfloat16, paged=True)
    args.tokens = args.tokens or (4096 if args.paged and not args.small else 512)
    loss = functools.partial(llama.loss, lean=args.paged, offload=not args.host)

    def draw(shape: jax.ShapeDtypeStruct) -> jax.Array:
        """Noise of a size that keeps the loss finite, with no float32 copy of the leaf."""
        row = jax.random.normal(jax.random.key(shape.size % 9973), shape.shape[-2:], shape.dtype)
        return jnp.broadcast_to(0.02 * row, shape.shape)

    params = jax.jit(lambda: jax.tree.map(draw, sizes.shapes()))()
    params = quantopt.to_host(params) if args.host else params
    state = tx.init(params)
    tokens = jax.random.randint(jax.random.key(0), (1, args.tokens + 1), 0, sizes.vocabulary)
    step = jax.jit(quantopt.step_in_backward(loss, tx), donate_argnums=(0, 1))
    options = quantopt.PAGING_OPTIONS if args.paged else None
    compiled, seconds, losses = step.lower(params, state, tokens).compile(options), [], []
    for _ in range(6):
        start = time.perf_counter()
        params, state, metrics = jax.block_until_ready(compiled(params, state, tokens))
        seconds.append(time.perf_counter() - start)
        losses.append(float(metrics.loss))

    device = jax.local_devices()[0]
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    print(f"{device.device_kind}: {dataclasses.asdict(sizes)}, {args.tokens} tokens")
    print(f"Peak by the compiler: {peak_of(compiled.memory_analysis()) / 1e9:.2f} GB")
    print(f"Peak by the allocator: {f'{peak / 1e9:.2f} GB' if peak else 'this device has none'}")
    print(
        f"A step: {statistics.median(seconds[1:]):.3f} s. Loss: {losses[0]:.3f} to {losses[-1]:.3f}"
    )
    sys.exit(None if losses[-1] < losses[0] else "The loss did not fall.")


if __name__ == "__main__":
    main()
