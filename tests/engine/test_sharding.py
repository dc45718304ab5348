"""Each device holds and steps its own share of the state, however JAX is told about the mesh."""

import dataclasses
import functools
import math
import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import quantopt

ADAMW, LION = (
    dataclasses.replace(case, ours=functools.partial(case.ours, codec="8bit"))
    for case in (cases.BY_NAME["adamw"], cases.BY_NAME["lion"])
)
STEPS = 3
XY = ("x", "y")  # Four devices by two.

EVEN = {
    "rows": ((64, 200), P(XY, None)),
    "both": ((16, 768), P("y", "x")),
    "768/2": ((8, 768), P(None, "y")),
    "768/4": ((8, 768), P(None, "x")),
    "768/8": ((8, 768), P(None, XY)),  # Each shard is below the threshold for quantizing.
    "11008/2": ((2, 11008), P(None, "y")),
    "11008/4": ((2, 11008), P(None, "x")),
    "11008/8": ((2, 11008), P(None, XY)),
    "lora rows": ((4096, 16), P(XY, None)),
    "small": ((768,), P("x")),
}
FEW = {name: EVEN[name] for name in ("both", "768/8", "small")}
# These splits cut blocks.
AWKWARD = {
    "64/8": ((72, 64), P(None, XY)),
    "256/8": ((32, 256), P(None, XY)),
    "256/8, odd rows": ((17, 256), P(None, XY)),
    "lora columns": ((4096, 16), P(None, "y")),
}


def make_mesh(kinds="aa", shape=(4, 2)):
    """Returns a mesh whose axes are automatic (a) or explicit (e)."""
    types = tuple({"a": AxisType.Auto, "e": AxisType.Explicit}[kind] for kind in kinds)
    return Mesh(np.reshape(jax.devices()[: math.prod(shape)], shape), XY, axis_types=types)


def values(leaves, seed=0):
    return {name: cases.normal(shape, seed) for name, (shape, _) in leaves.items()}


def specs(leaves):
    return {name: spec for name, (_, spec) in leaves.items()}


def shardings(leaves, mesh):
    return {name: NamedSharding(mesh, spec) for name, spec in specs(leaves).items()}


def gradients(leaves):
    """Magnitudes differ widely between blocks, so a block with another's metadata shows."""
    scales = jax.tree.map(lambda x: np.exp(2 * x), values(leaves, 50))
    return [jax.tree.map(np.multiply, values(leaves, 1 + i), scales) for i in range(STEPS)]


@functools.cache
def _on_one_device(codec, shape):
    backend = "auto" if isinstance(codec, quantopt.Blockwise) else "cpu"
    tx, leaves = ADAMW.make(codec=codec, backend=backend), {"w": (shape, None)}
    grads = {"w": np.stack([g["w"] for g in gradients(leaves)])}
    with jax.set_mesh(None):
        return cases.run(tx, values(leaves), grads)


def assert_as_on_one_device(leaves, params, state, codec="8bit"):
    params, state = jax.device_get((params, cases.inner(state)))
    noise, spread = (0.3, 0.8) if codec == "4bit" else (0.03, 0.1)
    for name, start in values(leaves).items():
        one = _on_one_device(codec, start.shape)
        coded = cases.is_coded(cases.inner(one.state).mu["w"])
        assert cases.is_coded(state.mu[name]) == coded, name
        # The dither depends on a block's number in its shard, so codes may round the other way.
        error = cases.relative_error(params[name] - start, one.params["w"] - start)
        assert error < (noise if coded else 1e-4), name
        if coded:
            found = cases.moments(
                ADAMW.rule, state, lambda tree, name=name: tree[name], start.shape
            )
            wanted = cases.moments(ADAMW.rule, one.state, lambda tree: tree["w"], start.shape)
            # Both measures weigh every value alike, however small its gradient.
            ratios = [m["mu"] / np.sqrt(m["nu"]) for m in (found, wanted)]
            assert cases.relative_error(*ratios) < noise, name
            assert np.sqrt(np.mean(np.log(found["nu"] / wanted["nu"]) ** 2)) < spread, name


def assert_holds_its_share(state, leaves, mesh):
    state = cases.inner(state)
    trees = [tree for tree in state if isinstance(tree, dict)]
    assert trees
    for name, (shape, spec) in leaves.items():
        share = math.prod(NamedSharding(mesh, spec).shard_shape(shape)) / math.prod(shape)
        arrays = [tree[name] for tree in trees]
        held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
        assert held <= 1.05 * share * sum(array.nbytes for array in arrays), name


def collectives(compiled):
    kinds = "all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute"
    return set(re.findall(rf"\b({kinds})(?:-start)?\(", compiled.as_text()))


def train(step, state, params, leaves, placed, **jit_options):
    """Returns the last parameters and state, and the collectives in the compiled step."""
    grads = [jax.device_put(g, placed) for g in gradients(leaves)]
    compiled = jax.jit(step, **jit_options).lower(grads[0], state, params).compile()
    for g in grads:  # A compiled step refuses results whose sharding has drifted.
        params, state = compiled(g, state, params)
    return params, state, collectives(compiled)


def check(leaves, mesh, path="update", *, codec="8bit", even=True, jit_init=False, **options):
    tx, placed = ADAMW.make(codec=codec, **options), shardings(leaves, mesh)
    params = jax.device_put(values(leaves), placed)
    state = jax.jit(tx.init)(params) if jit_init else tx.init(params)
    if even:
        assert_holds_its_share(state, leaves, mesh)
    step = functools.partial(cases.step, tx, path)
    params, state, found = train(step, state, params, leaves, placed)
    assert_as_on_one_device(leaves, params, state, codec=codec)
    assert all(params[k].sharding.is_equivalent_to(s, params[k].ndim) for k, s in placed.items())
    if even:
        assert not found
        assert_holds_its_share(state, leaves, mesh)
    return state, found


@pytest.mark.parametrize(
    ("leaves", "kinds", "backend", "path", "jit_init"),
    [
        (EVEN, "aa", "auto", "update", False),
        (EVEN, "aa", "xla", "apply_gradients", True),
        (EVEN, "ee", "auto", "apply_gradients", True),
        (FEW, "ee", "xla", "update", False),
        (FEW, "ea", "auto", "update", True),
    ],
)
def test_usual_splits_need_no_communication(leaves, kinds, backend, path, jit_init):
    mesh = make_mesh(kinds)
    with jax.set_mesh(mesh):
        check(leaves, mesh, path, backend=backend, jit_init=jit_init)


@pytest.mark.parametrize(
    ("kinds", "backend", "path"), [("aa", "auto", "apply_gradients"), ("ee", "xla", "update")]
)
def test_4bit_codes_are_split_with_their_values(kinds, backend, path):
    leaves = {"both": EVEN["both"], "67 a shard": ((8, 536), P(None, XY))}
    check(leaves, make_mesh(kinds), path, codec="4bit", backend=backend)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_a_split_may_part_the_two_codes_of_a_byte(kinds):
    check({"64/8": AWKWARD["64/8"]}, make_mesh(kinds), codec="4bit", even=False)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_the_mesh_need_not_be_set(kinds):
    check(FEW, make_mesh(kinds), "apply_gradients", jit_init=True)


def test_a_mesh_that_is_set_but_unused_does_no_harm():
    leaves = {"both": EVEN["both"]}
    grads = jax.tree.map(lambda *steps: np.stack(steps), *gradients(leaves))
    with jax.set_mesh(make_mesh()):
        run = cases.run(ADAMW.make(), values(leaves), grads)
    assert_as_on_one_device(leaves, run.params, run.state)


def test_the_pallas_kernel_runs_per_shard(monkeypatch):
    monkeypatch.setenv("QUANTOPT_PALLAS_INTERPRET", "1")
    check({"both": EVEN["both"]}, make_mesh(), "apply_gradients", backend="pallas")


@pytest.mark.parametrize(("kinds", "backend"), [("aa", "auto"), ("ee", "auto"), ("aa", "xla")])
def test_float_state_is_split_too(kinds, backend):
    check(FEW | {"64/8": AWKWARD["64/8"]}, make_mesh(kinds), codec="float32", backend=backend)


def test_in_shardings_alone_are_enough():
    tx, mesh = ADAMW.make(), make_mesh()
    placed = shardings(FEW, mesh)
    state = jax.jit(tx.init, in_shardings=(placed,))(values(FEW))
    assert_holds_its_share(state, FEW, mesh)
    step = functools.partial(cases.step, tx, "update")
    options = {"in_shardings": (placed, None, placed)}
    params, state, found = train(step, state, values(FEW), FEW, None, **options)
    assert not found
    assert_holds_its_share(state, FEW, mesh)
    assert_as_on_one_device(FEW, params, state)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_an_eager_update_keeps_the_split(kinds):
    tx, mesh, leaves = ADAMW.make(), make_mesh(kinds), {"both": EVEN["both"]}
    placed = shardings(leaves, mesh)
    params = jax.device_put(values(leaves), placed)
    state = tx.init(params)
    for g in gradients(leaves):
        params, state = cases.step(tx, "update", jax.device_put(g, placed), state, params)
    assert_holds_its_share(state, leaves, mesh)
    assert_as_on_one_device(leaves, params, state)


@pytest.mark.parametrize(
    ("kinds", "backend", "path", "jit_init"),
    [
        ("aa", "auto", "apply_gradients", False),
        ("aa", "xla", "update", True),
        ("ee", "auto", "update", True),
    ],
)
def test_splits_that_cut_blocks_are_correct(kinds, backend, path, jit_init):
    mesh = make_mesh(kinds)
    with jax.set_mesh(mesh):
        state, _ = check(AWKWARD, mesh, path, backend=backend, even=False, jit_init=jit_init)
    for name, sharding in shardings(AWKWARD, mesh).items():
        assert cases.inner(state).mu[name].sharding.is_equivalent_to(sharding, 2), name


@pytest.mark.parametrize("codec", ["8bit", "4bit"])
@pytest.mark.parametrize("way", ["aa", "ee", "named"])
def test_an_odd_vocabulary_is_exchanged_and_never_gathered(way, codec):
    leaves = {"odd": ((101, 256), P(None, XY)), "stack": ((3, 51, 144), P(None, None, XY))}
    mesh = make_mesh("ee" if way == "ee" else "aa")
    options = {"shardings": shardings(leaves, mesh)} if way == "named" else {}
    _, found = check(leaves, mesh, "apply_gradients", codec=codec, even=False, **options)
    assert "all-to-all" in found and "all-gather" not in found


@pytest.mark.parametrize("codec", ["8bit", "4bit"])
def test_results_keep_their_split_however_the_gradient_is_split(codec):
    tx, mesh = ADAMW.make(codec=codec), make_mesh(shape=(2, 2))
    leaves = {"table": ((128, 128), P("y", "x")), "gain": ((128,), P("y"))}
    params = jax.device_put(values(leaves), shardings(leaves, mesh))
    state = tx.init(params)
    for metas in cases.inner(state).mu_meta, cases.inner(state).nu_meta:  # As a Flax box may ask.
        metas["table"] = jax.device_put(metas["table"], NamedSharding(mesh, P("x")))
    others = {"table": ((), P("x", None)), "gain": ((), P("x"))}
    grads = jax.device_put(values(leaves), shardings(others, mesh))
    new = jax.jit(functools.partial(cases.step, tx, "update"))(grads, state, params)
    for was, now in zip(*map(jax.tree.leaves, ((params, state), new)), strict=True):
        assert not was.committed or now.sharding.is_equivalent_to(was.sharding, was.ndim)


def test_automatic_and_explicit_axes_may_cut_blocks_together():
    tx, mesh = ADAMW.make(), make_mesh("ae")
    leaves = {"64/8": AWKWARD["64/8"], "64/4": ((72, 64), P("y", "x"))}
    placed = shardings(leaves, mesh)
    params = jax.device_put(values(leaves), placed)
    state, step = tx.init(params), jax.jit(functools.partial(cases.step, tx, "apply_gradients"))
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        step(params, state, params)
    with jax.set_mesh(mesh):
        for g in gradients(leaves):
            params, state = step(jax.device_put(g, placed), state, params)
    assert_as_on_one_device(leaves, params, state)
    assert state[0].mu["64/4"].sharding.is_equivalent_to(placed["64/4"], 2)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_three_devices(kinds):
    leaves = {"columns": ((8, 768), P(None, "x")), "rows": ((72, 64), P("x", None))}
    check(leaves, make_mesh(kinds, (3, 1)), even=False)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_one_scale_a_leaf_is_shared_between_devices(kinds):
    codec = quantopt.Blockwise(block_size=None)
    _, found = check({"both": EVEN["both"]}, make_mesh(kinds), codec=codec, even=False)
    assert found == {"all-reduce"}


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_paged_state_stays_split_and_on_the_host(kinds):
    state, _ = check(FEW, make_mesh(kinds), "apply_gradients", paged=True)
    trees = [tree for tree in cases.inner(state) if isinstance(tree, dict)]
    coded = [tree[name] for tree in trees for name in ("both", "768/8")]
    assert {array.sharding.memory_kind for array in coded} == {"pinned_host"}


@pytest.mark.parametrize("kinds", ["aa", "ee"])
@cases.each_path
def test_split_state_serves_replicated_parameters(kinds, path):
    tx, mesh = ADAMW.make(), make_mesh(kinds)
    leaves, whole = {"both": EVEN["both"]}, NamedSharding(mesh, P())
    state = tx.init(jax.device_put(values(leaves), shardings(leaves, mesh)))
    params = jax.device_put(values(leaves), whole)
    step = jax.jit(functools.partial(cases.step, tx, path), out_shardings=(whole, None))
    for g in gradients(leaves):
        params, state = step(jax.device_put(g, whole), state, params)
    assert_holds_its_share(state, leaves, mesh)
    assert_as_on_one_device(leaves, params, state)
    lines = step.lower(params, state, params).compile().as_text().splitlines()
    assert not [line for line in lines if re.search(r"= \(?[su]8\[.* all-gather\(", line)]


def manual_step(tx, path, state, leaves, mesh, check_vma, axes=XY):
    """Returns a step inside ``shard_map``, with the specs that ``init`` gave the state."""

    def manual(spec):
        names = [(n,) if isinstance(n, str) else n or () for n in spec]
        return P(*(tuple(name for name in entry if name in axes) or None for entry in names))

    of_params, of_state = jax.tree.map(manual, (specs(leaves), state_specs(state)))
    return jax.shard_map(
        functools.partial(cases.step, tx, path),
        mesh=mesh,
        in_specs=(of_params, of_state, of_params),
        out_specs=(of_params, of_state),
        axis_names=set(axes),
        check_vma=check_vma,
    )


def state_specs(state):
    return jax.tree.map(lambda array: getattr(array.sharding, "spec", P()), state)


@pytest.mark.parametrize(
    ("leaves", "kinds", "axes", "check_vma", "backend", "path"),
    [
        (EVEN, "aa", XY, True, "auto", "update"),
        (FEW, "ee", XY, False, "auto", "apply_gradients"),
        (FEW, "aa", XY, True, "xla", "apply_gradients"),
        (FEW, "aa", ("x",), True, "auto", "apply_gradients"),
    ],
)
def test_inside_shard_map(leaves, kinds, axes, check_vma, backend, path):
    tx, mesh = ADAMW.make(backend=backend), make_mesh(kinds)
    placed = shardings(leaves, mesh)
    params = jax.device_put(values(leaves), placed)
    state = tx.init(params)
    step = manual_step(tx, path, state, leaves, mesh, check_vma, axes)
    params, state, found = train(step, state, params, leaves, placed)
    assert not found
    assert_holds_its_share(state, leaves, mesh)
    assert_as_on_one_device(leaves, params, state)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_the_axes_that_shard_map_leaves_alone_may_cut_blocks(kinds):
    tx, mesh, leaves = ADAMW.make(), make_mesh(kinds), {"w": ((72, 64), P("x", "y"))}
    placed = shardings(leaves, mesh)
    params = jax.device_put(values(leaves), placed)
    state = tx.init(params)
    step = manual_step(tx, "update", state, leaves, mesh, True, ("x",))
    params, state, _ = train(step, state, params, leaves, placed)
    assert_as_on_one_device(leaves, params, state)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", AWKWARD)
def test_manual_axes_that_cut_blocks_are_refused(name, check_vma):
    tx, mesh, leaves = ADAMW.make(), make_mesh(), {name: AWKWARD[name]}
    params = jax.device_put(values(leaves), shardings(leaves, mesh))
    state = tx.init(params)
    step = manual_step(tx, "update", state, leaves, mesh, check_vma)
    with pytest.raises(ValueError, match="Inside shard_map"):
        jax.eval_shape(step, params, state, params)


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_inside_shard_map_agree_on_a_leafs_one_scale(check_vma):
    codec = quantopt.Blockwise(block_size=None)
    tx, mesh, leaves = quantopt.sgd(1.0, 0.9, codec=codec), make_mesh(), {"w": EVEN["rows"]}
    grads = {"w": values(leaves)["w"] * np.logspace(0, -2, 64, dtype=np.float32)[:, None]}
    params = jax.device_put(values(leaves), shardings(leaves, mesh))
    state = tx.init(params)
    step = jax.jit(manual_step(tx, "update", state, leaves, mesh, check_vma))
    saved = jax.device_get(step(grads, state, params)[1])
    found = quantopt.decode_state(saved, grads)[0].trace["w"]
    alone = quantopt.decode_state(tx.update(grads, tx.init(grads))[1], grads)[0].trace["w"]
    gap = np.diff(np.unique(alone)).max()
    np.testing.assert_allclose(found, alone, atol=1.01 * gap)
    assert cases.relative_error(found[-8:], grads["w"][-8:]) < 0.3


@pytest.mark.parametrize("kinds", ["aa", "ee"])
@pytest.mark.parametrize("experts", [8, 24])
def test_muon_on_split_experts_takes_no_collective(kinds, experts):
    numbers = {"w": optax.contrib.MuonDimensionNumbers(2, 3)}
    leaves, mesh = {"w": ((2, experts, 16, 64), P(None, XY))}, make_mesh(kinds)
    tx, twin = (
        muon(0.1, muon_weight_dimension_numbers=numbers)
        for muon in (quantopt.muon, optax.contrib.muon)
    )
    host = values(leaves)
    expected = twin.update(host, twin.init(host), host)[0]
    params = jax.device_put(host, shardings(leaves, mesh))
    compiled = jax.jit(tx.update).lower(params, tx.init(params), params).compile()
    assert not re.search("all-(gather|reduce|to-all)|collective-", compiled.as_text())
    cases.assert_close(compiled(params, tx.init(params), params)[0], expected, 1e-3)


@pytest.mark.wide
def test_a_cache_that_ignores_partitioners_still_tells_steps_apart(tmp_path):
    script = f"""
import jax, jax.numpy as jnp, quantopt
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
x, tx = jax.device_put(jnp.ones((64, 64)), rows), quantopt.sgd8bit(1.0, 0.9, nesterov=NESTEROV)
print(jax.jit(tx.update)(x, tx.init(x), x)[0][0, 0])
"""
    steps, files = [], []
    for nesterov in "False", "True", "False":
        steps.append(float(cases.in_new_process(script.replace("NESTEROV", nesterov))))
        files.append(len(list(tmp_path.iterdir())))
    np.testing.assert_allclose(steps, [-1, -1.9, -1], rtol=1e-6)
    assert files[0] < files[1] == files[2]


@pytest.mark.parametrize("wrap", [lambda tx: tx, quantopt.in_place], ids=["bare", "in_place"])
@pytest.mark.parametrize("last", [optax.identity, quantopt.master_weights])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_replicated_weights_stay_so_beside_split_gradients(dtype, last, wrap):
    tx = wrap(optax.chain(quantopt.adam8bit(1e-3), last()))
    with jax.set_mesh(make_mesh("ee")):
        params = jnp.ones((64, 128), dtype)
        grads = jax.device_put(params, P(XY))
        held = params, tx.init(grads)
        new = jax.lax.fori_loop(0, 8, lambda _, c: cases.step(tx, "update", grads, *c[::-1]), held)
    assert new[0].sharding.is_fully_replicated
    np.testing.assert_allclose(np.float32(new[0]).mean(), 0.992, atol=3e-4)


def test_init_inside_shard_map_sizes_the_whole_leaf():
    tx, mesh, leaves = ADAMW.make(), make_mesh(), FEW
    placed = shardings(leaves, mesh)
    params = jax.device_put(values(leaves), placed)
    out_specs = state_specs(tx.init(params))
    init = jax.shard_map(tx.init, mesh=mesh, in_specs=(specs(leaves),), out_specs=out_specs)
    state = jax.jit(init)(params)
    step = manual_step(tx, "update", state, leaves, mesh, True)
    params, state, _ = train(step, state, params, leaves, placed)
    assert_as_on_one_device(leaves, params, state)


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_under_pmap(backend):
    tx, leaves = ADAMW.make(backend=backend), FEW

    def copies(tree):
        return jax.tree.map(lambda x: np.stack([x] * 8), tree)

    @functools.partial(jax.pmap, axis_name="batch")
    def step(grads, state, params):
        return cases.step(tx, "apply_gradients", jax.lax.pmean(grads, "batch"), state, params)

    params = copies(values(leaves))
    state = jax.pmap(tx.init)(params)
    for g in gradients(leaves):
        params, state = step(copies(g), state, params)
    last = jax.tree.map(lambda x: x[-1], jax.device_get((params, state)))
    assert_as_on_one_device(leaves, *last)


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_vmap_over_a_split_leaf(kinds):
    tx, mesh, leaves = ADAMW.make(), make_mesh(kinds), {"768/4": EVEN["768/4"]}
    placed = NamedSharding(mesh, P("y", None, "x"))

    def pair(tree):  # The first member stands still, so a mix-up of the two would show.
        return jax.device_put(jax.tree.map(lambda x: np.stack([0 * x, x]), tree), placed)

    params = pair(values(leaves))
    with jax.set_mesh(mesh):
        state = jax.jit(jax.vmap(tx.init))(params)
        # vmap wants its axis split alike in every array, the step count included.
        state = jax.tree.map(lambda x: x if x.ndim == 3 else jax.device_put(x, P("y")), state)
        step = jax.jit(jax.vmap(functools.partial(cases.step, tx, "update")))
        for g in gradients(leaves):
            params, state = step(pair(g), state, params)
        assert not collectives(step.lower(params, state, params).compile())
    assert_holds_its_share(state, {"768/4": ((2, 8, 768), placed.spec)}, mesh)
    last = jax.tree.map(lambda x: x[-1], jax.device_get((params, state)))
    assert_as_on_one_device(leaves, *last)


ENSEMBLES = {
    "bare": ADAMW.make,
    "coded sum": lambda: quantopt.accumulate(quantopt.sgd8bit(0.1, 0.9), 2, codec="8bit"),
    "if finite": lambda: quantopt.apply_if_finite(ADAMW.make(), 3),
}


@pytest.mark.parametrize("name", ENSEMBLES)
@pytest.mark.parametrize("kinds, spec", [("ee", P(XY)), ("ee", P("x", "y")), ("ea", P("x"))])
def test_an_ensemble_with_its_members_on_different_devices(kinds, spec, name):
    tx, mesh, start = ENSEMBLES[name](), make_mesh(kinds), cases.normal((8, 16, 768), 0)
    grads = [cases.normal(start.shape, seed) for seed in range(1, 5)]
    grads[0][3, 0, 0] = np.nan if name != "bare" else 0  # Only that member may skip.
    step = jax.jit(jax.vmap(functools.partial(cases.step, tx, "update")))

    wanted, state = start, jax.vmap(tx.init)(start)
    for g in grads:
        wanted, state = step(g, state, wanted)

    with jax.set_mesh(mesh):
        params = jax.device_put(start, spec)
        state = jax.jit(jax.vmap(tx.init))(params)
        state = jax.tree.map(lambda x: x if x.ndim == 3 else jax.device_put(x, P(spec[0])), state)
        for g in grads:
            params, state = step(jax.device_put(g, spec), state, params)
        assert collectives(step.lower(params, state, params).compile()) <= {"all-reduce"}
    for member in zip(np.asarray(params) - start, wanted - start, strict=True):
        assert cases.relative_error(*member) < 0.03


@pytest.mark.parametrize("kinds", ["aa", "ee"])
def test_convert_state_keeps_the_split(kinds):
    mesh, leaves = make_mesh(kinds), {"both": EVEN["both"]}
    params = jax.device_put(values(leaves), shardings(leaves, mesh))
    twin = LION.make_twin()
    _, before = twin.update(params, twin.init(params), params)
    ours = quantopt.convert_state(before, LION.make(codec="8bit"), params)
    after = quantopt.convert_state(ours, twin, params)
    for state in (ours, after):
        assert_holds_its_share(state, leaves, mesh)
    assert cases.relative_error(after[0].mu["both"], before[0].mu["both"]) < 0.02


def test_tree_map_params_gives_the_state_its_shardings():
    tx, mesh = ADAMW.make(codec="8bit"), make_mesh()
    wanted = optax.tree_map_params(
        tx,
        lambda _, spec: NamedSharding(mesh, spec),
        jax.eval_shape(tx.init, values(EVEN)),
        specs(EVEN),
        transform_non_params=lambda _: NamedSharding(mesh, P()),
    )
    state = jax.jit(tx.init, out_shardings=wanted)(values(EVEN))
    assert_holds_its_share(state, EVEN, mesh)
    assert cases.inner(state).mu["768/8"].dtype == jnp.int8
