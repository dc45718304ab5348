"""Bad input raises at construction or trace time, and the message names what was wrong."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import BACKENDS, CODECS, CORE, each_backend, each_case, each_path, inner, step

import quantopt

PARAMS = {"head": {"kernel": np.ones((64, 256), np.float32), "bias": np.ones(8, np.float32)}}
KERNEL = r"params\['head'\]\['kernel'\]"
GOOD = {"learning_rate": 0.1, "momentum": 0.9, "decay": 0.9}
GOOD |= {"schedule": "warmup_linear", "warmup": 0.1, "t_total": 100}
ACCEPTED = {
    name: inspect.signature(function).parameters
    for name in quantopt.__all__
    if inspect.isfunction(function := getattr(quantopt, name))
}
OPTIMIZERS = [name for name, accepted in ACCEPTED.items() if "backend" in accepted]

NOT_NUMBERS = [(TypeError, value) for value in ("0.9", True, 0.5j, np.ones(2))]
FRACTION = [(ValueError, value) for value in (-0.1, 1.0, 1.5, np.nan)] + NOT_NUMBERS
NON_NEGATIVE = [(ValueError, value) for value in (-1e-8, np.inf, np.nan)] + NOT_NUMBERS
FINITE = NON_NEGATIVE[1:]
BAD = {
    **dict.fromkeys(["b1", "b2", "dampening"], FRACTION),
    **dict.fromkeys(["eps", "eps_root"], NON_NEGATIVE),
    **dict.fromkeys(["learning_rate", "weight_decay", "momentum", "decay"], FINITE),
    **{
        key: [(ValueError, jnp.int8), (ValueError, "wide")]
        for key in ["mu_dtype", "accumulator_dtype"]
    },
    "nesterov": [(TypeError, "yes"), (TypeError, 0.9)],
    "codec": [(ValueError, "7bit"), (ValueError, 8), (ValueError, None)],
    "backend": [(ValueError, "cuda"), (ValueError, None)],
}


def build(name, **kwargs):
    required = {key: value for key, value in GOOD.items() if key in ACCEPTED[name]}
    return getattr(quantopt, name)(**required | kwargs)


def with_kernel(kernel):
    return {"head": PARAMS["head"] | {"kernel": kernel}}


def trace_step(tx, path="update", grads=PARAMS, state=None, params=PARAMS, **extra):
    state = jax.eval_shape(tx.init, PARAMS) if state is None else state
    return jax.eval_shape(functools.partial(step, tx, path, **extra), grads, state, params)


@pytest.mark.parametrize(
    ("name", "argument"),
    [(name, key) for name in OPTIMIZERS for key in ACCEPTED[name] if key in BAD],
)
def test_bad_argument(name, argument):
    for error, value in BAD[argument]:
        if "lion" in name and value is FRACTION[1][1]:
            continue  # Lion has no bias correction, so a beta of 1 is fine.
        with pytest.raises(error, match=rf"^{argument}\b"):
            build(name, **{argument: value})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zero_is_a_valid_number(name):
    zeros = {key: 0 for key in ACCEPTED[name] if BAD.get(key) in (FRACTION, NON_NEGATIVE, FINITE)}
    params, _ = trace_step(build(name, **zeros))
    assert params["head"]["kernel"].shape == (64, 256)


@pytest.mark.parametrize(
    ("argument", "valid"), [("codec", ["float32", *CODECS]), ("backend", ["auto", *BACKENDS])]
)
def test_an_unknown_name_lists_the_valid_ones(argument, valid):
    with pytest.raises(ValueError, match="'unheard-of'") as caught:
        quantopt.lion(0.1, **{argument: "unheard-of"})
    assert all(repr(name) in str(caught.value) for name in valid)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("sgd", {"nesterov": True, "dampening": 0.1}, "nesterov.*dampening"),
        ("sgd", {"momentum": None, "nesterov": True}, "nesterov.*momentum"),
        ("sgd", {"momentum": None, "dampening": 0.1}, "dampening.*momentum"),
        (
            "sgd",
            {"momentum": None, "accumulator_dtype": jnp.float16},
            "accumulator_dtype.*momentum",
        ),
        ("sgd8bit", {"momentum": None}, "codec.*momentum"),
    ],
)
def test_arguments_that_conflict(name, kwargs, message):
    with pytest.raises(ValueError, match=message):
        build(name, **kwargs)


@pytest.mark.parametrize(
    ("argument", "value"),
    [("bits", value) for value in (7, 8.0)]
    + [("block_size", value) for value in (0, 8, 100, 8192, 128.0)]
    + [("min_size", value) for value in (-1, 1.5, True)],
)
def test_bad_blockwise(argument, value):
    with pytest.raises(ValueError, match=f"^{argument}"):
        quantopt.Blockwise(**{argument: value})


def test_a_codec_function_that_returns_nonsense():
    tx = quantopt.lion(0.1, codec=lambda path, p: "7bit" if p.ndim == 2 else "8bit")
    with pytest.raises(ValueError, match=f"{KERNEL}.*7bit"):
        tx.init(PARAMS)


def test_the_kernel_refuses_one_block_for_a_leaf():
    tx = quantopt.lion(0.1, codec=quantopt.Blockwise(block_size=None), backend="cpu")
    with pytest.raises(ValueError, match=r"backend='cpu'.*block_size=None"):
        trace_step(tx)


def test_an_unknown_instruction_set(monkeypatch):
    best = quantopt.backend_info().available_isas[0]
    monkeypatch.setenv("QUANTOPT_ISA", "mmx")
    with pytest.raises(ValueError, match=f"QUANTOPT_ISA='mmx'.*{best}"):
        trace_step(quantopt.lion8bit(0.1))


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if "weight_decay" in ACCEPTED[name]])
def test_decay_without_parameters(name):
    tx = build(name, weight_decay=0.1)
    with pytest.raises(
        ValueError, match="params is None" + ".*weight_decay" * ("lars" not in name)
    ):
        jax.eval_shape(lambda p: tx.update(p, tx.init(p)), PARAMS)


@each_path
@each_backend
@each_case(CORE)
class TestMismatches:
    @pytest.mark.parametrize("argument", ["grads", "params"])
    def test_trees(self, argument, case, backend, path):
        tx = case.make(codec="8bit", backend=backend)
        for tree, message in [
            (with_kernel(np.ones((256, 64), np.float32)), KERNEL),
            (with_kernel(np.ones(256, np.float32)), KERNEL),
            ({"head": {"bias": PARAMS["head"]["bias"]}}, KERNEL),
            (PARAMS | {"extra": np.ones(3, np.float32)}, r"params\['extra'\]"),
        ]:
            with pytest.raises(ValueError, match=message):
                trace_step(tx, path, **{argument: tree})

    def test_state(self, case, backend, path):
        tx = case.make(codec="8bit", backend=backend)
        cast = functools.partial(optax.tree_utils.tree_cast, dtype=jnp.float32)
        for state in [
            jax.eval_shape(tx.init, with_kernel(np.ones((256, 64), np.float32))),
            jax.eval_shape(tx.init, {"head": {"bias": PARAMS["head"]["bias"]}}),
            jax.eval_shape(case.make().init, PARAMS),
            jax.eval_shape(case.make(codec=quantopt.Blockwise(block_size=32)).init, PARAMS),
            jax.eval_shape(case.make(codec=quantopt.Blockwise(min_size=10**6)).init, PARAMS),
        ]:
            with pytest.raises(ValueError, match=f"{KERNEL}.*convert_state"):
                trace_step(tx, path, state=state)
        with pytest.raises(ValueError, match=r"params\['head'\].*convert_state"):
            trace_step(tx, path, state=jax.eval_shape(lambda p: cast(tx.init(p)), PARAMS))
        with pytest.raises(ValueError, match=f"{KERNEL}.*convert_state"):
            trace_step(case.make(backend=backend), path, state=jax.eval_shape(tx.init, PARAMS))


@each_path
@pytest.mark.parametrize("other", [quantopt.adam8bit(0.1), optax.lion(0.1)], ids=["adam", "optax"])
def test_the_state_of_another_optimizer(other, path):
    with pytest.raises((TypeError, ValueError), match="convert_state"):
        trace_step(quantopt.lion8bit(0.1), path, state=jax.eval_shape(other.init, PARAMS))


def test_a_state_from_a_later_format():
    tx = quantopt.lion8bit(0.1)
    state = inner(jax.eval_shape(tx.init, PARAMS))._replace(format=np.full(9, 9, np.uint8))
    with pytest.raises(ValueError, match="upgrade quantopt"):
        trace_step(tx, state=(state,))


@pytest.mark.parametrize(
    ("error", "mask"), [(ValueError, {"tail": True}), (TypeError, with_kernel(np.ones(3, bool)))]
)
def test_bad_mask(error, mask):
    with pytest.raises(error, match=r"^mask"):
        trace_step(quantopt.lion(0.1, mask=mask))


@pytest.mark.parametrize(
    "ones", [jnp.ones, np.ones, lambda n: [1.0] * n], ids=["jax", "np", "list"]
)
def test_a_schedule_that_returns_several_values(ones):
    with pytest.raises(ValueError, match="schedule must return a scalar"):
        trace_step(quantopt.lion(lambda count: ones(2)))


@pytest.mark.parametrize("value", [0.0, -2.0, np.inf, np.nan])
def test_bad_loss_scale(value):
    with pytest.raises(ValueError, match="loss_scale"):
        trace_step(quantopt.lion(0.1), loss_scale=value)


def test_injected_betas_rounded_to_bfloat16():
    params = jax.tree.map(lambda p: p.astype(jnp.bfloat16), PARAMS)
    tx = optax.inject_hyperparams(quantopt.adamw8bit)(1e-3)
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        jax.eval_shape(lambda p: tx.update(p, tx.init(p), p), params)


def test_an_injected_codec_function():
    kwargs = {"learning_rate": 1e-3, "codec": lambda path, param: "8bit"}
    _, state = trace_step(optax.inject_hyperparams(quantopt.lion, static_args="codec")(**kwargs))
    assert quantopt.memory_report(state).quantized_fraction > 0.99


def test_apply_gradients_needs_a_transformation():
    with pytest.raises(TypeError, match=r"tx must be an optax\.GradientTransformation"):
        quantopt.apply_gradients(quantopt.adam8bit, PARAMS, (), PARAMS)


def test_apply_gradients_needs_parameters():
    with pytest.raises(ValueError, match="params is None"):
        trace_step(quantopt.adam8bit(0.1), "apply_gradients", params=None)


def test_bad_chain():
    with pytest.raises(ValueError, match="at least one"):
        quantopt.chain()
    with pytest.raises(TypeError, match="Argument 1"):
        quantopt.chain(optax.clip(1.0), quantopt.lion8bit)


def test_bad_quantize():
    with pytest.raises(ValueError, match=r"codec.*8bit.*float32"):
        quantopt.quantize(np.ones(4, np.float32), "float32")
    with pytest.raises(TypeError, match="int32"):
        quantopt.quantize(np.ones(4, np.int32))
    with pytest.raises(ValueError, match="signed=True"):
        quantopt.quantize(np.float32([1, -1]), signed=False)


def test_bad_dequantize():
    q = quantopt.quantize(PARAMS["head"]["kernel"])
    with pytest.raises(TypeError, match="QuantizedArray"):
        quantopt.dequantize(q.codes)
    with pytest.raises(TypeError, match="dtype"):
        quantopt.dequantize(q, jnp.int8)
    for changes in [{"codes": q.codes[:3]}, {"meta": q.meta[:3]}, {"meta": q.meta.ravel()}]:
        with pytest.raises(ValueError, match="Slice or reshape the values"):
            quantopt.dequantize(dataclasses.replace(q, **changes))


def test_bad_report_arguments():
    with pytest.raises(TypeError, match=r"tx\.init"):
        quantopt.memory_report(quantopt.lion8bit(0.1))
    with pytest.raises(TypeError, match="device"):
        quantopt.backend_info("cpu")
