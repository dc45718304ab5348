"""Compiles a train step, and says how much memory it takes on the device and on the host."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr

from quantopt._inspect import buffers, cards, limits
from quantopt._inspect.train_step import Findings, TrainStep
from quantopt.ops import paging
from quantopt.report import format_table, unit_for

_SMALL = 1 << 16
_CLOSED_OVER = (
    "It closes over large arrays, which are counted once. The compiled step holds its own copy of "
    "them too, so pass them as arguments."
)
_WITHOUT_KERNEL = (
    "This counts XLA's steps in place of the kernel's, which take a little less. A process can "
    "compile the kernel for only one generation of GPUs, so use a new one for the exact figure."
)


class Peak(NamedTuple):
    """A step's most bytes in one memory. ``rest`` has the activations and any frozen weights."""

    weights: int
    state: int
    rest: int

    @property
    def total(self) -> int:
        """All three together."""
        return sum(self)


@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """What :func:`~quantopt.will_it_fit` returns.

    Attributes:
        device: The kind of device.
        limit: The bytes of it that JAX can have.
        card: The peak on each device.
        host: The peak in pinned host memory, for each device.
        options: The ``compiler_options`` that the step needs.
        variables: The environment variables that it needs, set before JAX starts.
        notes: Anything else to know.
        compiled: The compiled step, to look into.
    """

    device: str
    limit: int
    card: Peak
    host: Peak
    options: dict[str, Any]
    variables: dict[str, str]
    notes: tuple[str, ...]
    compiled: Any

    @property
    def fits(self) -> bool:
        """Whether the peak on the device is within its limit."""
        return self.card.total <= self.limit

    def __repr__(self) -> str:
        unit, scale = unit_for(self.card.total + self.host.total)
        rows = [(unit, "weights", "optimizer state", "the rest", "peak")]
        for name, peak in (self.device, self.card), ("host", self.host):
            rows.append((name, *(f"{size / scale:.2f}" for size in (*peak, peak.total))))  # type: ignore[arg-type]
        verdict = "fits" if self.fits else "does not fit"
        lines = [f"By the compiler's count, it {verdict} in the {self.limit / 1e9:.2f} GB at hand."]
        if self.options:
            lines.append("It needs jax.jit(..., compiler_options=quantopt.PAGING_OPTIONS).")
        lines += [
            f"It needs {name}={value} in the environment." for name, value in self.variables.items()
        ]
        return "\n".join([*format_table(rows), *lines, *self.notes])


def will_it_fit(step: Callable[..., Any], *args: Any, card: str | None = None) -> Fit:
    """Prints and returns the peak memory of a train step, without running it.

    The figures are the compiler's count. They are split into the weights that the step returns, the
    optimizer's state, and the rest. Paged state is counted on the host, even if you pass shapes,
    and so are shapes from :func:`to_host`.
    The result has them as ``card`` and ``host``, in bytes, and the verdict as ``fits``. If the step
    does not fit, it also lists the largest temporaries with their source lines, and what to try.

    Args:
        step: Any train step. If it is jitted, it is counted with the arguments that it donates.
            Otherwise it is jitted with all of them donated. Bind keywords by ``functools.partial``.
        *args: Its arguments: arrays, or their shapes from ``jax.eval_shape``.
        card: One NVIDIA GPU, which need not be in this machine: ``"T4"``, ``"L4"``,
            ``"RTX 3090"``, ``"RTX 4090"``, ``"RTX 5090"``, ``"A100 40GB"``, ``"A100"`` (80 GB),
            ``"H100"`` or ``"H200"``. By default, the step is compiled for the devices at hand.

    Examples:
        >>> tx, params = quantopt.adamw8bit(1e-3), jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
        >>> step = quantopt.step_in_backward(lambda w, x: jnp.mean((x @ w) ** 2), tx)
        >>> state, x = jax.eval_shape(tx.init, params), jnp.ones((8, 4096))
        >>> fit = quantopt.will_it_fit(step, params, state, x)  # doctest: +ELLIPSIS
        MB    weights  optimizer state  the rest  peak
        ...
        >>> fit.fits, fit.card.weights
        (True, 67108864)
    """
    if isinstance(step, jax.stages.Compiled):
        raise TypeError("step is already compiled. Pass the function that it was lowered from.")
    if not callable(step):
        raise TypeError(f"step must be a function, got {step!r}. Pass its arguments after it.")
    chosen = None if card is None else cards.named(card)
    given = TrainStep(step, args)
    with cards.counting_for(chosen) if chosen else contextlib.nullcontext(True) as has_kernel:
        found = given.findings(_placed(given, chosen, set()))
        shapes = _placed(given, chosen, found.paged)
        pages = any(map(paging.is_placed_on_host, shapes))
        device = None if chosen else _device_of(shapes)
        is_gpu = device is None or device.platform == "gpu"
        options = paging.PAGING_OPTIONS if pages and is_gpu else {}
        flags = options | (cards.OPTIONS if chosen else {})
        lowered = given.lowered(shapes, found.donated)
        compiled = lowered.compile(flags or None)
        used, is_cpu = compiled.memory_analysis(), device is not None and device.platform == "cpu"
        on_card, on_host = _peaks(used, given, shapes, found, has_one_memory=is_cpu)
        limit, variables, notes = limits.on_device(chosen, device, on_card.total)
        pinned, on_pinning = limits.on_host(on_host.total * is_gpu)
        notes += on_pinning + ([] if has_kernel else [_WITHOUT_KERNEL])
        fresh = used.output_size_in_bytes - used.alias_size_in_bytes
        if fresh > (on_card.weights + on_card.state) / 10 + _SMALL:
            notes.append("Its results take new memory. Donate both the weights and the state.")
        if found.constant_bytes > on_card.total / 10 + _SMALL:
            notes.append(_CLOSED_OVER)
        kind = chosen.kind if chosen else device.device_kind  # type: ignore[union-attr]
        fit = Fit(
            kind, limit, on_card, on_host, dict(options), variables | pinned, tuple(notes), compiled
        )
        if not fit.fits:
            fit = dataclasses.replace(fit, notes=(*notes, *_causes(fit, lowered, flags)))
    print(fit)
    return fit


def _placed(step: TrainStep, card: cards.Card | None, paged: set[int]) -> list[Any]:
    """Returns the arrays' shapes with their shardings. ``paged`` numbers the paged state."""
    shapes = []
    for i, (path, x) in enumerate(step.arrays.items()):
        aval = jax.typeof(x)
        home, pages = getattr(x, "sharding", None), i in paged and paging.is_paged(aval)
        if card is not None:
            _check_whole(path, home)
            on_host = pages or paging.is_placed_on_host(x)
            home = cards.sharding_on(card, paging.HOST_KIND if on_host else "device")
        elif pages:
            home = paging.host_sharding(home)
        elif not getattr(x, "committed", True):
            home = None
        shape = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        shapes.append(shape.update(sharding=home))
    return shapes


def _could_be_weight(x: Any, returned: set[Any]) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and (x.shape, x.dtype) in returned


def _check_whole(path: KeyPath, home: Any) -> None:
    if home is not None and home.num_devices > 1:
        raise ValueError(
            f"args{keystr(path[1:])} lies on {home.num_devices} devices, but card names one. Pass "
            "shapes with no sharding, or leave card out to compile for the devices at hand."
        )


def _device_of(shapes: Sequence[jax.ShapeDtypeStruct]) -> Any:
    placed = next((x.sharding for x in shapes if x.sharding), None) or jnp.zeros(()).sharding
    return min(placed.addressable_devices, key=lambda device: device.id)


def _peaks(
    used: Any, step: TrainStep, shapes: Sequence[Any], found: Findings, has_one_memory: bool
) -> tuple[Peak, Peak]:
    """Returns the peaks on the device and on the host, given the compiler's analysis."""
    sizes = [dict.fromkeys(Peak._fields, 0) for _ in range(2)]
    for x, is_state in zip(shapes, step.are_state(), strict=True):
        role = "state" if is_state else "weights" if _could_be_weight(x, found.returned) else "rest"
        shard = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
        is_on_host = paging.is_placed_on_host(x) and not has_one_memory
        sizes[is_on_host][role] += math.prod(shard) * x.dtype.itemsize
    # The compiler leaves out constants, and arguments that the step does not read.
    others = [found.constant_bytes, 0]
    for prefix in "", "host_":
        output, alias, temp = (
            getattr(used, f"{prefix}{name}_size_in_bytes") for name in ("output", "alias", "temp")
        )
        others[bool(prefix) and not has_one_memory] += output - alias + temp
    on_device, on_host = (
        Peak(**each | {"rest": each["rest"] + n}) for each, n in zip(sizes, others, strict=True)
    )
    return on_device, on_host


def _causes(fit: Fit, lowered: Any, options: dict[str, Any]) -> list[str]:
    """Returns lines on what fills a device that a step does not fit, and on what to try next."""
    over, (weights, state, rest) = fit.card.total - fit.limit, fit.card
    if over <= state:
        advice = "Keep the state on the host, with a quantopt optimizer and paged=True."
    elif over <= state + weights:
        advice = (
            "Keep the weights on the host with quantopt.to_host, and the state with paged=True."
        )
    else:
        advice = "Take fewer tokens at once, checkpoint each layer, or compute the loss in chunks."
    if rest > weights / 2 > 0:
        advice += " If the step holds all the gradients, use quantopt.step_in_backward."
    found = buffers.largest_at_peak(lowered, options)
    unit, scale = unit_for(max((each.nbytes for each in found), default=0))
    rows = [f"  {each.nbytes / scale:.2f} {unit}  {each.shape}  {each.source}" for each in found]
    return ["The largest temporaries at its peak:"] * bool(rows) + [*rows, advice]
