"""An optimizer steps in place from any trainer and wrapper, and that never changes a result."""

import contextlib
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, assert_identical, each_backend, noise_like, normal
from flax import nnx
from recipes import RECIPES, TRAINERS, nbytes, train_state_step

import quantopt

PARAMS = {"a": normal((21, 203), 1), "b": normal((21, 203), 2), "c": normal((7,), 3)}
GRADS = noise_like(PARAMS)
LARGE = {"a": (1024, 1024), "b": (512, 2048), "c": (64,)}
adamw = functools.partial(quantopt.adamw8bit, 1e-2)
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def two_steps(tx, params=PARAMS, grads=GRADS, add=optax.apply_updates):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return add(params, updates), state

    step = jax.jit(step)
    return step(*step(params, jax.jit(tx.init)(params), grads), grads)


def kernels(function, *args):
    """Counts the kernel calls that are left when unused results have been dropped."""
    text = jax.jit(function).lower(*args).compile().as_text()
    return text.count('custom_call_target="quantopt_step"')


def shapes(dtype, sharding=None):
    return {k: jax.ShapeDtypeStruct(s, dtype, sharding=sharding) for k, s in LARGE.items()}


@each_recipe
def test_weights_and_state_are_those_of_plain_updates(recipe):
    tx, unseen = RECIPES[recipe](), jax.jit(optax.apply_updates)
    (params, state), (expected, plain_state) = two_steps(tx), two_steps(tx, add=unseen)
    assert_close(params, expected, 1e-6)
    assert_identical(state, plain_state)
    assert not np.array_equal(params["a"], PARAMS["a"])


@pytest.mark.parametrize("trainer", TRAINERS)
@each_recipe
def test_a_donated_step_has_no_large_temporary(recipe, trainer):
    params = shapes(jnp.bfloat16 if recipe in ("master_weights", "everything") else jnp.float32)
    step, held, grads = TRAINERS[trainer](RECIPES[recipe](), params)
    memory = step.lower(held, grads).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.02 * nbytes(params)
    assert memory.alias_size_in_bytes >= nbytes(held) - 64


@pytest.mark.parametrize("axis", ["Auto", "Explicit"])
def test_on_a_mesh(axis):
    mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, axis),))
    rows, tx = jax.NamedSharding(mesh, jax.P("x")), RECIPES["everything"]()
    values = {k: normal(shape, 1, jnp.bfloat16) for k, shape in LARGE.items()}
    expected = two_steps(quantopt.in_place(tx), values, values)[0]
    with jax.set_mesh(mesh):
        params, grads = jax.device_put((values, values), rows)
        step, held, _ = train_state_step(tx, params, abstract=False)
        compiled = step.lower(held, grads).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 0.02 * nbytes(params) / 4
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(compiled(held, grads), grads).params, expected, 2e-2)


@each_recipe
def test_paging_keeps_two_leaves_on_the_device(recipe):
    """Each leaf after the second waits, at a barrier, for an earlier one to leave."""
    tx = RECIPES[recipe](paged=True)
    params = {"a": [PARAMS["a"]] * 2, "b": [PARAMS["b"]] * 2, "c": PARAMS["c"]}
    state = tx.init(params)
    paged = sum(x.dtype == np.int8 for x in jax.tree.leaves(state))
    lowered = jax.jit(functools.partial(quantopt.apply_gradients, tx)).lower(params, state, params)
    assert lowered.as_text().count("optimization_barrier") == paged - 2
    new, state = lowered.compile()(params, state, params)
    codes = [x for x in jax.tree.leaves(state) if x.dtype == np.int8]
    assert {x.sharding.memory_kind for x in codes} == {"pinned_host"}
    assert not np.array_equal(new["a"][0], params["a"][0])


USES = {
    "norm": lambda p, u: (optax.apply_updates(p, u), optax.tree.norm(u)),
    "returned": lambda p, u: u,
    "halved": lambda p, u: optax.apply_updates(p, jax.tree.map(lambda x: 0.5 * x, u)),
    "arithmetic": lambda p, u: (u["a"] + 1, 1 + u["a"], p["a"] - u["a"], u["a"] + p["a"], u["a"].T),
    "other params": lambda p, u: (p["b"] + u["a"], 2 * p["a"] + u["a"], u["a"] + u["b"]),
    "equinox": eqx.apply_updates,
    "in a branch": lambda p, u: jax.lax.cond(True, optax.apply_updates, lambda p, u: p, p, u),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_the_updates_is_right(use):
    tx = adamw()
    with jax.checking_leaks():
        found = jax.jit(lambda p, g: USES[use](p, tx.update(g, tx.init(p), p)[0]))(PARAMS, GRADS)
    updates = jax.jit(tx.update)(GRADS, tx.init(PARAMS), PARAMS)[0]
    assert_close(found, jax.jit(USES[use])(PARAMS, updates), 1e-6)


NOT_IN_PLACE = {
    "changes its update": optax.chain(adamw(), optax.scale(0.5)),
    "reads its update": optax.chain(adamw(), optax.snapshot("norm", optax.tree.norm)),
    "in a branch": optax.apply_if_finite(adamw(), 3),
    "no quantopt optimizer": optax.adam(1e-2),
    "is dropped": optax.chain(adamw(), optax.set_to_zero()),
}


@pytest.mark.parametrize("why", NOT_IN_PLACE)
def test_other_leaves_get_the_right_update_and_an_explanation(why):
    tx = NOT_IN_PLACE[why]
    assert_close(two_steps(quantopt.in_place(tx)), two_steps(tx), 1e-6)
    step = functools.partial(quantopt.apply_gradients, tx)
    assert kernels(step, GRADS, tx.init(PARAMS), PARAMS) == 3 * ("no quantopt" not in why)
    for leaf in quantopt.explain(tx, PARAMS).leaves:
        assert not leaf.in_place and why in leaf.why


def test_a_wrapper_that_steps_other_parameters_is_not_in_place():
    def update(grads, state, params):
        return adamw(weight_decay=1.0).update(grads, state, jax.tree.map(lambda p: 2 * p, params))

    tx = optax.GradientTransformation(adamw().init, update)
    assert_identical(two_steps(quantopt.in_place(tx)), two_steps(tx))


def test_explain_takes_shapes_and_names_codecs_and_back_ends():
    whole = quantopt.adam(1.0, codec=quantopt.Blockwise(block_size=None))
    groups = {"a": quantopt.lion(1.0, codec="4bit"), "b": whole, "c": quantopt.sgd(1.0)}
    tx = quantopt.in_place(optax.partition(groups, {k: k for k in groups}))
    a, b, c = quantopt.explain(tx, shapes(jnp.float32)).leaves
    assert a == ("a", (1024, 1024), "4bit", "cpu", True, "")
    assert b[2:5] == ("8bit", "xla", True) and "two passes" in b.why
    assert c[2:] == ("no state", "cpu", True, "")
    assert len(str(quantopt.explain(adamw(), [PARAMS["a"]] * 50)).splitlines()) == 11


def test_it_composes_with_itself_vmap_and_scan():
    tx = quantopt.in_place(optax.chain(optax.identity(), quantopt.in_place(adamw())))

    def train(tx, params, grads):
        def body(carry, _):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(body, (params, tx.init(params)), length=2)[0][0]

    models, grads = noise_like(PARAMS, 2, 1), noise_like(PARAMS, 2)
    ours, plain = (jax.vmap(functools.partial(train, each)) for each in (tx, adamw()))
    assert_close(jax.jit(ours)(models, grads), jax.jit(plain)(models, grads), 1e-6)
    assert kernels(ours, models, grads) == 3


def test_nnx_and_equinox_train_as_with_plain_updates():
    def with_nnx(tx):
        model = nnx.Linear(64, 128, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(jnp.eye(64)).var())(m)))
        step(model, optimizer)
        return model.kernel[...]

    assert_close(with_nnx(adamw()), with_nnx(optax.adamw(1e-2)), 1e-5)
    tx, model = adamw(), eqx.nn.MLP(64, 1, 64, 1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda m: m(jnp.ones(64))[0])(model)
    state = tx.init(eqx.filter(model, eqx.is_array))
    new, _ = eqx.filter_jit(quantopt.apply_gradients)(tx, grads, state, model)
    expected = eqx.apply_updates(model, tx.update(grads, state, model)[0])
    assert_close(eqx.filter(new, eqx.is_array), eqx.filter(expected, eqx.is_array), 1e-6)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"tx must be an optax\.GradientTransformation"):
        quantopt.in_place(quantopt.adamw8bit)
    with pytest.raises(ValueError, match="in_place needs the parameters"):
        quantopt.in_place(adamw()).update(GRADS, adamw().init(PARAMS))
    with pytest.raises(ValueError, match="max_norm must be"):
        quantopt.clip_by_global_norm(-1.0)


@pytest.mark.parametrize("max_norm", [0.5, 1e4, np.inf])
def test_clipping_is_optaxs(max_norm):
    ours, theirs = (module.clip_by_global_norm(max_norm) for module in (quantopt, optax))
    assert ours.init(PARAMS) == theirs.init(PARAMS)
    for size in (1.0, 0.0):
        grads = jax.tree.map(lambda g, size=size: size * g, GRADS)
        assert_close(ours.update(grads, ())[0], theirs.update(grads, ())[0], 1e-6)
    fused = quantopt.in_place(optax.chain(ours, ours, quantopt.sgd(1.0, 0.9)))
    assert_close(two_steps(fused)[0], two_steps(optax.chain(theirs, optax.sgd(1.0, 0.9)))[0], 1e-6)


def test_clipping_spreads_nan_as_optax_does():
    grads = [np.float32([1, np.nan]), np.float32([1])]
    assert np.isnan(quantopt.clip_by_global_norm(1.0).update(grads, ())[0][1])


@pytest.mark.parametrize("wrap", [quantopt.in_place, lambda tx: tx], ids=["in place", "plain"])
@each_backend
def test_apply_if_finite_is_optaxs(backend, wrap):
    inner = optax.chain(optax.ema(0.5), quantopt.adamw(1e-2, backend=backend))
    grads = noise_like(PARAMS["a"], 7)
    grads[[1, 3, 4, 5], 2, 3] = np.nan, np.inf, -np.inf, np.nan  # The last of these is let through.

    def history(tx):
        def body(carry, g):
            updates, state = tx.update(g, carry[1], carry[0])
            return ((optax.apply_updates(carry[0], updates), state),) * 2

        return jax.jit(lambda p: jax.lax.scan(body, (p, tx.init(p)), grads)[1])(PARAMS["a"])

    ours = history(wrap(quantopt.apply_if_finite(inner, 2)))
    theirs = history(optax.apply_if_finite(inner, 2))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("jit", [jax.disable_jit, contextlib.nullcontext], ids=["eager", "jit"])
@pytest.mark.parametrize("codec", ["8bit", "4bit"])
@each_backend
def test_a_skipped_step_changes_no_bit(backend, codec, jit):
    inner = optax.chain(
        quantopt.adamw(0.1, codec=codec, backend=backend), quantopt.round_stochastically()
    )
    tx, params = quantopt.apply_if_finite(inner, 3), PARAMS["a"].astype(jnp.bfloat16)
    step = jax.jit(functools.partial(quantopt.apply_gradients, tx))
    params, state = step(params, tx.init(params), params)
    with jit():
        after, new_state = step(params.at[3, 3].set(np.inf), state, params)
    assert_identical((after, new_state.inner_state), (params, state.inner_state))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_plain_update_takes_the_gradients_memory(dtype):
    tx, param = adamw(), jax.ShapeDtypeStruct((1024, 1024), dtype)

    def step(param, state):
        updates, state = tx.update(jnp.flip(param), state, param)
        return optax.apply_updates(param, 0.5 * updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(param, jax.eval_shape(tx.init, param))
    assert compiled.compile().memory_analysis().temp_size_in_bytes < 1.02 * nbytes(param)


def test_gradients_whose_squares_overflow_are_finite():
    tx, grads = quantopt.apply_if_finite(optax.identity(), 1), np.float32([3e38, -3e38])
    assert jax.jit(tx.update)(grads, tx.init(grads))[1].last_finite


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_apply_if_finite_has_optaxs_derivative(derivative):
    def slope(apply_if_finite):
        tx, params = apply_if_finite(optax.sgd(0.1, 0.9), 1), jnp.linspace(0, 1, 64)

        def moved(x):
            return tx.update(jnp.cos(x * params), tx.init(params))[0].sum()

        return jax.jit(derivative(moved))(0.5)

    expected = slope(optax.apply_if_finite)
    np.testing.assert_allclose(slope(quantopt.apply_if_finite), expected, rtol=1e-5)


def test_a_last_stage_without_moments_gets_the_update_before_it():
    tx = optax.chain(quantopt.scale_by_lion(codec="8bit"), quantopt.sgd(0.5))
    params = jnp.ones(4096)
    step = jax.jit(lambda p: quantopt.apply_gradients(tx, p, tx.init(p), p)[0])
    assert (step(params) == 0.5).all()
