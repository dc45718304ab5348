"""The leaves that the Trainer treats apart. It knows their modules, and a tree has only names."""

from __future__ import annotations

import re
from typing import Any

import jax.numpy as jnp
from jax.tree_util import KeyPath

from quantopt._engine.storage import FLOAT
from quantopt._trees import Flat, short_name

_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)|(^|\.)scale$")
_NORM_MODULE = re.compile(r"(^|[._])(ln|norm)(_?\d*|_?f|_[^.]*)$")
_EMBEDDING = re.compile(r"(^|\.)embedding$|(embed[^.]*|wte|wpe)\.weight$")


def _dotted(path: KeyPath) -> str:
    return short_name(path).replace("/", ".").lower()


def decay_mask(params: Any) -> Any:
    """Every leaf decays but biases and the weights of norms.

    The Trainer skips a name with ``bias``, ``layernorm`` or ``rmsnorm`` in it, or with a part that
    is ``norm`` or ends in ``_norm``, and so does this. It also skips every LayerNorm. Here that is
    a leaf called ``scale``, as in Flax, or a ``weight``, as in Equinox and PyTorch, that is a
    vector or has the shape of its ``bias``. With no bias, stacked ones are known by a name such as
    ``ln_1`` or ``norm2``.
    """
    flat = Flat.of(params)
    shapes = {_dotted(path): jnp.shape(x) for path, x in flat.by_path().items() if x is not None}

    def is_gain(name: str) -> bool:
        module, _, last = name.rpartition(".")
        if last != "weight" or name not in shapes:
            return False
        bias = shapes.get(name.removesuffix("weight") + "bias")
        is_named = bias is None and bool(_NORM_MODULE.search(module))
        return len(shapes[name]) == 1 or bias == shapes[name] or is_named

    names = map(_dotted, flat.paths)
    return flat.rebuild([not (is_gain(name) or _BIAS_OR_NORM.search(name)) for name in names])


def spare_embeddings(path: KeyPath, param: Any) -> str:
    """The codec of bitsandbytes' 8-bit names, for which the Trainer keeps embeddings in float32.

    One is a leaf called ``embedding``, as in Flax, or the ``weight`` of a module that has ``embed``
    in its name or is GPT-2's ``wte`` or ``wpe``.
    """
    return FLOAT if _EMBEDDING.search(_dotted(path)) else "8bit"
