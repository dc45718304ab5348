"""SmolLM2 in Flax NNX, with its layers stacked, scanned and rematerialised."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.flax
import tokenizers
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

REPOSITORY = "HuggingFaceTB/SmolLM2-135M"
TINY = "tiny"
"""In place of a repository: a small model with random weights, whose tokens are bytes."""

LOSS_CHUNK = 128  # Tokens.
OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["input"],
    offload_src="device",
    offload_dst="pinned_host",
)


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's sizes, under the names that Hugging Face gives them. The defaults are tiny."""

    vocab_size: int = 256
    hidden_size: int = 64
    intermediate_size: int = 128
    num_hidden_layers: int = 2
    num_attention_heads: int = 2
    num_key_value_heads: int = 1
    rope_theta: float = 1e4
    rms_norm_eps: float = 1e-5


def _rotate(x: jax.Array, theta: float) -> jax.Array:
    """Gives heads of shape (batch, tokens, heads, width) their rotary positions."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Layer(nnx.Module):
    """Attention and a gated MLP."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        width, wide = config.hidden_size, config.intermediate_size
        self.head_width, self.theta = width // config.num_attention_heads, config.rope_theta
        keys = self.head_width * config.num_key_value_heads
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = linear(width, keys), linear(width, keys)
        self.gate_proj, self.up_proj = linear(width, wide), linear(width, wide)
        self.down_proj = linear(wide, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        h, heads = self.input_layernorm(x), (*x.shape[:2], -1, self.head_width)
        q, k, v = (proj(h).reshape(heads) for proj in (self.q_proj, self.k_proj, self.v_proj))
        q, k = _rotate(q, self.theta), _rotate(k, self.theta)
        x += self.o_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.down_proj(jax.nn.silu(self.gate_proj(h)) * self.up_proj(h))


class Model(nnx.Module):
    """A decoder whose output layer is tied to its embedding."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def loss(self, tokens: jax.Array, lean: bool = False) -> jax.Array:
        """Returns the mean cross-entropy of each next token. It computes in the weights' dtype.

        With ``lean``, the layers' inputs wait on the host, and only a chunk of logits ever exists.
        """
        table = self.embed_tokens.embedding[...]

        @nnx.scan(out_axes=nnx.Carry)
        @nnx.remat(policy=OFFLOAD if lean else None)
        def layers(x: jax.Array, layer: Layer) -> jax.Array:
            return layer(checkpoint_name(x, "input"))

        def score(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits = jnp.einsum("...d,vd->...v", pair[0], table).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, pair[1])

        hidden = self.norm(layers(table[tokens[:, :-1]], self.layers))
        pair = hidden.reshape(-1, hidden.shape[-1]), tokens[:, 1:].ravel()
        if lean:
            return jax.lax.map(jax.checkpoint(score), pair, batch_size=LOSS_CHUNK).mean()
        return score(pair).mean()


def load(name: str, text: str) -> tuple[nnx.GraphDef, nnx.State, np.ndarray]:
    """Returns the structure and weights of a model on the Hub, and the tokens of ``text``."""
    if name == TINY:
        graph, params = nnx.split(Model(Config(), nnx.Rngs(0)))
        return graph, nnx.as_pure(params), np.frombuffer(text.encode(), np.uint8).astype(np.int32)
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    given = json.loads((folder / files[0]).read_bytes())
    if given.get("model_type") != "llama" or not given.get("tie_word_embeddings"):
        raise ValueError(f"{name} is not a Llama with tied embeddings, as {REPOSITORY} is.")
    config = Config(**{field.name: given[field.name] for field in dataclasses.fields(Config)})
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Model(config, nnx.Rngs(0))))
    weights = safetensors.flax.load_file(folder / files[2])

    def find(path: Any, like: Any) -> jax.Array:
        *owners, module, _ = (key.key for key in path)
        if not owners:
            return weights[f"model.{module}.weight"]
        names = [key for key in weights if key.endswith(f".{module}.weight")]
        names.sort(key=lambda key: int(key.split(".")[2]))
        return jnp.stack([weights[key].T for key in names])

    tokens = tokenizers.Tokenizer.from_file(str(folder / files[1])).compile().encode(text).ids
    return graph, jax.tree.map_with_path(find, nnx.as_pure(shapes)), np.array(tokens, np.int32)
