"""Columns of ids, numbered alike across files."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay import tables
from jaxreplay_agents.recommend._vocabulary import EMPTY, Labels


def read_ids(column: tables.Column) -> pa.DictionaryArray:
    """Returns each value as text, so that 7 in one file and "7" in another are one id."""
    if pa.types.is_floating(column.values.type):
        numbers = column.values.to_numpy(zero_copy_only=False)
        first_inexact = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        has_lost_digits = abs(numbers) >= first_inexact
        column.require(~has_lost_digits, "a float that has lost digits. Save ids as text")
        if ((numbers % 1 == 0) | np.isnan(numbers)).all():
            whole = pa.array(numbers, from_pandas=True).cast(pa.int64())
            column = tables.Column(column.name, whole, column.locate)
    ids = column.labels()
    # pandas writes 7 as 7.0 in a column that has, or once had, an empty cell.
    if pc.all(pc.match_substring_regex(ids.dictionary, r"^-?\d+[.,]0$")).as_py():
        names = pc.utf8_slice_codeunits(ids.dictionary, 0, -2)
        return pa.DictionaryArray.from_arrays(ids.indices, names)
    return ids


def join_ids(parts: Sequence[pa.DictionaryArray]) -> Labels:
    """Returns several files' ids, numbered in an order that does not depend on that of the rows."""
    joined = pa.chunked_array(parts).combine_chunks()
    names = joined.dictionary
    ranked = sort_order(pc.binary_length(names), names)
    codes = np.full(len(names) + 1, EMPTY, np.int32)  # EMPTY is -1, and so indexes the last.
    codes[ranked] = np.arange(len(names))
    rows = joined.indices.fill_null(EMPTY).to_numpy()
    return Labels(codes[rows], names.take(ranked).to_numpy(zero_copy_only=False))


def sort_order(*keys: np.ndarray | pa.Array) -> np.ndarray:
    """Returns the indexes that sort by the first key, then by the second, and so on."""
    table = pa.table({str(place): key for place, key in enumerate(keys)})
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    return order.to_numpy().astype(np.intp)
