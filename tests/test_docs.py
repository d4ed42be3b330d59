"""Every example in the docstrings, the README and the manual runs."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import slow_but
from manual import run_page

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

ROOT = Path(__file__).parent.parent
MODULES = [module.name for module in pkgutil.walk_packages(jxr.__path__, "jaxreplay.")]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs" / "demonstrations.md")  # A test of the data sets gives it its folders.


def has_examples(name):
    return ">>>" in Path(importlib.import_module(name).__file__).read_text()


@pytest.mark.parametrize("name", [name for name in MODULES if has_examples(name)])
def test_docstring_examples_print_what_they_show(name):
    names = {"jax": jax, "jnp": jnp, "np": np, "jxr": jxr}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize(
    "page",
    slow_but([page for page in PAGES if "```python" in page.read_text()], ROOT / "README.md"),
    ids=lambda page: page.name,
)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_page(page)) > 2  # It has defined names beside those that Python gives it.
