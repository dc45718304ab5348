"""A decoder with Llama's shapes, whose train steps are compiled to count their memory."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The number of layers and the widths of a model, whose weights are bfloat16."""

    layers: int
    width: int
    key_width: int
    mlp_width: int
    vocabulary: int
    head_width: int = 128

    def shapes(self) -> dict[str, Any]:
        """Returns the parameters' shapes, with the layers stacked for a scan."""

        def weight(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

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


def _layer(head: int, x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
    h = _normalize(x, weights["attention_norm"])
    q, k, v = ((h @ weights[name]).reshape(*x.shape[:2], -1, head) for name in "qkv")
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["o"]
    h = _normalize(x, weights["mlp_norm"])
    return x + (jax.nn.silu(h @ weights["gate"]) * (h @ weights["up"])) @ weights["down"], None


def loss(
    params: dict[str, Any], tokens: jax.Array, head_width: int = 128, unroll: bool = False
) -> jax.Array:
    """The cross-entropy of each next token. Layers are scanned and rematerialised."""
    layer = jax.checkpoint(functools.partial(_layer, head_width))
    x, _ = lax.scan(layer, params["embed"][tokens[:, :-1]], params["layers"], unroll=unroll)
    logits = (_normalize(x, params["norm"]) @ params["out"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
