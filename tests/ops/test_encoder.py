"""Rounding is unbiased, for averages far slower than one code a step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import each_backend, inner, moments, normal, relative_error

import quantopt
from quantopt.ops import rules
from quantopt.ops.codec import grids
from quantopt.ops.codec.dither import dither
from quantopt.ops.codec.kinds import MomentKind

KINDS = [MomentKind.VALUE, MomentKind.SIGN, MomentKind.RATIO, MomentKind.SQUARE]
BLOCKS, WIDTH, STEPS = 4, 64, 40_000
STEADY = normal((4096,))


@functools.partial(jax.jit, static_argnums=(0, 1))
def averages(kind, bits, decay, level, wave, period, noise):
    """Returns the means over time of a coded moving average, and of a float32 one."""
    block = jnp.arange(BLOCKS, dtype=jnp.uint32)[:, None]
    position = jnp.arange(WIDTH, dtype=jnp.uint32)

    def body(carry, t):
        codes, grid, exact, sums = carry
        x = level * (1 + wave * jnp.sin(2 * np.pi * t / period)) + noise[t % len(noise)]
        x = x if kind.signed else x * x
        coded = decay * grids.decode(codes, grid, kind) + (1 - decay) * x
        exact = decay * exact + (1 - decay) * x
        choice = grids.choose(coded, kind, bits, grid)
        offsets = dither(kind, 0, block, position, t, choice.slow)
        codes, grid = grids.encode(coded, choice, kind, bits, offsets), choice.grid
        return (codes, grid, exact, sums + jnp.stack([coded, exact]) * (t >= STEPS // 2)), None

    start = jnp.zeros(level.shape, jnp.int32), grids.choose(0 * level, kind, bits).grid
    steps = jnp.arange(STEPS, dtype=jnp.uint32)
    return jax.lax.scan(body, (*start, 0 * level, jnp.zeros((2, BLOCKS, WIDTH))), steps)[0][-1]


def gain_and_error(kind, bits, memory, wave, period, noise, seed):
    level, draws = normal((BLOCKS, WIDTH), seed), noise * normal((9973, BLOCKS, WIDTH), seed + 1)
    numbers = np.float32([1 - 10.0**-memory, wave, period])
    coded, exact = np.float64(averages(kind, bits, numbers[0], level, *numbers[1:], draws))
    return np.vdot(coded, exact) / np.vdot(exact, exact), relative_error(coded, exact)


def streams():
    """Three chosen inputs and three drawn ones. Hypothesis's draws vary with what is imported."""
    yield from [(4, 0, 3, 0, 0), (4, 2, 20, 1, 0), (2, 0, 3, 0, 0)]
    rng = np.random.default_rng(0)
    for seed in range(3):
        wave, noise = rng.choice([0, 0.5, 2]), rng.choice([0, 0.1, 1])
        yield rng.uniform(1, 4), wave, rng.integers(3, 300), float(noise), seed


def assert_unbiased(kind, bits, memory, *stream):
    gain, error = gain_and_error(kind, bits, memory, *stream)
    # The slowest averages are seen for only two of their memories, so much noise remains.
    share = np.sqrt(10.0**memory / (STEPS // 2))
    assert error < (0.02 + 0.2 * share) * (1 if bits == 8 else 127 / 7), (memory, stream)
    limit = 0.02 + 0.03 * share if bits == 8 else 0.05 + 0.25 * error
    assert abs(gain - 1) < limit, (memory, stream)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.runs_long
def test_averages_are_unbiased(kind, bits):
    """Steady, periodic and noisy inputs, with decays from 0.9 to 0.9999."""
    for stream in streams():
        assert_unbiased(kind, bits, *stream)


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="A known bias. Making the dither jump lessens it, but raises the error of each step.",
)
@pytest.mark.parametrize(("bits", "memory", "period"), [(8, 3, 14), (4, 2.5, 46)])
def test_a_gradient_in_time_with_the_dither_is_unbiased(bits, memory, period):
    assert_unbiased(MomentKind.SQUARE, bits, memory, 2, period, 0, 14)


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.2), (4, 0.6)])
@pytest.mark.runs_long
def test_a_gradient_in_time_with_the_dither_stays_within_the_stated_limit(bits, limit):
    """These were the worst of all periods up to 100, and of the dither's own near repeats."""
    for memory, period in [(2, 5), (2.5, 46), (2.5, 84), (3, 14), (3, 34), (3, 140)]:
        gain, _ = gain_and_error(MomentKind.SQUARE, bits, memory, 2, period, 0, 14)
        assert abs(gain - 1) < limit, (memory, period)


@pytest.mark.parametrize("rule", [rule for rule in rules.ALL if len(rule.moments) > 1], ids=str)
def test_two_moments_never_share_their_rounding(rule):
    count, zero = np.arange(10_000, dtype=np.uint32), np.uint32(0)
    kinds = [kind for kind in rule.moments.values() if kind is not MomentKind.MAXIMUM]
    offsets = [dither(kind, i, zero, zero, count) for i, kind in enumerate(kinds)]
    np.testing.assert_allclose(np.corrcoef(offsets), np.eye(len(offsets)), atol=0.01)


def total_updates(tx, gradient, first, last):
    """Returns the sum of the updates of steps ``first`` to ``last``, and the last state."""

    def body(t, carry):
        updates, state = tx.update(gradient(t), carry[1])
        return carry[0] + updates * (t >= first), state

    return jax.jit(lambda: jax.lax.fori_loop(0, last, body, (0 * STEADY, tx.init(STEADY))))()


@each_backend
@pytest.mark.parametrize(("momentum", "limit"), [(0.99, 0.005), (0.999, 0.02)])
@pytest.mark.runs_long
def test_each_momentum_finds_a_steady_gradient(momentum, limit, backend):
    tx = quantopt.sgd8bit(1 - momentum, momentum, backend=backend)
    total, _ = total_updates(tx, lambda t: STEADY, 10_000, 20_000)
    assert relative_error(total / -10_000, STEADY) < limit


@each_backend
@pytest.mark.runs_long
def test_neighbours_of_a_huge_spike_keep_moving_at_4_bits(backend):
    """Each block gets one spike, from 1e7 to 1e10 times its gradients."""
    place = np.arange(4096)
    spikes, is_spike = np.float32(10.0 ** (7 + place // 1024)), place % 64 == 0
    noise = jnp.asarray(normal((97, 4096), 1))

    def gradient(t):
        return jnp.where(is_spike & (t == 100), spikes, STEADY + noise[t % len(noise)])

    ours, twin = (
        np.abs(total_updates(tx, gradient, 100, 16_000)[0])[~is_spike].reshape(4, -1).mean(1)
        for tx in (quantopt.adam(1.0, codec="4bit", backend=backend), optax.adam(1.0))
    )
    assert (0.7 * twin < ours).all() and (ours < 1.3 * twin).all()


@each_backend
def test_the_largest_second_moment_stays_right_among_30_decades(backend):
    noise = jnp.asarray(normal((500, 4096), 1))
    sizes = np.float32(10.0 ** (-30 * np.random.default_rng(3).random(4096)))
    ours, twin = (
        inner(total_updates(tx, lambda t: sizes * noise[t], 0, 500)[1])
        for tx in (quantopt.adam(1.0, codec="4bit", backend=backend), optax.adam(1.0))
    )
    found = moments(rules.Adam(), ours, shape=(4096,))["nu"].reshape(-1, 64).max(1)
    expected = np.asarray(twin.nu).reshape(-1, 64).max(1)
    assert 0.5 < found.max() / expected.max() < 2
    assert (found < 2 * expected).all()


@pytest.mark.parametrize(("codec", "noise"), [("8bit", 0.1), ("4bit", 0.5)])
def test_adabelief_follows_its_twin_above_its_stated_limit(codec, noise):
    """In steadier gradients, the rounding of ``mu`` counts as surprise and shortens the steps."""
    draws = jnp.asarray(noise * normal((997, 4096), 1))
    ours, twin = (
        np.abs(total_updates(tx, lambda t: STEADY * (1 + draws[t % 997]), 9000, 10_000)[0]).mean()
        for tx in (quantopt.adabelief(1.0, codec=codec), optax.adabelief(1.0))
    )
    assert 0.9 < ours / twin < 1.1
