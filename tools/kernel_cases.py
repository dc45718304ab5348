"""Single steps that cover a kernel: every rule, codec, dtype and output."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops import rules
from quantopt.ops.backends import samples, xla
from quantopt.ops.codec import packing
from quantopt.ops.codec.layout import Layout
from quantopt.ops.operands import Operands, SharedScalars
from quantopt.ops.outputs import Direction, Master, Move, Nothing, Parameter, Update
from quantopt.ops.step import StepSpec
from quantopt.ops.stochastic import OPTIMIZER_STRIDE

RULES = rules.ALL
WITHOUT_OPTIMIZER = [rules.Average(), rules.Store(), rules.Store(signed=False)]
"""The rules that are only a stage of something larger."""
QUICK = {"xla_backend_optimization_level": 0}
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
# Shapes and block sizes: short last blocks, a tile's padding, merged axes, a block over a tile.
LAYOUTS = [
    ((21, 203), 128),
    ((13, 96), 128),
    ((5, 7, 3, 5), 16),
    ((4099,), 2048),
    ((9, 1024), 64),
    ((3, 1500), 256),
]
_SHARED = SharedScalars(grad_scale=0.5, l2=0.01, rate=0.1, shrink=0.001)
SCALARS = {
    rules.Descent: [],
    rules.Lion: [0.9, 0.1, 0.99, 0.01],
    rules.Average: [0.9, 0.1, 0.99, 0.01],
    rules.Store: [],
    rules.Rms: [0.9, 0.1, 2.0, 1e-6, 1e-3, 0.0],
    rules.Ademamix: [0.9, 0.1, 0.99, 0.01, 0.999, 0.001, 1.5, 0.5, 2.0, 1e-6, 1e-3],
    rules.Momentum: [0.9, 1.0],
    rules.Adam: [0.9, 0.1, 0.99, 0.01, 1.5, 0.1, 2.0, 1e-6, 1e-3, 1e-5, 1.2],
}


def normal(shape, seed=0, dtype=np.float32):
    """Returns seeded noise, as a NumPy array so that making it compiles nothing."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def operands(rule, shape, block_size, dtype=jnp.float32, bits=8):
    """Returns a step from random state, with NaN and infinities among its gradients."""
    rng = np.random.default_rng(0)
    grad = normal(shape, 1)
    grad = np.abs(grad) if rule == rules.Store(signed=False) else grad
    grad.flat[[3, 40, 77, -1]] = np.nan, np.inf, -np.inf, 0
    kinds = rule.moments.values()
    moments = tuple(normal(shape, 3 + i) ** (1 if k.signed else 2) for i, k in enumerate(kinds))
    metas = ()
    if block_size and moments:
        layout = Layout.choose(shape, block_size, bits)
        blocks = packing.split(np.ones(shape, np.int32), layout)  # Zero in the padding.
        tops = [(k, k.top_code(bits)) for k in kinds]
        codes = [blocks * rng.integers(-top * k.signed, top + 1, blocks.shape) for k, top in tops]
        moments = tuple(map(packing.join_codes, codes, itertools.repeat(layout), kinds))
        knees = (rng.integers(120, 125, layout.meta_shape) for _ in kinds)
        metas = tuple((knee << 24 | 20_000 << 8 - bits).astype(np.uint32) for knee in knees)
    scalars = np.float32([*_SHARED, *SCALARS[type(rule)]])
    param = normal(shape, 2, dtype)
    return Operands(scalars, np.uint32(7), grad.astype(dtype), param, moments, metas)


def steps_of(rule):
    """Returns specs and operands: float and coded state, each dtype, with updates and in place."""
    layouts = itertools.cycle(LAYOUTS[RULES.index(rule) % 6 :] + LAYOUTS)
    specs, inputs = [], []
    codings = [0, 8, 4] if rule.moments else [0]
    for coded, dtype, in_place in itertools.product(codings, DTYPES, [False, True]):
        shape, block_size = next(layouts)
        x = operands(rule, shape, coded and block_size, dtype, coded)
        output = Parameter(rounds_by=OPTIMIZER_STRIDE if dtype != jnp.float32 and coded != 4 else 0)
        if in_place and dtype != jnp.float32 and (coded == 4) == (dtype == jnp.bfloat16):
            output = Master()
            x = x._replace(correction=(normal(shape, 9) * 40).clip(-128, 127).astype(np.int8))
        if not in_place:
            update = Update(np.dtype(dtype), decays=coded != 4, over_gradient=coded == 8)
            output = {jnp.float32: Direction(), jnp.float16: Nothing()}.get(dtype, update)
            output = update if coded == 8 else output
        spec = StepSpec(
            rule=rule,
            output=output,
            coupled_decay=in_place or dtype == jnp.float16 or output.reads_param,
            skippable=dtype == jnp.bfloat16,
            narrow=dtype == jnp.float16,
        )
        if not coded and x.moments:
            x = x._replace(moments=(x.moments[0].astype(dtype), *x.moments[1:]))
        if output.stride:
            x = x._replace(seed=np.uint32(0xFFFFFF00))
        if jax.tree.leaves(spec.result_types(x)):
            specs.append(spec)
            inputs.append(x if spec.reads_param else x._replace(param=None))
    return specs, inputs


def moves_of(rule):
    """Returns the steps that round a 16-bit weight, with its move as their output instead."""
    specs, inputs = [], []
    for spec, x in zip(*steps_of(rule), strict=True):
        if isinstance(spec.output, Parameter | Master) and spec.output.stride:
            dtype = np.dtype(np.float32) if len(specs) % 3 == 0 else x.grad.dtype
            specs.append(dataclasses.replace(spec, output=Move(spec.output, dtype, True)))
            inputs.append(x)
    return specs, inputs


def denormal_step():
    """Returns Adagrad with no eps and no initial sum, on gradients whose squares are denormal."""
    spec = StepSpec(rules.Rms(adagrad=True), Parameter())
    x = operands(spec.rule, (13, 96), 128)
    scalars = np.float32([*SharedScalars(rate=0.1), 1, 1, 1, 0, 0, 0])
    grad = np.where(np.arange(96) % 2, np.float32(1e-20), normal((13, 96)))
    return spec, x._replace(scalars=scalars, grad=grad, moments=(0 * x.moments[0],))


def huge_steps():
    """Returns, by name, each output's step over a leaf of between 2**31 and 2**32 values."""
    half, rounded = np.dtype(jnp.bfloat16), Parameter(rounds_by=OPTIMIZER_STRIDE)
    outputs = [Nothing(), Direction(), Update(half, True), rounded, Move(rounded, half)]
    shapes = {8: (40001, 100003), 4: (42, 3584, 14336)}
    steps = {}
    for output, bits in itertools.product([*outputs, Move(Master(), half), Master()], shapes):
        spec = StepSpec(rules.Adam(), output)
        x = samples.shapes_of(spec, shapes[bits], half, bits, 16 * bits)
        steps[f"{output.name} of {', '.join(output.arrays(x)) or 'no array'}, {bits} bits"] = (
            spec,
            x,
        )
    return steps


def sample_of(rule):
    """Returns two of a rule's steps. Over all the rules they take in each codec and output."""
    specs, inputs = steps_of(rule)
    chosen = [(5 * RULES.index(rule) + 7 * i) % len(specs) for i in (0, 1)]
    return [specs[i] for i in chosen], [inputs[i] for i in chosen]


def together(kernel, specs):
    """Returns one jitted function that takes every step."""
    return jax.jit(lambda inputs: list(map(kernel, specs, inputs)))


def assert_agree(actual, expected):
    """Allows for the last place of a float, which may tip a rare code or grid."""
    actual, expected = jax.device_get((actual, expected))
    values = expected.update if expected.param is None else expected.param
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        if e.dtype == np.uint32:
            assert (a != e).sum() <= e.size // 50
        elif e is expected.correction:
            assert ((a.astype(int) - e + 1) % 256 > 2).mean() < 0.01
        elif jnp.issubdtype(e.dtype, jnp.integer):
            if values is not None and a.shape == values.shape:
                assert ((a.astype(int) - e + 1) % 256).max() <= 2
            else:  # Two codes a byte, in two's complement.
                assert max((((a >> n) - (e >> n) + 1) % 16).max() for n in (0, 4)) <= 2
            assert (a != e).mean() < 0.01
        else:
            rtol = max(2e-5, float(jnp.finfo(e.dtype).eps))
            np.testing.assert_allclose(a.astype("f4"), e.astype("f4"), rtol=rtol, atol=2e-6)


def assert_agrees_with_xla(kernel, specs, inputs, options=None):
    """Runs ``kernel`` and the XLA back end in one program."""
    both = together(lambda spec, x: (kernel(spec, x), xla.step(spec, x)), specs)
    for actual, expected in both.lower(inputs).compile(options)(inputs):
        assert_agree(actual, expected)
