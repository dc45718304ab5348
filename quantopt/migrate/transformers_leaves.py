"""The leaves that the Trainer treats apart. It knows their modules, and a tree has only names."""

from __future__ import annotations

import re
from typing import Any

import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._engine.storage import FLOAT
from quantopt._trees import Flat, short_name

_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)|(^|\.)scale$")
_EMBEDDING = re.compile(r"(^|\.)embedding$|(embed[^.]*|wte|wpe)\.weight$")


def _dotted(path: KeyPath) -> str:
    return short_name(path).replace("/", ".").lower()


def decay_mask(params: Any) -> Any:
    """Every leaf decays but biases and the weights of norms.

    The Trainer skips a name with ``bias``, ``layernorm`` or ``rmsnorm`` in it, or with a part that
    is ``norm`` or ends in ``_norm``, and so does this. It also skips every LayerNorm, which here is
    a leaf called ``scale``, as in Flax, or a vector called ``weight``, as in Equinox and PyTorch.
    """

    def decays(name: str, leaf: Any) -> bool:
        is_gain = name.rpartition(".")[2] == "weight" and leaf is not None and jnp.ndim(leaf) == 1
        return not (is_gain or _BIAS_OR_NORM.search(name))

    flat = Flat.of(params)
    return flat.rebuild([decays(_dotted(path), leaf) for path, leaf in flat.by_path().items()])


def spare_embeddings(path: KeyPath, param: Any) -> str:
    """The codec of bitsandbytes' 8-bit names, for which the Trainer keeps embeddings in float32.

    One is a leaf called ``embedding``, as in Flax, or the ``weight`` of a module that has ``embed``
    in its name or is GPT-2's ``wte`` or ``wpe``.
    """
    return FLOAT if _EMBEDDING.search(_dotted(path)) else "8bit"
