"""What state and compiled steps take, by XLA's own accounting, and the reports about them."""

import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
import shapes
from cases import CORE, each_case, step
from recipes import nbytes

import quantopt


def spec(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def gpt2():
    return [spec(*shape) for shape in shapes.gpt2()]


@pytest.mark.parametrize(("codec", "least", "most"), [("8bit", 1, 1.06), ("4bit", 0.5, 0.6)])
@each_case(CORE)
def test_bytes_a_value_for_gpt2(case, codec, least, most, record_property):
    params = gpt2()
    values = nbytes(params) // 4
    assert values == 124_439_808
    state = jax.eval_shape(case.make(codec=codec).init, params)
    per_value = nbytes(state) / (values * len(case.rule.moments))
    record_property("bytes_per_value", per_value)
    assert least < per_value <= most
    assert quantopt.memory_report(state).float32_nbytes == 4 * values * len(case.rule.moments) + 5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("codec", ["float32", "8bit"])
@each_case(CORE)
def test_donated_apply_gradients_has_no_large_temporary(case, codec, dtype, record_property):
    params = [spec(1024, 1024, dtype=dtype), spec(3, 350_003, dtype=dtype), spec(64, dtype=dtype)]
    tx = case.make(codec=codec)
    state = jax.eval_shape(tx.init, params)

    # JAX pairs a donated array with the first free result of its shape and type, so float32
    # parameters and moments must come in as they go out.
    def train(params, state, grads):
        return quantopt.apply_gradients(tx, grads, state, params)

    jitted = jax.jit(train, donate_argnums=(0, 1))
    memory = jitted.lower(params, state, params).compile().memory_analysis()
    record_property("temporary_bytes", memory.temp_size_in_bytes)
    assert memory.temp_size_in_bytes < 4096
    assert memory.alias_size_in_bytes >= nbytes((params, state))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = jax.nn.one_hot(tokens, 256)
        for _ in range(3):
            x = nn.relu(nn.Dense(1024)(x))
        return nn.Dense(256)(x)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, 256)(tokens)
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(4, use_bias=False)
            x += attention(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.RMSNorm()(x))))
        return nn.Dense(256)(x)


def train_step_bytes(model, tx, batch):
    """Returns the bytes that a compiled, donated train step needs, and those of its state."""
    tokens = spec(*batch, dtype=jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    state = jax.eval_shape(tx.init, params)

    def train(params, state, tokens, labels):
        def loss(params):
            logits = model.apply(params, tokens)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return step(tx, "update", jax.grad(loss)(params), state, params)

    lowered = jax.jit(train, donate_argnums=(0, 1)).lower(params, state, tokens, tokens)
    # Buffers are assigned before LLVM runs, and the program is never run.
    memory = lowered.compile({"xla_backend_optimization_level": 0}).memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes, nbytes(state)


@pytest.mark.parametrize("clip", [True, False], ids=["clipped", "plain"])
@pytest.mark.parametrize("model", [Mlp(), Transformer()], ids=["mlp", "transformer"])
@pytest.mark.parametrize("batch", [(2, 32), (16, 128)], ids=["tiny", "usual"])
@each_case(CORE)
@pytest.mark.sampled
def test_a_train_step_keeps_the_saving(case, batch, model, clip, record_property):
    before = [optax.clip_by_global_norm(1.0)] if clip else []
    (ours, our_state), (twin, twin_state) = (
        train_step_bytes(model, optax.chain(*before, tx), batch)
        for tx in (case.make(codec="8bit"), case.make_twin())
    )
    assert our_state < 0.3 * twin_state
    kept = (twin - ours) / (twin_state - our_state)
    record_property("share_of_saving_kept", kept)
    assert kept >= 0.9


def test_memory_report_counts_each_leaf():
    params = {"dense": {"kernel": spec(64, 1024), "bias": spec(1024)}, "frozen": None}
    state = jax.eval_shape(optax.chain(optax.ema(0.9), quantopt.adam8bit(0.1)).init, params)
    report = quantopt.memory_report(state)
    bias, kernel = report.leaves
    assert kernel == ("dense/kernel", (64, 1024), "8bit", 2 * 65536, 2 * (65536 + 4 * 512))
    assert bias[:4] == ("dense/bias", (1024,), "float32", 2048)
    assert report.nbytes == nbytes(state)
    assert report.quantized_fraction == 64 / 65
    float_state = jax.eval_shape(optax.chain(optax.ema(0.9), quantopt.adam(0.1)).init, params)
    assert report.float32_nbytes == nbytes(float_state)
    _, average, first, second, total = str(report).splitlines()
    assert average.split() == ["0/ema/dense/kernel", "(64,", "1024)", "float32", "262,144"]
    assert first.split() == ["dense/kernel", "(64,", "1024)", "8bit", "135,168"]
    assert second.startswith("dense/bias")
    assert f"{report.nbytes:,} bytes" in total
    assert "98.5% of the moments' values are quantized" in total


def test_memory_report_compares_with_what_optax_really_holds():
    params = {"a": spec(64, 1024, dtype=jnp.bfloat16), "b": spec(8192)}
    ours, twin = (
        jax.eval_shape(optax.MultiSteps(tx, 4).init, params)
        for tx in (quantopt.adam(0.1, codec="4bit"), optax.adam(0.1))
    )
    report = quantopt.memory_report(ours, params)
    assert report.optax_nbytes == nbytes(twin) + 1  # Our format tag.
    assert [leaf.name for leaf in report.others] == ["acc_grads/a", "acc_grads/b"]
    assert f"{report.optax_nbytes:,} that Optax takes" in str(report)


def test_memory_report_tells_apart_two_states_of_one_parameter():
    tx = quantopt.accumulate(quantopt.adamw8bit(0.1), 4, codec="8bit")
    report = quantopt.memory_report(jax.eval_shape(tx.init, {"w": spec(64, 1024)}))
    values = {leaf.name: leaf.values for leaf in report.leaves}
    assert values == {"inner_opt_state/0/w": 2 * 65536, "acc_grads/w": 65536}


def test_memory_report_counts_what_is_paged():
    params = jnp.ones((64, 1024))
    paged, plain = (
        quantopt.memory_report(quantopt.lion8bit(0.1, paged=paged).init(params))
        for paged in (True, False)
    )
    assert (paged.host_nbytes, plain.host_nbytes) == (65536 + 4 * 512, 0)
    assert str(paged) == f"{plain}\nPaged to host memory: 67,584 bytes."


def test_memory_report_of_a_large_model_fits_a_screen():
    report = quantopt.memory_report(jax.eval_shape(quantopt.lion8bit(0.1).init, gpt2()))
    lines = str(report).splitlines()
    assert len(report.leaves) == 148
    assert len(lines) < 25
    assert "(50257, 768)" in lines[1]
    assert sum(int(line.split()[-1].replace(",", "")) for line in lines[1:-1]) == sum(
        leaf.nbytes for leaf in report.leaves
    )


def test_memory_report_of_an_optax_state():
    report = quantopt.memory_report(jax.eval_shape(optax.adam(0.1).init, spec(1000)))
    assert (report.leaves, report.quantized_fraction) == ((), 0)
    assert str(report) == "State: 8,004 bytes."


def test_backend_info_on_cpu(monkeypatch):
    monkeypatch.delenv("QUANTOPT_ISA", raising=False)
    info = quantopt.backend_info(jax.devices("cpu")[0])
    assert (info.platform, info.backend, info.isa) == ("cpu", "cpu", info.available_isas[0])
    assert all(part in str(info) for part in (info.reason, *info.available_isas, "QUANTOPT_ISA"))


def test_backend_info_on_a_platform_without_a_kernel():
    info = quantopt.backend_info(types.SimpleNamespace(platform="rocm", device_kind="AMD MI300X"))
    assert (info.platform, info.backend, info.isa) == ("rocm", "xla", None)
    assert "MI300X" in info.reason
