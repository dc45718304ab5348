"""The wrappers and the trainers through which a step must stay in place.

The tests compile them for the CPU, and ``compile_gpu.py`` for an H100. Each recipe is for
parameters with the keys ``a``, ``b`` and ``c``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

import quantopt


def nbytes(tree: Any) -> int:
    """Returns the bytes of a tree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _by_key(**values: Any) -> Callable[[Any], Any]:
    """Returns a function that labels each leaf by the key that it lies under."""

    def label(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        keys = jax.tree_util.keystr(path, simple=True, separator=" ").split()
        return next(values[key] for key in keys if key in values)

    return lambda params: jax.tree.map_with_path(label, params)


def _adamw(**options: Any) -> optax.GradientTransformation:
    return quantopt.adamw8bit(1e-2, **options)


def _partition(**options: Any) -> optax.GradientTransformation:
    groups = {"adam": _adamw(**options), "lion": quantopt.lion8bit(1e-3, **options)}
    return optax.partition(groups, _by_key(a="adam", b="lion", c="adam"))


def _frozen(**options: Any) -> optax.GradientTransformation:
    freeze = optax.freeze(_by_key(a=False, b=True, c=False))
    return optax.chain(_adamw(**options), freeze)


def _injected(**options: Any) -> optax.GradientTransformation:
    build = optax.inject_hyperparams(quantopt.adamw8bit, hyperparam_dtype=jnp.float32)
    return build(optax.linear_schedule(1e-2, 0, 10), **options)


def _master(**options: Any) -> optax.GradientTransformation:
    return quantopt.in_place(optax.chain(_adamw(**options), quantopt.master_weights()))


def _everything(**options: Any) -> optax.GradientTransformation:
    links = quantopt.clip_by_global_norm(1.0), _partition(**options)
    return quantopt.apply_if_finite(optax.chain(*links), 3)


RECIPES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "chain": lambda **options: optax.chain(optax.identity(), _adamw(**options)),
    "partition": _partition,
    "masked": lambda **options: optax.masked(_adamw(**options), _by_key(a=True, b=True, c=False)),
    "inject_hyperparams": _injected,
    "freeze": _frozen,
    "master_weights": _master,
    "clipping": lambda **options: optax.chain(quantopt.clip_by_global_norm(1.0), _adamw(**options)),
    "apply_if_finite": lambda **options: quantopt.apply_if_finite(_adamw(**options), 3),
    "everything": _everything,
}

Step = tuple[Any, Any, Any]
"""A jitted function of what a trainer holds and of gradients, and then those two arguments."""


def train_state_step(tx: optax.GradientTransformation, params: Any, abstract: bool = True) -> Step:
    """Steps through Flax's ``TrainState``."""

    def create(params: Any) -> TrainState:
        state = TrainState.create(apply_fn=None, params=params, tx=tx)
        return state.replace(step=jnp.int32(0))

    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    return step, jax.eval_shape(create, params) if abstract else create(params), params


def nnx_step(tx: optax.GradientTransformation, params: Any) -> Step:
    """Steps through ``nnx.Optimizer``."""

    class Model(nnx.Module):
        def __init__(self, params: Any) -> None:
            for key, param in params.items():
                setattr(self, key, nnx.data(jax.tree.map(nnx.Param, param)))

    def create(params: Any) -> Any:
        model = Model(params)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return (model, optimizer), nnx.state(model)

    def step(held: Any, grads: Any) -> Any:
        model, optimizer = held
        optimizer.update(model, grads)
        return held

    return jax.jit(step, donate_argnums=0), *jax.eval_shape(create, params)


def equinox_step(tx: optax.GradientTransformation, params: Any) -> Step:
    """Steps an Equinox module with ``apply_gradients``."""

    class Model(eqx.Module):
        a: Any
        b: Any
        c: Any

    def step(held: Any, grads: Model) -> Any:
        return quantopt.apply_gradients(tx, grads, held[1], held[0])

    model = Model(**params)
    return jax.jit(step, donate_argnums=0), (model, jax.eval_shape(tx.init, model)), model


TRAINERS = {"TrainState": train_state_step, "nnx.Optimizer": nnx_step, "Equinox": equinox_step}
