"""Muon."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from quantopt._engine import checks
from quantopt._engine.optimizer import FusedOptimizer
from quantopt._engine.placement import Shardings
from quantopt._engine.storage import Codec, Storage
from quantopt._trees import Flat, Mask
from quantopt.ops import rules
from quantopt.ops.backends.base import BackendName
from quantopt.optimizers.adam import adamw
from quantopt.optimizers.naming import eight_bit, optimizer
from quantopt.optimizers.orthogonalize import Orthogonalizer
from quantopt.optimizers.scaling import bias_correction, rate_and_decay, value_at
from quantopt.optimizers.stages import RoundingName, in_stages, plain_step


def _numbers_of(given: Any, params: optax.Params) -> Any:
    """Returns a tree like ``params`` with each leaf's dimension numbers, or "adam" for none."""
    kind = optax.contrib.MuonDimensionNumbers
    if given is None:
        return jax.tree.map(lambda param: kind() if jnp.ndim(param) == 2 else "adam", params)
    return jax.tree.map(
        lambda numbers, part: jax.tree.map(lambda _: numbers or "adam", part),
        given(params) if callable(given) else given,
        params,
        is_leaf=lambda node: node is None or isinstance(node, kind),
    )


def _momentum(
    beta: ArrayLike, nesterov: bool, storage: Storage, backend: BackendName
) -> optax.GradientTransformationExtraArgs:
    """Returns the bias-corrected momentum, before it is rounded to codes."""
    checks.fractions(beta=beta)

    def scalars(count: jax.Array) -> rules.Average.Scalars:
        b, t = value_at(beta, count), count.astype(jnp.float32) + 1
        m_weight = b / bias_correction(b, t + 1) if nesterov else 1 / bias_correction(b, t)
        g_weight = (1 - b) / bias_correction(b, t) if nesterov else 0.0
        return rules.Average.Scalars(m_weight * b, m_weight * (1 - b) + g_weight, b, 1 - b)

    optax_state = optax.contrib.MuonState
    fused = FusedOptimizer(rules.Average(), scalars, storage, backend, optax_state=optax_state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        # Without the parameters, a float16 gradient gives float32, where it cannot underflow.
        return fused.update(updates, state, None, **extra)

    return optax.GradientTransformationExtraArgs(fused.init, update)


@optimizer(
    ns_coeffs="The three coefficients of a Newton-Schulz step, three for each step, "
    '``"standard"`` or ``"dion"``.',
    ns_steps="The number of Newton-Schulz steps.",
    beta="Share of the momentum carried to the next step.",
    eps="Added to a matrix's norm, and to the root of AdamW's second moment.",
    weight_decay="Decoupled weight decay of the matrices, a number or a schedule.",
    weight_decay_mask="Boolean pytree, or a function giving one, of the matrices to decay.",
    adaptive="Scale each leaf's direction by its inner product with the momentum.",
    preconditioning='How a matrix is scaled first: ``"frobenius"``, ``"spectral"``, ``"aol"`` or '
    '``"schatten"``.',
    adam_b1="AdamW's ``b1``.",
    adam_b2="AdamW's ``b2``.",
    adam_eps_root="AdamW's ``eps_root``.",
    adam_weight_decay="AdamW's ``weight_decay``.",
    adam_learning_rate="AdamW's rate, by default ``learning_rate``.",
    muon_weight_dimension_numbers="A tree, or a function giving one, of "
    "``optax.contrib.MuonDimensionNumbers`` for the leaves to orthogonalise and ``None`` for "
    "AdamW's. By default every leaf with two axes is orthogonalised, and stacked layers are not.",
    consistent_rms="If given, each matrix's direction is scaled to about this root mean square.",
)
def muon(
    learning_rate: optax.ScalarOrSchedule,
    ns_coeffs: Any = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Literal["frobenius", "spectral", "aol", "schatten"] = "frobenius",
    adam_b1: ArrayLike = 0.9,
    adam_b2: ArrayLike = 0.999,
    adam_eps_root: ArrayLike = 0.0,
    adam_weight_decay: optax.ScalarOrSchedule = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: ArrayLike | None = None,
    rounding: RoundingName = "stochastic",
    codec: Codec = "float32",
    backend: BackendName = "auto",
    paged: bool = False,
    shardings: Shardings = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon: each matrix follows its orthogonalised momentum, and other leaves follow AdamW.

    The matrices of a stack are orthogonalised one at a time, in float32.

    $args

    Examples:
        >>> params = {"kernel": jnp.eye(64), "bias": jnp.ones(64)}
        >>> tx = quantopt.$name(0.25)
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> round(float(updates["kernel"][0, 0]), 1), round(float(updates["bias"][0]), 1)
        (-0.2, -0.4)

    References:
        Jordan et al., 2024, https://kellerjordan.github.io/posts/muon/.
    """
    storage = Storage(codec, mu_dtype, paged=paged, shardings=shardings)
    orthogonalize = Orthogonalizer(
        ns_coeffs, ns_steps, eps, adaptive, preconditioning, consistent_rms
    )
    momentum = _momentum(beta, nesterov, storage, backend)
    step = plain_step(
        rate_and_decay(learning_rate, weight_decay, weight_decay_mask), storage, backend
    )
    adam = adamw(
        learning_rate if adam_learning_rate is None else adam_learning_rate,
        adam_b1,
        adam_b2,
        eps,
        adam_eps_root,
        mu_dtype,
        adam_weight_decay,
        nesterov=nesterov,
        rounding=rounding,
        codec=codec,
        backend=backend,
        paged=paged,
        shardings=shardings,
    )

    def for_tree(tree: optax.Params) -> optax.GradientTransformationExtraArgs:
        numbers = _numbers_of(muon_weight_dimension_numbers, tree)
        kind = optax.contrib.MuonDimensionNumbers
        listed = jax.tree.leaves(numbers, is_leaf=lambda node: isinstance(node, kind))
        labels = ["adam" if each == "adam" else "muon" for each in listed]

        def directions(updates: optax.Updates, params: Any) -> optax.Updates:
            flat, axes = Flat.of(updates), (each for each in listed if each != "adam")
            pairs = zip(flat.paths, flat.leaves, strict=True)
            return flat.rebuild(
                [x if x is None else orthogonalize(path, x, next(axes)) for path, x in pairs]
            )

        matrices = in_stages(momentum, optax.stateless(directions), step, rounding=rounding)
        stages = {"muon": matrices, "adam": adam}
        return optax.partition(
            stages, lambda _: jax.tree.unflatten(jax.tree.structure(tree), labels)
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return for_tree(updates).update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(
        lambda params: for_tree(params).init(params), update
    )


muon8bit = eight_bit(muon)
