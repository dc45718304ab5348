"""Train a tiny Qwen3 in Tunix's PeftTrainer with optax.adamw, then with quantopt.adamw8bit.

Both runs start from the same weights and see the same batches. This needs Python 3.12 or later,
and ``pip install . google-tunix==0.1.8``.
"""

from __future__ import annotations

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer, utils

import quantopt

BATCH, TOKENS, HELD_OUT = 8, 64, 8


def new_model(dtype: Any, seed: int) -> qwen3.Qwen3:
    """Returns a model with random weights, which reads one ASCII character as one token."""
    config = qwen3.ModelConfig(
        num_layers=2,
        vocab_size=128,
        embed_dim=128,
        hidden_dim=384,
        num_heads=4,
        head_dim=32,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-6,
        param_dtype=dtype,
    )
    model, rng = qwen3.Qwen3(config, rngs=nnx.Rngs(seed)), np.random.default_rng(seed)

    # Tunix expects pretrained weights. It starts the MLPs at zero, where they get no gradient.
    def draw(w: jax.Array) -> jax.Array:
        return w if w.ndim == 1 else jnp.asarray(rng.normal(0, 0.02, w.shape).astype(dtype))

    nnx.update(model, jax.tree.map(draw, nnx.state(model, nnx.Param)))
    return model


def batches(count: int, seed: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns batches of Python's language reference, and held-out ones from its last tenth."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "ignore")
    characters = np.frombuffer(text, np.uint8).astype(np.int32)
    training, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, TOKENS)
        for part in np.split(characters, [len(characters) * 9 // 10])
    )
    return (
        list(np.random.default_rng(seed).choice(training, (count, BATCH))),
        list(np.random.default_rng(0).choice(held_out, (HELD_OUT, BATCH))),
    )


def model_inputs(tokens: jax.Array) -> dict[str, jax.Array]:
    """Returns the arguments of Tunix's loss, for a batch without padding."""
    mask = jnp.ones_like(tokens, bool)
    return {
        "input_tokens": tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def train(
    tx: optax.GradientTransformation, args: argparse.Namespace, steps: int, folder: str | None
) -> peft_trainer.PeftTrainer:
    """Trains up to step ``steps``, from the latest checkpoint in ``folder`` if there is one."""
    model = new_model(jnp.dtype(args.dtype), args.seed)
    config = peft_trainer.TrainingConfig(
        max_steps=steps,
        eval_every_n_steps=steps,
        gradient_accumulation_steps=args.accumulate,
        checkpoint_root_directory=folder,
    )
    trainer = peft_trainer.PeftTrainer(model, tx, config)
    trainer.with_gen_model_input_fn(model_inputs)
    trainer.train(*batches(args.steps * args.accumulate, args.seed))
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in each step")
    parser.add_argument("--resume", action="store_true", help="restart from a checkpoint halfway")
    args = parser.parse_args()
    if args.steps < 2 or args.accumulate < 1:
        parser.error("--steps must be at least 2, and --accumulate at least 1")

    rate = optax.cosine_decay_schedule(3e-3, args.steps)
    optimizers = {"optax.adamw": optax.adamw(rate), "quantopt.adamw8bit": quantopt.adamw8bit(rate)}
    rows = [f"{'':20}{'state, bytes':>14}{'held-out loss':>15}"]
    for name, tx in optimizers.items():
        with tempfile.TemporaryDirectory() as folder:
            if args.resume:
                train(tx, args, args.steps // 2, folder)
            trainer = train(tx, args, args.steps, folder if args.resume else None)
        nbytes = quantopt.memory_report(trainer.optimizer.opt_state).nbytes
        loss = trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, "loss", "eval")[-1]
        rows.append(f"{name:20}{nbytes:14,}{loss:15.4f}")
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
