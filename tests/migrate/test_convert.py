"""convert_state moves a job without losing its moments or its step count."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical, normal
from every_optax import EVERY_OPTAX, with_extras
from recorded import Recording

import quantopt
from quantopt import Blockwise, convert_state

RNG = np.random.default_rng(0)
PARAMS = {"w": jnp.asarray(RNG.normal(size=(50, 101)), jnp.float32), "b": jnp.ones(5)}
RATE = optax.linear_schedule(0.1, 0.0, 10)
MASK = {"w": True, "b": False}


def gradient(i):
    return jax.tree.map(lambda p: jnp.sin(p * (i + 1)) + 0.3, PARAMS)


def advance(tx, state, steps):
    update = jax.jit(tx.update)
    for i in steps:
        updates, state = update(gradient(i), state, PARAMS)
    return updates["w"], state


def distance(a, b):
    return float(jnp.linalg.norm(a - b) / jnp.linalg.norm(b))


RECIPES = {
    "lion": lambda lib, **k: lib.lion(RATE, **k),
    "sgd": lambda lib, **k: lib.sgd(RATE, 0.9, **k),
    "adamw": lambda lib, **k: lib.adamw(RATE, weight_decay=RATE, mask=MASK, **k),
    "amsgrad": lambda lib, **k: lib.amsgrad(RATE, **k),
    "adabelief": lambda lib, **k: lib.adabelief(RATE, **k),
    "chain": lambda lib, **k: optax.chain(optax.clip(1), lib.adam(RATE, **k), optax.ema(0.5)),
    "multi_steps": lambda lib, **k: optax.MultiSteps(lib.adam(RATE, **k), 2),
    "injected": lambda lib, **k: optax.inject_hyperparams(lib.sgd)(RATE, 0.9, **k),
    "partition": lambda lib, **k: optax.partition(
        {"w": lib.adam(RATE, **k), "b": optax.adagrad(0.1)}, {"w": "w", "b": "b"}
    ),
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.sampled
def test_from_optax_through_each_codec_and_back(recipe, request):
    twin = recipe(optax)
    _, state = advance(twin, twin.init(PARAMS), range(5))
    expected, _ = advance(twin, state, [5])
    coarse = 0.2 if "lion" in request.node.name else 0.02  # One sign in 100 is 0.2.
    for tx, bound in [
        (recipe(quantopt), 1e-5),
        (recipe(quantopt, codec="8bit"), coarse),
        (recipe(quantopt, codec=Blockwise(block_size=None), paged=False), 3 * coarse),
        (twin, 3 * coarse),
        (recipe(quantopt, codec="4bit"), 0.7),
        (twin, 0.7),
    ]:
        state = convert_state(state, tx, PARAMS)
        assert jax.tree.structure(state) == jax.tree.structure(tx.init(PARAMS))
        assert distance(advance(tx, state, [5])[0], expected) < bound


def test_switching_half_way_leaves_no_jump_in_the_loss():
    x = jnp.asarray(RNG.normal(size=(256, 64)), jnp.float32)
    y = jnp.tanh(x @ RNG.normal(size=(64, 64)) / 8)
    params = [jnp.asarray(RNG.normal(size=s) / 8, jnp.float32) for s in [(64, 128), (128, 64)]]

    def train(tx, params, state):
        def step(carry, _):
            params, state = carry
            loss, grads = jax.value_and_grad(
                lambda p: ((jnp.tanh(x @ p[0]) @ p[1] - y) ** 2).mean()
            )(params)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), loss

        return jax.lax.scan(step, (params, state), length=100)

    rate = optax.cosine_decay_schedule(3e-3, 200)
    twin, tx = optax.adamw(rate), quantopt.adamw8bit(rate)
    (params, state), _ = train(twin, params, twin.init(params))
    expected = train(twin, params, state)[1]
    np.testing.assert_allclose(
        train(tx, params, convert_state(state, tx, params))[1], expected, 0.01
    )
    assert np.abs(train(tx, params, tx.init(params))[1] / expected - 1).max() > 0.1


def state_dict(run, nested=False):
    entries = [
        {
            key.split("/")[2]: run.arrays[key]
            for key in run.arrays
            if key.startswith(f"state/{leaf}/")
        }
        for leaf in "wb"
    ]
    if nested:
        entries = [{"step": e.pop("step"), "__bnb_optimizer_quant_state__": e} for e in entries]
    return {"state": dict(enumerate(entries)), "param_groups": [{"params": [0, 1]}]}


@pytest.mark.parametrize("name", ["lion", "sgd", "adamw"])
def test_bitsandbytes_state(name):
    run = Recording(f"state8_{name}")
    params = {leaf: jnp.asarray(x[2]) for leaf, x in run.tree("params").items()}
    grads = {leaf: x[3] for leaf, x in run.tree("grads").items()}
    upstream = "bitsandbytes." + run.config["optimizer"]
    exact = quantopt.from_config(upstream.removesuffix("8bit"), **run.config["kwargs"])
    state = convert_state(state_dict(run), exact, params)
    stepped, _ = quantopt.apply_gradients(exact, grads, state, params)
    for leaf, x in run.tree("params").items():
        np.testing.assert_allclose(stepped[leaf], x[3], atol=1e-6)

    coded = convert_state(state_dict(run, nested=True), run.optimizer(), params)
    assert quantopt.memory_report(coded).quantized_fraction > 0.99 and coded[0].count == 3
    fields = {"lion": ["mu"], "sgd": ["trace"], "adamw": ["mu", "nu"]}[name]
    for n, field in enumerate(fields, 1):
        expected = run.arrays[f"dequantized/w/state{n}"]
        np.testing.assert_array_equal(getattr(state[0], field)["w"], expected)
        decoded = getattr(convert_state(coded, exact, params)[0], field)["w"]
        assert distance(decoded, expected) < 0.025


def test_bitsandbytes_leaves_are_never_guessed():
    tx, params = quantopt.lion(1.0), {"a": jnp.zeros((2, 3)), "b": jnp.zeros((2, 3))}
    moment = np.arange(6, dtype=np.float32).reshape(3, 2)
    saved = {"state": {1: {"step": 7, "state1": moment}}}
    with pytest.raises(ValueError, match="Pass indices="):
        convert_state(saved, tx, params)
    with pytest.raises(ValueError, match=r"params\['a'\] has shape.*rearrange="):
        convert_state(saved, tx, params, indices={"a": 1, "b": 0})
    with pytest.raises(ValueError, match=r"Entries \[1\].*belong to no leaf"):
        convert_state(saved, tx, params, indices={"a": 2, "b": 0})
    (state,) = convert_state(
        saved, tx, params, indices={"a": 1, "b": 0}, rearrange=lambda _, m: m.T
    )
    np.testing.assert_array_equal(state.mu["a"], moment.T)
    assert state.count == 7 and not state.mu["b"].any()


@pytest.mark.parametrize(("key", "scales"), [("absmax1", [2.0, 3.0]), ("max1", [2.0])])
def test_older_bitsandbytes_layouts_and_norm_history(key, scales):
    entry = {"step": 4, "state1": np.full(4000, 255, np.uint8), "qmap1": np.linspace(-1, 1, 256)}
    entry |= {key: np.array(scales), "gnorm_vec": np.arange(100.0)}
    tx = quantopt.from_config("bitsandbytes.Lion", percentile_clipping=5)
    clip, (state,) = convert_state({"state": {0: entry}}, tx, [jnp.zeros(4000)])
    assert state.mu[0][2047] == 2 and state.mu[0][2048] == scales[-1]
    assert clip.steps == 4 and clip.history[0, 99] == 99
    with pytest.raises(ValueError, match="qmap1"):
        convert_state({"state": {0: entry | {"qmap1": np.zeros(255)}}}, tx, [jnp.zeros(4000)])


def test_count_for_a_state_that_keeps_none():
    state = optax.sgd(0.1, 0.9).init(PARAMS)
    assert convert_state(state, quantopt.sgd8bit(RATE, 0.9), PARAMS, count=6)[0].count == 6


def test_nothing_is_lost_or_misread():
    tx = quantopt.adam8bit(0.1)
    for state, params, message in [
        (optax.lion(0.1).init(PARAMS), PARAMS, "same family"),
        (optax.chain(optax.adam(0.1), optax.ema(0.5)).init(PARAMS), PARAMS, "EmaState.*lost"),
        (optax.tree.cast(optax.adam(0.1).init(PARAMS), "int8"), PARAMS, "does not fit"),
        (tx.init(PARAMS), PARAMS | {"w": PARAMS["w"].T}, r"params\['w'\].*does not fit"),
        (tx.init(PARAMS), PARAMS | {"c": jnp.ones(1)}, r"params\['c'\] is in params but not"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert_state(state, tx, params)


def test_each_link_keeps_its_own_count():
    def chain(lib):
        return optax.chain(lib.scale_by_adam(), lib.scale_by_lion(), optax.scale_by_schedule(RATE))

    links = zip(chain(optax).init(PARAMS), (7, 20, 3), strict=True)
    state = tuple(link._replace(count=jnp.int32(count)) for link, count in links)
    assert [link.count for link in convert_state(state, chain(quantopt), PARAMS)] == [7, 20, 3]
    with pytest.raises(ValueError, match=r"\[7, 3\] steps.*count=7"):
        convert_state(state[::2], quantopt.adam8bit(RATE), PARAMS)


def test_a_bitsandbytes_state_without_a_leaf_is_refused():
    saved = {"state": {0: {"step": 900, "state1": np.ones(3), "state2": np.ones(3)}}}
    with pytest.raises(ValueError, match=r"no entry for params\[1\]"):
        convert_state(saved, quantopt.adam(1.0), [jnp.ones(3), jnp.ones(4)])


def test_a_bitsandbytes_leaf_that_joined_late_keeps_the_size_of_its_steps():
    def entry(steps):  # After a gradient of one at each step.
        return {"step": steps, "state1": [1 - 0.9**steps], "state2": [1 - 0.999**steps]}

    group = {"params": [0, 1], "betas": (0.9, 0.999)}
    saved, ones = (
        {"state": {0: entry(900), 1: entry(2)}, "param_groups": [group]},
        [jnp.ones(1)] * 2,
    )
    tx = quantopt.adam(1.0)
    np.testing.assert_allclose(tx.update(ones, convert_state(saved, tx, ones))[0], -1, rtol=1e-4)


# Those whose moments are the same averages as one of ours, whatever they then do with them.
SAME_MOMENTS = {
    "adam": {"adam", "adamw", "nadam", "nadamw", "radam", "lamb", "yogi", "optimistic_adam_v2"},
    "adabelief": {"adabelief", "acprop"},
    "amsgrad": {"amsgrad"},
    "lion": {"lion"},
    "sgd": {"sgd"},
    "rmsprop": {"rmsprop"},
    "adagrad": {"adagrad"},
    "lars": {"lars"},
    "ademamix": {"ademamix"},
}


@pytest.mark.parametrize("name", EVERY_OPTAX)
def test_every_optax_state_continues_with_the_same_step_or_is_refused(name):
    source, params = EVERY_OPTAX[name](), {"w": jnp.asarray(normal((4, 6)))}
    update = jax.jit(lambda tx, g, s: with_extras(tx, g, s, params), static_argnums=0)
    grads, state = [{"w": 1e-3 * normal((4, 6), i)} for i in range(4)], source.init(params)
    for g in grads[:3]:
        state = update(source, g, state)[1]
    expected = update(source, grads[3], state)[0]
    assert_identical(update(source, grads[3], convert_state(state, source, params))[0], expected)

    targets = {family: getattr(quantopt, family)(1e-2) for family in SAME_MOMENTS}
    targets |= {"sgd": quantopt.sgd(1e-2, 0.9), "maximum": quantopt.adam(1e-2, amsgrad=True)}
    for family, tx in targets.items():
        try:
            converted = convert_state(state, tx, params)
        except ValueError:
            assert name != family
            continue
        # Adamax's maximum can have any value that Adam's mean square can.
        alike = family == "adam" and name.startswith("adamax")
        assert alike or name in SAME_MOMENTS.get(family, ()), family
        if name == family:
            assert_close(update(tx, grads[3], converted)[0], expected)


def test_injected_betas_still_tell_adopt_from_adam():
    def converted(theirs):
        tx, params = optax.inject_hyperparams(lambda b1: theirs(1e-3, b1))(0.9), jnp.ones(8192)
        state = tx.init(params)
        for _ in range(3):
            state = tx.update(1e-4 * params, state, params)[1]
        state = state._replace(inner_state=state.inner_state[:1])
        ours = optax.inject_hyperparams(quantopt.adam8bit)(1e-3)
        return quantopt.convert_state(state, ours, params)

    assert converted(optax.adam).inner_state[0].count == 3
    with pytest.raises(ValueError, match="adopt"):
        converted(optax.contrib.adopt)
