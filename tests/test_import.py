"""Imports run one way, and leave JAX for the user to configure."""

import ast
from pathlib import Path

from cases import in_new_process

PACKAGE = Path(__file__).parent.parent / "quantopt"
LAYERS = ["_version", "ops", "state", "report", "_trees", "_fusion", "_engine", "schedules"]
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
