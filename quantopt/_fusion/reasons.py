"""Why a leaf cannot be stepped in place, or during the backward pass, and what a user can do."""

from __future__ import annotations

import enum
from typing import NamedTuple

_USE_OURS = "Use a quantopt optimizer, other than LAMB, LARS or Muon."
_USE_ACCUMULATE = "Use quantopt.accumulate and quantopt.apply_if_finite in place of Optax's."
_LOGGING = " To log a norm, read metrics.grad_norm, or pass update_norm=True."
_PUT_LAST = (
    f"Put the optimizer last, or give it the rate and weight decay as its own arguments.{_LOGGING}"
)


class Reason(enum.Enum):
    """Each value is a pair of messages: the cause, with ``{}`` for a name, and the fix."""

    # These keep a leaf from being stepped in place.
    NOT_OURS = "no quantopt optimizer steps it directly", _USE_OURS
    IN_A_BRANCH = (
        "a wrapper, such as optax.apply_if_finite or MultiSteps, steps it in a branch",
        _USE_ACCUMULATE,
    )
    UPDATE_READ = "a later transformation reads its update", _PUT_LAST
    UPDATE_CHANGED = "a later transformation changes its update", _PUT_LAST
    UPDATE_DROPPED = "its update is dropped, so only its moments are stepped", _PUT_LAST
    DTYPE = "the kernels do not write {}", "Keep the weights in float32, bfloat16 or float16."

    # With these, the update needs the leaf's whole gradient.
    READ = "{} needs its whole gradient", f"Take it out of the chain.{_LOGGING}"
    READ_BY_WRAPPER = "{} needs its whole gradient", _USE_ACCUMULATE
    OPTAX_CLIPPING = (
        "optax.clip_by_global_norm needs every gradient first; quantopt's does not",
        "Use quantopt.clip_by_global_norm.",
    )
    SEVERAL_PASSES = "its optimizer takes several passes over its whole gradient", _USE_OURS
    SKIP_RULE = (
        "accumulate's should_skip_update_fn needs its whole gradient",
        "Leave that out, and put quantopt.apply_if_finite around accumulate.",
    )
    SUM_IN_A_BRANCH = "it has Muon, a side effect or another accumulator", _USE_OURS
    REPLACED = (
        "another transformation keeps or replaces its whole gradient",
        "Put only quantopt's clipping before the optimizer.",
    )
    AFTER_OTHERS = (
        "its step depends on the whole gradients of other leaves",
        "Use quantopt.clip_by_global_norm or quantopt.apply_if_finite for what depends on them.",
    )
    WIDE_BLOCKS = (
        "its blocks of codes span several layers",
        "Stack the layers along the first axis, and give the codec a block_size.",
    )
    PAGED_ACROSS = (
        "its state is paged, and its layers are not along the first axis",
        "Stack the layers along axis 0, so that each is one piece of host memory.",
    )

    # With these, the loss is the cause.
    SIDE_EFFECT = (
        "clipping or apply_if_finite needs a second backward pass, which would repeat a side "
        "effect of the loss, such as a callback or a write to a ref",
        "Return what you want to see through has_aux, or wrap the chain in "
        "quantopt.accumulate(tx, 1).",
    )
    SHARED = (
        "it is used more than once, as tied weights are, so its gradient is complete only late",
        "If that is a penalty on the weights, use the optimizer's weight_decay instead.",
    )
    ALL_AT_ONCE = (
        "most of the gradients come out of one {} together",
        "Scan over the layers at the top of the loss. For micro-batches, use quantopt.accumulate.",
    )
    COPIED = (
        "the forward scan saves a copy of each layer's weights, such as a cast or a transpose",
        "Wrap the layer in jax.checkpoint.",
    )
    UNSEEDED = (
        "a custom_vjp ignores its cotangent, so XLA would merge the two backward passes that "
        "clipping or apply_if_finite needs",
        "Multiply that rule's results by its cotangent.",
    )
    AFTER_SCAN = (
        "its gradient passes through {} after the scan",
        "Do that to one layer's weights, inside the scan.",
    )
    SCAN_INSIDE = "its scan lies inside {}", "Put that inside the scan, around one layer."


_OF_READERS = {
    "optax.clip_by_global_norm": Reason.OPTAX_CLIPPING,
    "optax.MultiSteps": Reason.READ_BY_WRAPPER,
    "optax.apply_if_finite": Reason.READ_BY_WRAPPER,
    "optax.apply_every": Reason.READ_BY_WRAPPER,
    "quantopt.optimizer": Reason.SEVERAL_PASSES,
    "quantopt.accumulate": Reason.SKIP_RULE,
}


class Blocker(NamedTuple):
    """A reason, with the details that its message needs.

    Attributes:
        reason: The reason.
        name: The transformation, primitive or dtype that it speaks of.
        of_sum: Whether it is about an accumulator's sum, rather than about a gradient.
    """

    reason: Reason
    name: str = ""
    of_sum: bool = False

    @classmethod
    def read_by(cls, name: str) -> Blocker:
        """Returns the blocker for a transformation that reads a whole gradient."""
        return cls(_OF_READERS.get(name, Reason.READ), name)

    def inside_accumulate(self) -> Blocker:
        """Rewords this blocker for a transformation that is inside ``accumulate``."""
        in_a_branch = Reason.IN_A_BRANCH, Reason.SKIP_RULE  # Both mean accumulate's own branch.
        reason = Reason.SUM_IN_A_BRANCH if self.reason in in_a_branch else self.reason
        return Blocker(reason, self.name, of_sum=True)

    @property
    def why(self) -> str:
        """The cause, as a clause about one leaf."""
        clause: str = self.reason.value[0]
        start = "the transformation inside accumulate needs the whole sum as floats on the device: "
        return (start if self.of_sum else "") + clause.format(self.name)

    @property
    def fix(self) -> str:
        """What the user can do."""
        end = " Or give accumulate no codec and no paging."
        return self.reason.value[1] + (end if self.of_sum else "")
