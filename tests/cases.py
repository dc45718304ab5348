"""The table of optimizers, back ends and codecs that the tests share, and helpers to run them."""

import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from kernel_cases import normal

import quantopt
from quantopt.ops import rules
from quantopt.ops.codec.layout import Layout
from quantopt.ops.quantized import decode_array

BACKENDS = ["cpu", "xla"]
CODECS = ["8bit", "4bit"]
PATHS = ["update", "apply_gradients"]


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One of our optimizers, its Optax twin if it has one, and arguments that both take.

    Attributes:
        rule: The recurrence, which names the moments and says how they are coded.
        core: Whether it stands for its rule in tests too costly to run on every case.
        minimizes: In one case of each optimizer, arguments with which it finds a bowl's minimum.
        tolerance: Allowed error against the twin, as a share of a leaf's largest value.
    """

    name: str
    ours: Callable[..., optax.GradientTransformation]
    twin: Callable[..., optax.GradientTransformation] | None
    rule: rules.Rule | None
    kwargs: dict[str, Any]
    core: bool = False
    minimizes: dict[str, Any] | None = None
    tolerance: float = 2e-5

    def make(self, **overrides):
        return self.ours(**self.kwargs | overrides)

    def make_twin(self, **overrides):
        return self.twin(**self.kwargs | overrides)

    @property
    def no_decay(self):
        """The overrides that turn weight decay off."""
        return {"weight_decay": 0.0} if "weight_decay" in self.kwargs else {}


def _matrices(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


_RATE = optax.warmup_cosine_decay_schedule(0.0, 1e-2, 10, 100, 1e-3)
_DECAY = optax.linear_schedule(0.5, 0.0, 80)
_PREFIX = {"dense": True, "scale": False}  # A prefix of `make_params()`.
_BRISK = {"learning_rate": 0.05}
_FADING = {"learning_rate": optax.linear_schedule(0.02, 0, 1500)}
_OPENAI = _BRISK | {"schedule": "warmup_linear", "warmup": 0.1, "t_total": 1500}
_LION, _ADAM = rules.Lion(), rules.Adam()
_MOMENTUM, _NESTEROV = rules.Momentum(), rules.Momentum(nesterov=True)

# fmt: off
TABLE = [
    Case("lion", quantopt.lion, optax.lion, _LION,
         {"learning_rate": 1e-2, "weight_decay": 0.1}, core=True,
         minimizes={"learning_rate": optax.linear_schedule(0.02, 0, 1500), "weight_decay": 1e-4}),
    Case("scale_by_lion-smooth", quantopt.scale_by_lion, optax.scale_by_lion,
         rules.Lion(sign=False), {"mode": "smooth"}),
    Case("lion-schedules-mask", quantopt.lion, optax.lion, _LION,
         {"learning_rate": _RATE, "b1": 0.8, "b2": 0.95, "weight_decay": _DECAY,
          "mask": _matrices}),
    Case("scale_by_lion", quantopt.scale_by_lion, optax.scale_by_lion, _LION, {}),
    Case("descent", quantopt.sgd, optax.sgd, rules.Descent(), {"learning_rate": _RATE}),
    Case("sgd", quantopt.sgd, optax.sgd, _MOMENTUM,
         {"learning_rate": 1e-2, "momentum": 0.9}, core=True,
         minimizes={"learning_rate": 0.01, "momentum": 0.9}),
    Case("sgd-nesterov", quantopt.sgd, optax.sgd, _NESTEROV,
         {"learning_rate": _RATE, "momentum": 0.8, "nesterov": True}),
    Case("trace", quantopt.trace, optax.trace, _NESTEROV, {"decay": 0.7, "nesterov": True}),
    Case("adam-nesterov-eps_root", quantopt.adam, optax.adam, _ADAM,
         {"learning_rate": 1e-2, "b1": 0.8, "b2": 0.95, "eps": 0.1, "eps_root": 0.3,
          "nesterov": True}, minimizes=_BRISK),
    Case("adamw", quantopt.adamw, optax.adamw, _ADAM,
         {"learning_rate": 1e-2, "weight_decay": 0.1}, core=True, minimizes=_BRISK),
    Case("adamw-schedules-prefix", quantopt.adamw, optax.adamw, _ADAM,
         {"learning_rate": _RATE, "weight_decay": _DECAY, "mask": _PREFIX}),
    Case("scale_by_adam", quantopt.scale_by_adam, optax.scale_by_adam, _ADAM, {}),
    Case("amsgrad", quantopt.amsgrad, optax.amsgrad, rules.Adam(amsgrad=True),
         {"learning_rate": 1e-2}, minimizes=_BRISK),
    Case("radam", quantopt.radam, optax.radam, _ADAM, {"learning_rate": 1e-2}, minimizes=_BRISK),
    Case("adabelief", quantopt.adabelief, optax.adabelief, rules.Adam(belief=True),
         {"learning_rate": 1e-2}, minimizes=_BRISK),
    Case("adabelief-amsgrad", quantopt.adabelief, None, rules.Adam(belief=True, amsgrad=True),
         {"learning_rate": 1e-2, "amsgrad": True}),
    Case("openai_adam", quantopt.openai_adam, None, _ADAM, _OPENAI, minimizes=_OPENAI),
    Case("ademamix", quantopt.ademamix, optax.contrib.ademamix, rules.Ademamix(),
         {"learning_rate": 1e-2, "b3": 0.99, "weight_decay": 0.1},
         minimizes=_FADING | {"b3": 0.95}),
    Case("rmsprop", quantopt.rmsprop, optax.rmsprop, rules.Rms(),
         {"learning_rate": 1e-2, "initial_scale": 0.5}, minimizes=_FADING),
    Case("adagrad", quantopt.adagrad, optax.adagrad, rules.Rms(adagrad=True),
         {"learning_rate": 1e-2}, minimizes={"learning_rate": 0.5}),
    # These take several stages, so test_staged_twins.py compares them with their twins.
    Case("lamb", quantopt.lamb, None, None, {}, minimizes=_FADING),
    Case("lars", quantopt.lars, None, None, {}, minimizes=_FADING | {"trust_coefficient": 0.1}),
    Case("muon", quantopt.muon, None, None, {}, minimizes=_BRISK),
]
# fmt: on
CASES = [case for case in TABLE if case.twin]
BY_NAME = {case.name: case for case in TABLE}
OPTIMIZERS = {case.ours.__name__: case.minimizes for case in TABLE if case.minimizes}
BY_RULE = {c.rule: c for c in TABLE[::-1] if c.rule} | {c.rule: c for c in TABLE if c.core}
CORE = [case for case in CASES if case.core]


def each_case(cases):
    """Runs a test once for each of these cases."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_codec = pytest.mark.parametrize("codec", CODECS)
each_path = pytest.mark.parametrize("path", PATHS)


def make_params():
    """Returns a tree with one leaf that is large enough for codes and ends in short blocks."""
    dense = {"kernel": normal((21, 203), 1), "bias": normal((7,), 2)}
    return {"dense": dense, "scale": normal((), 3)}


def noise_like(tree, steps=None, seed=100):
    """Returns gradients for ``tree``; with ``steps``, that many along a new first axis."""
    leaves, treedef = jax.tree.flatten(tree)
    lead = () if steps is None else (steps,)
    return treedef.unflatten(
        normal(lead + leaf.shape, seed + i, leaf.dtype) for i, leaf in enumerate(leaves)
    )


def init(tx, params):
    """``tx.init`` in one compilation, where running it eagerly takes one for each array."""
    return jax.jit(tx.init)(params)


def step(tx, path, grads, state, params, **extra):
    """Returns the new parameters and state, through one of ``PATHS``."""
    if path == "apply_gradients":
        return quantopt.apply_gradients(tx, grads, state, params, **extra)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


class Run(NamedTuple):
    """The last parameters and state, and every step's updates if the path gives any."""

    params: Any
    state: Any
    updates: Any


def scan(tx, params, grads, path="update", state=None, **extra):
    """Takes one step for each entry along the first axis of ``grads``."""

    def body(carry, g):
        params, state = carry
        if path != "update":
            return step(tx, path, g, state, params, **extra), None
        updates, state = tx.update(g, state, params, **extra)
        return (optax.apply_updates(params, updates), state), updates

    carry, updates = lax.scan(body, (params, tx.init(params) if state is None else state), grads)
    return Run(*carry, updates)


def runner(tx, path="update", **extra):
    """Returns :func:`scan` of ``(params, grads)``, compiled once, with NumPy results."""
    jitted = jax.jit(functools.partial(scan, tx, path=path, **extra))
    return lambda params, grads: jax.device_get(jitted(params, grads))


def run(tx, params, grads, path="update", **extra):
    """Compiles and runs :func:`scan`."""
    return runner(tx, path, **extra)(params, grads)


def inner(state):
    """Returns the first state with moments or a count, ours or Optax's, from inside any chains."""
    return state if hasattr(state, "_fields") else next(s for s in map(inner, state) if s)


def is_coded(array):
    return jnp.issubdtype(array.dtype, jnp.integer)


def decode(codes, meta, kind, shape=None):
    """Returns the values of one stored moment. Adam's first is a ratio: see :func:`moments`."""
    layout = Layout.read(shape or codes.shape, codes.shape, meta.shape)
    return np.asarray(decode_array(codes, meta, layout, kind))


def moments(rule, state, leaf=lambda tree: tree, shape=None):
    """Returns one coded leaf's moments by name, as the twin would hold them."""
    state = inner(state)
    values = tuple(
        decode(leaf(getattr(state, name)), leaf(getattr(state, f"{name}_meta")), kind, shape)
        for name, kind in rule.moments.items()
    )
    return dict(zip(rule.moments, map(np.asarray, rule.from_coded(values)), strict=True))


def relative_error(actual, expected):
    """Returns the root mean square of the difference, over that of ``expected``."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    leaves = jax.tree.leaves_with_path(actual)
    for (path, a), e in zip(leaves, jax.tree.leaves(expected), strict=True):
        a, e, name = np.asarray(a), np.asarray(e), jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (e.shape, e.dtype), name
        yield a, e, name


def assert_close(actual, expected, tolerance=2e-5):
    """Checks two finite trees, to ``tolerance`` times each leaf's largest magnitude."""
    for a, e, name in _pairs(actual, expected):
        a, e = a.astype(np.float64), e.astype(np.float64)
        assert np.isfinite(e).all(), name
        limit = tolerance * np.abs(e).max(initial=0)
        np.testing.assert_allclose(a, e, rtol=0, atol=limit, err_msg=name)


def assert_identical(actual, expected):
    """Checks that two trees hold the same bits."""
    for a, e, name in _pairs(actual, expected):
        bits = f"u{a.itemsize}"
        np.testing.assert_array_equal(a.view(bits), e.view(bits), err_msg=name)


def in_new_process(script, **env):
    """Runs Python source that may import this module, and returns what it printed."""
    here = Path(__file__).parent
    search = [str(here), str(here.parent / "tools"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(search), "JAX_PLATFORMS": "cpu"} | env
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def temporaries(tx, params):
    """Returns a donated step's temporaries beyond its gradients, over the parameters' bytes."""

    def step(params, state):
        return quantopt.apply_gradients(tx, jax.tree.map(jnp.sin, params), state, params)

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params))
    size = sum(x.size * x.dtype.itemsize for x in params)
    return lowered.compile().memory_analysis().temp_size_in_bytes / size - 1
