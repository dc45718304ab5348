"""Keeps a moving average of the weights, as its distance from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from quantopt._engine import checks, links
from quantopt._engine.moments import decoded, shapes_by_path
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.storage import Codec, Storage
from quantopt._trees import Flat
from quantopt.ops import rules
from quantopt.optimizers.scaling import value_at


class EmaWeightsState(NamedTuple):
    """State of :func:`~quantopt.ema_weights`.

    Attributes:
        inner_state: The state of the wrapped transformation.
        distance: Its ``mu`` is the average minus the weights. That is small, so rounding it costs
            little, where an average that was itself rounded would stall.
    """

    inner_state: optax.OptState
    distance: Any


def ema_weights(
    tx: optax.GradientTransformation, decay: optax.ScalarOrSchedule, codec: Codec = "8bit"
) -> optax.GradientTransformationExtraArgs:
    """``tx``, also keeping an exponential moving average of the weights.

    The average starts at the first weights, and after each step it becomes
    ``decay * average + (1 - decay) * weights``. Read it with :func:`get_ema_weights`. It follows
    the updates that ``tx`` returns, so put everything that changes them inside ``tx``. If you set
    the weights by other means, the average moves with them.

    Args:
        tx: Any transformation.
        decay: Share of the average carried to the next step, a number or a schedule.
        codec: How the average's distance from the weights is stored, as for an optimizer's moments.

    Examples:
        >>> tx, params = quantopt.ema_weights(optax.sgd(1.0), decay=0.75), jnp.ones(8192)
        >>> params, state = quantopt.apply_gradients(tx, params, tx.init(params), params)
        >>> float(params[0]), round(float(quantopt.get_ema_weights(state, params).mean()), 2)
        (0.0, 0.75)
    """
    checks.transformation("tx", tx)
    checks.fractions(**{} if callable(decay) else {"decay": decay})
    tx = links.with_extra_args(tx)

    def scalars(count: jax.Array) -> rules.Average.Scalars:
        kept = value_at(decay, count)
        return rules.Average.Scalars(0.0, 0.0, kept, -kept)

    average = FusedOptimizer(rules.Average(), scalars, Storage(codec), "auto", only_moments=True)

    def init(params: optax.Params) -> EmaWeightsState:
        return EmaWeightsState(tx.init(params), average.init(params))

    def update(
        updates: optax.Updates, state: EmaWeightsState, params: Any = None, **extra: Any
    ) -> tuple[optax.Updates, EmaWeightsState]:
        leaves = links.match_params("ema_weights", updates, params)[1]
        updates, inner = tx.update(updates, state.inner_state, params, **extra)
        flat = Flat.of(updates)
        moves = flat.rebuild(list(map(_move, leaves, flat.leaves)))
        return updates, EmaWeightsState(inner, average.update(moves, state.distance)[1])

    return links.named("ema_weights", init, update)


def _move(param: Any, update: Any) -> jax.Array | None:
    """Returns how far a weight really goes, once its dtype has rounded the step."""
    if param is None:
        return None
    if update is None:
        return jnp.zeros_like(param)
    old = jnp.asarray(param, jnp.promote_types(param.dtype, jnp.float32))
    precision = jnp.finfo(param.dtype)
    # Not a cast there and back, which XLA may leave out.
    new = lax.reduce_precision(
        optax.apply_updates(param, update).astype(old.dtype), 11, precision.nmant
    )
    return (new - old).astype(param.dtype)


def get_ema_weights(state: optax.OptState, params: optax.Params) -> optax.Params:
    """Returns the average that :func:`ema_weights` keeps, with the dtypes of ``params``.

    Args:
        state: A state with one ``ema_weights`` somewhere inside it.
        params: The current weights, which belong to that state.
    """

    def is_average(node: Any) -> bool:
        return isinstance(node, EmaWeightsState)

    found = list(filter(is_average, jax.tree.leaves(state, is_leaf=is_average)))
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} averages of the weights. Pass a state, or the part of "
            "one, that holds exactly one ema_weights."
        )
    distances = Flat.of(decoded(found[0].distance, shapes_by_path(params)).mu).by_path()
    flat = Flat.of(params)
    return flat.rebuild(
        [
            param if distances.get(path) is None else optax.apply_updates(param, distances[path])
            for path, param in flat.by_path().items()
        ]
    )
