"""Runs the examples of a page of the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_page(page, *, skip=0, **given):
    """Returns the names that the page defines. `given` stands in for its first `skip` blocks."""
    text = page.read_text()
    names = {"__name__": "__main__"} | given
    for block in list(re.finditer(r"```python\n(.*?)```", text, re.DOTALL))[skip:]:
        lines_above = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_above + block[1], page, "exec"), names)
    return names
