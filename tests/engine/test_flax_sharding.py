"""Flax's partitioning annotations place the state, and Orbax moves it between meshes."""

import math

import cases
import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import quantopt

RATE = 1e-2
LAYERS = 2
RULES = (("embed", "data"), ("mlp", "model"), ("layers", None))
# Four devices leave whole blocks in a row of 768, and cut those in a row of 128.
each_width = pytest.mark.parametrize("width", [768, 128])


def make_mesh(shape=(2, 4), kind=AxisType.Auto):
    devices = np.reshape(jax.devices()[: math.prod(shape)], shape)
    return Mesh(devices, ("data", "model"), axis_types=(kind, kind))


def share(array):
    return array.addressable_shards[0].data.size / array.size


def assert_kernel_state_is_split(state, is_whole):
    """Codes are split eight ways. So is metadata, if init can see that its blocks stay whole."""
    state = cases.inner(state)
    for codes, meta in ((state.mu, state.mu_meta), (state.nu, state.nu_meta)):
        pairs = zip(jax.tree.leaves(codes), jax.tree.leaves(meta), strict=True)
        shares = [(share(c), share(m)) for c, m in pairs if cases.is_coded(c)]
        assert shares
        for of_codes, of_meta in shares:
            assert of_codes == 1 / 8
            assert of_meta == 1 / 8 if is_whole else of_meta <= 1 / 2


def assert_took_two_steps(before, after):
    """With a constant gradient of 1, each step of Adam moves every weight down by the rate."""
    for old, new in zip(before, jax.tree.leaves(after), strict=True):
        np.testing.assert_allclose(old - np.asarray(new), 2 * RATE, rtol=0.02)


def host_leaves(tree):
    return [np.array(leaf) for leaf in jax.tree.leaves(tree)]


def total(tree):
    return sum(leaf.sum() for leaf in jax.tree.leaves(tree))


class Layer(nn.Module):
    width: int
    logical: bool

    @nn.compact
    def __call__(self, x, _=None):
        box = nn.with_logical_partitioning if self.logical else nn.with_partitioning
        names = ("embed", "mlp") if self.logical else ("data", "model")
        dense = nn.Dense(
            self.width,
            kernel_init=box(nn.initializers.normal(), names),
            bias_init=box(nn.initializers.zeros, names[1:]),
        )
        return x, dense(x)


@each_width
@pytest.mark.parametrize(("logical", "stacked"), [(False, False), (True, True), (False, True)])
def test_linen(width, logical, stacked):
    mesh, tx, layer = make_mesh(), quantopt.adam8bit(RATE), Layer
    if stacked:
        layer = nn.scan(
            Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=LAYERS,
            metadata_params={nn.PARTITION_NAME: "layers" if logical else None},
        )
    model = layer(width, logical)

    def create():
        params = model.init(jax.random.key(0), jnp.ones((2, 32)), None)["params"]
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    abstract = jax.eval_shape(create)
    if logical:
        placed = nn.logical_to_mesh_sharding(nn.get_partition_spec(abstract), mesh, RULES)
    else:
        placed = nn.get_sharding(abstract, mesh)
    state = jax.jit(create, out_shardings=placed)()
    assert_kernel_state_is_split(state.opt_state, False)

    def step(state):
        return state.apply_gradients(grads=jax.grad(total)(state.params))

    before, step = host_leaves(state.params), jax.jit(step, out_shardings=placed)
    state = step(step(state))
    assert_kernel_state_is_split(state.opt_state, False)
    assert_took_two_steps(before, state.params)


def nnx_model(width, stacked):
    def make(rngs):
        return nnx.Linear(
            32,
            width,
            kernel_init=nnx.with_partitioning(nnx.initializers.normal(), ("data", "model")),
            bias_init=nnx.with_partitioning(nnx.initializers.zeros, ("model",)),
            rngs=rngs,
        )

    if not stacked:
        return make(nnx.Rngs(0))
    stack = nnx.vmap(lambda key: make(nnx.Rngs(key)), transform_metadata={nnx.PARTITION_NAME: None})
    return stack(jax.random.split(jax.random.key(0), LAYERS))


@each_width
@pytest.mark.parametrize(
    ("stacked", "jitted", "kind"),
    [(False, False, AxisType.Auto), (True, True, AxisType.Auto), (True, False, AxisType.Explicit)],
)
def test_nnx(width, stacked, jitted, kind):
    def create():
        model = nnx_model(width, stacked)
        return model, nnx.Optimizer(model, quantopt.adam8bit(RATE), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: total(nnx.state(m, nnx.Param)))(model))

    with jax.set_mesh(make_mesh(kind=kind)):
        model, optimizer = (nnx.jit(create) if jitted else create)()
        assert_kernel_state_is_split(optimizer.opt_state, width == 768)
        before = host_leaves(nnx.state(model))
        step(model, optimizer)
        step(model, optimizer)
    assert_kernel_state_is_split(optimizer.opt_state, width == 768)
    assert_took_two_steps(before, nnx.state(model))


def boxed_state(shape, names, codec="8bit"):
    params = nn.LogicallyPartitioned(jax.ShapeDtypeStruct(shape, jnp.float32), names)
    return jax.eval_shape(quantopt.adam(RATE, codec=codec).init, params)[0]


@settings(max_examples=60)
@given(
    shape=st.lists(
        st.sampled_from([2, 24, 64, 128, 768, 2560, 4096, 14336]), min_size=2, max_size=3
    ),
    names=st.permutations(["embed", "mlp", None]),
    codec=st.sampled_from(["8bit", "4bit"]),
)
def test_state_fits_every_split_that_its_parameter_fits(shape, names, codec):
    hypothesis.assume(math.prod(shape) < 2**32)
    names = tuple(names[: len(shape)])
    state = boxed_state(shape, names, codec)
    for box, least in (state.mu_meta, 1), (state.mu, 1 if codec == "8bit" else 8):
        for name, length in zip(box.names, box.value.shape, strict=True):
            full = shape[names.index(name)] if name else 1
            splits = (n for n in range(1, min(2048, full // least) + 1) if full % n == 0)
            assert all(length % n == 0 for n in splits)


def test_the_axis_that_fsdp_splits_moves_to_one_that_can_take_it():
    assert boxed_state((14336, 4096), ("mlp", "embed")).mu_meta.names == ("embed", None)
    assert boxed_state((4096, 8192), ("embed", "vocab")).mu_meta.names == ("embed", None)
    assert boxed_state((50257, 768), ("vocab", "embed")).mu_meta.names == ("vocab", None)
    assert boxed_state((4096, 2560), ("mlp", "embed"), "4bit").mu.names == ("mlp", "embed")


@pytest.mark.filterwarnings("ignore:'sharding_names' is deprecated")
def test_a_scanned_variable_keeps_the_name_of_its_layers_under_every_key():
    def annotated(shape, names):
        scan = {"partition_name": "layers", "param_scan_axis": 1, "eager_sharding": False}
        param = nnx.Param(jnp.zeros(shape), out_sharding=names, **scan)
        param.set_metadata(sharding_names=names)
        return quantopt.adam8bit(RATE).init(param)[0].mu_meta.out_sharding

    assert annotated((256, 2, 128), ("mlp", "layers", "embed")) == ("embed", "layers", None)
    assert annotated((256, 2, 128), ("mlp", "embed")) == ("embed", "layers", None)
    assert annotated((256, 80), ("norm", "layers")) == ("norm", "layers")


def test_a_checkpoint_from_four_devices_continues_on_two_and_one(tmp_path):
    tx = quantopt.adamw8bit(RATE)
    values = {"kernel": cases.normal((16, 768)), "bias": cases.normal((768,))}
    grads = cases.noise_like(values)
    step = jax.jit(lambda params, state: cases.step(tx, "update", grads, state, params))

    def fresh(shape):
        specs = {"kernel": P("data", "model"), "bias": P("model")}
        placed = {name: NamedSharding(make_mesh(shape), spec) for name, spec in specs.items()}
        params = jax.device_put(values, placed)
        return params, jax.jit(tx.init)(params)

    saved = step(*fresh((1, 4)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        for shape in ((2, 1), (1, 1)):
            params, state = checkpointer.restore(tmp_path / "run", fresh(shape))
            cases.assert_identical((params, state), saved)
            assert share(state[0].mu["kernel"]) == share(state[0].mu_meta["kernel"]) == 1 / shape[0]
            cases.assert_close(step(params, state)[0], step(*saved)[0])
