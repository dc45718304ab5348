"""The codec's public face: its options, and arrays encoded with it."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from quantopt.ops.codec import grids, packing
from quantopt.ops.codec.kinds import MomentKind
from quantopt.ops.codec.layout import MAX_BLOCK, MIN_BLOCK, Layout, Shape, is_narrow
from quantopt.ops.sharding import on_whole_blocks


def _is_int(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclasses.dataclass(frozen=True)
class Blockwise:
    """Stores values as small codes, with four bytes of metadata for each block of them.

    Attributes:
        bits: Width of a code, 8 or 4. ``codec="4bit"`` is ``Blockwise(4, 64)``.
        block_size: The most values in a block, a power of two from 16 to 4096. Smaller blocks are
            more accurate and take more metadata. ``None`` keeps one scale for a whole leaf, which
            takes two passes, so only the XLA back end serves it.
        min_size: An optimizer keeps float32 state for a leaf with fewer values than this.
    """

    bits: int = 8
    block_size: int | None = 128
    min_size: int = 4096

    def __post_init__(self) -> None:
        if not _is_int(self.bits) or self.bits not in (4, 8):
            raise ValueError(
                f"bits must be 4 or 8, got {self.bits!r}. For floats use codec='float32'."
            )
        if self.bits == 4 and self.block_size is None:
            raise ValueError(
                "bits=4 is too few for block_size=None. Give a block size, such as 64."
            )
        size = self.block_size
        if size is not None and not (
            _is_int(size) and MIN_BLOCK <= size <= MAX_BLOCK and size & (size - 1) == 0
        ):
            raise ValueError(
                f"block_size must be a power of two from {MIN_BLOCK} to {MAX_BLOCK}, or None for "
                f"one scale a leaf, got {size!r}."
            )
        if not _is_int(self.min_size) or self.min_size < 0:
            raise ValueError(f"min_size must be an integer, 0 or more, got {self.min_size!r}.")
        for name, value in vars(self).items():  # NumPy's integers would leak into shapes.
            object.__setattr__(self, name, None if value is None else int(value))


NAMED_CODECS = {"8bit": Blockwise(), "4bit": Blockwise(4, 64)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedArray:
    """An array as :func:`quantize` returns it. It is a pytree, so it passes through ``jit``.

    Attributes:
        codes: The codes.
        meta: One uint32 for each block.
        shape: Shape of the original array.
        dtype: Type of the original array.
        signed: Whether the codes carry a sign.
    """

    codes: jax.Array
    meta: jax.Array
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    signed: bool = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        """Bytes of codes and metadata."""
        return self.codes.nbytes + self.meta.nbytes


@functools.partial(jax.jit, static_argnums=(1, 2))
def encode_array(x: jax.Array, layout: Layout, kind: MomentKind) -> tuple[jax.Array, jax.Array]:
    """Returns the stored codes and metadata of ``x``, rounded to nearest."""

    def encode(layout: Layout, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        blocks = packing.split(x.reshape(layout.shape).astype(jnp.float32), layout)
        choice = grids.choose(blocks, kind, layout.bits, narrow=is_narrow(layout.shape))
        codes = packing.join_codes(grids.encode(blocks, choice, kind, layout.bits), layout, kind)
        return codes, choice.grid.pack().reshape(layout.meta_shape)

    codes, meta = on_whole_blocks(encode, layout, x)
    return codes, meta


@functools.partial(jax.jit, static_argnums=(2, 3))
def decode_array(codes: jax.Array, meta: jax.Array, layout: Layout, kind: MomentKind) -> jax.Array:
    """Returns the float32 values of stored codes."""

    def decode(layout: Layout, codes: jax.Array, meta: jax.Array) -> tuple[jax.Array]:
        grid = grids.Grid.unpack(packing.split_meta(meta, layout))
        return (
            packing.join(
                grids.decode(packing.split_codes(codes, layout, kind), grid, kind), layout
            ),
        )

    return on_whole_blocks(decode, layout, codes, meta)[0]


def quantize(
    x: ArrayLike, codec: str | Blockwise = "8bit", *, signed: bool = True
) -> QuantizedArray:
    """Encodes an array, whatever its size, rounding each value to the nearest code.

    Zero stays zero, NaN becomes zero, and an infinity becomes its block's largest finite value.

    Args:
        x: Floating-point values of any shape.
        codec: A codec's name or a :class:`Blockwise`.
        signed: ``False`` is for values that cannot be negative, such as squares. It doubles the
            codes, spreads them by relative error, and never rounds a positive value to zero.
            Under ``jit`` a negative value cannot raise, and its magnitude is stored.

    Examples:
        >>> x = jnp.linspace(-1.0, 1.0, 1024)
        >>> q = quantopt.quantize(x)
        >>> q.nbytes, bool(jnp.abs(quantopt.dequantize(q) - x).max() < 0.01)
        (1056, True)
    """
    blockwise = NAMED_CODECS.get(codec) if isinstance(codec, str) else codec
    if not isinstance(blockwise, Blockwise):
        raise ValueError(
            f"codec must be one of {list(NAMED_CODECS)} or a Blockwise, got {codec!r}."
        )
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"x must hold real floating-point values, got {x.dtype}. Cast it first.")
    if not signed and not isinstance(x, jax.core.Tracer) and bool((x < 0).any()):
        raise ValueError(f"x holds {jnp.nanmin(x)}, which needs a sign. Pass signed=True.")
    kind = MomentKind.VALUE if signed else MomentKind.SQUARE
    if x.size == 0:
        codes, meta = jnp.zeros(x.shape, kind.dtype(blockwise.bits)), jnp.zeros(0, jnp.uint32)
    else:
        layout = Layout.choose(x.shape or (1,), blockwise.block_size, blockwise.bits)
        codes, meta = encode_array(x, layout, kind)
    return QuantizedArray(codes, meta, x.shape, x.dtype, signed)


def dequantize(q: QuantizedArray, dtype: DTypeLike | None = None) -> jax.Array:
    """Decodes what :func:`quantize` returned.

    Args:
        q: The encoded array.
        dtype: Type of the result; by default the original's.
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray from quantize, got {type(q).__name__}.")
    dtype = q.dtype if dtype is None else dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type, got {dtype}.")
    if math.prod(q.shape) == 0:
        return jnp.zeros(q.shape, dtype)
    shape, stored = q.shape or (1,), (q.codes.shape, q.meta.shape)
    layout = Layout.read(shape, *stored) if q.meta.ndim == len(shape) else None
    if layout is None or not layout.describes(*stored):
        raise ValueError(
            f"q has codes of shape {stored[0]} and metadata of shape {stored[1]}, which no array "
            f"of shape {q.shape} gives. Slice or reshape the values, not their codes."
        )
    values = decode_array(
        q.codes, q.meta, layout, MomentKind.VALUE if q.signed else MomentKind.SQUARE
    )
    limit = min(float(jnp.finfo(dtype).max), float(jnp.finfo(jnp.float32).max))
    return jnp.clip(values, -limit, limit).astype(dtype).reshape(q.shape)
