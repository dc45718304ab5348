"""The two networks, each a function from a flat dictionary of weights and inputs to logits."""

from __future__ import annotations

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

Weights = dict[str, np.ndarray]
Params = dict[str, jax.Array]

_CHANNELS = (1, 32, 64, 64)
_HIDDEN = 64


def _layer(name: str, weight: np.ndarray) -> Weights:
    return {f"{name}.weight": weight, f"{name}.bias": np.zeros(weight.shape[-1], np.float32)}


def _dense(params: Params, name: str, x: jax.Array) -> jax.Array:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def _norm(params: Params, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]


def init_gpt(seed: int, vocabulary: int, context: int, width: int, layers: int) -> Weights:
    """Fresh weights under GPT-2's names, but with an output layer apart from the embeddings.

    Untied, a word's embedding has a gradient only when the word occurs, which is the hard case
    for quantized moments.
    """
    rng = np.random.default_rng(seed)

    def normal(*shape: int) -> np.ndarray:
        return 0.02 * rng.standard_normal(shape, np.float32)

    weights = {
        "wte.weight": normal(vocabulary, width),
        "wpe.weight": normal(context, width),
        "head.weight": normal(vocabulary, width),
        **_layer("ln_f", np.ones(width, np.float32)),
    }
    for i in range(layers):
        weights |= _layer(f"h.{i}.ln_1", np.ones(width, np.float32))
        weights |= _layer(f"h.{i}.attn.c_attn", normal(width, 3 * width))
        weights |= _layer(f"h.{i}.attn.c_proj", normal(width, width))
        weights |= _layer(f"h.{i}.ln_2", np.ones(width, np.float32))
        weights |= _layer(f"h.{i}.mlp.c_fc", normal(width, 4 * width))
        weights |= _layer(f"h.{i}.mlp.c_proj", normal(4 * width, width))
    return weights


def gpt(params: Params, tokens: jax.Array, *, layers: int, heads: int) -> jax.Array:
    """GPT-2 without dropout. The logits are ``(batch * position, vocabulary)``."""
    batch, length = tokens.shape
    x = (params["wte.weight"][tokens] + params["wpe.weight"][:length]).reshape(batch * length, -1)
    for i in range(layers):
        qkv = _dense(params, f"h.{i}.attn.c_attn", _norm(params, f"h.{i}.ln_1", x))
        q, k, v = qkv.reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scores = jnp.where(np.tri(length, dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf)
        mixed = (jax.nn.softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape)
        x += _dense(params, f"h.{i}.attn.c_proj", mixed)
        hidden = _dense(params, f"h.{i}.mlp.c_fc", _norm(params, f"h.{i}.ln_2", x))
        x += _dense(params, f"h.{i}.mlp.c_proj", jax.nn.gelu(hidden))
    head = params.get("head.weight", params["wte.weight"])
    return jnp.einsum("td,vd->tv", _norm(params, "ln_f", x), head)


def init_convnet(seed: int, image_shape: tuple[int, ...], classes: int) -> Weights:
    """Fresh weights, with the 3 x 3 kernels in Flax's ``(row, column, in, out)`` layout."""
    rng = np.random.default_rng(seed)

    def he_normal(*shape: int) -> np.ndarray:
        return math.sqrt(2 / math.prod(shape[:-1])) * rng.standard_normal(shape, np.float32)

    weights: Weights = {}
    for i, channels in enumerate(itertools.pairwise(_CHANNELS)):
        weights |= _layer(f"conv{i}", he_normal(3, 3, *channels))
        image_shape = tuple(-(-side // 2) for side in image_shape)
    weights |= _layer("hidden", he_normal(math.prod(image_shape) * _CHANNELS[-1], _HIDDEN))
    return weights | _layer("head", he_normal(_HIDDEN, classes))


def convnet(params: Params, pixels: jax.Array) -> jax.Array:
    """Three convolutions of stride two, then two dense layers."""
    x = pixels[..., None] / 127.5 - 1
    for i in range(len(_CHANNELS) - 1):
        x = jax.lax.conv_general_dilated(
            x, params[f"conv{i}.weight"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.silu(x + params[f"conv{i}.bias"])
    return _dense(params, "head", jax.nn.silu(_dense(params, "hidden", x.reshape(len(x), -1))))
