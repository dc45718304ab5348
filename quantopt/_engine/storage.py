"""How each leaf's moments are stored: picks the codec, makes the arrays, and checks them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from quantopt._engine import casts, checks
from quantopt._engine.placement import NamedShardings, Shardings
from quantopt._engine.shards import has_whole_blocks
from quantopt._trees import leaf_name
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import Layout, Shape
from quantopt.ops.quantized import NAMED_CODECS, Blockwise, encode_array
from quantopt.ops.rules import Rule
from quantopt.ops.sharding import varying_axes

Codec = str | Blockwise | Callable[[KeyPath, Any], str | Blockwise]

FLOAT = "float32"
CONVERT = (
    "Build the optimizer as it was when the state was made, or pass the state through "
    "quantopt.convert_state."
)
_SPLIT_ALIKE = (
    "Inside shard_map, give codes and metadata their parameter's spec, and split an axis only as "
    "many ways as divide its metadata; step other splits outside shard_map. "
)


class ArraySpec(NamedTuple):
    """A stored array's shape and dtype."""

    shape: Shape
    dtype: Any

    def __str__(self) -> str:
        return f"{jnp.dtype(self.dtype).name}{list(self.shape)}"


def _resolve(codec: object, source: str = "codec must be") -> Blockwise | None:
    if isinstance(codec, Blockwise):
        return codec
    if isinstance(codec, str) and (codec == FLOAT or codec in NAMED_CODECS):
        return NAMED_CODECS.get(codec)
    raise ValueError(
        f"{source} one of {[FLOAT, *NAMED_CODECS]} or a Blockwise, got {codec!r}. To choose for "
        "each leaf, codec may be a function of (path, param) that returns one of these."
    )


@dataclasses.dataclass(frozen=True)
class LeafStorage:
    """The storage of one leaf's moments.

    Attributes:
        codec: ``None`` for float state.
        values: Each moment's values or codes.
        meta: Each moment's metadata.
    """

    codec: Blockwise | None
    values: tuple[ArraySpec, ...]
    meta: ArraySpec

    @property
    def name(self) -> str:
        """What a table calls this storage."""
        if self.codec is not None:
            return f"{self.codec.bits}bit"
        return jnp.dtype(self.values[0].dtype).name if self.values else "no state"

    def check(self, path: KeyPath, values: Sequence[Any], metas: Sequence[Any] | None) -> None:
        """Raises unless these arrays are in this storage."""
        pairs = [("moment", *pair) for pair in zip(values, self.values, strict=True)]
        pairs += [("metadata", meta, self.meta) for meta in metas or ()]
        for what, array, expected in pairs:
            found = ArraySpec(array.shape, array.dtype) if hasattr(array, "dtype") else array
            if not isinstance(found, ArraySpec) or found != expected:
                fix = _SPLIT_ALIKE if jax.sharding.get_abstract_mesh().manual_axes else ""
                raise ValueError(
                    f"State for {leaf_name(path)} holds {found} as its {what}, but this optimizer "
                    f"expects {expected} ({self.codec or 'float state'}). {fix}{CONVERT}"
                )


@dataclasses.dataclass(frozen=True)
class Storage:
    """An optimizer's storage options.

    Attributes:
        codec: The user's ``codec``.
        first_dtype: The dtype of the first moment where it is float.
        dtype_name: What the optimizer calls ``first_dtype``, for messages.
        paged: Moments are stored in pinned host memory.
        shardings: The user's ``shardings``.
    """

    codec: Codec
    first_dtype: DTypeLike | None = None
    dtype_name: str = "mu_dtype"
    paged: bool = False
    shardings: Shardings = None

    def __post_init__(self) -> None:
        checks.flags(paged=self.paged)
        NamedShardings(self.shardings)
        if not callable(self.codec):
            _resolve(self.codec)
        if self.first_dtype is not None:
            try:
                name = jax.dtypes.canonicalize_dtype(self.first_dtype).name
            except TypeError:
                name = repr(self.first_dtype)
            if name not in ("float32", "bfloat16", "float16"):
                raise ValueError(
                    f"{self.dtype_name} must be float32, bfloat16 or float16, got {name}. "
                    "For integer state use codec='8bit'."
                )

    @property
    def has_meta(self) -> bool:
        """Whether the state has trees of metadata."""
        return self.codec != FLOAT

    @property
    def block_sizes(self) -> Sequence[int | None]:
        """Those that a leaf may have been saved with, in a state whose other leaves fit."""
        codec = None if callable(self.codec) else _resolve(self.codec)
        return casts.ANY_BLOCK if codec is None else [codec.block_size]

    def for_leaf(
        self, path: KeyPath, param: Any, kinds: Sequence[MomentKind], stored: Sequence[Any] = ()
    ) -> LeafStorage:
        """Returns the storage of one parameter's moments.

        Args:
            path: The parameter's.
            param: The parameter, or its gradient.
            kinds: Those of the moments.
            stored: The first moment and its metadata, if there is state already.
        """
        if callable(self.codec):
            source = f"For {leaf_name(path)}, the codec function must return"
            codec = _resolve(self.codec(path, param), source)
        else:
            codec = _resolve(self.codec)
        mesh = jax.sharding.get_abstract_mesh()
        shape, shards = param.shape, 1
        if mesh.manual_axes and isinstance(param, jax.Array):
            shards = math.prod(mesh.shape[name] for name in varying_axes(param))
            if len(stored) == 2 and (found := self._of_shard(codec, shape, kinds, *stored)):
                return found
        if codec is None or not shape or shards * math.prod(shape) < max(codec.min_size, 1):
            return self._float(shape, kinds, ArraySpec(casts.placeholder_shape(shape), jnp.uint8))
        return _coded(codec, Layout.choose(shape, codec.block_size, codec.bits), kinds)

    def _float(self, shape: Shape, kinds: Sequence[MomentKind], meta: ArraySpec) -> LeafStorage:
        first = jnp.float32 if self.first_dtype is None else self.first_dtype
        dtypes = [jax.dtypes.canonicalize_dtype(first), *[jnp.float32] * len(kinds)]
        return LeafStorage(None, tuple(ArraySpec(shape, d) for d in dtypes[: len(kinds)]), meta)

    def _of_shard(
        self,
        codec: Blockwise | None,
        shape: Shape,
        kinds: Sequence[MomentKind],
        first: Any,
        meta: Any,
    ) -> LeafStorage | None:
        """Inside ``shard_map`` the whole leaf is out of sight, so its state tells what it got."""
        dtype = getattr(meta, "dtype", None)
        if dtype == jnp.uint8 and (
            codec is None or callable(self.codec) or math.prod(shape) < max(codec.min_size, 1)
        ):
            return self._float(shape, kinds, ArraySpec(meta.shape, jnp.uint8))
        if dtype != jnp.uint32 or meta.ndim != len(shape):
            return None
        layout = Layout.read(shape, first.shape, meta.shape)
        if callable(self.codec):  # It sees only the shard, so it may have chosen otherwise.
            codec = codec or Blockwise(layout.bits)
        if codec is None or not layout.describes(first.shape, meta.shape):
            return None
        return _coded(codec, layout, kinds) if has_whole_blocks(layout, codec) else None


def _coded(codec: Blockwise, layout: Layout, kinds: Sequence[MomentKind]) -> LeafStorage:
    values = tuple(ArraySpec(layout.codes_shape, kind.dtype(layout.bits)) for kind in kinds)
    return LeafStorage(codec, values, ArraySpec(layout.meta_shape, jnp.uint32))


def encode_moments(rule: Rule, moments: Sequence[Any], layout: Layout) -> list[jax.Array]:
    """Returns the codes of a leaf's moments, and then their metadata."""
    coded = rule.to_coded(tuple(jnp.asarray(moment, jnp.float32) for moment in moments))
    parts = zip(coded, rule.moments.values(), strict=True)
    codes, metas = zip(*(encode_array(x, layout, kind) for x, kind in parts), strict=True)
    return [*codes, *metas]
