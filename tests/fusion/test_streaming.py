"""Paged state and accumulators stream through the backward pass, and give the plain step."""

import functools
import os
import warnings

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import assert_close, assert_identical, normal, relative_error
from hypothesis import strategies as st
from jax import lax

import quantopt
from quantopt.ops import chunks, ordering

# The embedding goes in chunks with rows left over, and each layer is a chunk of its stack.
WORDS, WIDTH, LAYERS, CHUNK = 263, 64, 4, 1 << 12
PARAMS = {
    "embed": normal((WORDS, WIDTH), 1) / 2,
    "layers": {"w": normal((LAYERS, WIDTH, WIDTH), 2) / 8, "b": normal((LAYERS, WIDTH), 3) / 8},
    "out": normal((WIDTH, WORDS), 4) / 8,
}
TOKENS = np.random.default_rng(0).integers(WORDS, size=(8, 33))
NORM = 0.05


@pytest.fixture(autouse=True, scope="module")
def as_on_a_card():
    """Floats are paged, steps are ordered as for an accelerator, and chunks are small."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordering, "_platform", lambda: "cuda")
        patch.setattr(chunks, "MOST_VALUES", CHUNK)
        jax.clear_caches()
        yield
    jax.clear_caches()


def layer(x, weights):
    return x + jnp.tanh(x @ weights["w"] + weights["b"]), None


def score(params, x, tokens):
    def one(pair):
        logits = jnp.float32(pair[0] @ params.get("out", params["embed"].T))
        return optax.softmax_cross_entropy_with_integer_labels(logits, pair[1])

    return lax.map(jax.checkpoint(one), (x, tokens[1:]), batch_size=16).mean()


def loss(params, tokens):
    x = lax.scan(jax.checkpoint(layer), params["embed"][tokens[:-1]], params["layers"])[0]
    return score(params, x, tokens)


def adamw(paged, codec="8bit"):
    return quantopt.adamw(1e-2, eps=1e-3, codec=codec, paged=paged)


def clipped(tx):
    return optax.chain(quantopt.clip_by_global_norm(NORM), tx)


def gathering(paged, k=2, inner=None, **options):
    return quantopt.accumulate(inner or clipped(adamw(paged)), k, paged=paged, **options)


RECIPES = {
    "paged": (adamw, 1),
    "clipped": (lambda paged: clipped(adamw(paged)), 2),
    "k = 1": (functools.partial(gathering, k=1, accumulator_dtype="bfloat16"), 1),
    "k = 4": (functools.partial(gathering, k=4, accumulator_dtype="bfloat16"), 1),
    "codes": (lambda paged: gathering(False, codec="8bit"), 1),
    "paged codes": (functools.partial(gathering, codec="8bit"), 1),
    "averaged": (lambda paged: quantopt.ema_weights(gathering(paged), 0.5, paged=paged), 1),
    "clipped first": (lambda paged: clipped(gathering(paged, inner=adamw(paged))), 2),
}


def plain_step(tx, loss=loss):
    def step(params, state, tokens, **extra):
        return quantopt.apply_gradients(tx, jax.grad(loss)(params, tokens), state, params, **extra)

    return jax.jit(step)


def train(step, held, batches=TOKENS[:4]):
    for tokens in batches:
        held = step(*held, tokens)[:2]
    return held


def moved(params, start=PARAMS):
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(start), strict=True)
    return np.concatenate([np.ravel(np.float32(a) - np.float32(b)) for a, b in pairs])


def memories(tree):
    return [x.sharding.memory_kind for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled
def test_each_recipe_gives_the_plain_step(name):
    build, passes = RECIPES[name]
    tx, resident = build(True), build(False)
    step = quantopt.step_in_backward(loss, tx)
    plan = step.explain(PARAMS, TOKENS[0])
    assert plan.passes == passes and "at the end" not in {leaf.when for leaf in plan.leaves}

    start = tx.init(PARAMS)
    homes = memories(start)
    assert ("pinned_host" in homes) == (name != "codes")
    params, state = train(jax.jit(step, donate_argnums=1), (PARAMS, start))
    expected, twin = train(plain_step(resident), (PARAMS, resident.init(PARAMS)))
    assert relative_error(moved(params), moved(expected)) < 0.03
    assert memories(state) == homes
    if name == "averaged":
        ours, theirs = (
            quantopt.get_ema_weights(state, params),
            quantopt.get_ema_weights(twin, expected),
        )
        assert relative_error(moved(ours), moved(theirs)) < 0.03


@pytest.mark.parametrize("way", ["backward", "plain", "bare"])
def test_with_nothing_rounded_it_is_optax(way):
    inner = optax.chain(optax.clip_by_global_norm(NORM), optax.adamw(1e-2, eps=1e-3))
    twin, tx = optax.MultiSteps(inner, 2), gathering(True, inner=clipped(adamw(True, "float32")))

    def bare(tx, params, state, tokens):
        updates, state = tx.update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    steps = {"backward": quantopt.step_in_backward(loss, tx), "bare": functools.partial(bare, tx)}
    ours = train(jax.jit(steps.get(way) or plain_step(tx)), (PARAMS, tx.init(PARAMS)))[0]
    theirs = train(jax.jit(functools.partial(bare, twin)), (PARAMS, twin.init(PARAMS)))[0]
    assert relative_error(moved(ours), moved(theirs)) < 1e-4


def test_chunks_round_16_bit_weights_as_the_whole_leaf_does():
    params = optax.tree.cast(PARAMS, "bfloat16")
    ours, theirs = (
        plain_step(tx)(params, tx.init(params), TOKENS[0])[0]
        for tx in (quantopt.sgd(0.1, 0.9, paged=paged) for paged in (True, False))
    )
    assert np.mean(moved(ours, theirs) != 0) < 1e-3 < np.mean(moved(ours, params) != 0)


def test_a_checkpoint_moves_between_paged_and_unpaged(tmp_path):
    def build(paged):
        tx = RECIPES["averaged"][0](paged)
        return jax.jit(quantopt.step_in_backward(loss, tx)), tx.init(PARAMS)

    ways, params, state = {paged: build(paged) for paged in (True, False)}, PARAMS, None
    with ocp.StandardCheckpointer() as checkpointer:
        for i, paged in enumerate([True, False, True]):  # Each hands over inside a window.
            step, target = ways[paged]
            if state is not None:
                checkpointer.save(tmp_path / str(i), state)
                checkpointer.wait_until_finished()
                restored = checkpointer.restore(tmp_path / str(i), target)
                assert_identical(restored, state)
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                held = params, target if state is None else restored
                params, state = train(step, held, TOKENS[[slice(1), slice(1, 3), slice(3, 4)][i]])
            assert memories(state) == memories(target)
    expected = train(ways[False][0], (PARAMS, ways[False][1]))[0]
    assert relative_error(moved(params), moved(expected)) < 0.03


@pytest.mark.parametrize("paged", [True, False])
def test_convert_state_moves_state_to_its_new_memory(paged):
    old, new = (RECIPES["averaged"][0](each) for each in (not paged, paged))
    params, state = train(plain_step(old), (PARAMS, old.init(PARAMS)), TOKENS[:3])
    converted = quantopt.convert_state(state, new, params)
    assert memories(converted) == memories(new.init(params))
    assert_identical(converted.average, state.average)
    assert_identical(converted.inner_state.acc_grads, state.inner_state.acc_grads)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_init_fills_the_host_as_it_would_the_device(wrap):
    def init(paged):
        inner = quantopt.adagrad8bit(0.1, paged=paged)  # Its moment does not start at zero.
        return wrap(gathering(paged, inner=inner).init)(PARAMS)

    state = init(True)
    assert_identical(state, init(False))
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.size > 4096} == {
        "pinned_host"
    }


@pytest.mark.parametrize("where", ["inside", "outside"])
@pytest.mark.parametrize("options", [{"accumulator_dtype": "bfloat16"}, {"codec": "8bit"}], ids=str)
def test_a_micro_batch_that_is_not_finite_reaches_no_weight(where, options):
    def build(paged):
        if where == "outside":
            return quantopt.apply_if_finite(gathering(paged, **options), 9)
        return gathering(paged, inner=quantopt.apply_if_finite(clipped(adamw(paged)), 9), **options)

    def scaled(params, batch):
        return 8 * batch[1] * loss(params, batch[0])

    batches = list(zip(TOKENS, [1, np.nan, 1, 1, np.inf, 1, 1, 1], strict=True))
    steps = (
        jax.jit(quantopt.step_in_backward(scaled, build(True))),
        plain_step(build(False), scaled),
    )
    ours, theirs = (
        train(
            functools.partial(step, loss_scale=8.0), (PARAMS, build(paged).init(PARAMS)), batches
        )[0]
        for step, paged in zip(steps, (True, False), strict=True)
    )
    assert relative_error(moved(ours), moved(theirs)) < 0.03


def test_codes_do_not_hide_nan_from_an_unguarded_step():
    tx = gathering(False, 1, quantopt.sgd(0.1), codec="8bit")
    step = jax.jit(quantopt.step_in_backward(lambda *args: np.nan * loss(*args), tx))
    assert np.isnan(
        moved(step(PARAMS, tx.init(PARAMS), TOKENS[0])[0]["layers"], PARAMS["layers"])
    ).all()


NORMS = {
    "adamw": lambda library: library.adamw(1e-5, weight_decay=0.1),
    "lion": lambda library: library.lion(1e-5),
    "changed": lambda library: optax.chain(library.sgd(1e-2, 0.9), optax.scale(0.5)),
    "optax": lambda library: optax.sgd(1e-2),
    "accumulated": lambda library: quantopt.accumulate(library.sgd(1e-2, 0.9), 1),
}


@pytest.mark.filterwarnings("ignore:step_in_backward must hold")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.sampled
def test_the_update_norm_is_taken_before_rounding(name, dtype):
    params, tx, twin = optax.tree.cast(PARAMS, dtype), NORMS[name](quantopt), NORMS[name](optax)
    steps = (quantopt.step_in_backward(loss, tx, update_norm=on) for on in (True, False))
    both = jax.jit(lambda *args: [step(*args) for step in steps])
    ours, unmeasured = both(params, tx.init(params), TOKENS[0])
    grads, wide = optax.tree.cast((jax.grad(loss)(params, TOKENS[0]), params), "float32")
    expected = optax.tree.norm(twin.update(grads, twin.init(wide), wide)[0])
    assert float(ours[2].update_norm) == pytest.approx(
        float(expected), rel=1e-2 if dtype == "bfloat16" else 1e-4
    )
    assert unmeasured[2].update_norm is None
    assert relative_error(moved(ours[0], params), moved(unmeasured[0], params)) < 0.02


def random_loss(order, reverse, unroll, remat, dropout, params, tokens):
    def block(carry, weights):
        x, key = carry
        key, own = jax.random.split(key)
        y = layer(x, weights)[0]
        return (jnp.where(jax.random.bernoulli(own, 1 - dropout, y.shape), y, x), key), y.mean()

    block = jax.checkpoint(block) if remat else block
    scan = functools.partial(lax.scan, reverse=reverse, unroll=unroll)
    carry = params["embed"][tokens[:-1]], jax.random.key(tokens[0])
    if order == "unrolled":
        for weights in params["layers"]:
            carry, means = block(carry, weights)
    else:
        body = functools.partial(scan, block) if order == "nested" else block
        carry, means = scan(body, carry, params["layers"])
    return score(params, carry[0], tokens), means


@pytest.mark.wide
@hypothesis.settings(max_examples=int(os.environ.get("QUANTOPT_LOSSES", 3)))
@hypothesis.given(
    order=st.sampled_from(["nested", "scanned", "unrolled"]),
    flags=st.tuples(
        st.booleans(), st.sampled_from([1, 3]), st.booleans(), st.sampled_from([0.3, 0.0])
    ),
    tied=st.booleans(),
    on_mesh=st.booleans(),
    k=st.sampled_from([2, 1, None]),
)
def test_random_losses(order, flags, tied, on_mesh, k):
    params = {name: leaf for name, leaf in PARAMS.items() if not (tied and name == "out")}
    if order == "nested":
        params["layers"] = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), params["layers"])
    if order == "unrolled":
        params["layers"] = [jax.tree.map(lambda x, i=i: x[i], params["layers"]) for i in range(3)]
    if on_mesh:
        mesh = jax.sharding.Mesh(jax.devices()[:2], "x")

        def place(x):
            spec = [("x" if axis == x.shape.index(WIDTH) else None) for axis in range(x.ndim)]
            return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))

        params = jax.tree.map(place, params)
    with_aux = functools.partial(random_loss, order, *flags)
    inner = clipped(adamw(True, "float32"))
    tx = gathering(True, k, inner) if k else inner
    twin = optax.chain(optax.clip_by_global_norm(NORM), optax.adamw(1e-2, eps=1e-3))
    twin = optax.MultiSteps(twin, k or 1)

    def usual(held, tokens):
        grads, aux = jax.grad(with_aux, has_aux=True)(held[0], tokens)
        updates, state = twin.update(grads, held[1], held[0])
        return (optax.apply_updates(held[0], updates), state), aux

    def early(held, tokens):
        *held, metrics = quantopt.step_in_backward(with_aux, tx, has_aux=True)(*held, tokens)
        return tuple(held), metrics.aux

    ours, aux = lax.scan(early, (params, tx.init(params)), TOKENS[:4])
    theirs, expected = lax.scan(usual, (params, twin.init(params)), TOKENS[:4])
    assert_close(aux, expected, 1e-4)
    assert relative_error(moved(ours[0], params), moved(theirs[0], params)) < 1e-3


@pytest.mark.parametrize("donated", [(0, 1, 2), (2,), (0, 2), (1,)], ids=str)
def test_donation_in_any_order_pairs_no_two_memories(donated):
    """Codes look like the frozen weight, and the accumulator like the trained one."""
    tx = gathering(True, accumulator_dtype="bfloat16")

    def step(frozen, params, state):
        params, state = quantopt.apply_gradients(tx, params, state, params)
        return state.inner_opt_state, params, frozen + 1, state._replace(inner_opt_state=None)

    def arguments():
        params = jnp.asarray(normal((64, 64)), jnp.bfloat16)
        return jnp.ones((64, 64), jnp.int8), params, tx.init(params)

    ours, theirs = jax.jit(step, donate_argnums=donated)(*arguments()), jax.jit(step)(*arguments())
    assert_identical(ours, theirs)
    assert memories(ours) == memories(theirs)


@hypothesis.given(st.integers(2, 3000), st.integers(1, 3 * CHUNK))
def test_chunks_are_small_and_every_loop_has_two_turns(length, width):
    rows = chunks.rows_in_chunk((length, width))
    assert (rows is None) == (length * width <= CHUNK)
    if rows is not None:
        assert rows * width <= max(CHUNK, width) and length // rows > 0 and length % rows != 1
        assert length // rows > 1
