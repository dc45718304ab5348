"""Compiles steps for NVIDIA cards, on a machine that needs none, and prints what they cost.

Needs ptxas, cuobjdump and nvdisasm on the PATH, and jax-cuda13-plugin and jax-cuda13-pjrt at JAX's
version. Nothing runs on a card: each figure is a compiler's count, and the PTX runs in an emulator.
"""

from __future__ import annotations

import gpu_kernels  # isort: skip

import argparse
import dataclasses
import functools
import itertools
import re
import subprocess
import sys
import time
import unittest.mock
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hlo_traffic
import jax
import jax.numpy as jnp
import kernel_cases
import llama
import numpy as np
import optax
import will_it_fit
import written_results
from gpu_kernels import place
from recipes import RECIPES, TRAINERS, nbytes

import quantopt
from quantopt._inspect.cards import CARDS, Card, aimed_at, mesh_of, require_compiler, sharding_on
from quantopt.ops import backends, rules
from quantopt.ops.backends import samples, xla
from quantopt.ops.backends.base import GPU_KERNEL, Backend
from quantopt.ops.operands import Operands
from quantopt.ops.outputs import Master, Parameter, Update
from quantopt.ops.step import StepSpec
from quantopt.ops.stochastic import OPTIMIZER_STRIDE

Check = tuple[str, str, Callable[[], str]]
"""A card, what is checked, and a function that raises or returns the figures."""

Spec = jax.ShapeDtypeStruct
ADAMW = rules.Adam(plain=True)
COUNTED = [(4096, 4096), (50257, 768), (896, 4864)]
# A kernel depends on the length of a row. These are Llama 3 8B's, Qwen3 4B's and Gemma 3 1B's.
OF_MODELS = [(1024, n) for n in (1024, 14336, 128256, 2560, 9728, 151936, 256, 1152, 6912, 50257)]
# For each value: all instructions, and those on the ALU. With these, memory should be the limit.
MOST_INSTRUCTIONS = {
    (ADAMW, "bfloat16"): (102, 50),
    (ADAMW, "float32"): (91, 42),
    (rules.Lion(), "bfloat16"): (62, 35),
    (rules.Lion(), "float32"): (52, 28),
}
_KERNEL_BYTES = 16.125  # For each float32 value of Adam: read 4, and read and write 4 + 2 + 1/16.
ANY = (1000, 1000)
LAYER = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024), (1024,), (1024,)]
H100 = CARDS["H100"]


def require(holds: bool, figures: str) -> str:
    """Returns the figures, or raises with them."""
    if not holds:
        raise AssertionError(figures)
    return figures


def compile_step(card: str, tx: Any, params: Any) -> Any:
    """Compiles a donated ``update`` and ``apply_updates``."""

    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    arguments = params, jax.eval_shape(tx.init, params), params
    return will_it_fit.quietly(jax.jit(step, donate_argnums=(0, 1)), arguments, card).compiled


def emulated(sample: bool) -> Iterator[Check]:
    """Each kernel's real PTX, run on the CPU against the XLA back end."""

    def check(kernel: Backend, card: Card, spec: StepSpec, x: Operands) -> str:
        found = gpu_kernels.Compiled.of(kernel, card, spec, x).run()
        kernel_cases.assert_agree(found, jax.jit(functools.partial(xla.step, spec))(x))
        return "agrees"

    steps = [step for r in rules.ALL for step in zip(*kernel_cases.steps_of(r), strict=True)]
    moves = list(zip(*kernel_cases.moves_of(rules.Adam()), strict=True))
    if sample:
        steps = steps[15::62]
    steps += moves[1:3] if sample else moves
    kernels = {name: k for name, card in CARDS.items() if (k := gpu_kernels.kernel_for(card))}
    pairs = itertools.cycle(kernels.items())
    cases = itertools.product(kernels.items(), steps) if sample else zip(pairs, steps, strict=False)
    tiny = [(pair, kernel_cases.denormal_step()) for pair in kernels.items()]
    for (name, kernel), (spec, x) in [*cases, *tiny]:
        stored = f"{x.layout.bits} bits" if x.metas else "floats"
        label = f"{kernel.kernel}: {spec.rule.name}, {stored}, {x.grad.dtype}{list(x.grad.shape)}"
        run = functools.partial(check, kernel, CARDS[name], spec, x)
        yield name, f"{label}, {spec.output.name}", run


def instructions(sample: bool) -> Iterator[Check]:
    """Machine code for each value. A thread must wait for memory once, and spill nothing."""

    def check(card: Card, spec: StepSpec, x: Operands, most: tuple[int, int]) -> str:
        kernel = gpu_kernels.kernel_for(card)
        assert kernel
        compiled = gpu_kernels.Compiled.of(kernel, card, spec, x)
        n = compiled.machine_code()
        is_lean = n.waits == 1 and n.instructions <= most[0] and n.alu <= most[1]
        holds = not n.spilled and not compiled.copies and (is_lean or GPU_KERNEL == "triton")
        return require(holds, f"{kernel.kernel}: {n}, {compiled.copies} copies")

    outputs = {"float32": Parameter(), "bfloat16": Parameter(rounds_by=OPTIMIZER_STRIDE)}
    cases = [
        (rule, outputs[dtype], dtype, 8, shape, most)
        for (rule, dtype), most in MOST_INSTRUCTIONS.items()
        for shape in COUNTED
    ]
    others = [
        (rule, outputs["bfloat16"], 8)
        for rule in rules.ALL
        if rule.moments and (rule, "bfloat16") not in MOST_INSTRUCTIONS
    ]
    others += [(rules.Adam(), Master(), 8), (rules.Adam(), Update(np.dtype(jnp.bfloat16), True), 8)]
    others += [
        (rule, outputs["bfloat16"], 4) for rule in (rules.Lion(), rules.Ademamix(), rules.Adam())
    ]
    cases += [(rule, output, "bfloat16", bits, COUNTED[2], ANY) for rule, output, bits in others]
    cases += [(ADAMW, outputs["bfloat16"], "bfloat16", 8, shape, ANY) for shape in OF_MODELS]
    cases = [cases[2], cases[-1 - len(OF_MODELS)]] if sample else cases
    for name, (rule, output, dtype, bits, shape, most) in itertools.product(
        ["H100", "A100"], cases
    ):
        spec = StepSpec(rule, output)
        x = samples.shapes_of(spec, shape, dtype, bits, 16 * bits)
        label = f"{rule.name}, {bits} bits, {dtype}{list(shape)}, {output.name}"
        yield name, label, functools.partial(check, CARDS[name], spec, x, most)


def huge_leaves(sample: bool) -> Iterator[Check]:
    """The last thread block of a leaf of 2^31 to 2^32 values, run alone in the emulator."""

    def check(spec: StepSpec, x: Operands) -> str:
        choice = backends.choose("auto", gpu_kernels.target_of(H100), spec, x, prove=False)
        if choice.backend is xla.BACKEND:
            return f"refused: {choice.reason}"
        left = gpu_kernels.Compiled.of(choice.backend, H100, spec, x).bytes_left_by_last_block()
        return require(not any(left), f"stays in bounds, and stops {left} bytes from the ends")

    steps = kernel_cases.huge_steps()
    for label, (spec, x) in list(steps.items())[-2 if sample else 0 :]:
        yield "H100", label, functools.partial(check, spec, x)


def sharded(sample: bool) -> Iterator[Check]:
    """A step on four cards, whose kernel must take each shard where it lies."""

    def check(way: str) -> str:
        mesh, tx = mesh_of(H100, 4), quantopt.adamw8bit(1e-3)
        param = Spec((4096, 1024), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P("x")))
        shapes = jax.eval_shape(tx.init, Spec(param.shape, param.dtype))
        specs = jax.tree.map(lambda x: jax.P("x") if x.ndim == 2 else jax.P(), shapes)
        state = jax.tree.map(
            lambda x, s: x.update(sharding=jax.NamedSharding(mesh, s)), shapes, specs
        )
        step: Any = functools.partial(quantopt.apply_gradients, tx)
        if way == "shard_map":
            both = jax.P("x"), specs
            step = jax.shard_map(step, in_specs=(*both, jax.P("x")), out_specs=both)
        with aimed_at(H100, 4):
            text = (
                jax.jit(step, donate_argnums=(1, 2)).lower(param, state, param).compile().as_text()
            )
        kernels = re.findall("custom_call_target=.(mosaic_gpu|__gpu.xla.gpu.triton|triton)", text)
        collectives = re.findall(r" (all-[\w-]+)\(", text)
        figures = f"kernels: {kernels}, collectives: {collectives}"
        return require(len(kernels) == 1 and not collectives, figures)

    for way in "automatic axes", "shard_map":  # JAX cannot compile explicit axes for absent cards.
        yield "H100", way, functools.partial(check, way)


def written(sample: bool) -> Iterator[Check]:
    """Whole programs with slices beside the kernel, each of whose results must be written."""
    stack, x = Spec((3, 1024, 1024), jnp.bfloat16), Spec((16, 1024), jnp.bfloat16)

    def layers(stack: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (jax.nn.gelu(x @ w), None), x, stack)[0].sum()

    def in_backward(tx: Any) -> tuple[Any, ...]:
        return quantopt.step_in_backward(layers, tx), stack, jax.eval_shape(tx.init, stack), x

    def in_a_loop(tx: Any) -> tuple[Any, ...]:
        def step(*stacks: Any) -> Any:
            return jax.lax.map(lambda a: quantopt.apply_gradients(tx, a[2], a[1], a[0]), stacks)

        return step, stack, jax.eval_shape(jax.vmap(tx.init), stack), stack

    def of_slices(tx: Any) -> tuple[Any, ...]:
        def step(params: Any, state: Any, x: jax.Array) -> Any:
            return tx.update(jnp.split(jnp.tile(x, 2).T @ x, 2), state, params)

        params = [Spec(stack.shape[1:], stack.dtype)] * 2
        return step, params, jax.eval_shape(tx.init, params), x

    def check(program: Any, tx: Any) -> str:
        step, params, state, *rest = program(tx)
        params, state, rest = place(H100, (params, state, rest))
        options = quantopt.PAGING_OPTIONS if tx is paged else {}
        if tx is paged:
            host = sharding_on(H100, "pinned_host")
            state = jax.tree.map(lambda a: a.update(sharding=host) if a.ndim > 1 else a, state)
        with aimed_at(H100):
            lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *rest)
            results, faults = written_results.check(lowered, options)
        return require(results > 0 and not faults, f"{results} results, faults: {faults}")

    adamw, paged = quantopt.adamw8bit(1e-3), quantopt.lion8bit(1e-3, paged=True)
    cases = [(program, "AdamW", adamw) for program in (in_backward, in_a_loop, of_slices)]
    cases += [(in_backward, "paged Lion", paged)]
    if not sample:
        master = optax.chain(adamw, quantopt.master_weights())
        cases += [(in_backward, "master weights", master), (in_a_loop, "master weights", master)]
        cases += [(in_backward, "accumulator", quantopt.accumulate(adamw, 2, codec="8bit"))]
    for program, name, tx in cases if GPU_KERNEL == "mosaic_gpu" else ():
        yield "H100", f"{program.__name__}, {name}", functools.partial(check, program, tx)


def through_xla(sample: bool) -> Iterator[Check]:
    """The XLA back end's launches, traffic and temporaries, for adamw8bit in place."""

    def check(shape: tuple[int, ...]) -> str:
        param = Spec(shape, jnp.float32)
        compiled = compile_step("T4", quantopt.adamw8bit(1e-3, backend="xla"), param)
        traffic = hlo_traffic.count(compiled.as_text())
        temporaries = compiled.memory_analysis().temp_size_in_bytes / 1e6
        figures = f"{traffic.launches} launches, {traffic.nbytes / param.size:.1f} bytes a value"
        is_lean = traffic.nbytes < 2 * _KERNEL_BYTES * param.size and temporaries < param.size / 1e6
        return require(is_lean, f"{figures}, temporaries {temporaries:.0f} MB")

    for shape in COUNTED[:1] if sample else [*COUNTED, (768, 50257), (8, 14336, 4096)]:
        yield "T4", str(shape), functools.partial(check, shape)


def in_place(sample: bool) -> Iterator[Check]:
    """Temporaries of a donated step, over the parameters' bytes."""

    def check(recipe: str, trainer: str, dtype: str) -> str:
        shapes = {"a": (4096, 4096), "b": (8192, 2048), "c": (64,)}
        params = {key: Spec(shape, dtype) for key, shape in shapes.items()}
        step, *args = TRAINERS[trainer](RECIPES[recipe](), params)
        with aimed_at(H100):
            memory = step.lower(*place(H100, args)).compile().memory_analysis()
        share = memory.temp_size_in_bytes / nbytes(params)
        return require(share < 0.02, f"{share:.2%}")

    def check_paged(recipe: str) -> str:
        layers = [Spec(shape, jnp.float32) for shape in LAYER * 4]
        params = {"a": layers, "b": layers, "c": layers[-1]}
        compiled = compile_step("H100", quantopt.in_place(RECIPES[recipe](paged=True)), params)
        leaf = nbytes(jax.eval_shape(quantopt.adamw8bit(1.0).init, layers[2]))
        leaves = compiled.memory_analysis().temp_size_in_bytes / leaf
        return require(leaves < 2.1, f"{leaves:.2f} times the largest leaf's state")

    for recipe in ["everything"] if sample else RECIPES:
        ways = list(itertools.product(TRAINERS, ["bfloat16", "float32"]))
        for way in ways[:1] if sample else ways:
            yield "H100", ", ".join([recipe, *way]), functools.partial(check, recipe, *way)
        yield "H100", f"{recipe}, paged", functools.partial(check_paged, recipe)


def streaming(sample: bool) -> Iterator[Check]:
    """Paged train steps of a small model, in which every transfer must be an asynchronous copy."""
    # With chunks as small as it is, its embedding has some rows left over.
    sizes = llama.Sizes(layers=12, width=1536, key_width=512, mlp_width=4096, vocabulary=50021)

    def check(name: str, params: Any) -> str:
        with unittest.mock.patch("quantopt.ops.chunks.MOST_VALUES", 1 << 23):
            fit = will_it_fit.recipes()[name].fit("RTX4090", params, 1024)
        # An embedding comes whole from the host, and goes back so.
        most = nbytes(params["embed"]) if name.startswith("host") else 4 << 23
        copies, faults = hlo_traffic.transfers(fit.compiled.as_text(), most=most)
        figures = f"{copies} copies, {fit.card.state} bytes of state on the card, faults: {faults}"
        return require(copies > 0 and not faults and fit.card.state < 1 << 20, figures)

    tied = {name: leaf for name, leaf in sizes.shapes().items() if name != "out"}
    models = {"scanned": sizes.shapes(), "tied": tied, "unrolled": sizes.unrolled_shapes()}
    models["one layer"] = dataclasses.replace(sizes, layers=1).shapes()
    # The metadata of its gains could be taken for that of floats, so each step checks them.
    models["wide"] = dataclasses.replace(sizes, layers=2, width=8192, vocabulary=256).shapes()
    names = ["paged_ema", "paged", "paged_twice", "host_k4", "host_twice"]
    cases = list(itertools.product(names, models))
    for name, model in [cases[0], ("host_k4", "tied")] if sample else cases:
        yield "RTX4090", f"{name}, {model}", functools.partial(check, name, models[model])


def unrolled(sample: bool) -> Iterator[Check]:
    """What more layers add to an unrolled model's peak, over their weights."""
    # Its vocabulary is small, or the output layer's peak would hide any growth.
    sizes = llama.Sizes(layers=0, width=1024, key_width=256, mlp_width=3072, vocabulary=256)

    def check(name: str, most: float) -> str:
        models = [dataclasses.replace(sizes, layers=n).unrolled_shapes() for n in (3, 6)]
        with unittest.mock.patch("quantopt._host.fetcher.AHEAD", 1 << 24):
            fits = [will_it_fit.recipes()[name].fit("RTX4090", each, 256) for each in models]
        growth = (fits[1].card.total - fits[0].card.total) / (nbytes(models[1]) - nbytes(models[0]))
        faults = hlo_traffic.transfers(fits[1].compiled.as_text(), most=4 << 23)[1]
        return require(growth < most and not faults, f"{growth:.2f}, faults: {faults}")

    cases = {"paged": 1.05, "host": 0.05, "host_k4": 0.05, "host_twice": 0.05}
    for name, most in list(cases.items())[: 2 if sample else None]:
        yield "RTX4090", name, functools.partial(check, name, most)


def large_model(sample: bool) -> Iterator[Check]:
    """The time to compile a step over the 8B model's leaves, with its layers unrolled."""

    def compile_time(card: str, backend: Any) -> str:
        seconds = []
        for tx in optax.adamw(1e-3), quantopt.adamw8bit(1e-3, backend=backend):
            start = time.perf_counter()
            compile_step(card, tx, llama.LLAMA_8B.unrolled_shapes())
            seconds.append(time.perf_counter() - start)
        return f"{seconds[1]:.0f} s, {seconds[1] / seconds[0]:.1f} times Optax's"

    for name, backend in () if sample else (("H100", "auto"), ("T4", "xla")):
        yield name, f"291 leaves, {backend}", functools.partial(compile_time, name, backend)


def finetune(sample: bool) -> Iterator[Check]:
    """The peak of a step of examples/finetune.py, for SmolLM2-135M and 256 tokens."""

    def check() -> str:
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        import finetune
        from hf_llama import Llama

        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
        model = Llama(
            sizes | {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 0}
        )
        usual, peaks = finetune.plainly(model, "Optax", jnp.float32, optax.adamw(1e-4)), []
        for recipe in finetune.with_quantopt(model, 1e-4), usual:
            params = model.shapes(recipe.dtype)
            batch = Spec((1, 257), jnp.int32), Spec((1, 257), bool), Spec((), bool)
            arguments = params, jax.eval_shape(recipe.tx.init, params), *batch
            peaks.append(will_it_fit.quietly(recipe.step, arguments, "H100").card.total)
        return f"{peaks[0] / 1e6:.0f} MB, {peaks[0] / peaks[1]:.1%} of Optax's in float32"

    if not sample:
        yield "H100", "bfloat16, 8 bits, `step_in_backward`", check


_SECTIONS = (
    emulated,
    instructions,
    huge_leaves,
    sharded,
    written,
    through_xla,
    in_place,
    streaming,
    unrolled,
    large_model,
    finetune,
)
SECTIONS = {section.__name__: section for section in _SECTIONS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--sample", action="store_true", help="only a few steps of each section")
    args = parser.parse_args()
    if len(args.cards) > 1:  # Mosaic GPU compiles for the first card that a process names.
        command = [sys.executable, *sys.argv, "--cards"]
        sys.exit(max([subprocess.run([*command, card]).returncode for card in args.cards]))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.filterwarnings("ignore", "quantopt steps through XLA")
    require_compiler(H100)

    print(f"JAX {jax.__version__}")
    failures = 0
    for section in map(SECTIONS.__getitem__, args.sections):
        checks = [check for check in section(args.sample) if check[0] in args.cards]
        if checks:
            print(f"\n{section.__doc__}\n\n| Card | Step | Result |\n|---|---|---|")
        for card, label, check in checks:
            try:
                result = check()
            except Exception as error:
                result, failures = f"FAILED: {error!r:.300}", failures + 1
            print(f"| {card} | {label} | {result} |", flush=True)
    sys.exit(f"{failures} failed." if failures else 0)


if __name__ == "__main__":
    main()
