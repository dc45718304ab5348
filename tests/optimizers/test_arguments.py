"""No argument of any optimizer is accepted and then ignored."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import quantopt
from quantopt.migrate.config import UPSTREAM
from quantopt.optimizers import BY_NAME

BUILDERS = BY_NAME | UPSTREAM
BUILDERS |= {name: getattr(quantopt, name) for name in ("scale_by_lion", "scale_by_adam", "trace")}
RNG = np.random.default_rng(0)
PARAMS = {"w": np.float32(RNG.normal(size=(64, 64))), "b": np.float32(RNG.normal(size=64))}
GRADS = [
    jax.tree.map(lambda p, k=k: np.float32(k * RNG.normal(size=p.shape)), PARAMS)
    for k in (1, 4, 0.5, 0.1, 0.1, 0.01, 0.1, 0.1)
]

# Values under which every other argument can act, and a different value for each argument.
BASE = {"learning_rate": 0.1, "lr": 0.1, "momentum": 0.9, "decay": 0.9, "weight_decay": 0.1}
BASE |= {"schedule": "warmup_linear", "warmup": 2, "t_total": 20, "l2": 0.1, "d_model": 4}
BASE |= {"eps": 0.01, "betas": (0.9, 0.95)}
OTHER = {"learning_rate": 0.2, "lr": 0.2, "momentum": 0.5, "decay": 0.5, "weight_decay": 0.3}
OTHER |= {"schedule": "warmup_cosine", "warmup": 0, "t_total": 10, "l2": 0.3, "d_model": 9}
OTHER |= {"b1": 0.5, "b2": 0.5, "betas": (0.5, 0.6), "eps": 0.1, "e": 0.1, "eps_root": 0.1}
OTHER |= {"mu_dtype": "bfloat16", "accumulator_dtype": "bfloat16", "dampening": 0.5}
OTHER |= {"mask": {"w": True, "b": False}, "weight_decay_mask": {"w": True, "b": False}}
OTHER |= {"threshold": 7, "decay_mode": "coupled", "max_grad_norm": 1, "total_steps": 6}
OTHER |= {"optim_bits": 8, "min_8bit_size": 5000, "percentile_clipping": 5, "args": object()}
OTHER |= {"mode": "smooth", "smooth_beta": 2.0}
OTHER |= {"loss_scale": 1e9, "is_paged": True, "backend": "xla", "rounding": "nearest"}
OTHER |= {"b3": 0.5, "alpha": 0.5, "t_alpha": 9, "t_beta3": 9, "lr_decay": 0.5, "max_unorm": 0.01}
OTHER |= {"initial_scale": 1.0, "initial_accumulator_value": 1.0, "trust_coefficient": 0.1}
OTHER |= {"trust_ratio_mask": False, "ns_coeffs": "dion", "ns_steps": 2, "beta": 0.5}
OTHER |= {"preconditioning": "aol", "consistent_rms": 0.2, "adam_learning_rate": 0.3}
OTHER |= {"adam_b1": 0.5, "adam_b2": 0.5, "adam_eps_root": 0.1, "adam_weight_decay": 0.3}
OTHER |= {"muon_weight_dimension_numbers": {"w": None, "b": None}}
OTHER["shardings"] = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
SAME_RULE = {"foreach", "fused", "capturable", "differentiable"}  # They pick PyTorch's code.


def options_of(name):
    return inspect.signature(BUILDERS[name]).parameters


def base(name):
    values = BASE | ({"warmup": 0.1} if "openai" in name else {})  # There it is a share.
    values |= {"betas": (0.9, 0.95, 0.99)} if "AdEMAMix" in name else {}
    return {key: value for key, value in values.items() if key in options_of(name)}


def build(name, **changes):
    options = base(name) | changes
    if name in UPSTREAM:
        return quantopt.from_config(name, **options)
    return BUILDERS[name](**options)


def other_value(name, key):
    """Returns a value that is not the default, which a name may set."""
    if key == "codec":
        return "float32" if name.endswith("8bit") else "8bit"
    if key == "optim_bits" and name.endswith("8bit"):
        return 32
    if key in ("paged", "is_paged"):
        return "Paged" not in name
    if key == "betas" and "AdEMAMix" in name:
        return (0.5, 0.6, 0.7)
    if key == "weight_decay_mask" and name.startswith(("muon", "lars")):
        return False
    default = options_of(name)[key].default
    return not default if isinstance(default, bool) else OTHER[key]


def behaviour(tx):
    """Runs without jit, so that all the cases share a few compiled kernels."""
    state, updates = tx.init(PARAMS), []
    for g in GRADS:
        update, state = tx.update(g, state, PARAMS)
        updates.append(np.concatenate([np.ravel(u) for u in jax.tree.leaves(update)]))
    return np.array(updates), [leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)]


def halves_after_a_step(tx):
    tx, params = optax.chain(tx, optax.scale(0.01)), optax.tree.cast(PARAMS["w"], "bfloat16")
    step = jax.jit(lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
    return step(params)


@functools.cache
def unchanged(name):
    return behaviour(build(name))


def slow_if_a_variant(name):
    """Of bitsandbytes' names for one optimizer, the quick run takes the one that is only 8-bit."""
    is_variant = "Paged" in name or (f"{name.removesuffix('32bit')}8bit" in UPSTREAM)
    return pytest.param(name, marks=[pytest.mark.slow] if is_variant else [])


@pytest.mark.parametrize("name", [slow_if_a_variant(name) for name in BUILDERS])
@pytest.mark.sampled
def test_every_argument_acts_or_raises(name, monkeypatch):
    monkeypatch.setattr("quantopt.ops.ordering._platform", lambda: "cuda")  # Pages floats too.
    updates, placement = unchanged(name)
    for key in options_of(name).keys() - SAME_RULE:
        try:
            tx = build(name, **{key: other_value(name, key)})
        except ValueError as error:
            assert key in str(error), key
            continue
        if key == "backend":
            program = jax.jit(tx.update).trace(PARAMS, tx.init(PARAMS), PARAMS).lower().as_text()
            assert "quantopt_step" not in program
        elif key.endswith("_dtype"):
            assert jnp.bfloat16 in [leaf.dtype for leaf in jax.tree.leaves(tx.init(PARAMS))]
        elif key == "rounding":
            assert (halves_after_a_step(build(name)) != halves_after_a_step(tx)).any()
        elif key == "shardings":
            assert "shard_map" in str(jax.make_jaxpr(tx.update)(PARAMS, tx.init(PARAMS), PARAMS))
        elif key in ("paged", "is_paged"):
            assert "pinned_host" in behaviour(tx)[1] and "pinned_host" not in placement
        else:
            assert np.abs(behaviour(tx)[0] - updates).max() > 1e-6, key


@pytest.mark.parametrize("name", BUILDERS)
def test_only_8bit_names_hold_codes_by_default(name):
    report = quantopt.memory_report(jax.eval_shape(build(name).init, jnp.zeros((64, 64))))
    assert report.quantized_fraction == name.endswith("8bit")


@pytest.mark.parametrize("name", BUILDERS)
def test_one_keyword_turns_on_codes_in_the_kernel(name):
    if name.endswith("32bit"):
        with pytest.raises(ValueError, match="contradict"):
            build(name, codec="8bit")
        return
    tx, params = build(name, codec="8bit"), jnp.zeros((64, 64))
    assert quantopt.memory_report(tx.init(params)).quantized_fraction == 1
    assert "quantopt_step" in jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
