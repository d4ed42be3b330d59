"""Cells that hold lists of numbers, as Python and NumPy print them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables import _spelling
from jaxreplay.tables._column import Column, fault, to_numpy, try_cast

# Without a comma, round brackets may be a spreadsheet's way to write a negative number.
_LIST = r"^(\[|\((?s:.*)(,\s|,\)$))"
_PUNCTUATION = "[](), \t\n"


def holds_lists(text: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, _LIST)).as_py())


def read_lists(column: Column, text: pa.Array, shape: tuple[int, ...] | None) -> np.ndarray:
    """Returns float64[rows, ...] from a column's respelled text. Earlier rows had `shape`."""
    column.filled()
    outlines = pc.replace_substring_regex(text, r"[^][(),\s]+", "0")
    for outline in outlines.unique().to_pylist():
        found = _shape(outline)
        shape = found if shape is None else shape
        if found is None:
            column.require(pc.not_equal(outlines, outline), "but it must be a list of numbers")
        if found != shape:
            rule = f"which has shape {found}, but the rows before it have {shape}"
            column.require(pc.not_equal(outlines, outline), rule)

    items = pc.split_pattern_regex(pc.ascii_trim(text, _PUNCTUATION), r"[][(),\s]+")
    flat = items.flatten()
    values = try_cast(flat, pa.float64())
    if values is None:
        plain = to_numpy(pc.match_substring_regex(flat, r"^[-+.\w]+$"))
        first = int((plain & _spelling.is_number(flat, ".")).argmin())
        row = pc.list_parent_indices(items)[first].as_py()
        raise ValueError(fault(column, row, "but it must be a list of numbers"))
    return to_numpy(values).reshape(len(text), *shape or ())


def _shape(outline: str) -> tuple[int, ...] | None:
    """Returns the shape of an outline such as "[[0 0] [0 0]]", or None if it is no array."""
    tokens = re.sub(r"[,\s]", "", outline).replace("(", "[").replace(")", "]")
    with_commas = re.sub(r"(?<=[]0])(?=[0[])", ",", tokens)
    try:
        shape = np.shape(json.loads(with_commas))
    except (RecursionError, ValueError):
        return None
    return None if 0 in shape else shape
