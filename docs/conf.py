"""Builds the manual: ``sphinx-build -W docs site``. The build needs no network."""

import re
from typing import Any

from sphinx.application import Sphinx

import quantopt

project = "quantopt"
release = quantopt.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
nitpicky = True

html_theme = "furo"
html_title = f"quantopt {release}"
html_show_copyright = False
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # JAX's aliases expand to unions several lines long.
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def add_contents(app: Sphinx, page: str, source: list[str]) -> None:
    """Makes the start page's table of pages the sidebar, so that the page stays plain Markdown."""
    if page == "index":
        rows = re.findall(r"^\| \[(.+?)\]\((\w+)\.md\) \|", source[0], re.M)
        entries = "".join(f"{title} <{name}>\n" for title, name in rows)
        source[0] += f"\n```{{toctree}}\n:hidden:\n\nStart <self>\n{entries}```\n"


def drop_attribute_types(app: Sphinx, *event: Any) -> None:
    """Napoleon adds each attribute's type under its private name, whatever autodoc is told."""
    lines = event[-1]
    lines[:] = [line for line in lines if not line.startswith(":vartype ")]


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_contents)
    app.connect("autodoc-process-docstring", drop_attribute_types, priority=600)
