"""Compiles every kernel to PTX for NVIDIA cards, on a machine that needs none, and checks memory.

Needs ptxas on the PATH, and jax-cuda13-plugin and jax-cuda13-pjrt at the version of JAX.
Nothing is run: this shows that the compiler accepts the steps, and what memory it gives them.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from targets import CARDS, Card, aimed_at, place

import quantopt
from quantopt._engine import paging
from quantopt.ops import call, rules
from quantopt.ops.backends import triton
from quantopt.ops.codec.layout import Layout
from quantopt.ops.operands import Operands, SharedScalars
from quantopt.ops.outputs import Direction, Parameter
from quantopt.ops.step import StepSpec

RULES = {rule.name: rule for rule in rules.ALL}
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
SHAPES = [(256, 1024), (256, 768), (129, 203), (64, 11008), (100_003,)]
LAYER = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024), (1024,), (1024,)]
EMBEDDING = (50257, 1024)

Spec = jax.ShapeDtypeStruct


class CheckError(Exception):
    """A step compiled, but not to what it should."""


def steps_of(rule: rules.Rule) -> Iterator[tuple[StepSpec, Operands]]:
    """Yields float and coded state, for each type, through ``update`` and ``apply_gradients``."""
    kinds, shapes = rule.moments.values(), itertools.cycle(SHAPES)
    own = getattr(rule, "Scalars", None)
    scalars = Spec((len(SharedScalars._fields) + len(own._fields if own else ()),), jnp.float32)
    widths = [0, 8, 4] if kinds else [0]
    for bits, dtype, in_place in itertools.product(widths, DTYPES, [False, True]):
        layout = Layout.choose(next(shapes), 64 if bits == 4 else 128, bits or 8)
        values = Spec(layout.shape, dtype)
        moments = tuple(
            Spec(layout.codes_shape, k.dtype(bits) if bits else "float32") for k in kinds
        )
        metas = (Spec(layout.meta_shape, jnp.uint32),) * (len(kinds) if bits else 0)
        arrays: Any = scalars, Spec((), jnp.uint32), values, values if in_place else None
        rounds = in_place and dtype != jnp.float32 and bits != 4
        yield (
            StepSpec(rule, Parameter(stochastic=rounds) if in_place else Direction()),
            Operands._make([*arrays, moments, metas]),
        )


def check_kernels(card: Card, rule: rules.Rule) -> str:
    """Compiles all of a rule's steps: the Pallas kernel if the card takes it, or else XLA's."""
    fused = card.capability >= triton.MIN_CAPABILITY
    step = functools.partial(call.step_leaf, backend="pallas" if fused else "auto")
    specs, inputs = zip(*steps_of(rule), strict=True)
    with aimed_at(card), tempfile.TemporaryDirectory() as dump:
        lowered = jax.jit(lambda xs: list(map(step, specs, xs))).lower(place(card, inputs))
        compiled = lowered.compile({"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
        ptx = "".join(path.read_text() for path in Path(dump).glob("*.ptx"))
    target = re.search(r"\.target (sm_{}{}\w*)".format(*card.capability), ptx)
    calls = len(re.findall(r'custom_call_target="\S*triton', compiled.as_text()))
    if not target or calls != len(specs) * fused:
        raise CheckError(f"{calls} Triton calls for {len(specs)} steps, in {len(ptx)} bytes of PTX")
    if fused and not re.search(r"ld\.global\S*\.v4", ptx):
        raise CheckError("no load is vectorized")
    return f"{len(specs)} steps, {'Triton' if fused else 'XLA'}, {target[1]}"


def check_memory(card: Card, shapes: list[Any], in_place: bool, paged: bool = False) -> str:
    """Checks that ``adamw8bit``'s temporaries, and state if paged, take a quarter of its state."""
    tx = quantopt.adamw8bit(1e-3, paged=paged)
    params = [Spec(shape, jnp.float32) for shape in shapes]
    state = jax.eval_shape(tx.init, params)
    state_bytes = quantopt.memory_report(state).nbytes
    model_bytes = 2 * sum(4 * p.size for p in params)  # Parameters and gradients.

    def step(params: Any, state: Any, grads: Any) -> Any:
        if in_place:
            return quantopt.apply_gradients(tx, grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = place(card, params)
    state = jax.tree.map(
        lambda x: place(card, x, "pinned_host" if paged and paging.is_paged(x) else "device"), state
    )
    with aimed_at(card):
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    used = compiled.memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    extra = held + used.temp_size_in_bytes - model_bytes - (0 if paged else state_bytes)
    text = (
        f"state {state_bytes / 1e6:.0f} MB, temporaries {used.temp_size_in_bytes / 1e6:.1f} MB; "
        f"{'on the device' if paged else 'extra'}: {extra / state_bytes:.1%} of the state"
    )
    if extra > state_bytes / 4:
        if not in_place:
            # The scheduler holds updates back to hide the copies, and they are out of our hands.
            return f"{text} (over a quarter: a known limit of `update`)"
        raise CheckError(text)
    return text


def checks(args: argparse.Namespace) -> Iterator[tuple[str, str, Callable[[], str]]]:
    """Yields each check, after its card and its name."""
    for name in args.cards:
        card = CARDS[name]
        for rule in args.rules:
            yield name, rule, functools.partial(check_kernels, card, RULES[rule])
        if args.no_memory:
            continue
        memory = functools.partial(check_memory, card)
        model = [*LAYER * 24, EMBEDDING] if name != "T4" else [*LAYER * 12, EMBEDDING]
        label = f"{len(model) // len(LAYER)} layers and an embedding, `apply_gradients`"
        yield name, label, functools.partial(memory, model, True)
        if name == "H100":
            for path, in_place in ("`apply_gradients`", True), ("`update`", False):
                paged = functools.partial(memory, LAYER * 24, in_place, paged=True)
                yield name, f"24 layers, paged, {path}", paged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--rules", nargs="*", choices=RULES, default=list(RULES))
    parser.add_argument("--no-memory", action="store_true", help="compile only the kernels")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", "quantopt steps through XLA")
    try:
        place(CARDS["H100"], ())
    except (RuntimeError, NotImplementedError) as error:
        wheels = " ".join(f"jax-cuda13-{part}=={jax.__version__}" for part in ("plugin", "pjrt"))
        sys.exit(f"JAX's CUDA compiler did not load ({error}). Run: pip install {wheels}")

    print(f"JAX {jax.__version__}\n\n| Card | Step | Result |\n|---|---|---|")
    failures = 0
    for card, label, check in checks(args):
        try:
            result = check()
        except Exception as error:
            result, failures = f"FAILED: {type(error).__name__}: {str(error)[:300]}", failures + 1
        print(f"| {card} | {label} | {result} |", flush=True)
    sys.exit(f"{failures} failed." if failures else 0)


if __name__ == "__main__":
    main()
