"""Reads and writes a Hugging Face checkpoint, one stack of layers at a time."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import numpy as np
import safetensors
import safetensors.numpy

_INDEX = "model.safetensors.index.json"
_BESIDE = ["generation_config.json", "special_tokens_map.json", "tokenizer*", "chat_template.*"]


def folder_of(name: str) -> Path:
    """Returns a local folder as it is, or downloads a model from the Hub."""
    if Path(name).is_dir():
        return Path(name)
    patterns = ["config.json", "model*.safetensors", _INDEX, *_BESIDE]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def _names(path: Any, array: Any) -> list[str]:
    """Returns the checkpoint's name for a weight, or those of a stack's layers."""
    if len(path) == 1:
        return [path[0].key]
    return [f"model.layers.{n}.{path[1].key}.weight" for n in range(array.shape[0])]


def load(folder: Path, shapes: Any) -> Any:
    """Returns weights with the dtypes and shardings of ``shapes``. One leaf at a time is copied."""
    index = folder / _INDEX
    files = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}

    def read(path: Any, like: Any) -> jax.Array:
        array = np.empty(like.shape, like.dtype)
        for name, part in zip(_names(path, like), array if len(path) > 1 else [array], strict=True):
            with safetensors.safe_open(folder / files.get(name, "model.safetensors"), "np") as file:
                part[...] = file.get_tensor(name).reshape(part.shape)
        return jax.block_until_ready(jax.device_put(array, like.sharding))

    return jax.tree.map_with_path(read, shapes)


def save(params: Any, source: Path, folder: Path) -> None:
    """Writes a shard for each leaf, with the configuration and the tokenizer of ``source``."""
    leaves, files = jax.tree.leaves_with_path(params), {}
    for n, (path, leaf) in enumerate(leaves, 1):
        # A JAX array keeps the NumPy copy that it gives out, so this asks a new handle for it.
        shard = leaf.addressable_data(0)
        array = np.asarray(
            jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, [shard])
        )
        tensors = dict(zip(_names(path, leaf), array if len(path) > 1 else [array], strict=True))
        file = f"model-{n:05}-of-{len(leaves):05}.safetensors"
        safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    total = sum(leaf.nbytes for _, leaf in leaves)
    (folder / _INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": files})
    )
    config = json.loads((source / "config.json").read_bytes())
    config |= dict.fromkeys(["dtype", "torch_dtype"], leaves[0][1].dtype.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for file in (file for pattern in _BESIDE for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
