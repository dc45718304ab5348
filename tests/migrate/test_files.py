"""A trainer's whole file gives that trainer's run, or a message that names the key in the way."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml

from quantopt import from_config

FOLDER = Path(__file__).parents[1] / "data" / "configs"
FILES = {path.stem: yaml.safe_load(path.read_text()) for path in FOLDER.iterdir()}
PARAMS = {"kernel": jnp.full((4, 4), 0.5), "bias": jnp.full(4, 0.5)}
STEPS = 14


def moved(tx):
    def step(carry, t):
        grads = jax.tree.map(lambda p: jnp.sin(t * t + jnp.cumsum(p, -1)) + 0.3, carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    end = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), jnp.arange(2.0 * STEPS))[0][0]
    return np.concatenate([leaf.ravel() - 0.5 for leaf in end.values()])


def cosine(warmup, floor=0.0):
    return optax.warmup_cosine_decay_schedule(0.0, 3e-3, warmup, STEPS, floor * 3e-3)


def trainer(rate, clip=1.0, k=2, rule=optax.adamw, **options):
    tx = rule(rate, **{"weight_decay": 0.2, "mask": {"kernel": True, "bias": False}} | options)
    return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(clip), tx), k)


def torchtune(rate, clip=np.inf):
    return trainer(rate, clip, weight_decay=0.01, mask=None)


STABLE = optax.join_schedules(
    [optax.linear_schedule(0, 3e-3, 4), optax.cosine_decay_schedule(3e-3, 7, 0)], [7]
)
CASES = [
    ("training_args", {}, trainer(cosine(2), b2=0.98)),
    ("torchtune", {}, torchtune(cosine(4))),
    ("axolotl", {}, trainer(cosine(3, 0.1))),
    ("llama_factory", {}, trainer(cosine(4))),
    ("training_args", {"lr_scheduler_type": "constant"}, trainer(3e-3, b2=0.98)),
    ("training_args", {"optim": "lion_32bit"}, trainer(cosine(2), rule=optax.lion, b2=0.98)),
    ("training_args", {"max_grad_norm": None}, trainer(cosine(2), np.inf, b2=0.98)),
    ("axolotl", {"warmup_ratio": 0.1}, trainer(cosine(2, 0.1))),
    ("axolotl", {"warmup_ratio": None}, trainer(cosine(0, 0.1))),
    (
        "axolotl",
        {"gradient_accumulation_steps": None, "batch_size": 8, "micro_batch_size": "2"},
        trainer(cosine(3, 0.1), k=4),
    ),
    ("llama_factory", {"lr_scheduler_type": "warmup_stable_decay"}, trainer(STABLE)),
    ("torchtune", {"lr_scheduler": None, "clip_grad_norm": "inf"}, torchtune(3e-3)),
    ("torchtune", {"clip_grad_norm": 0.5}, torchtune(cosine(4), 0.5)),
]


@pytest.mark.parametrize(("name", "edits", "expected"), CASES)
def test_a_file_gives_its_trainers_run(name, edits, expected):
    tx = from_config(FILES[name] | edits, max_steps=STEPS)
    np.testing.assert_allclose(moved(tx), moved(expected), atol=5e-7)


@pytest.mark.parametrize(
    ("name", "edits", "keywords", "expected"),
    [
        ("training_args", {}, {"warmup_ratio": 0.25}, trainer(cosine(4), b2=0.98)),
        ("llama_factory", {"deepspeed": "zero2.json"}, {"deepspeed": None}, trainer(cosine(4))),
        ("axolotl", {"optimizer": "muon"}, {"optim": "adamw_torch"}, trainer(cosine(3, 0.1))),
        ("torchtune", {}, {"lr": 0.002, "lr_scheduler": None}, torchtune(0.002)),
    ],
)
def test_keywords_override_the_file(name, edits, keywords, expected):
    tx = from_config(FILES[name] | edits, max_steps=STEPS, **keywords)
    np.testing.assert_allclose(moved(tx), moved(expected), atol=5e-7)


TRAINER_KEYS = {"deepspeed": "a.json", "adafactor": True, "optim_target_modules": ["mlp"]}
TRAINER_KEYS["accelerator_config"] = {"gradient_accumulation_kwargs": {"num_steps": 4}}
REFUSED = {
    "axolotl": """embedding_lr embedding_lr_scale lr_groups loraplus_lr_ratio relora lisa_n_layers
        cosine_constant_lr_ratio lr_quadratic_warmup jagged_restart_steps unfrozen_parameters""",
    "llama_factory": "use_galore use_apollo use_badam use_adam_mini use_muon loraplus_lr_ratio",
    "training_args": "vision_lr layer_decay warmup_epochs grad_clip lerning_rate wd use_galore",
    "torchtune": "warmup_steps learning_rate max_grad_norm",
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_key_that_may_matter_is_named_without_its_value(name):
    keys = dict.fromkeys(REFUSED[name].split(), "a-made-up-secret")
    keys |= {} if name == "torchtune" else TRAINER_KEYS
    with pytest.raises(ValueError) as raised:
        from_config(FILES[name] | keys, max_steps=STEPS)
    lines = str(raised.value).splitlines()[1:-1]
    assert {line.split(":")[0].strip() for line in lines} == set(keys)
    assert "secret" not in str(raised.value)
    for unset in None, False, "", [], "false":
        from_config(FILES[name] | dict.fromkeys(keys, unset), max_steps=STEPS)


def test_what_cannot_be_followed_says_what_to_do():
    block = FILES["torchtune"]["optimizer"]
    for name, edits, keywords, message in [
        *((name, {}, {"max_steps": -1}, r"needs max_steps.*epochs \*") for name in FILES),
        ("axolotl", {"embedding_lr": 0}, {}, "embedding_lr: .*optax.partition"),
        ("axolotl", {"warmup_steps": 3}, {}, "Keep one"),
        ("axolotl", {"lr_scheduler": "linear"}, {}, "cosine_min_lr_ratio needs"),
        ("axolotl", {"lr_scheduler": "rex", "cosine_min_lr_ratio": None}, {}, "Optax schedule"),
        ("training_args", {"optim_args": "rank=4"}, {}, "optim_args.*rank"),
        ("training_args", {}, {"output_dir": "a"}, "cannot use the option output_dir"),
        ("training_args", {"optim": "sgd"}, {"adam_beta1": 0.8}, "The Trainer ignores it"),
        ("training_args", {"zero_optimization": {"stage": 2}}, {}, "DeepSpeed"),
        ("torchtune", {"optimizer": block | {"lr": "${lr}"}}, {}, "lr holds a .*OmegaConf"),
        ("torchtune", {"optimizer": block | {"maximize": True}}, {}, "Negate the loss"),
        ("torchtune", {"lr_scheduler": {"_component_": "StepLR"}}, {}, "StepLR.*Optax schedule"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_config(FILES[name] | edits, **{"max_steps": STEPS} | keywords)


def test_a_mapping_that_is_no_trainers_file_is_read_strictly():
    options = {"optimizer": "sgd", "learning_rate": "3e-3"}
    np.testing.assert_allclose(moved(from_config(options)), moved(optax.sgd(3e-3)), atol=5e-7)
    with pytest.raises(ValueError, match="cannot use the option seed"):
        from_config(options | {"seed": 1})
