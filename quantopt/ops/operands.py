"""The arrays that one leaf's step takes and returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from quantopt.ops.codec.layout import Layout

Arrays = tuple[jax.Array, ...]


class SharedScalars(NamedTuple):
    """The scalars of every rule. The rule's own follow them in one float32 vector.

    The rule sees the gradient ``grad_scale * g + l2 * p``, and the update is
    ``-(rate * direction + shrink * p)``. With the defaults, the update is the direction. If
    ``skip`` is not zero, the parameter and the state stay as they were, and the update is zero.
    """

    grad_scale: ArrayLike = 1.0
    l2: ArrayLike = 0.0
    rate: ArrayLike = -1.0
    shrink: ArrayLike = 0.0
    skip: ArrayLike = 0.0


def split_scalars(scalars: Sequence[jax.Array]) -> tuple[SharedScalars, Sequence[jax.Array]]:
    """Returns the shared scalars, and the rule's own."""
    shared = len(SharedScalars._fields)
    return SharedScalars(*scalars[:shared]), scalars[shared:]


def with_scalar(scalars: jax.Array, name: str, change: Any) -> jax.Array:
    """Returns a step's scalars, with ``change`` applied to the shared one of this name."""
    i = SharedScalars._fields.index(name)
    return jnp.concatenate([scalars[:i], change(scalars[i : i + 1]), scalars[i + 1 :]])


class Operands(NamedTuple):
    """What a kernel reads.

    Attributes:
        scalars: The shared scalars and then the rule's, as one float32 vector.
        step_count: The number of steps made so far, as uint32. It seeds the rounding.
        grad: The gradient.
        param: The parameter, or ``None`` if this step does not read it.
        moments: Each moment's float values or codes.
        metas: Each moment's metadata. It is empty for float moments.
        correction: A 16-bit parameter's next 8 bits, as int8, if this step keeps them.
        seed: A uint32 of the leaf's own, so that no two leaves round their outputs alike.
    """

    scalars: jax.Array
    step_count: jax.Array
    grad: jax.Array
    param: jax.Array | None
    moments: Arrays
    metas: Arrays
    correction: jax.Array | None = None
    seed: jax.Array | None = None

    def map_values(self, function: Callable[[Any], Any]) -> Operands:
        """Applies ``function`` to each array that has something for every value or block."""
        fields = ("grad", "param", "moments", "metas", "correction")
        return self._replace(
            **{name: jax.tree.map(function, getattr(self, name)) for name in fields}
        )

    def without_grad(self) -> Operands:
        """Returns the others, with ``None`` in the gradient's place."""
        return self._replace(grad=None)  # type: ignore[arg-type]

    @property
    def layout(self) -> Layout:
        """The blocks of quantized moments."""
        return Layout.read(self.grad.shape, self.moments[0].shape, self.metas[0].shape)

    @property
    def tiling(self) -> Layout:
        """The blocks of quantized moments, or blocks of the same kind to cut float ones into."""
        return self.layout if self.metas else Layout.choose(self.grad.shape or (1,), 128, 8)


class Results(NamedTuple):
    """What a kernel writes. A result with an operand's name takes that operand's memory.

    Attributes:
        moments: Each new moment's float values or codes.
        metas: Each new moment's metadata.
        update: The direction or the update, if the step's output is one of those.
        param: The new parameter, if that is the step's output.
        correction: The new parameter's next 8 bits, if they are kept.
    """

    moments: Arrays
    metas: Arrays
    update: Any = None
    param: Any = None
    correction: Any = None


class Stepped(NamedTuple):
    """A leaf after its step. Whatever was not asked for is ``None``.

    Attributes:
        moments: The new moments' float values or codes.
        metas: Their metadata.
        update: What to add to the parameter.
        param: The new parameter.
        exact: The update before it was rounded to land on a 16-bit value, if it was.
        correction: The new parameter's next 8 bits, for ``master_weights``.
        squares: The sum of the squares of the update before any rounding.
        finite: Whether that update holds neither NaN nor an infinity.
    """

    moments: Arrays = ()
    metas: Arrays = ()
    update: Any = None
    param: Any = None
    exact: Any = None
    correction: Any = None
    squares: Any = None
    finite: Any = None


Step = Callable[[Operands], Results]


def leaf_names(arrays: Operands | Results) -> list[str]:
    """Names the arrays in the order of ``jax.tree.leaves``: ``"grad"``, ``"moments0"``, ..."""
    paths = (path for path, _ in jax.tree.leaves_with_path(arrays))
    return [jax.tree_util.keystr(path, simple=True) for path in paths]
