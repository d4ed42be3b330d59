"""Reads cells that hold lists of numbers, as Python and NumPy print them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables import _spelling
from jaxreplay.tables._column import Column, cell_message, to_numpy, try_cast

# Without a comma, round brackets may be a spreadsheet's way to write a negative number.
_LIST = r"^(\[|\((?s:.*)(,\s|,\)$))"
_PUNCTUATION = "[](), \t\n"
_ELEMENT = r"[^][(),\s]+"
_BETWEEN_ELEMENTS = r"[][(),\s]+"
_MUST_BE_A_LIST = "but it must be a list of numbers"


def holds_lists(text: pa.Array) -> bool:
    """Returns whether any cell starts as a list does."""
    return bool(pc.any(pc.match_substring_regex(text, _LIST)).as_py())


def read_lists(column: Column, text: pa.Array, shape: tuple[int, ...] | None) -> np.ndarray:
    """Returns float64[rows, ...] from a column's normalized text. Earlier rows had `shape`."""
    column.filled()
    shape = _require_one_shape(column, text, shape)
    lists = pc.split_pattern_regex(pc.ascii_trim(text, _PUNCTUATION), _BETWEEN_ELEMENTS)
    elements = lists.flatten()
    values = try_cast(elements, pa.float64())
    if values is None:
        has_no_thousands_mark = to_numpy(pc.match_substring_regex(elements, r"^[-+.\w]+$"))
        is_valid = has_no_thousands_mark & _spelling.is_number(elements, ".")
        row = pc.list_parent_indices(lists)[int(is_valid.argmin())].as_py()
        raise ValueError(cell_message(column, row, _MUST_BE_A_LIST))
    return to_numpy(values).reshape(len(text), *shape)


def _require_one_shape(
    column: Column, text: pa.Array, shape: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Returns the shape of every cell, and raises at one that has another or is no array."""
    # An outline is a cell with 0 for each number. There are few of them, so each is parsed once.
    outlines = pc.replace_substring_regex(text, _ELEMENT, "0")
    for outline in outlines.unique().to_pylist():
        outline_shape = _shape_of_outline(outline)
        if outline_shape is None:
            column.require(pc.not_equal(outlines, outline), _MUST_BE_A_LIST)
        if shape is None:
            shape = outline_shape
        if outline_shape != shape:
            rule = f"which has shape {outline_shape}, but the rows before it have {shape}"
            column.require(pc.not_equal(outlines, outline), rule)
    return shape or ()


def _shape_of_outline(outline: str) -> tuple[int, ...] | None:
    """Returns the shape of an outline such as "[[0 0] [0 0]]", or None if it is no array."""
    without_commas = re.sub(r"[,\s]", "", outline).replace("(", "[").replace(")", "]")
    as_json = re.sub(r"(?<=[]0])(?=[0[])", ",", without_commas)
    try:
        shape = np.shape(json.loads(as_json))
    except (RecursionError, ValueError):
        return None
    return None if 0 in shape else shape
