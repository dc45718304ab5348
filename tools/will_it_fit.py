"""Prints the peak memory of a train step with each recipe, for a card that need not be here.

The model has Llama's shapes, and its layers are scanned and rematerialised. Its weights are
bfloat16, or float16 on a card that lacks that. Each figure comes from quantopt.will_it_fit, and is
the compiler's count: nothing runs.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import hlo_traffic
import jax
import jax.numpy as jnp
import llama
import optax

import quantopt
from quantopt._inspect import cards
from quantopt._inspect.will_it_fit import Fit

RATE, MICRO_BATCHES = 1e-5, 4


def quietly(step: Callable[..., Any], arguments: Any, card: str) -> Fit:
    """Returns what ``quantopt.will_it_fit`` does, and prints nothing."""
    with contextlib.redirect_stdout(io.StringIO()):
        return quantopt.will_it_fit(step, *arguments, card=card)


class Recipe(NamedTuple):
    """A transformation, the way that a step calls it, and whether the loss is ``lean``."""

    title: str
    tx: Any
    in_backward: bool = True
    lean: bool = False
    update_norm: bool = False
    on_host: bool = False

    def fit(self, card: str, params: Any, tokens: int, head_width: int = 128) -> Fit:
        """Compiles a step for these parameters and one sequence of this many tokens."""
        loss = functools.partial(llama.loss, head_width=head_width, lean=self.lean)
        if self.on_host:
            loss, params = functools.partial(loss, offload=False), quantopt.to_host(params)

        def plain(params: Any, state: Any, tokens: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(params, tokens)
            updates, state = self.tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state, value

        early = quantopt.step_in_backward(loss, self.tx, update_norm=self.update_norm)
        batch = jax.ShapeDtypeStruct((1, tokens + 1), jnp.int32)
        arguments = params, jax.eval_shape(self.tx.init, params), batch
        return quietly(early if self.in_backward else plain, arguments, card)


def on_the_card() -> dict[str, Recipe]:
    """Returns the ways to train with nothing paged. All clip but the one that says otherwise."""
    clip, theirs = quantopt.clip_by_global_norm(1.0), optax.clip_by_global_norm(1.0)
    twin, adamw = optax.chain(theirs, optax.adamw(RATE)), quantopt.adamw8bit(RATE)
    clipped = optax.chain(clip, adamw)
    four = optax.chain(clip, quantopt.adamw(RATE, codec="4bit"))
    master = optax.chain(clip, adamw, quantopt.master_weights())
    gathering = functools.partial(quantopt.accumulate, clipped, MICRO_BATCHES)
    return {
        "optax": Recipe("`optax.adamw`, whose moments are bfloat16", twin, False),
        "swap": Recipe("`adamw8bit` swapped in", optax.chain(theirs, adamw), False),
        "in_place": Recipe("With `quantopt.clip_by_global_norm` too", clipped, False),
        "backward": Recipe("`step_in_backward`", clipped),
        "unclipped": Recipe("`step_in_backward`, with no clipping", adamw),
        "norm": Recipe("`step_in_backward`, with `update_norm`", clipped, update_norm=True),
        "4bit": Recipe("`step_in_backward`, at 4 bits", four),
        "master": Recipe("`step_in_backward`, with `master_weights`", master),
        "multisteps": Recipe("`optax.MultiSteps`", optax.MultiSteps(twin, MICRO_BATCHES), False),
        "accumulate": Recipe("`accumulate`, in bfloat16", gathering(accumulator_dtype="bfloat16")),
        "accumulate8bit": Recipe("`accumulate`, at 8 bits", gathering(codec="8bit")),
        "ema": Recipe("`ema_weights`", quantopt.ema_weights(clipped, 0.999)),
    }


def paged() -> dict[str, Recipe]:
    """Returns the ways to train with the state on the host."""
    clip, adamw = quantopt.clip_by_global_norm(1.0), quantopt.adamw8bit(RATE, paged=True)

    def gathering(tx: Any = adamw, k: int = MICRO_BATCHES) -> Any:
        return quantopt.accumulate(
            optax.chain(clip, tx), k, accumulator_dtype="bfloat16", paged=True
        )

    ways = {
        "paged": ("No clipping", adamw),
        "paged_twice": ("Clipping, by a second pass", optax.chain(clip, adamw)),
        "paged_k1": ("Clipping, inside `accumulate` with k = 1", gathering(k=1)),
        "paged_k4": ("Clipping, inside `accumulate` with k = 4", gathering()),
        "paged_ema": (
            "k = 4, and a paged average",
            quantopt.ema_weights(gathering(), 0.999, paged=True),
        ),
        "paged_lion": ("k = 4, with Lion", gathering(quantopt.lion8bit(RATE, paged=True))),
        "paged_4bit": (
            "k = 4, at 4 bits",
            gathering(quantopt.adamw(RATE, codec="4bit", paged=True)),
        ),
    }
    return {name: Recipe(*way, lean=True) for name, way in ways.items()}


def on_host() -> dict[str, Recipe]:
    """Returns the ways to train with the weights on the host too."""
    ways = {
        "host": paged()["paged"],
        "host_k4": paged()["paged_k4"],
        "host_twice": paged()["paged_twice"],
    }
    return {name: way._replace(on_host=True) for name, way in ways.items()}


def recipes() -> dict[str, Recipe]:
    """Returns every recipe, by name."""
    return on_the_card() | paged() | on_host()


def peak(fit: Fit) -> str:
    """Returns a step's peak in GB, with any on the host in brackets."""
    host = f" ({fit.host.total / 1e9:.1f})" * bool(fit.host.total)
    return f"{fit.card.total / 1e9:.1f}{host}" + ", too much" * (not fit.fits)


def operations(fit: Fit) -> int:
    """Returns the operations in a step's matrix products."""
    return hlo_traffic.operations(fit.compiled.as_text())


def main() -> None:
    known = recipes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="H100", help=", ".join(cards.CARDS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[512], help="in one sequence")
    parser.add_argument("--recipes", nargs="+", choices=known)
    parser.add_argument("--paged", action="store_true", help="default to the paged recipes")
    parser.add_argument("--operations", action="store_true", help="add those, over a plain step's")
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
    try:
        card = cards.named(args.card)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))

    params = sizes.shapes(jnp.bfloat16 if card.capability >= (8, 0) else jnp.float16)
    count = sum(x.size for x in jax.tree.leaves(params))
    print(f"{count:,} parameters on the {card.kind}, with {card.memory / 1e9:.1f} GB.", end=" ")
    print(f"JAX {jax.__version__}. Peak GB on the card, and in brackets on the host:\n")

    @functools.cache
    def plain_operations(lean: bool) -> int:
        """The H200 has room, so the compiler recomputes nothing that the loss does not."""
        plain = known["in_place"]._replace(lean=lean)
        return operations(plain.fit("H200", params, args.tokens[0], sizes.head_width))

    header = [f"{tokens:,} tokens" for tokens in args.tokens] + ["Operations"] * args.operations
    print("| Recipe |", *(f"{cell} |" for cell in header))
    print("|---" * (1 + len(header)) + "|")
    for name in args.recipes or (paged() if args.paged else on_the_card()):
        recipe = known[name]
        fits = [recipe.fit(args.card, params, n, sizes.head_width) for n in args.tokens]
        cells = list(map(peak, fits))
        if args.operations:
            cells.append(f"{operations(fits[0]) / plain_operations(recipe.lean):.2f}")
        print(f"| {recipe.title} |", *(f"{cell} |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
