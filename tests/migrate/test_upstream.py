"""Other libraries' recipes give the trajectories recorded from those libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import normal, relative_error, run
from recorded import NAMES, Recording

import quantopt
from quantopt import schedules

ATOL = 2e-5
PLAIN = [name for name in NAMES if not name.startswith(("quirk_", "state8_"))]


def test_every_recording_is_there():
    assert len(NAMES) == 55


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("name", PLAIN)
def test_recorded_run(name, backend):
    run = Recording(name)
    tx = run.optimizer(backend=backend)
    if name == "colossalai_fp16_params":
        tx = run.optimizer(backend=backend, rounding="nearest")
        largest = max(np.abs(x).max() for x in run.tree("params").values())
        spacing = float(np.spacing(np.float16(largest)))
        assert run.errors(tx, in_place=True).max() <= spacing
        assert run.errors(tx).max() <= 2 * spacing
    else:
        assert run.errors(tx, in_place=name.startswith("colossalai")).max() < ATOL


@pytest.mark.parametrize("name", ["bnb_sgd_ignored", "labml_adabelief", "labml_optimized_ignored"])
def test_ignored_or_misrouted_options_now_act(name):
    run = Recording(f"quirk_{name}")
    assert run.errors(run.optimizer(**run.config["equivalent"])).max() < ATOL
    if name == "bnb_sgd_ignored":
        with pytest.raises(ValueError, match="nesterov=True needs dampening=0"):
            run.optimizer()
    else:
        assert run.errors(run.optimizer()).max() > 50 * ATOL


@pytest.mark.parametrize(
    ("name", "end"), [("labml_cosine_overrun", 20), ("openai_linear_overrun", 25)]
)
def test_schedules_hold_after_their_end(name, end):
    run = Recording(f"quirk_{name}")
    errors = run.errors(run.optimizer())
    assert errors[:end].max() < ATOL < errors[-1] / 50


def test_lion_decay_stays_outside_the_sign():
    run = Recording("quirk_bnb_lion_coupled")
    assert run.errors(run.optimizer()).max() > 0.01
    coupled = optax.chain(optax.add_decayed_weights(0.1), run.optimizer(weight_decay=0))
    assert run.errors(coupled).max() < ATOL


@pytest.mark.parametrize("b2", [0.5, 0.9, 0.999, 0.9999, 0.99999])
def test_labml_radam_rectifies_as_in_float64(b2):
    tx = quantopt.from_config("labml.RAdam", learning_rate=1, betas=(0, b2), eps=0)
    g = jnp.float32(2)
    _, ours = jax.lax.scan(lambda s, _: tx.update(g, s)[::-1], tx.init(g), length=1500)
    t, limit = np.arange(1, 1501), 2 / (1 - b2) - 1
    rho = limit - 2 * t * b2**t / (1 - b2**t)
    with np.errstate(invalid="ignore", divide="ignore"):
        factor = np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    np.testing.assert_allclose(-ours, np.where(rho >= 5, factor, 2), rtol=1e-4)


def test_labml_decay_can_follow_the_schedule():
    p = jnp.ones(())
    for scheduled, expected in [(False, 0.05), (True, 0.005)]:
        options = {"learning_rate": 0.5, "warmup": 10, "weight_decay": 0.1}
        tx = quantopt.from_config("labml.AdamW", **options, scheduled_decay=scheduled)
        assert -tx.update(0 * p, tx.init(p), p)[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("warmup", "total"), [(0, 7), (0.1, 30), (0.7, 10), (1 / 3, 9), (1, 5)])
def test_openai_schedules(warmup, total):
    x = np.minimum(np.arange(1, total + 6) / total, 1)
    on, up = x <= warmup, x / (warmup or 1)
    for schedule, expected in [
        (schedules.warmup_constant, np.where(on, up, 1)),
        (schedules.warmup_linear, np.where(on, up, 1) * (1 - x)),
        (schedules.warmup_cosine, np.where(on, up, (1 + np.cos(np.pi * x)) / 2)),
    ]:
        rates = jax.jit(jax.vmap(schedule(2.0, warmup, total)))(jnp.arange(len(x)))
        np.testing.assert_allclose(rates, 2 * expected, atol=1e-6)


def test_labml_schedules_at_their_edges():
    assert schedules.noam(1.0, 0, 4)(3) == pytest.approx(0.25)
    assert schedules.ramp(0.5, 0)(0) == 0.5
    assert schedules.ramp_cosine(1.0, 10, 10**10)(1000) == pytest.approx(1)
    assert schedules.ramp_cosine(1.0, 4, 20)(36) == pytest.approx(0.1)


def test_percentile_clipping_survives_zero_and_bad_gradients():
    tx = quantopt.clip_by_percentile(5)
    g = jnp.array([3.0, 4.0], jnp.bfloat16)
    _, state = tx.update(0 * g, tx.init(g))
    np.testing.assert_array_equal(tx.update(g, state)[0], g)

    _, state = tx.update(g, tx.init(g))
    out, after = tx.update(g.at[0].set(jnp.inf), state)
    assert out[1] == 4 and out.dtype == g.dtype
    np.testing.assert_array_equal(after.history, state.history)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("colossalai.CPUAdam", {"eps": 0.1, "adamw_mode": False, "weight_decay": 0.1}),
        ("bitsandbytes.SGD", {"lr": 0.1, "momentum": 0.9, "percentile_clipping": 5}),
        (
            "openai_adam",
            {"learning_rate": 0.1, "schedule": "warmup_linear", "warmup": 0.1, "t_total": 9}
            | {"e": 0.1, "max_grad_norm": 4},
        ),
    ],
)
def test_loss_scale_may_change_every_step(name, options):
    tx = quantopt.from_config(name, **options)
    step = jax.jit(lambda g, s, p, k: quantopt.apply_gradients(tx, g, s, p, loss_scale=k))
    plain = scaled = (jnp.ones(8), tx.init(jnp.ones(8)))
    for i, scale in enumerate([1024.0, 2.0, 512.0, 0.25]):
        g = jnp.arange(8, dtype=jnp.float16) * (i + 1) / 8
        plain = step(g, *plain[::-1], -1.0)
        scaled = step(g * scale, *scaled[::-1], scale)
    np.testing.assert_allclose(scaled[0], plain[0], rtol=1e-6)
    assert step._cache_size() == 1


def test_openai_clipping_keeps_a_bad_value_in_its_element():
    tx = quantopt.openai_adam8bit(0.1, "warmup_constant", 0, 10, max_grad_norm=1)
    g = jnp.ones(4096).at[7].set(jnp.nan)
    assert np.flatnonzero(~np.isfinite(tx.update(g, tx.init(g))[0])).tolist() == [7]


@pytest.mark.parametrize(
    ("name", "plain", "options"), [("LAMB", "Adam", {}), ("LARS", "SGD", {"momentum": 0.9})]
)
def test_a_leaf_that_starts_at_zero_moves_under_lamb_and_lars(name, plain, options):
    """Their 8-bit kernels set no limit, and so are Adam's and SGD's."""
    grads = normal((16, 512)) + normal((20, 16, 512), 1)

    def moved(name, **more):
        tx = quantopt.from_config(f"bitsandbytes.{name}", lr=1e-3, **options, **more)
        return run(tx, np.zeros((16, 512), np.float32), grads).params

    for unlimited in moved(f"{name}8bit"), moved(name, optim_bits=8):
        assert relative_error(unlimited, moved(plain)) < 0.02
    assert moved(name).all()
    assert relative_error(moved(f"{name}8bit", max_unorm=0.1), moved(name, max_unorm=0.1)) < 0.02
