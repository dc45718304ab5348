"""from_config reads values as files and command lines give them, and refuses the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quantopt
from quantopt import Blockwise, from_config, schedules


def outcome(tx):
    params = jnp.linspace(-1, 1, 4096)
    state = tx.init(params)
    for g in (jnp.sin(50 * params), params**2):
        params, state = quantopt.apply_gradients(tx, g, state, params)
    return jax.tree.leaves((params, state))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("LION8BIT", {"Learning-Rate": " 1e-2"}, lambda: quantopt.lion8bit(0.01)),
        (
            "BitsAndBytes.lion",
            {"lr": "1E-2", "betas": "(0.8, 0.9)", "optim_bits": "8"},
            lambda: quantopt.lion8bit(0.01, 0.8, 0.9, weight_decay=0),
        ),
        (
            "bitsandbytes.AdamW8bit",
            {"betas": ["0.8", 0.9], "amsgrad": "Yes", "block_wise": "false", "args": "null"},
            lambda: quantopt.adamw(
                1e-3, 0.8, 0.9, weight_decay=0.01, amsgrad=True, codec=Blockwise(8, None)
            ),
        ),
        (
            "sgd",
            {"learning_rate": 1, "momentum": ".5", "nesterov": "False", "mask": "None"}
            | {"accumulator_dtype": "BFloat16", "backend": "XLA"},
            lambda: quantopt.sgd(1, 0.5, accumulator_dtype=jnp.bfloat16, backend="xla"),
        ),
        (
            "adam",
            {
                "learning_rate": {"schedule": "Noam", "learning_rate": 1}
                | {"warmup_steps": "4e3", "d_model": "64"},
                "codec": {"block_size": "32", "min_size": 1e3},
            },
            lambda: quantopt.adam(schedules.noam(1, 4000, 64), codec=Blockwise(8, 32, 1000)),
        ),
        (
            "openai.OpenAIAdam",
            {"lr": ".1", "schedule": "WARMUP_COSINE", "warmup": "0.1", "t_total": "1_000"}
            | {"codec": "8Bit"},
            lambda: quantopt.openai_adam8bit(0.1, "warmup_cosine", 0.1, 1000),
        ),
    ],
)
def test_text_gives_the_same_optimizer(name, options, expected):
    for a, b in zip(outcome(from_config(name, **options)), outcome(expected()), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("loin8bit", {}, "Did you mean 'lion8bit'"),
        ("labml.RAdan", {}, "Did you mean 'labml.RAdam'"),
        ("CPUAdan", {}, "Did you mean 'colossalai.CPUAdam'"),
        ("AdamW", {}, "'adamw', 'bitsandbytes.AdamW', 'labml.AdamW'"),
        ("Lion8bit", {}, "'lion8bit', 'bitsandbytes.Lion8bit'"),
        ("pagedlion", {}, "Choose one of .'bitsandbytes.PagedLion'"),
        ("lion", {"lr": 1}, "Did you mean 'learning_rate'"),
        ("lion", {"weight_decya": 1}, "Did you mean 'weight_decay'"),
        ("lion", {"betas": [0.9, 0.99]}, "Did you mean 'b1' and 'b2'"),
        ("lion", {}, "needs the options .'learning_rate'"),
        ("lion", {"learning_rate": 1, "LEARNING_RATE": 2}, "twice"),
        ("lion", {"learning_rate": "0,001"}, "learning_rate must be a number.*'0,001'"),
        ("lion", {"learning_rate": True}, "learning_rate must be a number"),
        ("lion", {"learning_rate": None}, "learning_rate must be a number"),
        ("lion", {"learning_rate": "nan"}, "learning_rate must be finite"),
        ("lion", {"learning_rate": {"schedule": "noan"}}, "Did you mean 'noam'"),
        ("adam", {"learning_rate": 1, "nesterov": "maybe"}, "nesterov must be true or false"),
        ("bitsandbytes.Lion", {"betas": "0,9 0,99"}, "betas must be two numbers"),
        ("bitsandbytes.Lion", {"optim_bits": 16}, "optim_bits must be 8 or 32"),
        ("bitsandbytes.Lion", {"min_8bit_size": 10}, "would have no effect"),
        ("bitsandbytes.Lion", {"percentile_clipping": 2.5}, "whole number"),
        ("bitsandbytes.Lion", {"args": object()}, "args=.* is not supported"),
        ("bitsandbytes.Lion8bit", {"optim_bits": 32}, "contradict"),
        ("bitsandbytes.Lion32bit", {"codec": "8bit"}, "contradict"),
        ("bitsandbytes.PagedLion", {"is_paged": False}, "contradict"),
        ("bitsandbytes.SGD", {"lr": 1, "is_paged": True}, "Did you mean 'paged'"),
        ("bitsandbytes.SGD8bit", {"lr": 1}, "Set momentum"),
        ("labml.Adam", {"warmup": 10}, "cannot use the option warmup"),
        ("labml.SGD", {"eps": 1}, "cannot use the option eps"),
        ("labml.Noam", {}, "needs d_model"),
        ("labml.Adam", {"weight_decouple": False, "weight_decay_absolute": True}, "contradict"),
        ("colossalai.CPUAdam", {"loss_scale": 0}, "loss_scale must be"),
    ],
)
def test_bad_config(name, options, message):
    with pytest.raises(ValueError, match=message):
        from_config(name, **options)


@pytest.mark.parametrize(
    "bad",
    [{"schedule": "cosine"}, {"warmup": -0.1}, {"t_total": 0}, {"e": -1}, {"b1": 1}, {"b2": -1}],
)
def test_openai_adam_checks_its_arguments(bad):
    good = {"learning_rate": 1, "schedule": "warmup_linear", "warmup": 0.1, "t_total": 10}
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        quantopt.openai_adam(**good | bad)


@pytest.mark.parametrize(
    ("name", "options", "hint"),
    [
        ("muon8bit", {"adam_eps": 1e-8}, "Did you mean 'eps'?"),
        ("ademamix", {"lr": 1}, "Did you mean 'learning_rate'?"),
        ("nadam8bit", {}, "pass optax.nadam to quantopt.quantize_state"),
        ("adan", {}, "pass optax.adan to quantopt.quantize_state"),
        ("rmsprop", {"alpha": 0.99}, None),
        ("adam", {"b3": 0.9}, None),
        ("SGDNesterov8bit", {}, None),
        ("adamw_torch_4bit", {}, None),
        ("adamw4bit", {}, None),
        ("transformers.adamw_8bit", {"eps": 1e-6}, "Did you mean 'adam_epsilon'?"),
        ("transformers.adamw_8bit", {"epsilon": 0.2}, None),
    ],
)
def test_a_hint_never_leads_to_something_else(name, options, hint):
    with pytest.raises(ValueError) as raised:
        quantopt.from_config(name, **options)
    assert hint in str(raised.value) if hint else "Did you mean" not in str(raised.value)
