"""The code in the README, the docs, the docstrings and the notebooks runs."""

import doctest
import importlib
import json
import pkgutil
import re
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest

import quantopt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("notebooks/*.ipynb")]


def code_in(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


@pytest.mark.parametrize("page", filter(code_in, PAGES), ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for code in code_in(page):
        exec(compile(code, page.name, "exec", dont_inherit=True), names)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([\w./-]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_docstring_examples():
    names = {"jnp": jnp, "optax": optax, "quantopt": quantopt}
    results = [
        doctest.testmod(
            importlib.import_module(module.name), extraglobs=names, optionflags=doctest.ELLIPSIS
        )
        for module in pkgutil.walk_packages(quantopt.__path__, "quantopt.")
        if "libquantopt" not in module.name
    ]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)
