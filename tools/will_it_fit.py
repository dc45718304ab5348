"""Prints the peak memory of a train step with each recipe, for a card that need not be here.

The model has Llama's shapes and bfloat16 weights, and its layers are scanned and rematerialised.
Each figure is the compiler's count of arguments, results and temporaries: nothing runs. This needs
jax-cuda13-plugin and jax-cuda13-pjrt at JAX's version, and ptxas on the PATH.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama
import optax
from targets import CARDS, Card, compile_donated, peak_of, require_compiler

import quantopt

RATE, MICRO_BATCHES = 1e-5, 4


class Recipe(NamedTuple):
    """A transformation, and the way that a step calls it."""

    title: str
    tx: Any
    in_backward: bool = False

    def step(self, loss: Callable[..., jax.Array]) -> Callable[..., Any]:
        """Returns a function of the parameters, the state and the tokens."""

        def plain(params: Any, state: Any, tokens: jax.Array) -> Any:
            updates, state = self.tx.update(jax.grad(loss)(params, tokens), state, params)
            return optax.apply_updates(params, updates), state

        early = quantopt.step_in_backward(loss, self.tx)
        return (lambda *args: early(*args)[:2]) if self.in_backward else plain


def recipes() -> dict[str, Recipe]:
    """Returns each way to train with AdamW, by name. All clip but the one that says otherwise."""
    clip, theirs = quantopt.clip_by_global_norm(1.0), optax.clip_by_global_norm(1.0)
    twin, adamw = optax.chain(theirs, optax.adamw(RATE)), quantopt.adamw8bit(RATE)
    clipped = optax.chain(clip, adamw)
    four = optax.chain(clip, quantopt.adamw(RATE, codec="4bit"))
    master = optax.chain(clip, adamw, quantopt.master_weights())

    def accumulating(**options: Any) -> Any:
        return quantopt.accumulate(clipped, MICRO_BATCHES, **options)

    return {
        "optax": Recipe("`optax.adamw`, whose moments are bfloat16", twin),
        "swap": Recipe("`adamw8bit` swapped in", optax.chain(theirs, adamw)),
        "in_place": Recipe("With `quantopt.clip_by_global_norm` too", clipped),
        "backward": Recipe("`step_in_backward`", clipped, True),
        "unclipped": Recipe("`step_in_backward`, with no clipping", adamw, True),
        "4bit": Recipe("`step_in_backward`, at 4 bits", four, True),
        "master": Recipe("`step_in_backward`, with `master_weights`", master, True),
        "multisteps": Recipe("`optax.MultiSteps`, k = 4", optax.MultiSteps(twin, MICRO_BATCHES)),
        "accumulate": Recipe(
            "`accumulate`, in bfloat16", accumulating(accumulator_dtype="bfloat16")
        ),
        "accumulate8bit": Recipe("`accumulate`, at 8 bits", accumulating(codec="8bit")),
        "ema": Recipe("`ema_weights`", quantopt.ema_weights(clipped, 0.999)),
    }


def _arguments(recipe: Recipe, sizes: llama.Sizes, tokens: int) -> tuple[Any, ...]:
    params, batch = sizes.shapes(), jax.ShapeDtypeStruct((1, tokens + 1), jnp.int32)
    return params, jax.eval_shape(recipe.tx.init, params), batch


def peak(card: Card, recipe: Recipe, sizes: llama.Sizes, tokens: int) -> str:
    """Returns a step's peak in GB, and says if it does not fit."""
    # With its real memory, the compiler would recompute or refuse what does not fit.
    roomy = dataclasses.replace(card, memory=1 << 40)
    step = recipe.step(functools.partial(llama.loss, head_width=sizes.head_width))
    used = peak_of(compile_donated(roomy, step, _arguments(recipe, sizes, tokens)))
    return f"{used / 1e9:.1f}" + " (too much)" * (used > card.memory)


def operations(card: Card, recipe: Recipe, sizes: llama.Sizes, tokens: int) -> str:
    """Returns XLA's count of operations outside our kernels, in trillions."""
    # It would count a loop's body once, so the layers are unrolled.
    step = recipe.step(functools.partial(llama.loss, head_width=sizes.head_width, unroll=True))
    counts = jax.jit(step).lower(*_arguments(recipe, sizes, tokens)).cost_analysis()
    return f"{counts['flops'] / 1e12:.1f}"


def main() -> None:
    known = recipes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512], help="in one sequence")
    parser.add_argument("--recipes", nargs="+", choices=known, default=list(known))
    parser.add_argument("--operations", action="store_true", help="count those, and not memory")
    model = parser.add_argument_group("the model, by default Llama 3 8B")
    for name, size in dataclasses.asdict(llama.LLAMA_8B).items():
        model.add_argument(f"--{name.replace('_', '-')}", type=int, default=size, help=f"{size}")
    args = parser.parse_args()
    sizes = llama.Sizes(*(getattr(args, field.name) for field in dataclasses.fields(llama.Sizes)))
    if min(*dataclasses.astuple(sizes), *args.tokens) < 1:
        parser.error("Every size must be positive.")
    if sizes.key_width % sizes.head_width or sizes.width % sizes.key_width:
        parser.error("--head-width must divide --key-width, and that must divide --width.")
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", "quantopt steps through XLA|The Pallas Triton backend")
    require_compiler()

    card, count = CARDS[args.card], sum(x.size for x in jax.tree.leaves(sizes.shapes()))
    print(f"{count:,} parameters on the {card.kind}, with {card.memory / 1e9:.1f} GB.", end=" ")
    cell, unit = (operations, "Trillions of operations") if args.operations else (peak, "Peak GB")
    print(f"JAX {jax.__version__}. {unit}:\n")
    print("| Recipe |", *(f"{tokens:,} tokens |" for tokens in args.tokens))
    print("|---" * (1 + len(args.tokens)) + "|")
    for recipe in map(known.__getitem__, args.recipes):
        cells = (f"{cell(card, recipe, sizes, tokens)} |" for tokens in args.tokens)
        print(f"| {recipe.title} |", *cells, flush=True)


if __name__ == "__main__":
    main()
