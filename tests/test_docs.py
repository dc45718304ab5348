"""The code in the README, the docs and the docstrings runs, and the manual is complete."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

import quantopt

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for code in code_in(page):
        exec(compile(code, page.name, "exec", dont_inherit=True), names)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([\w./-]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\.\. [\w:]+:: quantopt\.(\w+)(?:\(\)|\.step_in_backward)?$", page, re.M)
    assert sorted(listed) == sorted(quantopt.__all__)


def test_docstring_examples():
    names = {"jax": jax, "jnp": jnp, "optax": optax, "quantopt": quantopt}
    results = [
        doctest.testmod(
            importlib.import_module(module.name), extraglobs=names, optionflags=doctest.ELLIPSIS
        )
        for module in pkgutil.walk_packages(quantopt.__path__, "quantopt.")
        if "libquantopt" not in module.name
    ]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)
