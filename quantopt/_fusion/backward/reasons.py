"""Why a gradient may have to wait for the end of the backward pass, and what a user can do."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from quantopt.report import unit_for

_TOLERATED_SHARE = 0.1


class Reason(NamedTuple):
    """A clause about one leaf, and a sentence that says how to step it early."""

    why: str
    fix: str


_USE_OURS = "Use a quantopt optimizer, other than LAMB, LARS or Muon."
_USE_ACCUMULATE = "Use quantopt.accumulate and quantopt.apply_if_finite in place of Optax's."
_MOVE_LINK = "Put the optimizer last, or give it the rate and weight decay as its own arguments."

NOT_OURS = Reason("no quantopt optimizer steps it directly", _USE_OURS)
REPLACED = Reason(
    "another transformation keeps or replaces its whole gradient",
    "Put only quantopt's clipping before the optimizer.",
)
AFTER_OTHERS = Reason(
    "its step depends on the whole gradients of other leaves",
    "Use quantopt.clip_by_global_norm or quantopt.apply_if_finite for what depends on them.",
)
SIDE_EFFECT = Reason(
    "clipping or apply_if_finite needs a second backward pass, which would repeat a side effect of "
    "the loss, such as a callback or a write to a ref",
    "Return what you want to see through has_aux, or wrap the chain in quantopt.accumulate(tx, 1).",
)
SHARED = Reason(
    "it is used more than once, as tied weights are, and waits for its last use",
    "If that is a penalty on the weights, use the optimizer's weight_decay instead.",
)
WIDE_BLOCKS = Reason(
    "its blocks of codes span several layers",
    "Stack the layers along the first axis, and give the codec a block_size.",
)
PAGED_ACROSS = Reason(
    "its state is paged, and its layers are not along the first axis",
    "Stack the layers along axis 0, so that each is one piece of host memory.",
)

_OF_READERS = {
    "optax.clip_by_global_norm": Reason(
        "optax.clip_by_global_norm needs every gradient first; quantopt's does not",
        "Use quantopt.clip_by_global_norm.",
    ),
    "quantopt.optimizer": Reason(
        "its optimizer takes several passes over its whole gradient", _USE_OURS
    ),
    "quantopt.accumulate": Reason(
        "accumulate's should_skip_update_fn needs its whole gradient",
        "Leave that out, and put quantopt.apply_if_finite round accumulate.",
    ),
}
_LOGGING = " To log a norm, read metrics.grad_norm, or pass update_norm=True."


def read_by(name: str) -> Reason:
    """Returns the reason that a transformation of this name gives by reading a gradient."""
    if name in ("optax.MultiSteps", "optax.apply_if_finite", "optax.apply_every"):
        return Reason(f"{name} needs its whole gradient", _USE_ACCUMULATE)
    general = Reason(f"{name} needs its whole gradient", f"Take it out of the chain.{_LOGGING}")
    return _OF_READERS.get(name, general)


def not_in_place(why: str) -> Reason:
    """Adds the fix to what ``match.why_not_in_place`` has said."""
    if why == NOT_OURS.why:
        return NOT_OURS
    if "branch" in why:
        return Reason(why, _USE_ACCUMULATE)
    if "kernels do not write" in why:
        return Reason(why, "Keep the weights in float32, bfloat16 or float16.")
    return Reason(why, _MOVE_LINK + _LOGGING)


def sum_is_read(inner: Reason) -> Reason:
    """Returns the reason for an accumulator that is paged or in codes, and is needed whole."""
    is_in_branch = "branch" in inner.why or inner is _OF_READERS["quantopt.accumulate"]
    why = "it has Muon, a side effect or another accumulator" if is_in_branch else inner.why
    return Reason(
        f"the transformation inside accumulate needs the whole sum as floats on the device: {why}",
        f"{_USE_OURS if is_in_branch else inner.fix} Or give accumulate no codec and no paging.",
    )


def after_scan(primitive: str) -> Reason:
    """Returns the reason for a stack whose gradient is changed as a whole."""
    return Reason(
        f"its gradient passes through {primitive} after the scan",
        "Do that to one layer's weights, inside the scan.",
    )


def scan_inside(primitive: str) -> Reason:
    """Returns the reason for a stack whose scan cannot be reached."""
    return Reason(f"its scan lies inside {primitive}", "Put that inside the scan, round one layer.")


def warn_of_waiting(grads: Sequence[Any], reasons: Sequence[Reason | None]) -> None:
    """Warns if so much waits for the end that the saving is in doubt.

    Args:
        grads: The shape and dtype of each gradient.
        reasons: Why each waits, or ``None``.
    """
    sizes = [grad.size * grad.dtype.itemsize for grad in grads]
    waiting: collections.Counter[Reason] = collections.Counter()
    tied = 0
    for grad, size, reason in zip(grads, sizes, reasons, strict=True):
        if reason is not None:
            waiting[reason] += size
        if reason is SHARED and grad.ndim == 2:
            tied = max(tied, size)
    # One shared matrix is a tied embedding, which nothing could step sooner.
    if waiting.total() - tied <= _TOLERATED_SHARE * sum(sizes):
        return
    main = (waiting - collections.Counter({SHARED: tied})).most_common(1)[0][0]
    unit, scale = unit_for(sum(sizes))
    warnings.warn(
        f"step_in_backward must hold {waiting.total() / scale:.2f} {unit} of the gradients' "
        f"{sum(sizes) / scale:.2f} {unit} until the backward pass ends. For most of that, "
        f"a leaf waits because {main.why}. {main.fix} print(step.explain(...)) lists the leaves.",
        RuntimeWarning,
        stacklevel=4,
    )
