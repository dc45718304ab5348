"""What a kernel writes besides the moments: nothing, a direction, an update or the parameter."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from quantopt.ops import master, stochastic
from quantopt.ops.operands import Operands, SharedScalars

_FLOAT32 = np.dtype(np.float32)


class Written(NamedTuple):
    """One array that a kernel writes. It has the gradient's shape.

    Attributes:
        dtype: Its dtype.
        overwrites: The field of ``Operands`` whose memory it takes, or ``None`` for new memory.
    """

    dtype: np.dtype
    overwrites: str | None


def to_update(shared: SharedScalars, direction: jax.Array, param: jax.Array | None) -> jax.Array:
    """Returns what to add to the parameter. Pass ``None`` for one that does not decay."""
    dtype = direction.dtype
    update = -jnp.asarray(shared.rate, dtype) * direction
    if param is None:
        return update
    return update - jnp.asarray(shared.shrink, dtype) * param.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Output:
    """The base of the cases below. Each names its arrays by their fields in ``Results``."""

    @property
    def name(self) -> str:
        """What the C++ kernel calls this case."""
        return type(self).__name__.lower()

    @property
    def reads_param(self) -> bool:
        """Whether the arrays depend on the parameter."""
        return False

    @property
    def stride(self) -> int:
        """The stride of the random bits that round a 16-bit array. 0 rounds to nearest."""
        return 0

    def arrays(self, x: Operands) -> dict[str, Written]:
        """Describes the arrays."""
        raise NotImplementedError

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        """Returns the arrays' values, for all of a leaf or a part of it.

        Args:
            shared: This step's scalars.
            direction: What the rule returned.
            x: The operands at the same places, with the float32 gradient that the rule saw.
            index: Each value's uint32 number in its leaf, or ``None`` if these are all of them.
        """
        raise NotImplementedError

    def _key(self, x: Operands, salt: jax.Array, index: jax.Array | None) -> stochastic.Key:
        return stochastic.Key(self.stride, x.step_count, x.seed, salt, index)


@dataclasses.dataclass(frozen=True)
class Nothing(Output):
    """Only the moments are stepped."""

    def arrays(self, x: Operands) -> dict[str, Written]:
        return {}

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        return {}


@dataclasses.dataclass(frozen=True)
class Direction(Output):
    """The rule's direction, before the learning rate and weight decay.

    Attributes:
        dtype: Float32, or int8 for the signs that the C++ kernel can write.
        over_gradient: Take the gradient's memory, if it has this dtype.
    """

    dtype: np.dtype = _FLOAT32
    over_gradient: bool = False

    def arrays(self, x: Operands) -> dict[str, Written]:
        return {"update": _beside_gradient(x, self.dtype, self.over_gradient)}

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        return {"update": direction}


@dataclasses.dataclass(frozen=True)
class Update(Output):
    """What ``optax.apply_updates`` adds to the parameter.

    Attributes:
        dtype: The update's dtype.
        decays: Whether it includes decoupled weight decay.
        over_gradient: Take the gradient's memory, if it has this dtype.
    """

    dtype: np.dtype
    decays: bool = False
    over_gradient: bool = False

    @property
    def reads_param(self) -> bool:
        return self.decays

    @property
    def stride(self) -> int:
        # Decay is often below the last place of the step that it is added to. This keeps its mean.
        loses_decay = self.decays and self.dtype in stochastic.HALF_TYPES
        return stochastic.UPDATE_STRIDE if loses_decay else 0

    def arrays(self, x: Operands) -> dict[str, Written]:
        return {"update": _beside_gradient(x, self.dtype, self.over_gradient)}

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        update = to_update(shared, direction, x.param if self.decays else None)
        if self.stride:  # The gradient's memory may hold the direction by now.
            update = stochastic.cast(update, self.dtype, self._key(x, update, index))
        return {"update": update.astype(self.dtype)}


@dataclasses.dataclass(frozen=True)
class Parameter(Output):
    """The stepped parameter, in the old one's memory.

    Attributes:
        decays: Whether decoupled weight decay applies.
        rounds_by: Its ``stride``. Unless that is 0, the parameter must have 16 bits.
    """

    decays: bool = True
    rounds_by: int = 0

    @property
    def reads_param(self) -> bool:
        return True

    @property
    def stride(self) -> int:
        return self.rounds_by

    def arrays(self, x: Operands) -> dict[str, Written]:
        assert x.param is not None
        return {"param": Written(x.param.dtype, "param")}

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        assert x.param is not None
        update = to_update(shared, direction, x.param if self.decays else None)
        new = x.param.astype(update.dtype) + update
        if self.rounds_by:
            new = stochastic.cast(new, x.param.dtype, self._key(x, x.grad, index))
        return {"param": new.astype(x.param.dtype)}


@dataclasses.dataclass(frozen=True)
class Master(Output):
    """A 16-bit parameter and its correction, stepped as one weight of 24 bits.

    Attributes:
        decays: Whether decoupled weight decay applies.
    """

    decays: bool = True

    @property
    def reads_param(self) -> bool:
        return True

    @property
    def stride(self) -> int:
        return stochastic.LATER_STRIDE

    def arrays(self, x: Operands) -> dict[str, Written]:
        assert x.param is not None
        correction = Written(np.dtype(np.int8), "correction")
        return {"param": Written(x.param.dtype, "param"), "correction": correction}

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        assert x.param is not None and x.correction is not None
        old = master.join(x.param, x.correction)
        new = old + to_update(shared, direction, old if self.decays else None)
        param, correction = master.split(new, x.param.dtype, self._key(x, x.grad, index))
        return {"param": param.astype(x.param.dtype), "correction": correction}


@dataclasses.dataclass(frozen=True)
class Move(Output):
    """The update that takes a 16-bit parameter to where another output would put it.

    Attributes:
        weight: That output.
        dtype: The update's dtype.
        over_gradient: Take the gradient's memory, if it has this dtype.
    """

    weight: Parameter | Master
    dtype: np.dtype
    over_gradient: bool = False

    @property
    def reads_param(self) -> bool:
        return True

    @property
    def stride(self) -> int:
        return self.weight.stride

    def arrays(self, x: Operands) -> dict[str, Written]:
        others = {name: each for name, each in self.weight.arrays(x).items() if name != "param"}
        return {"update": _beside_gradient(x, self.dtype, self.over_gradient)} | others

    def compute(
        self, shared: SharedScalars, direction: jax.Array, x: Operands, index: jax.Array | None
    ) -> dict[str, jax.Array]:
        assert x.param is not None
        arrays = self.weight.compute(shared, direction, x, index)
        return {"update": difference(arrays.pop("param"), x.param).astype(self.dtype)} | arrays


def update_dtype(grad: jax.Array, param: jax.Array | None) -> jnp.dtype:
    """Returns the wider of the two dtypes, as in Optax."""
    if param is None:
        # The parameter may be float32, and a small step would underflow in float16.
        return jnp.dtype(jnp.float32) if grad.dtype == jnp.float16 else grad.dtype
    if grad.dtype == param.dtype:
        return grad.dtype
    return jnp.dtype(jnp.float64 if jnp.float64 in (grad.dtype, param.dtype) else jnp.float32)


def difference(new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns, in float32, what to add to ``old`` to get ``new``. Both may be infinite."""
    new, old = new.astype(jnp.float32), old.astype(jnp.float32)
    return jnp.where(new == old, jnp.zeros_like(new), new - old)


def _beside_gradient(x: Operands, dtype: np.dtype, overwrite: bool) -> Written:
    return Written(dtype, "grad" if overwrite and x.grad.dtype == dtype else None)
