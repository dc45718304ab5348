"""The speed tables of the other optimizers, and of stepping in the backward pass."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
import shapes
from contenders import RATE, Optimizer, Workload, jitted, race
from tables import AGAINST_TWIN, Rows, Settings

import quantopt

OTHERS = ("amsgrad", "radam", "adabelief", "ademamix", "rmsprop", "adagrad", "lamb", "lars", "muon")
MUON_SHAPES = [(512, 512), (512, 2048), (2048, 512), (512,)] * 2  # Its matrix products are slow.
LAYERS, WIDTH, TOKENS = 8, 512, 512


def others(settings: Settings) -> Rows:
    """The other optimizers with 8-bit state, in place."""
    yield ["Optimizer", "ms", AGAINST_TWIN, "Peak memory over Optax's"]
    large = settings.workload()
    for name in OTHERS:
        work = Workload.random(MUON_SHAPES) if name == "muon" else large
        twin = (getattr(optax, name, None) or getattr(optax.contrib, name))(RATE)
        ours = Optimizer(name, getattr(quantopt, f"{name}8bit")(RATE))
        field = [jitted(each, work) for each in (Optimizer(name, twin), ours)]
        race(field, settings.rounds)
        times, peaks = ([getattr(c, key) for c in field] for key in ("median", "peak"))
        figures = (
            f"{times[1] * 1e3:.1f}",
            f"{times[0] / times[1]:.2f}",
            f"{peaks[1] / peaks[0]:.2f}",
        )
        yield [f"`{name}8bit`", *figures]


def _loss(layers: list[jax.Array], x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, weights: list[jax.Array]) -> tuple[jax.Array, None]:
        return x + jax.nn.gelu(x @ weights[0]) @ weights[1], None

    return jnp.mean(jax.lax.scan(jax.checkpoint(layer), x, layers)[0] ** 2)


class _InBackward:
    """Has the ``init`` and ``step`` that a contender needs, and takes the batch for gradients."""

    def __init__(self, tx: Any) -> None:
        self.init, self._step = tx.init, quantopt.step_in_backward(_loss, tx)

    def step(self, params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        return self._step(params, state, batch)[:2]


def backward(settings: Settings) -> Rows:
    """step_in_backward beside jax.grad and apply_gradients, on a scanned stack of MLPs."""
    yield ["`adamw8bit`", "ms", "Time over the plain step's", "Peak memory over the plain step's"]
    stacks: shapes.Shapes = [(LAYERS, WIDTH, 4 * WIDTH), (LAYERS, 4 * WIDTH, WIDTH)]
    batch, adamw = jax.random.normal(jax.random.key(0), (TOKENS, WIDTH)), quantopt.adamw8bit(RATE)
    clipped = optax.chain(quantopt.clip_by_global_norm(1.0), adamw)
    for name, tx in {"With no clipping": adamw, "With clipping": clipped}.items():
        plain = Workload(Workload.random(stacks).params, [batch], jax.grad(_loss))
        early = Workload(Workload.random(stacks).params, [batch])
        field = [
            jitted(Optimizer(name, tx, "apply_gradients"), plain),
            jitted(Optimizer(name, _InBackward(tx), "step"), early),
        ]
        race(field, settings.rounds)
        times, peaks = ([getattr(c, key) for c in field] for key in ("median", "peak"))
        yield [
            name,
            f"{times[1] * 1e3:.1f}",
            f"{times[1] / times[0]:.2f}",
            f"{peaks[1] / peaks[0]:.2f}",
        ]
