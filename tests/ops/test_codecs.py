"""The stored format: how leaves are cut into blocks, and what codes mean."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_identical, each_codec, normal, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import quantopt
from quantopt.ops.codec.dither import ONE_CODE, dither
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import Layout
from quantopt.ops.quantized import NAMED_CODECS

LENGTHS = st.one_of(st.integers(1, 300), st.sampled_from([512, 768, 1000, 3072, 4097, 50257]))
SHAPES = st.lists(LENGTHS, min_size=1, max_size=4).map(tuple)
BLOCK_SIZES = st.sampled_from([2**n for n in range(4, 13)])
# One shape, so that examples share a compilation: each row is a full block and a short one.
VALUES = arrays.arrays(
    np.float32,
    (2, 131),
    elements=st.floats(-(2.0**120), 2.0**120, width=32, allow_subnormal=False),
)
each_sign = pytest.mark.parametrize("signed", [True, False])


def numpy_decode(codes, meta, block):
    """Decodes one row from the format's definition, in exact arithmetic.

    A word holds a biased exponent in its top byte, and a sixteenth of the step in the rest. A code
    counts steps up from the knee, along the piecewise linear logarithm of float32's bit patterns.
    """
    words = np.repeat(np.asarray(meta, np.int64), block)[: len(codes)]
    codes = np.asarray(codes, np.int64)
    octaves, fraction = np.divmod(np.abs(codes) * (words % 2**24) * 16, 2**23)
    knee = 2.0 ** (words // 2**24 - 127)
    return np.sign(codes) * knee * (2.0**octaves * (1 + fraction / 2**23) - 1)


def round_trip(x, codec="8bit", signed=True):
    return np.asarray(quantopt.dequantize(quantopt.quantize(x, codec, signed=signed)))


@settings(max_examples=300)
@given(SHAPES, BLOCK_SIZES)
def test_blocks_cover_the_leaf_and_can_be_read_back(shape, block_size):
    layout = Layout.choose(shape, block_size, 8)
    assert layout.segments * layout.segment == math.prod(shape)
    assert layout.block <= block_size
    assert layout.blocks_per_segment == math.ceil(layout.segment / layout.block)
    assert math.prod(layout.meta_shape) == layout.segments * layout.blocks_per_segment
    assert len(layout.meta_shape) == len(shape)
    read = Layout.read(shape, layout.codes_shape, layout.meta_shape)
    assert read.describes(layout.codes_shape, layout.meta_shape)
    assert (read.segments, read.segment, read.block) == (
        layout.segments,
        layout.segment,
        layout.block,
    )


@settings(max_examples=300)
@given(SHAPES, BLOCK_SIZES)
def test_an_even_split_of_the_metadata_leaves_blocks_whole(shape, block_size):
    layout = Layout.choose(shape, block_size, 8)
    for axis, length in enumerate(shape):
        for ways in (2, 3, 4, 8):
            if length % ways or layout.meta_shape[axis] % ways:
                continue
            part, meta = (
                (*s[:axis], s[axis] // ways, *s[axis + 1 :]) for s in (shape, layout.meta_shape)
            )
            shard = Layout.read(part, part, meta)
            assert (shard.segment, shard.block) == (layout.segment, layout.block)


@given(SHAPES.filter(lambda shape: math.prod(shape) >= 4096))
def test_metadata_takes_at_most_a_word_for_64_values(shape):
    assert math.prod(Layout.choose(shape, 128, 8).meta_shape) <= math.prod(shape) / 64


@each_sign
@settings(max_examples=60)
@given(VALUES)
def test_each_value_takes_the_nearest_code(signed, x):
    x = x if signed else np.abs(x)
    q = quantopt.quantize(x, signed=signed)
    decoded = np.asarray(quantopt.dequantize(q))
    tiny = np.finfo(np.float32).tiny
    for row, codes, meta, ours in zip(
        x, np.asarray(q.codes, int), np.asarray(q.meta), decoded, strict=True
    ):
        below, value, above = (numpy_decode(codes + d, meta, 128) for d in (-1, 0, 1))
        np.testing.assert_allclose(ours, value, rtol=1e-6, atol=tiny)
        # Nearest is by logarithm, whose slope may double between two codes.
        free = signed | (codes != 1)  # The first unsigned code also takes all that lies below it.
        assert ((below <= row) & (row <= above)).all()
        gap = np.maximum(above - value, value - below)
        assert (np.abs(value - row) <= 0.7 * gap + tiny)[free].all()
        assert (ours[row == 0] == 0).all()
        assert (np.sign(ours) * np.sign(row) >= 0).all()


@settings(max_examples=40)
@given(VALUES)
def test_negating_values_negates_codes(x):
    plus, minus = quantopt.quantize(x), quantopt.quantize(-x)
    assert_identical((minus.codes, minus.meta), (-np.asarray(plus.codes), plus.meta))


@settings(max_examples=40)
@given(VALUES)
def test_a_positive_denominator_never_gets_code_zero(x):
    codes = np.asarray(quantopt.quantize(np.abs(x), signed=False).codes)
    np.testing.assert_array_equal(codes > 0, x != 0)


@each_sign
@settings(max_examples=30)
@given(st.integers(-90, 90))
def test_scaling_by_a_power_of_two_is_exact(signed, power):
    x = normal((2, 131)) if signed else normal((2, 131)) ** 2
    scale = np.float32(2.0**power)
    assert_identical(round_trip(x * scale, signed=signed), round_trip(x, signed=signed) * scale)


@settings(max_examples=30)
@given(VALUES)
def test_a_block_does_not_depend_on_the_others(x):
    fixed = normal((2, 131))
    mixed = x.copy()
    mixed[0, :128] = fixed[0, :128]
    assert_identical(round_trip(mixed)[0, :128], round_trip(fixed)[0, :128])


def test_accuracy_on_noise():
    x = normal((8192,))
    errors = [
        relative_error(round_trip(x, quantopt.Blockwise(block_size=n)), x) for n in (16, 128, None)
    ]
    assert errors[0] < errors[1] < errors[2] < 0.015


def test_unsigned_codes_keep_relative_error_over_six_decades():
    x = np.float32(10 ** np.random.default_rng(0).uniform(-6, 0, 8192))
    assert np.abs(round_trip(x, signed=False) / x - 1).max() < 0.15


@each_codec
def test_nan_becomes_zero_and_infinity_the_largest_finite_value(codec):
    clean = normal((2, 131))
    clean[0, :3] = 0
    x = clean.copy()
    x[0, :3] = np.nan, np.inf, -np.inf
    decoded, expected = round_trip(x, codec), round_trip(clean, codec)
    largest = np.abs(expected[0, : NAMED_CODECS[codec].block_size]).max()
    assert decoded[0, :3].tolist() == [0, largest, -largest]
    assert_identical(decoded[:, 3:], expected[:, 3:])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), np.float32), ((0, 3), np.float32), ((5,), np.float16), ((3, 3, 8, 65), jnp.bfloat16)],
)
def test_round_trip_keeps_shape_and_type(shape, dtype):
    x = normal(shape, dtype=dtype)
    q = jax.jit(quantopt.quantize)(x)
    decoded = jax.jit(quantopt.dequantize)(q)
    assert (decoded.shape, decoded.dtype) == (shape, dtype)
    np.testing.assert_allclose(np.float32(decoded), np.float32(x), rtol=0.03, atol=0.02)
    assert jax.eval_shape(lambda: quantopt.dequantize(q, jnp.float32)).dtype == jnp.float32


def test_the_largest_float16_stays_finite():
    x = np.float16([65504, -65504, 1, 0, 3])
    assert round_trip(x)[:2].tolist() == [65504, -65504]


def test_nbytes_counts_codes_and_metadata():
    assert quantopt.quantize(normal((2, 131))).nbytes == 2 * 131 + 4 * 4


def test_the_format_is_fixed():
    """Saved states depend on these numbers: a knee of 1, and a step of half an octave."""
    q = dataclasses.replace(
        quantopt.quantize(np.zeros(5, np.float32)),
        codes=np.int8([0, 1, 2, -3, 6]),
        meta=np.uint32([0x7F040000]),
    )
    assert quantopt.dequantize(q).tolist() == [0, 0.5, 1, -2, 7]


@pytest.mark.parametrize(
    ("kind", "moment"), [(MomentKind.VALUE, 0), (MomentKind.RATIO, 1), (MomentKind.SQUARE, 1)]
)
def test_dither_is_uniform_over_time_at_each_position(kind, moment):
    block, position, count = np.ix_(*(np.arange(n, dtype=np.uint32) for n in (4, 32, 1000)))
    offsets = jax.jit(dither, static_argnums=(0, 1))(kind, moment, block, position, count)
    offsets = np.sort(np.float64(offsets) / ONE_CODE) + 0.5
    assert 0 < offsets.min() < offsets.max() < 1
    assert np.abs(offsets - (np.arange(1000) + 0.5) / 1000).max() < 0.01


@pytest.mark.parametrize("bits", [4, 8])
def test_every_small_layout_is_read_back_from_its_shapes(bits):
    shapes = itertools.product([1, 2, 5, 7, 8, 64], [1, 2, 3, 7, 32], [1, 3, 5, 16, 63, 130])
    for shape, block_size in itertools.product(shapes, [16, 32, 64, 128]):
        layout = Layout.choose(shape, block_size, bits)
        stored = layout.codes_shape, layout.meta_shape
        assert Layout.read(shape, *stored) == layout and layout.describes(*stored)
        assert layout.block <= block_size
