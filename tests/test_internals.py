"""One test for each part of JAX that we rely on and that it does not promise.

They import nothing but JAX and Optax, so they also run on a JAX that Flax has not caught up with.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, normal
from jax import lax

import quantopt
from quantopt._fusion import at_sum, handover, history
from quantopt.ops import call, donation

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
STACK, SGD = normal((8, 128, 128), 1) / 11, quantopt.sgd8bit(0.5, 0.9)


def step(tx, params, grads):
    return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])


def test_every_trial_succeeds():
    assert handover.works() and at_sum.works() and donation.works()


def test_a_tracer_tells_whether_it_is_computed():
    found = []
    jax.make_jaxpr(lambda x: found.extend(map(history.is_computed, (x, 2 * x))))(STACK)
    assert found == [False, True]


def test_a_switch_reaches_an_equation_inside_a_branch():
    tx = optax.apply_if_finite(optax.chain(quantopt.sgd(1e-3), optax.clip(5e-4)), 1)
    params = jnp.ones(1 << 17, jnp.bfloat16)
    moved = 1 - np.float32(jax.jit(lambda p: step(tx, p, p))(params)).mean()
    assert moved == pytest.approx(5e-4, rel=0.05)


def test_the_pass_looks_into_jit_and_cond():
    inner = optax.GradientTransformation(SGD.init, jax.jit(SGD.update))
    tx = quantopt.in_place(optax.apply_if_finite(inner, 1))
    assert_close(jax.jit(lambda p: step(tx, p, p))(STACK), STACK / 2)
    assert quantopt.explain(inner, STACK).leaves[0].in_place


def test_a_scan_and_a_checkpoint_can_be_rewritten():
    def loss(stack, x):
        layer = jax.checkpoint(lambda i, x: jnp.tanh(x @ stack[i]))
        return lax.fori_loop(0, len(stack), layer, x).sum()

    early, x = quantopt.step_in_backward(loss, SGD), normal((2, 128))
    assert early.explain(STACK, x).leaves[0].when == "layer by layer"
    found = jax.jit(early)(STACK, SGD.init(STACK), x)[0]
    assert_close(found, STACK - 0.5 * jax.grad(loss)(STACK, x))


def test_an_equation_names_its_transformation():
    tx = optax.MultiSteps(optax.chain(SGD, optax.ema(0.9)), 2)
    assert "optax.ema gets" in str(quantopt.explain(tx, STACK.astype(jnp.bfloat16)))


def test_an_equation_names_our_transformation():
    tx = optax.chain(optax.MultiSteps(SGD, 2), quantopt.clip_by_global_norm(1.0))
    assert "from quantopt.clip_by" in str(quantopt.explain(tx, STACK.astype(jnp.bfloat16)))


def test_paged_state_is_paired_within_its_memory():
    tx = quantopt.sgd8bit(0.5, 0.9, paged=True)
    swapped = jax.jit(lambda a, b: (a + 1, tx.update(STACK, b)[1]), donate_argnums=1)
    ones = swapped(jnp.zeros(STACK.shape, jnp.int8), tx.init(STACK))[0]
    assert ones.sharding.memory_kind == "device" and (ones == 1).all()


def test_vmap_and_grad_of_a_step():
    assert_close(jax.jit(jax.vmap(lambda p: step(SGD, p, p)))(STACK), STACK / 2)
    slope = jax.grad(lambda p: step(quantopt.sgd(0.5), p, p).sum())(STACK)
    assert (slope == 0.5).all()


def test_a_step_on_automatic_mesh_axes():
    mesh = jax.sharding.Mesh(jax.devices()[:4], "x")
    params = jax.device_put(STACK, jax.NamedSharding(mesh, jax.P("x")))
    compiled = jax.jit(lambda p: step(SGD, p, p)).lower(params).compile()
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(params), STACK / 2)


def test_lowering_knows_that_it_is_for_export():
    call._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="export"):
        exported = jax.export.export(jax.jit(lambda p: step(SGD, p, p)))(STACK)
    assert_close(exported.call(STACK), STACK / 2)
