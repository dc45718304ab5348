"""Compiles a step of Tunix's own Llama 3 8B for an RTX 4090, and prints its peak. Nothing runs.

It needs google-tunix and jax[cuda13], but no GPU. The model is Tunix's, with its own
rematerialisation, in bfloat16. The optimizer is paged 8-bit AdamW.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from tunix.models.llama3 import model as llama3

import quantopt

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import hlo_traffic


def loss(model, tokens):
    length = tokens.shape[1] - 1
    mask, positions = jnp.tri(length, dtype=bool)[None], jnp.arange(length)[None]
    logits, _ = model(tokens[:, :-1], positions, None, mask)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--weights", choices=["host", "device"], default="host")
    parser.add_argument("--card", default="RTX 4090")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    changes = {"num_layers": args.layers, "remat_config": llama3.RematConfig.DECODER}
    config = dataclasses.replace(llama3.ModelConfig.llama3p1_8b(), **changes)

    def create():
        model = optax.tree.cast(llama3.Llama3(config, rngs=nnx.Rngs(0)), jnp.bfloat16)
        return model, nnx.Optimizer(model, quantopt.adamw8bit(1e-5, paged=True), wrt=nnx.Param)

    model, optimizer = jax.eval_shape(create)
    model = quantopt.to_host(model) if args.weights == "host" else model
    step, tokens = quantopt.nnx.step_in_backward(loss), jnp.zeros((1, args.tokens + 1), int)
    fit = quantopt.will_it_fit(step, model, optimizer, tokens, card=args.card)
    copies, faults = hlo_traffic.transfers(fit.compiled.as_text(), most=1 << 32)
    print(f"{copies} asynchronous copies. Other uses of host memory: {faults}")


if __name__ == "__main__":
    main()
