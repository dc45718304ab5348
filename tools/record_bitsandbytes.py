"""Records bitsandbytes' float32 RMSprop, Adagrad, LAMB, LARS and AdEMAMix for the tests.

It needs the extra ``peers``, and reuses the weights and gradients of an existing recording.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

import bitsandbytes
import numpy as np
import torch

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "reference"
_UPDATE = "bitsandbytes::optimizer_update_32bit"
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "rmsprop": ("RMSprop", {"alpha": 0.9, "weight_decay": 0.1, "eps": 0.01}),
    "adagrad": ("Adagrad", {"lr": 0.1, "weight_decay": 0.1, "eps": 0.01}),
    "lamb": ("LAMB", {"lr": 0.02, "weight_decay": 0.1, "max_unorm": 0.3}),
    "lars": ("LARS", {"lr": 0.5, "momentum": 0.8, "weight_decay": 0.1}),
    "ademamix": ("PagedAdEMAMix", {"lr": 0.02}),
    "ademamix_warmup": ("AdEMAMix", {"betas": [0.8, 0.9, 0.99], "t_alpha": 20, "t_beta3": 30}),
}


def _use_portable_kernel() -> torch.library.Library:
    """Holds while the result lives. The CPU's own kernel leaves LAMB's norm uncorrected."""
    portable = torch.library.get_kernel(_UPDATE, "PrivateUse1")  # A device with none of its own.
    library = torch.library.Library("bitsandbytes", "IMPL")
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    library.impl(_UPDATE, lambda *a, **k: portable.call_boxed(keys, *a, **k), "CPU")
    return library


def main() -> None:
    source = np.load(FOLDER / "bnb_adamw.npz")
    inputs = {key: source[key] for key in source.files if key.startswith(("params0/", "grads/"))}
    for file, (name, options) in RUNS.items():
        kernel = _use_portable_kernel() if name == "LAMB" else None
        params = {k: torch.nn.Parameter(torch.tensor(inputs[f"params0/{k}"])) for k in "wb"}
        optimizer = getattr(bitsandbytes.optim, name)(params.values(), **options)
        history: dict[str, list[np.ndarray]] = {f"params/{k}": [] for k in params}
        for step in range(len(inputs["grads/w"])):
            for k, param in params.items():
                param.grad = torch.tensor(inputs[f"grads/{k}"][step])
            optimizer.step()
            for k, param in params.items():
                history[f"params/{k}"].append(param.detach().numpy().copy())
        del kernel
        config = {"source": "bitsandbytes", "optimizer": name, "kwargs": options}
        config["version"] = bitsandbytes.__version__
        np.savez(FOLDER / f"bnb_{file}.npz", config=json.dumps(config), **inputs, **history)


if __name__ == "__main__":
    main()
