"""Records what Hugging Face's Trainer does with a set of TrainingArguments, for the tests.

It needs the extra ``peers``, transformers and accelerate. The model's loss is linear in its
weights, so each batch is its own gradient and a test can replay a run without the model.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

import numpy as np
import torch
import transformers
from transformers.training_args import OptimizerNames

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "transformers"
STEPS = 12
NAMES = """
    adamw_torch adamw_torch_fused adamw_torch_8bit adamw_torch_4bit sgd adagrad rmsprop
    adamw_8bit adamw_bnb_8bit paged_adamw_8bit paged_adamw_32bit
    lion_8bit lion_32bit paged_lion_8bit paged_lion_32bit
    ademamix ademamix_8bit paged_ademamix_8bit paged_ademamix_32bit
    rmsprop_bnb rmsprop_bnb_8bit rmsprop_bnb_32bit
""".split()  # noqa: SIM905
COMMON = {"learning_rate": 0.02, "weight_decay": 0.3, "max_steps": STEPS}
BETAS = {"adam_beta1": 0.8, "adam_beta2": 0.9}
RUNS = {name: COMMON | {"optim": name} for name in NAMES} | {
    "defaults": {"optim": "adamw_torch", "max_steps": STEPS},
    "adam_options": COMMON | BETAS | {"optim": "adamw_8bit", "adam_epsilon": 0.01},
    "lion_options": COMMON | BETAS | {"optim": "lion_32bit", "warmup_steps": 3},
    "unclipped": COMMON | {"optim": "sgd", "max_grad_norm": 0},
    "accumulated": COMMON
    | {"optim": "paged_adamw_8bit", "gradient_accumulation_steps": 3, "max_grad_norm": 0.3}
    | {"lr_scheduler_type": "cosine", "warmup_steps": 0.1},
    **{
        f"{name}_args": COMMON | {"optim": name, "optim_args": args}
        for name, args in {
            "ademamix": "beta1=0.8, beta2=0.9, beta3=0.99, alpha=3, eps=0.01, t_alpha=8, t_beta3=9",
            "sgd": "momentum=0.9,nesterov=true",
            "adagrad": "lr_decay=0.1,eps=0.01",
            "rmsprop": "alpha=0.9,eps=0.01,centered=true,momentum=0.5",
        }.items()
    },
}
SCHEDULES = [
    {"lr_scheduler_type": name, "warmup_steps": warmup, "lr_scheduler_kwargs": kwargs}
    for name, warmup, kwargs in [
        ("linear", 0, None),
        ("linear", 0.3, None),
        ("linear", 20, None),
        ("cosine", 1, None),
        ("cosine", 0.01, None),
        ("constant", 0, None),
        ("constant_with_warmup", 5, None),
        ("cosine_with_min_lr", 2, {"min_lr": 0.002}),
        ("cosine_with_min_lr", 0, {"min_lr_rate": 0.3}),
        ("cosine_with_restarts", 3, {"num_cycles": 3}),
        ("cosine", 2, {"num_cycles": 1.3}),
        ("cosine_with_min_lr", 2, {"min_lr_rate": 0.2, "num_cycles": 0.8}),
        ("cosine_warmup_with_min_lr", 0, {"min_lr": 0.002}),
        ("cosine_warmup_with_min_lr", 1, {"min_lr_rate": 0.1, "warmup_lr_rate": 0.4}),
        ("cosine_warmup_with_min_lr", 4, {"min_lr_rate": 0.1, "warmup_lr_rate": 0.4}),
        ("cosine_warmup_with_min_lr", 3, {"min_lr_rate": 0.1, "num_cycles": 0.7}),
        ("warmup_stable_decay", 3, {"num_decay_steps": 4, "min_lr_ratio": 0.1}),
        ("warmup_stable_decay", 0, {"num_decay_steps": 0, "num_stable_steps": 5}),
        ("warmup_stable_decay", 5, {"num_decay_steps": 9, "num_cycles": 0.8}),
        *(
            ("warmup_stable_decay", 3, {"num_decay_steps": 4, "num_stable_steps": 2} | shapes)
            for shapes in (
                {"warmup_type": "cosine", "decay_type": "1-sqrt", "min_lr_ratio": 0.2},
                {"warmup_type": "1-sqrt", "decay_type": "linear"},
            )
        ),
        ("polynomial", 2, None),
        ("polynomial", 2, {"power": 2, "lr_end": 0.001}),
        ("inverse_sqrt", 3, None),
        ("inverse_sqrt", 0, None),
        ("inverse_sqrt", 2, {"timescale": 5}),
    ]
]
Arrays = dict[str, np.ndarray]


class Model(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(width, width)
        self.ln = torch.nn.LayerNorm(width)
        self.head = torch.nn.Linear(width, width)

    def forward(self, gradients: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"loss": sum((p * gradients[k]).sum() for k, p in self.named_parameters())}


class Batches(torch.utils.data.IterableDataset):
    """It has no length, so the Trainer keeps its order."""

    def __init__(self, inputs: Arrays) -> None:
        self.grads = {k.removeprefix("grads/"): v for k, v in inputs.items() if "grads/" in k}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row in zip(*self.grads.values(), strict=True):
            tensors = (torch.tensor(g, dtype=torch.float32) for g in row)
            yield {"gradients": dict(zip(self.grads, tensors, strict=True))}


class History(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.params: list[np.ndarray] = []
        self.rates: list[float] = []

    def on_pre_optimizer_step(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
        self.rates.append(float(optimizer.param_groups[0]["lr"]))

    def on_step_end(self, *args: Any, model: Model, **kwargs: Any) -> None:
        self.params.append(
            torch.nn.utils.parameters_to_vector(model.parameters()).numpy(force=True)
        )


def make_inputs(width: int, batches: int) -> Arrays:
    """The gradients' norms lie on both sides of 1, where the Trainer clips."""
    rng, inputs = np.random.default_rng(0), {}
    sizes = np.resize([0.3, 2.0, 0.1, 1.0, 0.5], batches) / width
    for name, param in Model(width).named_parameters():
        inputs[f"params0/{name}"] = np.float16(rng.normal(size=param.shape))
        inputs[f"grads/{name}"] = np.float16([k * rng.normal(size=param.shape) for k in sizes])
    return inputs


def train(arguments: dict[str, Any], inputs: Arrays) -> tuple[History, transformers.Trainer]:
    model, history = Model(len(inputs["params0/ln.bias"])), History()
    model.load_state_dict({k: torch.tensor(inputs[f"params0/{k}"]) for k in model.state_dict()})
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                folder, per_device_train_batch_size=1, use_cpu=True, **quiet, **arguments
            ),
            data_collator=lambda rows: rows[0],
            train_dataset=Batches(inputs),
            callbacks=[history],
        )
        trainer.train()
    return history, trainer


def coded_leaves(trainer: transformers.Trainer) -> list[str]:
    """Names the weights whose moments are bytes, or one of torchao's subclasses of Tensor."""

    def is_coded(x: Any) -> bool:
        return hasattr(x, "codes") or getattr(x, "dtype", None) == torch.uint8

    state = trainer.optimizer.state
    return [k for k, p in trainer.model.named_parameters() if any(map(is_coded, state[p].values()))]


def decayed_leaves(trainer: transformers.Trainer) -> dict[str, dict[str, Any]]:
    """For each weight of some real architectures, its number of axes and whether it decays."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
    found = {}
    for kind in "llama", "gpt2", "bert", "qwen3", "t5":
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
        decayed = trainer.get_decay_parameter_names(model)
        found[kind] = {k: [p.ndim, k in decayed] for k, p in model.named_parameters()}
    return found


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    small, wide = make_inputs(4, 3 * STEPS), make_inputs(64, 6)
    runs = {f"run/{name}": np.array(train(RUNS[name], small)[0].params) for name in RUNS}
    schedules = [COMMON | {"optim": "sgd"} | schedule for schedule in SCHEDULES]
    rates = [train(arguments, small)[0].rates for arguments in schedules]

    wide_runs, coded = {}, {}
    for name in NAMES:
        history, trainer = train(RUNS[name] | {"max_steps": 6}, wide)
        coded[name] = coded_leaves(trainer)
        if name in ("paged_adamw_8bit", "adamw_torch_8bit"):
            wide_runs[f"run/{name}"] = history.params[-1]

    config = {
        "version": transformers.__version__,
        "names": [name.value for name in OptimizerNames],
        "order": [name for name, _ in trainer.model.named_parameters()],
        "runs": RUNS,
        "schedules": schedules,
        "coded": coded,
        "decayed": decayed_leaves(trainer),
    }
    np.savez_compressed(
        FOLDER / "small.npz", config=json.dumps(config), rates=rates, **small, **runs
    )
    np.savez_compressed(FOLDER / "wide.npz", **wide, **wide_runs)


if __name__ == "__main__":
    main()
