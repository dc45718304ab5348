"""State can be read, edited, checked and placed, and a damaged one never passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from cases import (
    CORE,
    assert_close,
    assert_identical,
    each_case,
    each_codec,
    normal,
    relative_error,
)
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import quantopt
from quantopt import Blockwise, check_state, decode_state, map_moments

ROUNDING = {"8bit": 0.02, "4bit": 0.3}


def trained(tx, params, steps=3):
    update, state = jax.jit(tx.update), jax.jit(tx.init)(params)
    for i in range(steps):
        state = update(gradient(params, i), state, params)[1]
    return state


def gradient(params, i):
    return jax.tree.map(lambda p: 1e-2 * normal(p.shape, i), params)


def moment(state, params, name="mu"):
    return optax.tree.get(decode_state(state, params), name)


def wrapped(tx):
    groups = {"w": optax.MultiSteps(tx, 1), "b": optax.sgd(0.1)}
    return optax.chain(optax.clip(9.0), optax.partition(groups, {"w": "w", "b": "b"}))


@each_codec
@each_case(CORE)
def test_decoded_moments_are_the_twins_inside_jit_and_wrappers(case, codec):
    params = {"w": normal((21, 203)), "b": normal((3,))}
    ours, twin = (trained(wrapped(tx), params) for tx in (case.make(codec=codec), case.make_twin()))
    decoded = jax.jit(decode_state)(ours, params)
    assert jax.tree.structure(decoded) == jax.tree.structure(wrapped(case.make()).init(params))
    for name in case.rule.moments:
        found, expected = (optax.tree.get(state, name)["w"] for state in (decoded, twin))
        assert relative_error(found, expected) < 2 * ROUNDING[codec]


def test_convert_state_inside_jit_points_to_decode_state():
    tx, params = quantopt.adam8bit(1.0), normal((4096,))
    with pytest.raises(TypeError, match="decode_state"):
        jax.jit(lambda state: quantopt.convert_state(state, tx, params))(tx.init(params))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@each_codec
def test_clearing_columns_leaves_the_rest(codec, wrap):
    tx, params = quantopt.adam(1.0, codec=codec), {"w": normal((64, 512)), "v": normal((4096,))}
    state, cleared = trained(tx, params), np.isin(np.arange(512), [1, 3, 300])

    def clear(path, name, moment):
        return jnp.where(cleared, 0, moment) if path[0].key == "w" else moment

    new = wrap(lambda state: map_moments(clear, state, tx, params))(state)
    check_state(new, tx, params)
    assert_identical(new[0].nu["v"], state[0].nu["v"])
    for name in ("mu", "nu"):
        before, after = (np.asarray(moment(s, params, name)["w"]) for s in (state, new))
        assert not after[:, cleared].any()
        assert relative_error(after[:, ~cleared], before[:, ~cleared]) < ROUNDING[codec] / 2


def test_codes_that_were_edited_directly_are_refused():
    tx, params = quantopt.adam8bit(1.0), normal((64, 512))
    edited = optax.tree.map_params(tx, lambda x: x.at[:, [1, 3]].set(0), trained(tx, params))
    with pytest.raises(ValueError, match="map_moments"):
        check_state(edited, tx, params)


def restored(state, target, folder, **options):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target, **options)


def test_a_head_grows_by_map_moments_and_not_by_padding(tmp_path):
    codec = "8bit"
    tx, head = quantopt.adam(1.0, codec=codec), {"head": normal((16, 32000))}
    state, wider = trained(tx, head), {"head": normal((16, 32001))}
    pad = functools.partial(jnp.pad, pad_width=((0, 0), (0, 1)))
    grown = map_moments(lambda path, name, moment: pad(moment), state, tx, head)
    check_state(grown, tx, wider)
    before = tx.update(gradient(head, 9), state)[0]["head"]
    after = tx.update(jax.tree.map(pad, gradient(head, 9)), grown)[0]["head"]
    assert relative_error(after[:, :-1], before) < ROUNDING[codec]
    with pytest.raises(ValueError, match=r"params\['head'\].*map_moments"):
        check_state(restored(state, tx.init(wider), tmp_path, strict=False), tx, wider)


def test_a_leaf_can_cross_the_size_for_codes_and_paged_state_stays_paged():
    tx, params = quantopt.lion8bit(1.0, paged=True), normal((64, 64))
    small = map_moments(lambda path, name, m: m[:8], trained(tx, params), tx, params)
    check_state(small, tx, params[:8])
    large = map_moments(lambda path, name, m: jnp.tile(m, (8, 1)), small, tx, params[:8])
    check_state(large, tx, params)
    assert large[0].mu.sharding.memory_kind == "pinned_host"


def test_map_moments_explains_bad_input():
    tx, params = quantopt.adam8bit(1.0), normal((4096,))
    with pytest.raises(ValueError, match="arrays of one shape"):
        map_moments(
            lambda path, name, m: m[: len(name) + (name == "mu")], tx.init(params), tx, params
        )
    with pytest.raises(ValueError, match="convert_state"):
        map_moments(lambda path, name, m: m, optax.adam(1.0).init(params), tx, params)


@pytest.mark.parametrize("saved", [4096, 16384])
def test_orbax_cannot_cast_between_codes_and_floats_unnoticed(saved, tmp_path):
    old, new = (quantopt.adam(1.0, codec=Blockwise(min_size=n)) for n in (saved, 20480 - saved))
    params = {"w": normal((8, 1024))}
    state = restored(trained(old, params), new.init(params), tmp_path)
    with pytest.raises(ValueError, match=r"params\['w'\]"):
        check_state(state, new, params)
    with pytest.raises(ValueError, match=r"params\['w'\]"):
        quantopt.convert_state(state, optax.adam(1.0), params)


CODECS = st.builds(
    Blockwise, st.sampled_from([4, 8]), st.sampled_from([16, 64, 128]), st.sampled_from([0, 10**6])
)


@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])
@given(
    shape=st.tuples(st.integers(4, 16), st.sampled_from([64, 200, 512, 1024])), a=CODECS, b=CODECS
)
@example(shape=(8, 512), a=Blockwise(8, 64, 0), b=Blockwise(8, 64, 10**6))
@example(shape=(8, 512), a=Blockwise(8, 64, 10**6), b=Blockwise(8, 64, 0))
def test_a_restore_under_any_other_codec_is_right_or_refused(shape, a, b):
    """As Orbax does, this casts each array to its target if it has that shape."""
    old, new, params = quantopt.lion(1.0, codec=a), quantopt.lion(1.0, codec=b), normal(shape)
    state = trained(old, params, 1)
    check_state(state, old, params)

    def force(array, target):
        return np.asarray(array).astype(target.dtype) if array.shape == target.shape else array

    forced = jax.tree.map(force, state, jax.eval_shape(new.init, params))
    try:
        check_state(forced, new, params)
    except ValueError as error:
        assert "convert_state" in str(error)
    else:
        assert_identical(moment(forced, params), moment(state, params))


def test_honest_extremes_pass_the_check():
    tx, params = quantopt.adam(1.0, codec="4bit"), [normal((4096,))] * 6
    grads = [size * params[0] for size in (0, 1e-30, 1e30, np.nan, 1)] + [None]
    state = jax.jit(tx.update)(grads, tx.init(params))[1]
    check_state(tx.init(params), tx, params)
    check_state(state, tx, params)


@pytest.mark.parametrize("operation", ["decode", "map"])
def test_under_jit_only_a_leaf_or_two_is_ever_float(operation):
    tx, params = quantopt.lion8bit(1.0), [jax.ShapeDtypeStruct((512, 1024), jnp.float32)] * 12
    functions = {
        "decode": lambda state: optax.tree.norm(moment(state, params)[3]),
        "map": lambda state: map_moments(lambda path, name, m: 0.5 * m, state, tx, params),
    }
    compiled = jax.jit(functions[operation]).lower(jax.eval_shape(tx.init, params)).compile()
    assert (
        compiled.memory_analysis().temp_size_in_bytes < 3.1 * 4 * params[0].size
    )  # The encoder's own


@pytest.mark.parametrize("axis", ["Auto", "Explicit"])
def test_on_a_mesh_that_cuts_blocks(axis, tmp_path):
    mesh = jax.make_mesh((8,), ("x",), (getattr(jax.sharding.AxisType, axis),))
    placed = {
        "w": jax.NamedSharding(mesh, jax.P(None, "x")),
        "b": jax.NamedSharding(mesh, jax.P("x")),
    }
    tx, values = wrapped(quantopt.adam8bit(1.0)), {"w": normal((1024, 256)), "b": normal((8,))}
    plain = trained(tx, values, 1)
    params = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), values, placed
    )
    shardings = quantopt.state_shardings(tx, params)
    assert (
        optax.tree.get(shardings, "mu")["w"]
        == optax.tree.get(shardings, "acc_grads")["w"]
        == placed["w"]
    )
    assert optax.tree.get(shardings, "mu_meta")["w"].is_fully_replicated

    target = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), plain, shardings
    )
    state = restored(plain, target, tmp_path)
    check_state(state, tx, params)
    assert_identical(moment(state, params), moment(plain, values))
    for wrap in lambda f: f, jax.jit:
        doubled = wrap(lambda s: map_moments(lambda path, name, m: 4 * m, s, tx, params))(state)
        if wrap is not jax.jit or axis == "Explicit":  # Otherwise out_shardings decides.
            assert optax.tree.get(doubled, "mu")["w"].sharding.is_equivalent_to(placed["w"], 2)
        assert_close(moment(doubled, params)["w"], 4 * moment(plain, values)["w"], 0.02)
    if axis == "Explicit":
        coded = quantopt.quantize(jax.device_put(values["w"], placed["w"]))
        assert_identical(
            quantopt.dequantize(coded), quantopt.dequantize(quantopt.quantize(values["w"]))
        )


def test_state_shardings_knows_paging_and_needs_shardings():
    placed = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    tx, params = quantopt.lion8bit(1.0, paged=True), jax.device_put(normal((64, 128)), placed)
    (found,), (state,) = quantopt.state_shardings(tx, params), tx.init(params)
    assert found.mu.memory_kind == state.mu.sharding.memory_kind == "pinned_host"
    assert found.count.memory_kind == "device"
    with pytest.raises(TypeError, match="NamedSharding"):
        quantopt.state_shardings(tx, [params, normal((4,))])


@pytest.mark.parametrize("steps", [2, 30])
def test_check_state_tells_padded_codes_from_tokens_that_were_never_seen(steps):
    tx, used, whole = quantopt.adamw8bit(1e-3), jnp.zeros((16, 32000)), jnp.zeros((16, 32008))

    def widened(x):
        return jnp.pad(x, [(0, 0), (0, 8)]) if x.shape == used.shape else x

    saved, unseen, update = tx.init(used), tx.init(whole), jax.jit(tx.update)
    for i in range(steps):
        saved = update(normal(used.shape, i), saved, used)[1]
        unseen = update(widened(normal(used.shape, i)), unseen, whole)[1]
    quantopt.check_state(unseen, tx, whole)
    with pytest.raises(ValueError, match="resized"):
        quantopt.check_state(jax.tree.map(widened, saved), tx, whole)


@pytest.mark.parametrize(
    "wrap",
    [jax.jit, lambda init: lambda params: jax.device_put(init(params), jax.devices()[1])],
    ids=["jit", "device_put"],
)
def test_the_tools_take_an_optimizer_whose_init_is_wrapped(wrap):
    params, plain = normal((64, 64)), quantopt.adam8bit(1e-3)
    tx, belief = (t._replace(init=wrap(t.init)) for t in (plain, quantopt.adabelief8bit(1e-3)))
    theirs = optax.adam(1e-3).update(params, optax.adam(1e-3).init(params))[1]
    state = quantopt.convert_state(theirs, tx, params)
    assert_identical(state, quantopt.convert_state(theirs, plain, params))
    quantopt.check_state(state, tx, params)
    assert not quantopt.map_moments(lambda *x: 0 * x[2], state, tx, params)[0].mu.any()
    with pytest.raises(ValueError, match="AdaBelief"):
        quantopt.check_state(state, belief, params)
