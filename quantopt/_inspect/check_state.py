"""Checks a restored state against its optimizer."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from quantopt._engine import checks
from quantopt._engine.moments import our_states
from quantopt._engine.owners import abstract_init
from quantopt._engine.storage import CONVERT, ArraySpec
from quantopt._inspect import validity
from quantopt._trees import Flat
from quantopt.state import Variant, check_format, variant_of


def check_state(
    state: optax.OptState, tx: optax.GradientTransformation, params: optax.Params
) -> None:
    """Raises if ``state`` was cast, padded, edited as codes or written under another codec.

    A jitted step sees only shapes and dtypes, and a checkpoint library may cast or pad arrays to
    match its target. This looks at the values too. Call it after each restore, outside ``jit``.

    Args:
        state: What should be the state of ``tx``.
        tx: The optimizer.
        params: The parameters, or their shapes.

    Examples:
        >>> tx, params = quantopt.adam8bit(1e-3), jnp.ones(8192)
        >>> _, state = tx.update(params, tx.init(params))
        >>> quantopt.check_state(state, tx, params)
        >>> quantopt.check_state(optax.tree.cast(state, jnp.float32), tx, params)
        Traceback (most recent call last):
        ValueError: The state holds float32[8192] at [0].mu, where tx has int8[8192]. ...
    """
    checks.transformation("tx", tx)
    shapes, owners = abstract_init(tx, params)
    fresh = Flat.of(shapes)
    for each in our_states(state):
        check_format(each)
    found = fresh.match(state, "the state of tx", "this state", CONVERT, name=keystr)
    pairs = zip(found.paths, found.leaves, fresh.leaves, strict=True)
    wrong = [(path, a, b) for path, a, b in pairs if not _fits(a, b)]
    if wrong:
        path, *arrays = max(wrong, key=lambda each: getattr(each[2], "size", 0))
        ours, theirs = (
            x if x is None else ArraySpec(jnp.shape(x), jnp.result_type(x)) for x in arrays
        )
        raise ValueError(
            f"The state holds {ours} at {keystr(path)}, where tx has {theirs}. {CONVERT}"
        )
    validity.check_values(state, params)
    for each, owner in zip(our_states(state), owners, strict=False):
        if owner.variant is not Variant.UNSAID:
            owner.variant.check(variant_of(each))


def _fits(array: Any, expected: Any) -> bool:
    """Other transformations' floats may change their dtype as they step."""
    if array is None or expected is None:
        return array is expected
    dtypes = [jax.typeof(array).dtype, expected.dtype]
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes)
    return jnp.shape(array) == expected.shape and (floats or dtypes[0] == dtypes[1])
