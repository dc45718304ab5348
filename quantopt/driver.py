"""The only ``init`` and ``update``: walks the trees and hands each leaf to a kernel."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from quantopt import checks, paging, placement
from quantopt.clipping import norm_factor
from quantopt.combine import STOCHASTIC, Fused
from quantopt.ops import dispatch, stochastic
from quantopt.ops.rules import Rule
from quantopt.ops.step import Common, Kernel, Operands, Plan, Results, to_update
from quantopt.state import BY_MOMENTS, FORMAT_VERSION, check_format
from quantopt.storage import CONVERT, Storage
from quantopt.trees import Flat, as_float_array, leaf_name, mask_leaves

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class Pace(NamedTuple):
    """What happens before and after the rule.

    Attributes:
        scalars: Takes the number of steps made so far and whether a leaf decays.
        decay: Whether any leaf decays: ``None``, ``"coupled"`` (through the gradient) or
            ``"decoupled"``.
        mask: The user's mask of the leaves that decay.
        max_norm: Each leaf's gradient is clipped to this norm, if it is positive.
        loss_scale: For a step that is given none.
    """

    scalars: Callable[[jax.Array, bool], Common] = lambda count, decays: Common()
    decay: str | None = None
    mask: Any = None
    max_norm: Any = None
    loss_scale: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Driver:
    """One optimizer.

    Attributes:
        rule: The recurrence.
        scalars: Takes the number of steps made so far, and returns the rule's scalars.
        storage: How moments are kept.
        backend: The user's ``backend``.
        pace: Rate and decay. By default the update is the direction.
    """

    rule: Rule
    scalars: Callable[[jax.Array], Sequence[Any]]
    storage: Storage
    backend: str
    pace: Pace = dataclasses.field(default_factory=Pace)

    def __post_init__(self) -> None:
        dispatch.check_backend(self.backend)

    def transformation(self) -> Fused:
        """Returns the Optax face of this optimizer."""
        return Fused.of(self.init, self.update, self.apply)

    def init(self, params: optax.Params) -> Any:
        """Returns the state before the first step."""
        flat, names = Flat.of(params), list(self.rule.moments)
        kinds = list(self.rule.moments.values())
        leaves = list(map(_param, flat.paths, flat.leaves))
        stores = [
            None if p is None else self.storage.for_leaf(path, p, kinds)
            for path, p in zip(flat.paths, leaves, strict=True)
        ]

        def tree_of(specs: list[Any]) -> Any:
            pairs = zip(leaves, specs, strict=True)
            arrays = [spec and placement.zeros(param, *spec) for param, spec in pairs]
            if self.storage.paged:
                arrays = paging.to_host(arrays)
            return placement.fit_boxes(flat.rebuild(arrays), params)

        fields = {}
        for i, name in enumerate(names):
            fields[name] = tree_of([s and s.values[i] for s in stores])
            metas = [s and s.meta for s in stores]
            fields[f"{name}_meta"] = tree_of(metas) if self.storage.has_meta else None
        return BY_MOMENTS[tuple(names)](
            count=jnp.zeros((), jnp.int32),
            format=jnp.full(FORMAT_VERSION, FORMAT_VERSION, jnp.uint8),
            **fields,
        )

    def update(
        self, updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, Any]:
        """Returns the updates and the new state. Of the extra arguments it reads ``loss_scale``."""
        return self._step(updates, state, params, extra.get("loss_scale"), Plan(self.rule))

    def apply(
        self, grads: optax.Updates, state: Any, params: optax.Params, **extra: Any
    ) -> tuple[optax.Params, Any]:
        """Returns the new parameters and state."""
        asked = Plan(self.rule, in_place=True, stochastic=extra.get(STOCHASTIC, False))
        return self._step(grads, state, params, extra.get("loss_scale"), asked)

    def _step(
        self, grads: Any, state: Any, params: Any, loss_scale: Any, asked: Plan
    ) -> tuple[Any, Any]:
        if params is None and self.pace.decay:
            raise ValueError(
                "Weight decay needs the parameters, but params is None. Call "
                "update(grads, state, params), or set weight_decay=0."
            )
        flat = Flat.of(grads)
        size = len(flat.leaves)
        fix = "Pass gradients with the structure of the parameters."
        flat_params = None if params is None else flat.match(params, "the gradients", "params", fix)
        trees = self._flatten_state(state, flat)
        decays = [self.pace.decay is not None] * size
        if self.pace.decay and self.pace.mask is not None:
            decays = mask_leaves(self.pace.mask, params)
        scalars = self._scalars(state.count, loss_scale, sorted(set(decays)))
        count = state.count.astype(jnp.uint32)

        names = list(self.rule.moments)
        metas = [f"{name}_meta" for name in names] if self.storage.has_meta else []
        run: Kernel = functools.partial(dispatch.fused_step, backend=self.backend)
        if self.storage.paged:
            run = paging.Pager(run)
        outs = []
        for i, (path, grad) in enumerate(zip(flat.paths, flat.leaves, strict=True)):
            param = None if flat_params is None else flat_params.leaves[i]
            if grad is None:
                outs.append(param if asked.in_place else None)
                continue
            common, vector = scalars[decays[i]]
            moments, meta = (tuple(trees[f].leaves[i] for f in fields) for fields in (names, metas))
            x = Operands(vector, count, *_check_leaf(path, grad, param, params), moments, meta)
            new = self._step_leaf(run, path, x, common, decays[i], asked)
            outs.append(new.out)
            for field, leaf in zip(names + metas, new.moments + (new.metas or meta), strict=True):
                trees[field].leaves[i] = leaf

        check_format(state)
        fields = {field: tree.rebuild(tree.leaves) for field, tree in trees.items()}
        state = state._replace(count=optax.safe_increment(state.count), **fields)
        return (flat_params if asked.in_place and flat_params else flat).rebuild(outs), state

    def _scalars(
        self, count: jax.Array, loss_scale: Any, cases: list[bool]
    ) -> dict[bool, tuple[Common, jax.Array]]:
        """Returns the scalars, loose and as an operand, for leaves with decay and without."""
        grad_scale = 1.0 / checks.loss_scale(
            self.pace.loss_scale if loss_scale is None else loss_scale
        )
        own, scalars = self.scalars(count), {}
        for decays in cases:
            common = self.pace.scalars(count, decays)._replace(grad_scale=grad_scale)
            scalars[decays] = (
                common,
                # Not jnp.stack, which fails when vmap maps over an explicit mesh axis.
                jnp.concatenate([jnp.asarray(s, jnp.float32)[None] for s in (*common, *own)]),
            )
        return scalars

    def _step_leaf(
        self, run: Kernel, path: KeyPath, x: Operands, common: Common, decays: bool, asked: Plan
    ) -> Results:
        grad, param = x.grad, x.param
        kinds = list(self.rule.moments.values())
        store = self.storage.for_leaf(
            path, grad if param is None else param, kinds, x.moments[:1] + x.metas[:1]
        )
        store.check(path, x.moments, x.metas)
        if self.pace.max_norm is not None:  # It joins the first scalar, so no copy is made.
            factor = norm_factor(grad, common.grad_scale, self.pace.max_norm)
            x = x._replace(scalars=jnp.concatenate([x.scalars[:1] * factor, x.scalars[1:]]))
        # Kernels compute in float32. Other parameters take the direction in their own precision.
        fused = asked.in_place and param is not None and param.dtype in _KERNEL_DTYPES
        reads_param = fused or (decays and self.pace.decay == "coupled")
        x = x._replace(
            grad=_for_kernel(grad),
            param=_for_kernel(param) if reads_param and param is not None else None,
            metas=x.metas if store.codec else (),
        )
        one_block = store.codec is not None and store.codec.block_size is None
        rounds = asked.stochastic and param is not None and param.dtype in stochastic.HALF_TYPES
        new = run(Plan(self.rule, fused, one_block, rounds), x)
        if fused:
            return new
        dtype = _update_dtype(grad, param)
        direction = new.out.astype(jnp.float64) if dtype == jnp.float64 else new.out
        shrinks = decays and self.pace.decay == "decoupled"
        out = to_update(common, direction, param if shrinks else None)
        if asked.in_place and param is not None:
            return new._replace(out=(param.astype(out.dtype) + out).astype(param.dtype))
        if shrinks and dtype in stochastic.HALF_TYPES:
            # Decay is often below the last place of the step that it is added to. Keep its mean.
            out = stochastic.round_to(out, dtype, x.step_count, salt=stochastic.UPDATE_SALT)
        return new._replace(out=out.astype(dtype))

    def _flatten_state(self, state: Any, grads: Flat) -> dict[str, Flat]:
        names = tuple(self.rule.moments)
        if not isinstance(state, BY_MOMENTS[names]):
            found = f"{type(state).__module__}.{type(state).__name__}"
            raise TypeError(
                f"This optimizer's state is a quantopt {BY_MOMENTS[names].__name__}, got {found}. "
                f"Restore a checkpoint with the result of init as its target. {CONVERT}"
            )
        trees = {}
        for name in names:
            trees[name] = grads.match(getattr(state, name), "the gradients", "the state", CONVERT)
            meta = getattr(state, f"{name}_meta")
            if self.storage.has_meta and meta is not None:
                trees[f"{name}_meta"] = grads.match(meta, "the gradients", "the state", CONVERT)
            elif self.storage.has_meta != (meta is not None) and grads.paths:
                sizes = [jnp.size(leaf) if leaf is not None else 0 for leaf in grads.leaves]
                raise ValueError(
                    f"State for {leaf_name(grads.paths[sizes.index(max(sizes))])} and the other "
                    f"leaves was made with {'float32' if meta is None else 'a blockwise codec'}, "
                    f"but this optimizer has codec={self.storage.codec!r}. {CONVERT}"
                )
        return trees


def _param(path: KeyPath, leaf: Any) -> Any:
    """Checks a parameter for ``init``, which needs only its shape and type."""
    if leaf is None:
        return None
    if isinstance(leaf, jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    return as_float_array(path, leaf, "parameter")


def _check_leaf(
    path: KeyPath, grad: Any, param: Any, params: Any
) -> tuple[jax.Array, jax.Array | None]:
    grad = as_float_array(path, grad, "gradient")
    if params is None:
        return grad, None
    param = as_float_array(path, param, "parameter")
    if param.shape != grad.shape:
        raise ValueError(
            f"{leaf_name(path)} has shape {param.shape}, but its gradient has shape {grad.shape}. "
            "Pass the gradients of these parameters."
        )
    return grad, param


def _for_kernel(x: jax.Array) -> jax.Array:
    return x if x.dtype in _KERNEL_DTYPES else x.astype(jnp.float32)


def _update_dtype(grad: jax.Array, param: jax.Array | None) -> jnp.dtype:
    """The wider of the two types, as in Optax."""
    if param is None:
        # The parameter may be float32, and a small step would underflow in float16.
        return jnp.dtype(jnp.float32) if grad.dtype == jnp.float16 else grad.dtype
    if grad.dtype == param.dtype:
        return grad.dtype
    return jnp.dtype(jnp.float64 if jnp.float64 in (grad.dtype, param.dtype) else jnp.float32)
