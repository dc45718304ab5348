"""A decoder with Llama's shapes, whose train steps are compiled to count their memory."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

_CHUNK = 512  # Tokens whose logits exist at once.
_OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["input"],
    offload_src="device",
    offload_dst="pinned_host",
)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The number of layers and the widths of a model."""

    layers: int
    width: int
    key_width: int
    mlp_width: int
    vocabulary: int
    head_width: int = 128

    def shapes(self, dtype: Any = jnp.bfloat16) -> dict[str, Any]:
        """Returns the parameters' shapes, with the layers stacked for a scan."""

        def weight(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype)

        n, d, kv, f, v, _ = dataclasses.astuple(self)
        layer = {"q": (d, d), "k": (d, kv), "v": (d, kv), "o": (d, d), "attention_norm": (d,)}
        layer |= {"gate": (d, f), "up": (d, f), "down": (f, d), "mlp_norm": (d,)}
        layers = {name: weight(n, *shape) for name, shape in layer.items()}
        return {"embed": weight(v, d), "layers": layers, "norm": weight(d), "out": weight(d, v)}

    def unrolled_shapes(self) -> dict[str, Any]:
        """Returns them with a leaf for each layer."""
        shapes = self.shapes()
        layer = jax.tree.map(lambda x: x.update(shape=x.shape[1:]), shapes["layers"])
        return shapes | {"layers": [layer] * self.layers}


LLAMA_8B = Sizes(layers=32, width=4096, key_width=1024, mlp_width=14336, vocabulary=128256)


def _normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), -1, keepdims=True)
    return (x * lax.rsqrt(mean_square + 1e-5)).astype(x.dtype) * gain


def _by_head(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Attends one head at a time. It stands in for cuDNN, which needs a card to compile."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    attend = jax.checkpoint(lambda one: jax.nn.dot_product_attention(*one, is_causal=True))
    heads = lax.map(attend, [jnp.moveaxis(x, 2, 0)[:, :, :, None] for x in (q, k, v)])
    return jnp.moveaxis(heads[:, :, :, 0], 0, 2)


def _layer(head: int, lean: bool, x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
    x = checkpoint_name(x, "input")
    h = _normalize(x, weights["attention_norm"])
    q, k, v = ((h @ weights[name]).reshape(*x.shape[:2], -1, head) for name in "qkv")
    mixed = _by_head(q, k, v) if lean else jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x += mixed.reshape(x.shape) @ weights["o"]
    h = _normalize(x, weights["mlp_norm"])
    return x + (jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])) @ weights["down"], None


def loss(
    params: dict[str, Any],
    tokens: jax.Array,
    head_width: int = 128,
    lean: bool = False,
    offload: bool = True,
) -> jax.Array:
    """The cross-entropy of each next token. Layers are rematerialised, and scanned if stacked.

    Args:
        params: With no ``"out"``, the embedding serves as the output layer too.
        tokens: Of shape (batch, length + 1).
        head_width: That of one head.
        lean: Attend by head, and take the loss in chunks.
        offload: If ``lean``, also keep the layers' inputs on the host.
    """
    layer = functools.partial(_layer, head_width, lean)
    layer = jax.checkpoint(layer, policy=_OFFLOAD if lean and offload else None)
    x = params["embed"][tokens[:, :-1]]
    if isinstance(params["layers"], list):
        x = functools.reduce(lambda x, weights: layer(x, weights)[0], params["layers"], x)
    else:
        x = lax.scan(layer, x, params["layers"])[0]

    def score(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        out = params["out"] if "out" in params else params["embed"].T
        logits = (pair[0] @ out).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, pair[1])

    pair = _normalize(x, params["norm"]).reshape(-1, x.shape[-1]), tokens[:, 1:].reshape(-1)
    return (lax.map(jax.checkpoint(score), pair, batch_size=_CHUNK) if lean else score(pair)).mean()
