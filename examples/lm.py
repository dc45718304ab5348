"""A small byte-level transformer and its data, shared by the examples."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY = 256
CONTEXT = 64
BATCH = 16

_RUN = 4 * (CONTEXT + 1)  # Bytes dealt to one side of the split at a time: whole windows.
_HOLD_OUT_EVERY = 10
_MIN_BYTES = _HOLD_OUT_EVERY * _RUN
_MAX_HELD_OUT_WINDOWS = 1024
_PASSAGE = 30  # A shorter line that recurs is a heading or an idiom, not a copied passage.


class TextError(ValueError):
    """The text cannot be trained on. The message says why."""


def default_text() -> str:
    """The Python language reference, which ships with the interpreter."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> str:
    """Reads text in any common encoding, with any line endings. A cut last character is dropped."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TextError(f"Cannot read {path}: {error.strerror}.") from error
    encoding = chardet.detect(raw, max_bytes=max(len(raw), 1))["encoding"]
    if encoding is None:
        raise TextError(f"{path} is not plain text. Unpack or export it, and save it as UTF-8.")
    return re.sub(r"\r*\n|\r", "\n", raw.decode(encoding, "replace").rstrip("\ufffd"))


def without_repeats(text: str) -> str:
    """Keeps the first copy of each long line, so that held-out passages are really unseen.

    Runs of spaces and of blank lines shrink to one: they would flatter every model's loss.
    """
    seen: set[str] = set()
    kept = []
    for raw_line in text.splitlines():
        line = " ".join(raw_line.split())
        if len(line) < _PASSAGE or line not in seen:
            seen.add(line)
            kept.append(line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(kept)).strip()


@dataclasses.dataclass(frozen=True)
class Corpus:
    """UTF-8 bytes: a stream to train on, and held-out windows of ``CONTEXT + 1``."""

    train: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(cls, text: str) -> Corpus:
        """Holds out short runs from all over the text, so that both sides cover its subjects."""
        data = np.frombuffer(without_repeats(text).encode(), np.uint8)
        if len(data) < _MIN_BYTES:
            raise TextError(
                f"The text is too short: {len(data):,} bytes once repeated lines are dropped. "
                f"Give at least {_MIN_BYTES:,}, and 100,000 or more for a meaningful loss."
            )
        runs = data[: len(data) // _RUN * _RUN].reshape(-1, _RUN)
        every = max(_HOLD_OUT_EVERY, len(data) // (_MAX_HELD_OUT_WINDOWS * (CONTEXT + 1)))
        held = np.arange(len(runs)) % every == every - 1
        return cls(runs[~held].ravel(), runs[held].reshape(-1, CONTEXT + 1))

    def batches(self, seed: int, size: int = BATCH) -> Iterator[np.ndarray]:
        """Random training windows without end, the same for the same seed."""
        rng = np.random.default_rng(seed)
        windows = np.lib.stride_tricks.sliding_window_view(self.train, CONTEXT + 1)
        while True:
            yield windows[rng.integers(len(windows), size=size)].astype(np.int32)

    def bigram_loss(self) -> float:
        """Held-out nats a byte of a bigram model, at the additive smoothing that suits it best."""
        counts = np.zeros((VOCABULARY, VOCABULARY))
        np.add.at(counts, (self.train[:-1], self.train[1:]), 1)

        def smoothed(extra: float) -> float:
            chances = (counts + extra) / (counts + extra).sum(axis=1, keepdims=True)
            return float(-np.log(chances[self.held_out[:, :-1], self.held_out[:, 1:]]).mean())

        return min(smoothed(extra) for extra in (1.0, 0.1, 0.01, 0.001))


def _rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of ``(batch, head, position, feature)``."""
    half = x.shape[-1] // 2
    angles = np.outer(np.arange(x.shape[-2]), 1000.0 ** (-np.arange(half) / half))
    cos, sin = np.cos(angles), np.sin(angles)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _dense(features: int, name: str) -> nn.Dense:
    return nn.Dense(features, use_bias=False, kernel_init=nn.initializers.normal(0.04), name=name)


class Block(nn.Module):
    """Causal self-attention, then an MLP, each after a normalization."""

    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = _dense(3 * width, "qkv")(nn.RMSNorm()(x))
        q, k, v = qkv.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = _rotate(q) @ _rotate(k).mT * q.shape[-1] ** -0.5
        weights = nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
        x += _dense(width, "mix")((weights @ v).transpose(0, 2, 1, 3).reshape(x.shape))
        return x + _dense(width, "down")(nn.relu(_dense(4 * width, "up")(nn.RMSNorm()(x))))


class Transformer(nn.Module):
    """Maps bytes to the logits of the byte after each."""

    width: int = 128
    layers: int = 2
    heads: int = 4

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width, name="embed")(tokens)
        for i in range(self.layers):
            x = Block(self.heads, name=f"block{i}")(x)
        return _dense(VOCABULARY, "head")(nn.RMSNorm()(x))


def init_params(model: Transformer, seed: int) -> Any:
    """Fresh parameters, the same for the same seed."""
    return jax.jit(model.init)(jax.random.key(seed), np.zeros((1, CONTEXT), np.int32))["params"]


def loss(model: Transformer, params: Any, windows: jax.Array) -> jax.Array:
    """Mean cross-entropy of each window's next bytes, in nats."""
    logits = model.apply({"params": params}, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


_compiled_loss = jax.jit(loss, static_argnums=0)


def held_out_loss(model: Transformer, params: Any, corpus: Corpus) -> float:
    """The loss over every held-out window."""
    windows = corpus.held_out.astype(np.int32)
    parts = [windows[i : i + BATCH] for i in range(0, len(windows), BATCH)]
    return sum(len(p) * float(_compiled_loss(model, params, p)) for p in parts) / len(windows)
