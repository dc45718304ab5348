"""Recipes as fine-tuning tools keep them work, or get one message with each cause and its fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import quantopt
from quantopt import from_config


def outcome(tx):
    def step(carry, g):
        return quantopt.apply_gradients(tx, g, carry[1], carry[0]), None

    params = jnp.linspace(-1, 1, 4096)
    grads = jnp.sin(jnp.arange(1, 9)[:, None] * 50 * params)
    return jax.lax.scan(step, (params, tx.init(params)), grads)[0][0] - params


def clipped(max_norm, tx):
    return optax.chain(quantopt.clip_by_global_norm(max_norm), tx)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (
            {"_component_": "bitsandbytes.optim.PagedAdamW8bit", "lr": "2e-2"},
            lambda: quantopt.adamw8bit(0.02, weight_decay=0.01),
        ),
        (
            {"optim": "paged_adamw_8bit", "learning_rate": "2e-2", "lr_scheduler_type": "Cosine"}
            | {"warmup_ratio": "0.3", "max_steps": "4", "max_grad_norm": 0.3}
            | {"gradient_accumulation_steps": "2", "optim_args": None, "lr_scheduler_kwargs": {}},
            lambda: quantopt.accumulate(
                clipped(
                    0.3,
                    quantopt.adamw8bit(
                        optax.warmup_cosine_decay_schedule(0, 0.02, 2, 4), weight_decay=0
                    ),
                ),
                2,
            ),
        ),
        (
            {"optimizer": "transformers.sgd", "optim": "sgd", "optim_args": {"momentum": 0.5}}
            | {"learning_rate": 1, "max_steps": 8, "lr_scheduler_type": "cosine_with_min_lr"}
            | {"lr_scheduler_kwargs": '{"min_lr_rate": 0.1}'},
            lambda: clipped(1, quantopt.sgd(optax.cosine_decay_schedule(1, 8, 0.1), 0.5)),
        ),
        (
            {"optim": "lion_8bit", "lr_scheduler_type": "constant"}
            | {"learning_rate": optax.exponential_decay(0.1, 1, 0.5)},
            lambda: clipped(
                1, quantopt.lion8bit(optax.exponential_decay(0.1, 1, 0.5), b2=0.999, weight_decay=0)
            ),
        ),
    ],
)
def test_recipe_works_as_written(recipe, expected):
    np.testing.assert_allclose(outcome(from_config(**recipe)), outcome(expected()), atol=1e-6)


def test_one_message_covers_a_whole_file():
    recipe = {"micro_batch_size": 2, "num_epochs": 2, "lr_scheduler": "cosine", "bf16": "auto"}
    with pytest.raises(ValueError) as raised:
        from_config("transformers.paged_adamw_8bit", learning_rate=1e-4, **recipe)
    _, epochs, scheduler, rest, _ = str(raised.value).splitlines()
    assert "num_epochs:" in epochs and "max_steps" in epochs
    assert "Did you mean 'lr_scheduler_type'" in scheduler
    assert "micro_batch_size, bf16: Remove" in rest


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"optimizer": "paged_adamw_8bit"}, "Choose one of .'transformers.paged_adamw_8bit'"),
        ({"optimizer": "adamw_8bit"}, "'transformers.adamw_8bit', 'adamw8bit'"),
        ({"optimizer": "lion8bit", "optim": "sgd"}, "contradict"),
        ({"optim": "paged_adamw8bit"}, "Did you mean 'paged_adamw_8bit'"),
        ({"optim": "adafactor"}, "pass optax.adafactor to"),
        ({"_component_": "torchao.optim.AdamW8bit"}, "'bitsandbytes.AdamW8bit' has the same rule"),
        ({"_component_": "bitsandbytes.optim.AdamW", "fused": True}, "fused. Remove it"),
        ({"optimizer": "bitsandbytes.AdamW", "gradient_accumulation_steps": 2}, "accumulate"),
        ({"optim": "sgd", "num_train_epochs": 3}, "num_train_epochs.*max_steps"),
        ({"optimizer": "bitsandbytes.AdamW", "unet_lr": 1}, "optax.partition"),
        ({"optimizer": "config.yaml"}, "yaml.safe_load"),
        ({"optim": "sgd"}, "'linear' needs max_steps"),
        ({"optim": "sgd", "lr_scheduler_type": "constant", "warmup_ratio": 0.03}, "with_warmup"),
        ({"optim": "sgd", "lr_scheduler_type": "inverse_sqrt", "warmup_steps": 0.1}, "needs max"),
    ],
)
def test_bad_recipe(recipe, message):
    with pytest.raises(ValueError, match=message):
        from_config(**recipe)


@pytest.mark.parametrize(
    ("optim", "options", "message"),
    [
        ("sgd", {"lr_scheduler_type": "greedy"}, "no lr_scheduler_type='greedy'.*Optax schedule"),
        ("sgd", {"lr_scheduler_type": "constant"}, "max_steps=9 would have no effect"),
        ("sgd", {"lr_scheduler_type": "cosine_with_min_lr"}, "one of min_lr and min_lr_rate"),
        ("sgd", {"lr_scheduler_kwargs": {"power": 2}}, "lr_scheduler_kwargs.*cannot use.*power"),
        ("sgd", {"learning_rate": optax.constant_schedule(1)}, "learning_rate is a schedule"),
        ("sgd", {"learning_rate": -1}, "learning_rate must be"),
        ("sgd", {"warmup_steps": 5, "warmup_ratio": 0.1}, "Keep one"),
        ("sgd", {"warmup_steps": 2.5}, "warmup_steps must be a whole number"),
        ("sgd", {"warmup_ratio": 10}, "warmup_ratio must be a share"),
        ("sgd", {"max_grad_norm": -1}, "max_grad_norm must be"),
        ("sgd", {"gradient_accumulation_steps": 0}, "gradient_accumulation_steps must be"),
        ("sgd", {"mask": True}, "mask would have no effect"),
        ("sgd", {"adam_beta1": 0.8}, "The Trainer ignores it"),
        ("sgd", {"optim_args": "momentum"}, "optim_args must be a mapping"),
        ("sgd", {"optim_args": "weight_decay=0.1"}, "In optim_args, sgd cannot use"),
        ("lion_8bit", {"adam_epsilon": 1e-6}, "The Trainer ignores it"),
        ("adamw_8bit", {"optim_args": "amsgrad=true"}, "It has no options"),
        ("adamw_8bit", {"betas": [0.9, 0.95]}, "Did you mean 'adam_beta1' and 'adam_beta2'"),
        ("adamw_8bit", {"adam_beta2": 1}, "adam_beta2 must be"),
        ("adamw_8bit", {"codec": "float32"}, "contradict"),
        ("adamw_torch_4bit", {"optim_args": "block_size=128"}, "Pass codec="),
        ("paged_lion_32bit", {"codec": "8bit"}, "contradict"),
        ("paged_lion_32bit", {"paged": False}, "contradict"),
        ("ademamix", {"adam_beta1": 0.8, "optim_args": "beta1=0.7"}, "replaces adam_beta1=0.8"),
    ],
)
def test_bad_training_arguments(optim, options, message):
    with pytest.raises(ValueError, match=message):
        from_config(optim=optim, max_steps=9, **options)


def test_a_name_is_needed():
    with pytest.raises(TypeError, match="needs an optimizer's name"):
        from_config(learning_rate=1e-4)
