"""The notebooks run, use the public API alone, and share one install cell."""

import importlib.metadata
import importlib.util
import json
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import quantopt

ROOT = Path(__file__).parents[2]
INSTALL = (ROOT / "notebooks" / "install_cell.py").read_text(encoding="utf-8")
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


def code_in(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.wide
@each_notebook
def test_runs_and_plots(path, tmp_path, monkeypatch):
    shown = []

    def show():
        plt.gcf().canvas.draw()
        shown.append(all(ax.has_data() for ax in plt.gcf().axes))
        plt.close()

    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", show)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for i, code in enumerate(code_in(path)):
        code = code.replace('"../examples"', repr(str(ROOT / "examples")))
        tiny = str(ROOT / "tests" / "data" / "tiny_llama")
        code = code.replace('"HuggingFaceTB/SmolLM2-135M", 30, 256', f"{tiny!r}, 2, 8")
        exec(compile(code, f"{path.name}, code cell {i}", "exec"), names)
    assert shown and all(shown)


@each_notebook
def test_uses_only_public_names(path):
    code = "\n".join(code_in(path))
    assert set(re.findall(r"\bquantopt(?:\.| import )(\w+)", code)) <= set(quantopt.__all__)


@each_notebook
def test_has_the_install_cell_and_no_outputs(path):
    synced = runpy.run_path(str(ROOT / "tools" / "sync_notebooks.py"))["synced"]
    text = path.read_text(encoding="utf-8")
    assert text == synced(text), "Run python tools/sync_notebooks.py."


@pytest.fixture
def install(monkeypatch):
    """Runs the install cell with a stand-in for pip, and returns what pip was asked for."""

    def run_cell(address, spec=None, status=0, plugins=()):
        asked = []

        def pip(command, **options):
            asked.append(command[-1])
            return subprocess.CompletedProcess(command, status, "", "no such repository")

        cell = re.sub(r"^REPOSITORY = .*", f"REPOSITORY = {address!r}", INSTALL, flags=re.M)
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", lambda name: spec)
            found = [types.SimpleNamespace(name=name) for name in ("jax", *plugins)]
            patch.setattr(importlib.metadata, "distributions", lambda: found)
            exec(cell, {})
        return asked

    return run_cell


def test_install_skips_when_present(install):
    assert install("file:///clone", importlib.util.find_spec("quantopt")) == []


@pytest.mark.parametrize("spec", [None, types.SimpleNamespace(origin=None)], ids=["none", "folder"])
@pytest.mark.parametrize("address", ["file:///clone", "git+file:///clone"])
def test_install_takes_the_address(install, address, spec):
    assert install(address, spec) == ["quantopt[notebooks] @ git+file:///clone"]


@pytest.mark.parametrize(
    ("plugin", "extra"),
    [("jax-cuda12-plugin", "cuda12"), ("jax_cuda13_plugin", "cuda13"), ("libtpu", "tpu")],
)
def test_install_upgrades_an_accelerators_plugin_with_jax(install, plugin, extra):
    (asked,) = install("file:///clone", plugins=[plugin])
    assert asked.startswith(f"quantopt[notebooks,{extra}] @")
    assert f'\n{extra} = ["jax[{extra}]' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


def test_install_explains_what_stops_it(install, monkeypatch):
    with pytest.raises(RuntimeError, match="REPOSITORY is empty"):
        install("")
    with pytest.raises(RuntimeError, match="no such repository"):
        install("file:///clone", status=1)
    monkeypatch.setattr(sys.modules["numpy"], "__version__", "1.26.0")
    with pytest.raises(RuntimeError, match="Restart the session"):
        install("file:///clone")
