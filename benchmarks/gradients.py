"""Record the gradients of a real training run, to replay through optimizers.

A two-layer word-level transformer learns Python's documentation and standard library under float32
Adam. At each step, 4096 gradient values are kept from each of four leaves that strain a codec in
different ways: `att` (attention weights, all of a size), `up` (MLP weights, with nearly dead
units), `emb` (embeddings, zero on most steps) and `out` (the output layer, where common and rare
words share a block).
"""

from __future__ import annotations

import argparse
import re
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

LEAVES = ("att", "up", "emb", "out")
DEFAULT_STEPS = 3000

Weights = dict[str, jax.Array]

_WORDS = 2048
_WIDTH = 128
_HEADS = 4
_DEPTH = 2
_CONTEXT = 32
_BATCH = 8
_ROWS, _COLUMNS = 16, 256
_SOURCE_CHARACTERS = 2_000_000


def _word_ids(rng: np.random.Generator) -> np.ndarray:
    """The text as ids in no order of frequency. The last id stands for every rare word."""
    from pydoc_data.topics import topics

    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = "".join(path.read_text("utf-8", "replace") for path in modules)
    text = "\n".join(topics.values()) + source[:_SOURCE_CHARACTERS]
    words = np.array(re.findall(r"\w{1,24}|\S", text.casefold()))
    _, which, counts = np.unique(words, return_inverse=True, return_counts=True)
    ids = np.full(len(counts), _WORDS - 1, np.int32)
    ids[rng.permutation(np.argsort(-counts, kind="stable")[: _WORDS - 1])] = np.arange(_WORDS - 1)
    return ids[which]


def _fresh_weights(rng: np.random.Generator) -> Weights:
    shapes = {"emb": (_WORDS, _WIDTH), "place": (_CONTEXT, _WIDTH), "out": (_WIDTH, _WORDS)}
    for i in range(_DEPTH):
        for name, fan_in, fan_out in [("att", 1, 3), ("mix", 1, 1), ("up", 1, 4), ("down", 4, 1)]:
            shapes[f"{name}{i}"] = (fan_in * _WIDTH, fan_out * _WIDTH)
    return {
        name: jnp.asarray(0.02 * rng.standard_normal(shape, np.float32))
        for name, shape in shapes.items()
    }


def _attend(packed: jax.Array) -> jax.Array:
    query, key, value = packed.reshape(_BATCH, _CONTEXT, 3, _HEADS, -1).transpose(2, 0, 3, 1, 4)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where(np.tri(_CONTEXT, dtype=bool), scores, -jnp.inf))
    return (shares @ value).transpose(0, 2, 1, 3).reshape(-1, _WIDTH)


def _cross_entropy(weights: Weights, windows: jax.Array) -> jax.Array:
    def project(hidden: jax.Array, name: str) -> jax.Array:
        return jax.nn.standardize(hidden) @ weights[name]

    hidden = (weights["emb"][windows[:, :-1]] + weights["place"]).reshape(-1, _WIDTH)
    for i in range(_DEPTH):
        hidden += _attend(project(hidden, f"att{i}")) @ weights[f"mix{i}"]
        hidden += jax.nn.relu(project(hidden, f"up{i}")) @ weights[f"down{i}"]
    logits, targets = project(hidden, "out"), windows[:, 1:].ravel()
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def _sample(grads: Weights) -> jax.Array:
    """A corner of each of ``LEAVES``."""
    leaves = grads["att0"], grads[f"up{_DEPTH - 1}"], grads["emb"], grads["out"]
    widened = [leaf.reshape(-1, max(leaf.shape[1], _COLUMNS)) for leaf in leaves]
    return jnp.stack([leaf[:_ROWS, :_COLUMNS] for leaf in widened])


def record(steps: int = DEFAULT_STEPS, seed: int = 0) -> dict[str, np.ndarray]:
    """Trains the model, and returns a float32 ``(steps, 16, 256)`` array for each of ``LEAVES``."""
    rng = np.random.default_rng(seed)
    windows = np.lib.stride_tricks.sliding_window_view(_word_ids(rng), _CONTEXT + 1)
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0.0, 2e-3, steps // 30, steps, 2e-4))

    def train(
        weights: Weights, state: optax.OptState, batch: jax.Array
    ) -> tuple[Weights, optax.OptState, jax.Array]:
        grads = jax.grad(_cross_entropy)(weights, batch)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(weights, updates), state, _sample(grads)

    compiled = jax.jit(train, donate_argnums=(0, 1))
    weights = _fresh_weights(rng)
    state = adam.init(weights)
    streams = np.empty((len(LEAVES), steps, _ROWS, _COLUMNS), np.float32)
    for step, starts in enumerate(rng.integers(len(windows), size=(steps, _BATCH))):
        weights, state, streams[:, step] = compiled(weights, state, windows[starts])
    return dict(zip(LEAVES, streams, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the .npz to write: 64 KiB a step")
    parser.add_argument("--steps", type=int, default=DEFAULT_STEPS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be positive, and --seed must not be negative.")
    if not args.file.parent.is_dir():
        parser.error(f"The folder {args.file.parent} does not exist.")
    np.savez(args.file, **record(args.steps, args.seed))


if __name__ == "__main__":
    main()
