"""Stepping inside the backward pass gives what jax.grad and apply_gradients give."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, normal, relative_error
from flax import nnx
from jax import lax

import quantopt
from quantopt._fusion.jaxprs import Graph
from quantopt._inspect import cards

LAYERS, WIDTH = 3, 64
X = normal((8, WIDTH), 9)
PARAMS = {
    "embed": normal((WIDTH, WIDTH), 1) / 8,
    "layers": {"w": normal((LAYERS, WIDTH, WIDTH), 2) / 8, "b": normal((LAYERS, WIDTH), 3)},
}
IN_SCAN, READY, END = "layer by layer", "when its gradient is ready", "at the end"
MUON = quantopt.muon(
    0.1,
    muon_weight_dimension_numbers=lambda p: jax.tree.map(
        lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), p
    ),
)


def layer(x, weights):
    return jnp.tanh(x @ weights["w"] + weights["b"]), None


def scanned(params, x, layer=layer):
    return jnp.mean(lax.scan(layer, x @ params["embed"], params["layers"])[0] ** 2, dtype="float32")


def unrolled(params, x):
    for weights in params:
        x = layer(x, weights)[0]
    return jnp.mean(x**2)


def tied(params, x):
    hidden = lax.scan(jax.checkpoint(layer), x @ params["embed"], params["layers"], reverse=True)[0]
    return jnp.mean((hidden @ params["embed"].T) ** 2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(WIDTH)(x)), None


def linen(axis):
    block = nn.scan(
        nn.remat(Block), variable_axes={"params": axis}, split_rngs={"params": True}, length=LAYERS
    )()
    return (lambda p, x: jnp.mean(block.apply(p, x, None)[0] ** 2)), block.init(
        jax.random.key(0), X, None
    )


def with_nnx():
    stack = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
    graph, params = nnx.split(stack(jax.random.split(jax.random.key(0), LAYERS)))
    forward = nnx.scan(nnx.remat(lambda x, dense: jnp.tanh(dense(x))), out_axes=nnx.Carry)
    return (lambda p, x: jnp.mean(forward(x, nnx.merge(graph, p)) ** 2)), nnx.as_pure(params)


MODELS = {
    "scanned": lambda: (jax.jit(scanned), PARAMS),
    "cast": lambda: (
        lambda p, x: scanned(optax.tree.cast(p, "bfloat16"), x.astype("bfloat16")),
        PARAMS,
    ),
    "unrolled": lambda: (unrolled, [{"w": PARAMS["embed"] * i, "b": X[i]} for i in (1, 2)]),
    "tied": lambda: (tied, PARAMS),
    "linen": lambda: linen(0),
    "linen, axis 1": lambda: linen(1),
    "nnx": with_nnx,
}
EARLY = {"unrolled": {READY}, "tied": {IN_SCAN, END}, "scanned": {IN_SCAN, READY}}
EARLY["cast"] = EARLY["scanned"]


def clipped(*stages):
    return optax.chain(quantopt.clip_by_global_norm(0.01), *stages)


def compare(loss, tx, params, x=X, tolerance=1e-5, **extra):
    """Takes two steps each way. Each starts from the state that the other way has left."""

    def plain(params, state):
        value, grads = jax.value_and_grad(loss)(params, x)
        norm = optax.tree.norm(optax.tree.cast(grads, "float32")) / extra.get("loss_scale", 1)
        return *quantopt.apply_gradients(tx, grads, state, params, **extra), (value, norm)

    early = quantopt.step_in_backward(lambda *args: (loss(*args), {"n": 1.0}), tx, has_aux=True)
    both = jax.jit(lambda *held: (early(*held, x, **extra), plain(*held)))
    held = params, jax.jit(tx.init)(params)
    for turn in range(2):
        ours, theirs = both(*held)
        assert_close(ours[0], theirs[0], tolerance)
        assert_close((ours[2].loss, ours[2].grad_norm), theirs[2], max(tolerance, 1e-5))
        assert ours[2].aux == {"n": 1.0}
        states = (jax.tree.leaves(quantopt.decode_state(r[1], params)) for r in (ours, theirs))
        for a, b in zip(*states, strict=True):
            assert np.array_equal(a, b) or relative_error(a, b) < 0.1
        held = (ours, theirs)[turn][:2]
    return early.explain(params, x, **extra)


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model(name):
    loss, params = MODELS[name]()
    tx = clipped(quantopt.adamw8bit(1e-2, eps=1e-4))
    plan = compare(loss, tx, params, tolerance=1e-2 if name == "cast" else 1e-5)
    assert plan.passes == 2
    assert {leaf.when for leaf in plan.leaves} == EARLY.get(name, {IN_SCAN})


def test_one_layers_gradient_that_is_not_finite_skips_the_step():
    def loss(gains, x):  # The root's slope is infinite at zero, for that layer's gain alone.
        return lax.scan(lambda x, gain: (x + jnp.sqrt(gain), None), x, gains)[0].sum()

    tx, gains = quantopt.apply_if_finite(quantopt.sgd(0.1), 3), jnp.ones((3, WIDTH)).at[1].set(0)
    step = quantopt.step_in_backward(loss, tx)
    assert step.explain(gains, X).leaves[0].when == IN_SCAN
    new, state, _ = jax.jit(step)(gains, tx.init(gains), X)
    assert state.total_notfinite == 1 and (new == gains).all()


def test_a_second_clipping_sees_the_norm_that_the_first_has_left():
    tx = clipped(quantopt.clip_by_global_norm(0.004), quantopt.sgd(10.0))
    assert compare(scanned, tx, PARAMS).passes == 2


@pytest.mark.parametrize(
    "last",
    [optax.identity(), quantopt.round_stochastically(), quantopt.master_weights()],
    ids=["default", "round", "master"],
)
def test_16_bit_weights(last):
    tx = quantopt.apply_if_finite(optax.chain(quantopt.sgd(0.1, 0.9, codec="4bit"), last), 2)
    params, x = optax.tree.cast((PARAMS, X), "bfloat16")
    early = quantopt.step_in_backward(scanned, tx)
    plain = jax.jit(lambda p, s, x: quantopt.apply_gradients(tx, jax.grad(scanned)(p, x), s, p))
    step, state = jax.jit(early), tx.init(params)
    ours, theirs = (np.float32(f(params, state, x)[0]["layers"]["w"]) for f in (step, plain))
    assert (ours != theirs).mean() < 0.01 < (ours != params["layers"]["w"]).mean()
    assert early.explain(params, x).leaves[-1].when == IN_SCAN
    skipped, after, _ = step(params, state, x * np.nan)
    assert_close((skipped, after.inner_state), (params, state.inner_state), 0)


@pytest.mark.parametrize(
    ("tx", "why"),
    [
        (
            optax.chain(optax.clip_by_global_norm(0.01), quantopt.lion8bit(0.1)),
            "quantopt's does not",
        ),
        (
            optax.chain(optax.snapshot("norm", optax.tree.norm), quantopt.sgd(1.0)),
            "optax.snapshot needs",
        ),
        (optax.MultiSteps(quantopt.sgd(1.0), 1), "optax.MultiSteps needs"),
        (optax.apply_if_finite(quantopt.sgd(1.0), 1), "optax.apply_if_finite needs"),
        (quantopt.accumulate(optax.sgd(1.0), 1, codec="8bit"), "no quantopt optimizer"),
        (quantopt.accumulate(MUON, 1, codec="8bit"), "it has Muon"),
        (quantopt.accumulate(quantopt.sgd(1.0), 1, True, optax.skip_not_finite), "should_skip"),
        (clipped(quantopt.lamb(0.1)), "its optimizer takes several passes"),
        (optax.sgd(1.0, 0.9), "no quantopt optimizer"),
        (quantopt.sgd(1.0, 0.9, codec=quantopt.Blockwise(block_size=None)), "span several layers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_stepped_early_is_stepped_at_the_end(tx, why):
    with pytest.warns(RuntimeWarning, match=rf"must hold [\d.]+ MB.*{why}") as seen:
        plan = compare(scanned, tx, PARAMS)
    assert sum("must hold" in str(each.message) for each in seen) == 1
    assert (plan.leaves[-1].when, plan.passes) == (END, 1) and why in plan.leaves[-1].why


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (lambda p, x: scanned(p, x) + optax.tree.norm(p), "more than once"),
        (lambda p, x: scanned(optax.tree.scale(2.0, p), x), "passes through mul"),
        (jax.checkpoint(scanned), "scan lies inside"),
    ],
)
def test_it_explains_a_model_that_hides_its_scan(loss, why):
    plan = quantopt.step_in_backward(loss, quantopt.lion8bit(0.1)).explain(PARAMS, X)
    assert plan.leaves[-1].when == END and why in plan.leaves[-1].why


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tied_and_frozen_weights_give_no_warning():
    params = PARAMS | {"layers": jax.tree.map(lambda x: x[:1], PARAMS["layers"])}
    assert compare(tied, quantopt.lion8bit(0.1), params).leaves[0].when == END
    groups = {"embed": quantopt.sgd8bit(0.1, 0.9), "layers": optax.set_to_zero()}
    tx = clipped(optax.partition(groups, {name: name for name in PARAMS}))
    assert [leaf.when for leaf in compare(scanned, tx, PARAMS).leaves] == [READY, "never", "never"]


def test_paged_layers_must_lie_along_the_first_axis():
    loss, params = linen(1)
    with pytest.warns(RuntimeWarning, match="Stack the layers along axis 0"):
        compare(loss, quantopt.sgd8bit(0.1, 0.9, paged=True), params)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh_with_groups_and_a_loss_scale(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices()[:4])
    groups = {"w": quantopt.adamw8bit(1e-2, eps=1e-4), "b": optax.set_to_zero()}
    tx = clipped(optax.partition(groups, {"embed": "w", "layers": {"w": "w", "b": "b"}}))

    def gathered(x, weights):
        if kind == jax.sharding.AxisType.Explicit:
            weights = jax.sharding.reshard(weights, jax.P())
        return layer(x, weights)

    with jax.set_mesh(mesh):
        specs = {"embed": jax.P(), "layers": {"w": jax.P(None, "x"), "b": jax.P()}}
        params, x = jax.device_put((PARAMS, X), (specs, jax.P("x")))
        plan = compare(lambda p, x: 8 * scanned(p, x, gathered), tx, params, x, loss_scale=8.0)
    assert plan.leaves[-1].when == IN_SCAN


WRAPPERS = {
    "bare": lambda tx: tx,
    "clipped": clipped,
    "accumulated": lambda tx: quantopt.accumulate(clipped(tx), 4, accumulator_dtype="bfloat16"),
    "averaged": lambda tx: quantopt.ema_weights(tx, 0.999),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("stacked", [True, False])
def test_the_gradients_never_all_exist(stacked, wrapper):
    tx, shape = quantopt.adamw8bit(1e-3), jax.ShapeDtypeStruct
    one = {"w": shape((256, 256), "float32"), "b": shape((256,), "float32")}
    params = [one] * 24
    if stacked:
        params = {
            "embed": one["w"],
            "layers": jax.tree.map(lambda x: x.update(shape=(24, *x.shape)), one),
        }
    tx = WRAPPERS[wrapper](tx)
    loss = (lambda p, x: scanned(p, x, jax.checkpoint(layer))) if stacked else unrolled
    step = jax.jit(quantopt.step_in_backward(loss, tx), donate_argnums=(0, 1))
    lowered = step.lower(params, jax.eval_shape(tx.init, params), shape((2, 256), "float32"))
    used = lowered.compile().memory_analysis().temp_size_in_bytes
    assert used < 0.35 * 4 * sum(x.size for x in jax.tree.leaves(params))


@pytest.mark.parametrize("stacked", [True, False])
def test_on_a_gpu_the_backward_pass_does_not_run_ahead_of_the_steps(stacked):
    """Otherwise XLA may hold the output layer's gradient through the scan, or all at once."""
    matrix, tx = jax.ShapeDtypeStruct((WIDTH, WIDTH), "float32"), quantopt.adamw8bit(1e-3)
    params = [matrix.update(shape=(4, WIDTH, WIDTH)) if stacked else [matrix] * 4, matrix]

    def loss(params, x):
        if stacked:
            return (lax.scan(dense, x, params[0])[0] @ params[1]).mean()
        return (functools.reduce(lambda x, w: dense(x, w)[0], params[0], x) @ params[1]).mean()

    state = jax.eval_shape(tx.init, params)
    with cards.aimed_at(cards.CARDS["H100"]):
        jaxpr = jax.make_jaxpr(quantopt.step_in_backward(loss, tx))(params, state, X)
    first_layer, output_layer = jaxpr.outvars[0], jaxpr.outvars[len(jax.tree.leaves(params)) - 1]
    needed = Graph(jaxpr).needed_for([first_layer])
    assert output_layer in needed
    # The same goes for its share of grad_norm, or XLA keeps the gradient to reduce it at the end.
    assert any(e.params.get("name") == "totals_of" and e.outvars[0] in needed for e in jaxpr.eqns)


def temporaries(loss):
    """Returns a step's temporaries for 32 stacked layers, as a share of the weights."""
    tx, stack = quantopt.adamw8bit(1e-3), jax.ShapeDtypeStruct((32, 128, 128), "float32")
    step = jax.jit(quantopt.step_in_backward(loss, tx), donate_argnums=(0, 1))
    compiled = step.lower(stack, jax.eval_shape(tx.init, stack), normal((2, 128))).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * stack.size)


def dense(x, weight):
    return jnp.tanh(x @ weight), None


def test_layers_that_are_not_rematerialised_are_not_copied():
    assert temporaries(lambda stack, x: lax.scan(dense, x, stack)[0].mean()) < 0.3


def test_a_copy_of_the_weights_that_the_scan_saves_is_warned_of():
    def loss(stack, x):
        return lax.scan(lambda x, weight: dense(x, 2 * weight), x, stack)[0].mean()

    with pytest.warns(RuntimeWarning, match="saves a copy.*jax.checkpoint"):
        assert temporaries(loss) > 1


def over_indices(stack, x, index=lambda i: i, wrap=lambda f: f, **options):
    body = wrap(lambda x, i: dense(x, stack[index(i)]))
    return lax.scan(body, x, jnp.arange(len(stack)), **options)[0].mean()


def in_a_fori_loop(stack, x, start=0):
    body = jax.jit(lambda i, x, stack: dense(x, stack[i])[0])
    return lax.fori_loop(start, start + len(stack), lambda i, x: body(i, x, stack), x).mean()


INDEXED = {
    "scan": over_indices,
    "remat": functools.partial(over_indices, wrap=jax.checkpoint, reverse=True),
    "fori_loop": jax.jit(in_a_fori_loop),
}
LOST = {
    "other order": functools.partial(over_indices, index=lambda i: 2 - i),
    "other start": functools.partial(in_a_fori_loop, start=-1),
    "micro-batches": lambda w, x: lax.map(lambda x: lax.scan(dense, x, w)[0], x[:, None]).mean(),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", INDEXED)
def test_a_scan_over_indices_saves_too(name):
    plan = compare(INDEXED[name], clipped(quantopt.sgd8bit(1.0, 0.9)), PARAMS["layers"]["w"])
    assert plan.leaves[0].when == IN_SCAN and temporaries(INDEXED[name]) < 0.3


@pytest.mark.parametrize("name", LOST)
def test_gradients_that_a_loop_sums_are_right_and_warned_of(name):
    with pytest.warns(RuntimeWarning, match="come out of one scan together"):
        compare(LOST[name], quantopt.sgd8bit(1.0, 0.9), PARAMS["layers"]["w"])


@pytest.mark.parametrize("stacked", [True, False])
def test_a_rule_that_ignores_its_cotangent(stacked):
    head = jax.custom_vjp(lambda y: jnp.mean(y**2))
    head.defvjp(lambda y: (head(y), 2 * y / y.size), lambda saved, _: (saved,))

    def loss(stack, x):
        return head(lax.scan(dense, x, stack)[0] if stacked else dense(x, stack)[0])

    params, tx = PARAMS["layers"]["w"] if stacked else PARAMS["embed"], quantopt.sgd8bit(1.0, 0.9)
    with contextlib.nullcontext() if stacked else pytest.warns(RuntimeWarning, match="cotangent"):
        assert compare(loss, clipped(tx), params).leaves[0].when == (IN_SCAN if stacked else END)


def test_weights_that_are_gathered_by_hand():
    def loss(stack, x):
        body = lambda x, weight: dense(x, lax.all_gather(weight, "d", tiled=True))  # noqa: E731
        return lax.pmean(lax.scan(body, x, stack)[0].mean(), "d")

    stack = PARAMS["layers"]["w"]
    tx = optax.chain(quantopt.clip_by_global_norm(1e3), quantopt.sgd(1.0))
    step = jax.shard_map(
        lambda w, x: quantopt.step_in_backward(loss, tx)(w, tx.init(w), x)[0],
        mesh=jax.sharding.Mesh(jax.devices()[:4], "d"),
        in_specs=(jax.P(None, "d"), jax.P("d")),
        out_specs=jax.P(None, "d"),
    )
    assert_close(jax.jit(step)(stack, X), stack - jax.grad(over_indices)(stack, X))


@pytest.mark.parametrize("args", [(), (64.0,)], ids=["by keyword", "by position too"])
def test_a_loss_that_names_the_loss_scale_gets_it(args):
    tx = quantopt.sgd(1.0)
    step = quantopt.step_in_backward(lambda p, x, loss_scale=1.0: loss_scale * scanned(p, x), tx)
    found = jax.jit(step)(PARAMS, tx.init(PARAMS), X, *args, loss_scale=64.0)[0]
    assert_close(found, optax.tree.sub(PARAMS, jax.grad(scanned)(PARAMS, X)))


def test_fp8():
    tx, stack = quantopt.accumulate(quantopt.sgd(64.0), 1), PARAMS["layers"]["w"]
    step = quantopt.step_in_backward(lambda w, x: over_indices(w.astype("float32"), x), tx)
    narrow = jnp.asarray(stack, jnp.float8_e4m3fn)
    new = jax.jit(step)(narrow, tx.init(narrow), X)[0]
    assert new.dtype == narrow.dtype and (new != narrow).any()
    with pytest.raises(ValueError, match="replaced by their gradients"):
        step.explain({"params": stack, "_overwrite_with_gradient": {"scale": X[0]}}, X)


def test_a_ref_in_the_loss_is_not_run_through_twice():
    def loss(params, x):
        memory = jax.new_ref(jnp.zeros_like(x))

        def remembering(x, weights):
            y = layer(x + memory[...], weights)[0]
            memory[...] += y
            return y, None

        return scanned(params, x, remembering)

    plan = compare(loss, clipped(quantopt.sgd8bit(1.0, 0.9)), PARAMS)
    assert plan.passes == 1 and "side effect" in plan.leaves[-1].why
    assert compare(loss, quantopt.sgd8bit(1.0, 0.9), PARAMS).leaves[-1].when == IN_SCAN


@pytest.mark.parametrize("clips", [False, True])
def test_each_callback_runs_once(clips):
    seen, tx = [], quantopt.sgd8bit(1.0, 0.9)
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(
        lambda x: (x, None), lambda _, g: (jax.debug.callback(lambda: seen.append(1)), (g,))[1]
    )

    def loss(params, x):
        jax.debug.callback(lambda: seen.append(0))
        return scanned(params, x, lambda x, weights: layer(tap(x), weights))

    tx = clipped(tx) if clips else tx
    jax.jit(quantopt.step_in_backward(loss, tx))(PARAMS, tx.init(PARAMS), X)
    jax.effects_barrier()
    assert sorted(seen) == [0] + [1] * LAYERS


@pytest.mark.parametrize("name", ["scanned", "tied", "wide"])
def test_data_parallel_inside_shard_map(name):
    wide = [{"w": normal((128, 128), i) / 11, "b": normal((128,), i)} for i in (1, 2)]
    loss, params = (unrolled, wide) if name == "wide" else MODELS[name]()
    x, tx = normal((8, 128)) if name == "wide" else X, clipped(quantopt.sgd8bit(1.0, 0.9))
    step = jax.shard_map(
        quantopt.step_in_backward(lambda p, x: lax.pmean(loss(p, x), "d"), tx),
        mesh=jax.sharding.Mesh(jax.devices()[:4], "d"),
        in_specs=(jax.P(), jax.P(), jax.P("d")),
        out_specs=jax.P(),
    )
    expected = quantopt.apply_gradients(tx, jax.grad(loss)(params, x), tx.init(params), params)[0]
    assert_close(jax.jit(step)(params, tx.init(params), x)[0], expected)


def test_a_stack_of_no_layers():
    params = PARAMS | {"layers": jax.tree.map(lambda x: x[:0], PARAMS["layers"])}
    assert compare(scanned, clipped(quantopt.sgd8bit(1.0, 0.9)), params).leaves[0].when == READY


def test_misuse():
    tx = quantopt.lion8bit(0.1)
    state = jax.eval_shape(tx.init, PARAMS)
    with pytest.raises(TypeError, match="only under jit"):
        quantopt.step_in_backward(scanned, tx)(PARAMS, state, X)
    with pytest.raises(TypeError, match="pass has_aux=True"):
        quantopt.step_in_backward(lambda p, x: (scanned(p, x), x), tx).explain(PARAMS, X)
    with pytest.raises(TypeError, match="must return a pair"):
        quantopt.step_in_backward(scanned, tx, has_aux=True).explain(PARAMS, X)
