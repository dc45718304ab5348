"""Imports run one way, and leave JAX for the user to configure."""

import ast
from pathlib import Path

from cases import in_new_process

from quantopt._engine.optax_states import OPTAX_STATES

PACKAGE = Path(__file__).parent.parent / "quantopt"
LAYERS = ["_version", "ops", "state", "report", "_trees", "_fusion", "_host", "_backward"]
LAYERS += ["_engine", "schedules"]
LAYERS += ["clipping", "rounding", "optimizers", "training", "_inspect", "migrate", "nnx"]
LAYERS += ["__init__", "__main__"]


def imports(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for source in PACKAGE.rglob("*.py"):
        layer = source.relative_to(PACKAGE).with_suffix("").parts[0]
        for name in imports(source):
            library, inner = [*name.split("."), ""][:2]
            if library == "quantopt" and inner:
                assert LAYERS.index(inner) <= LAYERS.index(layer), (source, name)
            assert library != "optax" or layer != "ops", source
            assert library != "flax" or layer == "nnx", source


def test_importing_starts_no_back_end():
    """JAX refuses this setting once one has started."""
    script = 'import jax, quantopt; jax.config.update("jax_num_cpu_devices", 3)'
    assert in_new_process(f"{script}; print(jax.device_count())").strip() == "3"


def test_adamw_steps_without_the_names_that_it_does_not_use():
    script = """
import sys, jax, optax, jax.experimental.topologies
from jax.interpreters import ad, batching
for module, is_dropped in [
    (optax, lambda name: name == "contrib" or name.endswith("State") and name[0] in "FAMT"),
    (optax, lambda name: name.startswith("Scale") and name != "ScaleByAdamState"),
    (optax, lambda name: name.startswith(("scale_by", "lookahead", "MultiSteps"))),
    (batching, lambda name: name.endswith("batchers") or name == "__getattr__"),
    (ad, lambda name: name == "primitive_jvps"),
    (jax.experimental, lambda name: name in ("topologies", "custom_partitioning")),
]:
    for name in list(filter(is_dropped, vars(module))):
        delattr(module, name)
        sys.modules[f"{module.__name__}.{name}"] = None
import quantopt
params, tx = jax.numpy.ones(8192), quantopt.adamw8bit(0.5, weight_decay=0)
step = jax.jit(lambda p: optax.apply_updates(p, tx.update(p, tx.init(p), p)[0]))
print(round(float(step(params)[0]), 3))
"""
    assert in_new_process(script).strip() == "0.5"


def test_each_class_that_we_know_is_still_in_optax():
    assert all(hasattr(cls, "_fields") for cls in OPTAX_STATES)
