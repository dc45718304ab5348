"""A loss scale is taken off once, before anything reads the gradients, or else it is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, normal

import quantopt

PARAMS, GRADS = normal((64, 64), 1), normal((64, 64), 2)
SGD = quantopt.sgd8bit(0.01, 0.9)


def too_large(grads, step, params):
    return optax.skip_large_updates(grads, step, params, max_squared_norm=1e5)


CHAINS = {
    "ours": SGD,
    "quantize_state": quantopt.quantize_state(optax.adan(0.01, eps=1.0)),
    "our clipping": optax.chain(quantopt.clip_by_global_norm(1.0), optax.sgd(0.01)),
    "Optax's clipping": optax.chain(optax.clip_by_global_norm(1.0), SGD),
    "two of ours": optax.chain(quantopt.rmsprop8bit(0.01), quantopt.trace(0.9, codec="8bit")),
    "two wrappers": optax.chain(quantopt.accumulate(SGD, 1), quantopt.in_place(SGD)),
    "before a wrapper": optax.chain(optax.clip(1.0), quantopt.accumulate(SGD, 1)),
    "between wrappers": optax.named_chain(
        ("a", quantopt.in_place(SGD)), ("b", optax.scale(2.0)), ("c", quantopt.in_place(SGD))
    ),
    "MultiSteps": optax.MultiSteps(quantopt.in_place(SGD), 1),
    "taken off first": optax.chain(quantopt.in_place(SGD), optax.clip(0.01)),
    "a rule for skipping": quantopt.accumulate(SGD, 1, should_skip_update_fn=too_large),
}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("name", CHAINS)
def test_the_step_is_the_unscaled_one_or_refused(name, wrap):
    def update(tx, scale=None):
        grads = GRADS * (scale or 1)
        return wrap(tx.update)(grads, tx.init(PARAMS), PARAMS, loss_scale=scale)[0]

    tx, expected = CHAINS[name], update(CHAINS[name])
    assert np.abs(expected).max() > 0
    assert_close(update(quantopt.in_place(tx), 1024.0), expected, 1e-5)
    if name in ("a rule for skipping", "taken off first"):
        assert_close(update(tx, 1024.0), expected, 1e-5)
    else:
        with pytest.raises(ValueError, match=r"loss_scale reached.*quantopt\.in_place"):
            update(tx, 1024.0)


def test_unrelated_optimizers_may_each_take_the_scale():
    def both(grads, params):
        wrapped = map(quantopt.in_place, (quantopt.trace(0.9), quantopt.sgd(-1.0)))
        return [tx.update(grads, tx.init(params), params, loss_scale=8.0)[0] for tx in wrapped]

    for run in both, jax.jit(both):
        assert_close(run(8 * GRADS, PARAMS), [GRADS] * 2)


def test_float16_gradients_are_widened_before_they_are_divided():
    tx, params = optax.chain(optax.scale(2.0**30), quantopt.sgd(1.0)), jnp.zeros(8, jnp.float16)
    step = jax.jit(
        lambda g: quantopt.apply_gradients(tx, g, tx.init(params), params, loss_scale=2**30)
    )
    assert (step(params + 1)[0] == -1).all()


@pytest.mark.parametrize("wrap", [quantopt.in_place, lambda tx: quantopt.accumulate(tx, 1)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_updates_and_state_keep_their_dtype_through_branches(dtype, wrap):
    inner = optax.apply_if_finite(optax.chain(optax.trace(0.9), quantopt.sgd(0.25)), 3)
    tx, params = optax.apply_if_finite(wrap(inner), 3), jnp.ones(8, dtype)
    roomy = jnp.float32 if dtype == jnp.float16 else dtype
    updates, state = tx.update(4 * params, tx.init(params.astype(roomy)), params, loss_scale=4.0)
    assert (updates.dtype, optax.tree.get(state, "trace").dtype) == (dtype, roomy)
    assert (updates == -0.25).all()


@pytest.mark.parametrize("wrap", [quantopt.in_place, lambda tx: quantopt.accumulate(tx, 1)])
def test_a_given_scale_replaces_that_of_cpu_adam(wrap):
    def update(own, given):
        tx = wrap(quantopt.from_config("colossalai.CPUAdam", eps=1.0, loss_scale=own))
        grads = GRADS * (given or abs(own))
        return jax.jit(tx.update)(grads, tx.init(PARAMS), PARAMS, loss_scale=given)[0]

    assert_close([update(64, None), update(64, 8.0)], [update(-1, None)] * 2)


@pytest.mark.parametrize("wrap", [quantopt.in_place, lambda tx: quantopt.accumulate(tx, 1)])
@pytest.mark.parametrize(
    "tx",
    [optax.adam(1e-3), optax.chain(optax.ema(0.9), quantopt.adam(1e-3, rounding="nearest"))],
    ids=["adam", "ema"],
)
def test_optaxs_moments_of_float16_weights_hold_small_true_gradients(tx, wrap):
    def moved(dtype):
        params = jnp.zeros(8, dtype)
        state, update = wrap(tx).init(params), jax.jit(wrap(tx).update)
        for _ in range(5):
            updates, state = update(params + 2.0**-8, state, params, loss_scale=2.0**16)
        return np.float32(updates)

    assert_close(moved(jnp.float16), moved(jnp.float32), 2e-3)


@pytest.mark.parametrize("in_backward", [False, True])
def test_clipping_holds_under_a_scale_whose_square_overflows(in_backward):
    tx = quantopt.apply_if_finite(optax.chain(quantopt.clip_by_global_norm(1.0), SGD), 3)

    def loss(params, loss_scale):
        return loss_scale * (params * GRADS).sum()

    @jax.jit
    def step(params, scale):
        if in_backward:
            return quantopt.step_in_backward(loss, tx)(params, tx.init(params), loss_scale=scale)[0]
        grads = jax.grad(loss)(params, scale)
        return quantopt.apply_gradients(tx, grads, tx.init(params), params, loss_scale=scale)[0]

    assert_close(step(0 * PARAMS, 2.0**100), -0.01 * GRADS / np.linalg.norm(GRADS), 1e-5)


def test_a_gradient_that_overflows_once_it_is_unscaled_is_skipped():
    tx, grads = quantopt.apply_if_finite(SGD, 3), np.full_like(GRADS, 2e38)
    step = jax.jit(lambda p: quantopt.apply_gradients(tx, grads, tx.init(p), p, loss_scale=0.25))
    params, state = step(PARAMS)
    assert state.total_notfinite == 1 and (params == PARAMS).all()


def test_a_float16_accumulator_keeps_its_dtype():
    tx = quantopt.accumulate(quantopt.sgd(0.5), 1, accumulator_dtype=jnp.float16)
    params = jnp.ones(8, jnp.float16)
    new, state = quantopt.apply_gradients(
        tx, 64 * params, tx.init(params), params, loss_scale=128.0
    )
    assert (new == 0.75).all() and state.acc_grads.dtype == jnp.float16
