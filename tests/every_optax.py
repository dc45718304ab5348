"""Every optimizer in ``optax`` and ``optax.contrib``, found by its signature."""

import functools
import inspect

import jax.numpy as jnp
import optax

_RATES = {"learning_rate", "max_learning_rate"}
_REQUIRED = {
    "sgd": {"momentum": 0.9},
    "noisy_sgd": {"key": 0},
    "lbfgs": {"linesearch": None},
    "dpsgd": None,  # It takes a gradient for each example.
    "optimistic_adam": None,  # Deprecated.
    "scale_by_learning_rate": None,
}


def _builders():
    for module in optax, optax.contrib:
        for name in dir(module):
            build = getattr(module, name)
            if not (inspect.isfunction(build) or isinstance(build, functools.partial)):
                continue
            first = next(iter(inspect.signature(build).parameters), None)
            options = _REQUIRED.get(name, {})
            if first in _RATES and options is not None and not name.startswith(("_", "scale_by")):
                yield name, functools.partial(build, 1e-2, **options)


EVERY_OPTAX = dict(_builders())


def with_extras(tx, grads, state, params, loss=lambda params: optax.tree.norm(params) ** 2):
    """Calls ``update`` with the loss and its function, which a few optimizers need."""
    tx = optax.with_extra_args_support(tx)
    return tx.update(grads, state, params, value=jnp.asarray(loss(params)), obj_fn=loss)
