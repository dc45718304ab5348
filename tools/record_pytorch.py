"""Records runs of ``torch.optim``, of Hugging Face's Trainer and of its Llama, for the tests.

It needs the extra ``peers``, transformers and accelerate.
"""

from __future__ import annotations

import json
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

FILE = Path(__file__).parents[1] / "tests" / "data" / "pytorch.pickle"
STEPS, MIDWAY = 16, 7
DECAY = {"lr": 0.02, "weight_decay": 0.2}
OPTIMIZERS = [
    *((name, {}) for name in ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad")),
    ("AdamW", DECAY | {"betas": (0.8, 0.7), "eps": 0.01, "amsgrad": True, "foreach": True}),
    ("Adam", DECAY | {"fused": True}),
    ("Adam", DECAY | {"decoupled_weight_decay": True}),
    ("SGD", DECAY | {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", DECAY | {"momentum": 0.8, "nesterov": True}),
    ("RMSprop", DECAY | {"momentum": 0.5, "alpha": 0.9, "eps": 0.01}),
    ("RMSprop", DECAY | {"momentum": 0.5, "centered": True}),
    ("Adagrad", DECAY | {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]
TRAINERS = [
    {"optim": "adamw_torch", "gradient_accumulation_steps": 4, "warmup_steps": 0.2},
    {"optim": "sgd", "gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine"},
]
WORDS = 11


def as_numpy(tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.numpy(force=True).copy(), tree
    )


def optimizer_run(name: str, options: dict[str, Any], start: Any, grads: Any) -> dict[str, Any]:
    params = [torch.tensor(x, requires_grad=True) for x in start]
    optimizer, run = getattr(torch.optim, name)(params, **options), {}
    for step in range(STEPS):
        if step == MIDWAY:
            run = as_numpy({"midway": params, "state_dict": optimizer.state_dict()})
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad[step])
        optimizer.step()
    return run | {"name": name, "options": options, "end": as_numpy(params)}


class Bigrams(torch.nn.Module):
    """A language model of one token's context, with the loss of Transformers' own models."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = torch.nn.Embedding(WORDS, 6)
        self.head = torch.nn.Linear(6, WORDS)

    def forward(self, input_ids: Any, labels: Any, **kwargs: Any) -> dict[str, Any]:
        from transformers.loss.loss_utils import ForCausalLMLoss

        logits = self.head(torch.tanh(self.tokens(input_ids)))
        return {"loss": ForCausalLMLoss(logits, labels, WORDS, **kwargs)}


def trainer_run(arguments: dict[str, Any]) -> dict[str, Any]:
    """Two epochs of 10 micro-batches, of which some have no label at all."""
    rng, seen = np.random.default_rng(0), []
    tokens = rng.integers(WORDS, size=(10, 1, 24))
    lengths = [2, 24, 0, 9, 0, 3, 17, 5, 20, 4]
    labels = np.where(np.arange(24) < np.reshape(lengths, (10, 1, 1)), tokens, -100)
    labels[..., 0] = -100  # So the Trainer's count is the same with a causal shift or without.

    def collate(rows: list[int]) -> dict[str, Any]:
        seen.append(rows[0])
        return {"input_ids": torch.tensor(tokens[rows[0]]), "labels": torch.tensor(labels[rows[0]])}

    torch.manual_seed(0)
    model = Bigrams()
    start = as_numpy(dict(model.named_parameters()))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"learning_rate": 0.1, "weight_decay": 0.1, "max_grad_norm": 0.5, **arguments}
        settings |= {"per_device_train_batch_size": 1, "num_train_epochs": 2, "use_cpu": True}
        settings |= {"save_strategy": "no", "train_sampling_strategy": "sequential"}
        args = transformers.TrainingArguments(folder, remove_unused_columns=False, **settings)
        trainer = transformers.Trainer(model, args, collate, train_dataset=range(10))
        trainer.train()
    return {
        "training_args": json.loads(args.to_json_string().replace(folder, "output")),
        "steps": trainer.state.global_step,
        "tokens": tokens[seen],
        "labels": labels[seen],
        "start": start,
        "end": as_numpy(dict(model.named_parameters())),
    }


def tiny_llama(folder: Path) -> dict[str, Any]:
    """Saves an untied model in shards, whose tokens are bytes, and returns its loss on some."""
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, rope_parameters=rope, initializer_range=0.1)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(folder, max_shard_size="60KB")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    tokens = torch.randint(256, (2, 40))
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return as_numpy({"tokens": tokens, "loss": model(tokens, labels=tokens).loss})


def main() -> None:
    rng = np.random.default_rng(0)
    start = [np.float32(rng.normal(size=shape)) for shape in [(5, 3), (4,)]]
    grads = [np.float32(rng.normal(0.3, size=(STEPS, *x.shape))) for x in start]
    recorded = {
        "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
        "start": start,
        "grads": grads,
        "midway": MIDWAY,
        "optimizers": [optimizer_run(*each, start, grads) for each in OPTIMIZERS],
        "trainers": list(map(trainer_run, TRAINERS)),
        "llama": tiny_llama(FILE.with_name("tiny_llama")),
    }
    FILE.write_bytes(pickle.dumps(recorded))


if __name__ == "__main__":
    main()
