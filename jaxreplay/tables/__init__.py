"""How the data sets and the recommender read text tables. See docs/tables.md.

Bad input raises a `ValueError` that starts with its place, such as "line 4".
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxreplay.tables._column import Column
    from jaxreplay.tables._csv import CsvFile
    from jaxreplay.tables._numbers import NumberReader
    from jaxreplay.tables._text import read_text
    from jaxreplay.tables._times import read_times

__all__ = ["Column", "CsvFile", "NumberReader", "read_text", "read_times"]

_MODULES = {
    "Column": "_column",
    "CsvFile": "_csv",
    "NumberReader": "_numbers",
    "read_text": "_text",
    "read_times": "_times",
}


def __getattr__(name: str) -> object:
    """Imports a name when it is first used, so that `import jaxreplay` does not load PyArrow."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
