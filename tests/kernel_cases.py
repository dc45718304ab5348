"""Single steps that cover the Pallas kernel, shared by its interpreted and its GPU tests."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from cases import normal

from quantopt.ops import rules, tiles, xla
from quantopt.ops.blocks import Layout
from quantopt.ops.step import Operands, Plan

RULES = rules.ALL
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
_COMMON = [0.5, 0.01, 0.1, 0.001]
_OWN = {
    rules.Descent: [],
    rules.Lion: [0.9, 0.1, 0.99, 0.01],
    rules.Momentum: [0.9, 1.0],
    rules.Adam: [0.9, 0.1, 0.99, 0.01, 1.5, 0.1, 2.0, 1e-6, 1e-3, 1e-5, 1.2],
}


def operands(rule, shape, block_size, dtype=jnp.float32, bits=8):
    """Returns a step from random state, with NaN and infinities among its gradients."""
    rng = np.random.default_rng(0)
    grad = normal(shape, 1)
    grad.flat[[3, 40, 77, -1]] = np.nan, np.inf, -np.inf, 0
    kinds = rule.moments.values()
    moments = tuple(normal(shape, 3 + i) ** (1 if k.signed else 2) for i, k in enumerate(kinds))
    metas = ()
    if block_size and moments:
        layout = Layout.choose(shape, block_size, bits)
        blocks = tiles.split(np.ones(shape, np.int32), layout)  # Zero in the padding.
        tops = [(k, k.top_code(bits)) for k in kinds]
        codes = [blocks * rng.integers(-top * k.signed, top + 1, blocks.shape) for k, top in tops]
        moments = tuple(map(tiles.join_codes, codes, itertools.repeat(layout), kinds))
        knees = (rng.integers(120, 125, layout.meta_shape) for _ in kinds)
        metas = tuple((knee << 24 | 20_000 << 8 - bits).astype(np.uint32) for knee in knees)
    scalars = np.float32(_COMMON + _OWN[type(rule)])
    param = normal(shape, 2, dtype)
    return Operands(scalars, np.uint32(7), grad.astype(dtype), param, moments, metas)


def steps_of(rule):
    """Returns plans and operands: float and coded state, each type, both ways to step."""
    layouts = itertools.cycle(LAYOUTS[RULES.index(rule) % 6 :] + LAYOUTS)
    plans, inputs = [], []
    codings = [0, 8, 4] if rule.moments else [0]
    for coded, dtype, in_place in itertools.product(codings, DTYPES, [False, True]):
        shape, block_size = next(layouts)
        x = operands(rule, shape, coded and block_size, dtype, coded)
        if not in_place and dtype != jnp.float16:
            x = x._replace(param=None)
        if not coded and x.moments:
            x = x._replace(moments=(x.moments[0].astype(dtype), *x.moments[1:]))
        plans.append(Plan(rule, in_place))
        inputs.append(x)
    return plans, inputs


def together(kernel, plans):
    """Returns one jitted function that takes every step."""
    return jax.jit(lambda inputs: list(map(kernel, plans, inputs)))


def assert_agree(actual, expected):
    """Allows for the last place of a float, which may tip a rare code or grid."""
    actual, expected = jax.device_get((actual, expected))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        if e.dtype == np.uint32:
            assert (a != e).sum() <= e.size // 50
        elif jnp.issubdtype(e.dtype, jnp.integer):
            if a.shape == expected.out.shape:
                assert np.abs(a.astype(int) - e).max() <= 1
            else:  # Two codes a byte, in two's complement.
                assert max((((a >> n) - (e >> n) + 1) % 16).max() for n in (0, 4)) <= 2
            assert (a != e).mean() < 0.01
        else:
            rtol = max(2e-5, float(jnp.finfo(e.dtype).eps))
            np.testing.assert_allclose(a.astype("f4"), e.astype("f4"), rtol=rtol, atol=2e-6)


def assert_agrees_with_xla(kernel, plans, inputs, options=None):
    """Runs ``kernel`` and the XLA back end in one program."""
    both = together(lambda plan, x: (kernel(plan, x), xla.step(plan, x)), plans)
    for actual, expected in both.lower(inputs).compile(options)(inputs):
        assert_agree(actual, expected)
