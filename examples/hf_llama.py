"""A Hugging Face Llama as a plain function of its weights, with the layers stacked and scanned.

The weights keep the checkpoint's names and orders of axes. Nothing here knows which memory they
are in.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

LOSS_CHUNK = 512  # Tokens whose logits exist at once.
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Llama:
    """A model's ``config.json``, and the ``implementation`` for JAX's attention."""

    config: dict[str, Any]
    attention: Any = None

    def __post_init__(self) -> None:
        usual = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        usual |= {"sliding_window": None, "quantization_config": None}
        odd = {
            key: self.config[key] for key in usual if self.config.get(key, usual[key]) != usual[key]
        }
        if self.config.get("model_type") not in ("llama", "mistral"):
            odd["model_type"] = self.config.get("model_type")
        if self._rope["rope_type"] not in ("default", "llama3"):
            odd["rope_type"] = self._rope["rope_type"]
        if odd:
            raise ValueError(
                f"This example has only Llama's plain layers, but the model has {odd}."
            )

    @property
    def _head_width(self) -> int:
        return (
            self.config.get("head_dim")
            or self.config["hidden_size"] // self.config["num_attention_heads"]
        )

    @property
    def _rope(self) -> dict[str, Any]:
        given = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        return {
            "rope_theta": self.config.get("rope_theta", 1e4),
            "rope_type": given.get("type", "default"),
        } | given

    def shapes(self, dtype: Any) -> dict[str, Any]:
        """Returns the weights' shapes. Those under ``"layers"`` have a first axis of layers."""
        c = self.config
        width, wide, heads = c["hidden_size"], c["intermediate_size"], c["num_attention_heads"]
        queries, keys = (
            self._head_width * n for n in (heads, c.get("num_key_value_heads") or heads)
        )
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (wide, width),
            "mlp.up_proj": (wide, width),
            "mlp.down_proj": (width, wide),
        }
        tables = [EMBEDDING] if c.get("tie_word_embeddings") else [EMBEDDING, HEAD]
        shapes: Any = {NORM: (width,), **dict.fromkeys(tables, (c["vocab_size"], width))}
        shapes["layers"] = {name: (c["num_hidden_layers"], *shape) for name, shape in layer.items()}
        as_type = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
        return jax.tree.map(as_type, shapes, is_leaf=lambda node: isinstance(node, tuple))

    def loss(self, params: Any, tokens: jax.Array, mask: jax.Array, dtype: Any = None) -> jax.Array:
        """Returns the mean cross-entropy of each next token that ``mask`` keeps.

        Rows are padded on the right. It computes in ``dtype``, or else in that of the weights.
        """
        x = params[EMBEDDING][tokens[:, :-1]].astype(dtype or params[EMBEDDING].dtype)
        x, _ = jax.lax.scan(
            jax.checkpoint(lambda x, w: (self._layer(x, w), None)), x, params["layers"]
        )

        def score(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits = params.get(HEAD, params[EMBEDDING]) @ pair[0]
            return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(logits), pair[1])

        pairs = self._normalize(x, params[NORM]).reshape(-1, x.shape[-1]), tokens[:, 1:].ravel()
        losses = jax.lax.map(jax.checkpoint(score), pairs, batch_size=LOSS_CHUNK)
        return losses.mean(where=mask[:, 1:].ravel())

    def _layer(self, x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
        def project(name: str, x: jax.Array) -> jax.Array:
            return jnp.einsum("bti,oi->bto", x, w[name])

        h, heads = self._normalize(x, w["input_layernorm"]), (*x.shape[:2], -1, self._head_width)
        q, k, v = (project(f"self_attn.{name}_proj", h).reshape(heads) for name in "qkv")
        mixed = jax.nn.dot_product_attention(
            self._rotate(q), self._rotate(k), v, is_causal=True, implementation=self.attention
        )
        x += project("self_attn.o_proj", mixed.reshape(*x.shape[:2], -1))
        h = self._normalize(x, w["post_attention_layernorm"])
        gated = jax.nn.silu(project("mlp.gate_proj", h)) * project("mlp.up_proj", h)
        return x + project("mlp.down_proj", gated)

    def _normalize(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        mean_square = jnp.mean(jnp.float32(x) ** 2, -1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + self.config["rms_norm_eps"])).astype(x.dtype) * gain

    def _rotate(self, x: jax.Array) -> jax.Array:
        """Gives heads of shape (batch, tokens, heads, width) their rotary positions."""
        rope, half = self._rope, x.shape[-1] // 2
        speeds = rope["rope_theta"] ** (-np.arange(half) / half)
        if rope["rope_type"] == "llama3":  # Slow waves are slowed further, and fast ones are kept.
            cycles = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
            kept = np.interp(cycles, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            speeds *= kept + (1 - kept) / rope["factor"]
        angles = jnp.arange(x.shape[1])[:, None, None] * np.float32(speeds)
        a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
