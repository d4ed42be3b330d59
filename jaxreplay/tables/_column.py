"""A column's cells, and the errors that name one of them."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables._text import UNDECODED

_TEXT_TYPES = ("string", "binary", "null")
_SCIENTIFIC = r"^\d[.,](\d+)[eE]\+(\d\d)$"


@dataclasses.dataclass(frozen=True)
class Column:
    """The cells of a column, or of a block of its rows. Make one with `Column.of`.

    Attributes:
        name: The name that the user knows it by.
        values: A PyArrow array. Text is trimmed, and an empty cell is null.
        locate: From a row's index to its place in the file, such as "line 4".
    """

    name: str
    values: pa.Array
    locate: Callable[[int], str]

    @classmethod
    def of(cls, name: str, values: pa.ChunkedArray, locate: Callable[[int], str]) -> "Column":
        """Returns the column of a PyArrow table's cells, which may be text or have a type."""
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        is_text = str(kind).removeprefix("large_").removesuffix("_view") in _TEXT_TYPES
        if not is_text and not kind.num_fields:
            return cls(name, values.cast(kind).combine_chunks(), locate)
        try:
            text = pc.utf8_trim_whitespace(values.cast(pa.large_string())).combine_chunks()
        except pa.ArrowException:
            raise ValueError(f"{locate(0)}: {described(name)} is of type {kind}.") from None
        if pc.min(pc.binary_length(text)).as_py() == 0:
            text = pc.if_else(pc.equal(text, ""), None, text)
        return cls(name, text, locate)

    def require(self, holds: Any, rule: str) -> None:
        """Raises at the first row where `holds` is false or null, and gives `rule` as the cause."""
        if not isinstance(holds, np.ndarray):
            holds = to_numpy(pc.fill_null(holds, False))
        if not holds.all():
            raise ValueError(fault(self, int(holds.argmin()), rule))

    def filled(self) -> "Column":
        """Returns this column, and raises if a cell is empty."""
        if self.values.null_count:
            self.require(self.values.is_valid(), "")
        return self

    def labels(self) -> pa.DictionaryArray:
        """Returns the cells as text, and raises where distinct labels may have become one."""
        encoded = self.values.dictionary_encode()
        names = encoded.dictionary.cast(pa.large_string())
        suspect = pc.match_substring_regex(names, f"{UNDECODED}|{_SCIENTIFIC}")
        damaged = [name for name in names.filter(suspect).to_pylist() if _is_damaged(name)]
        labels = pa.DictionaryArray.from_arrays(encoded.indices, names)
        if damaged:
            intact = pc.invert(pc.is_in(labels, pa.array(damaged, names.type)))
            self.require(intact, "which a spreadsheet has rounded. Save ids as text")
        return labels


def _is_damaged(label: str) -> bool:
    """Whether a label has lost bytes or digits. 1.23457E+17 has, and 1.20e+01 has not."""
    scientific = re.match(_SCIENTIFIC, label)
    return scientific is None or len(scientific[1]) < int(scientific[2])


def fault(column: Column, row: int, rule: str) -> str:
    """Returns the message for a cell that breaks a rule."""
    subject = f"{column.locate(row)}: {described(column.name)}"
    cell = column.values[row].cast(pa.large_string()).as_py()
    if cell is None:
        return f"{subject} is missing."
    if UNDECODED in cell:
        rule = "which is not UTF-8. Save the file as UTF-8"
    return f"{subject} is {cell[:60]!r}, {rule}."


def described(name: str) -> str:
    return f"column {name}" if name.isdecimal() else repr(name)


def is_text(column: Column) -> bool:
    return pa.types.is_large_string(column.values.type)


def try_cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Returns the values as another type, or None if one of them does not fit it."""
    try:
        values[:100].cast(kind)  # A cast that fails is slow, so try a few first.
        return values.cast(kind)
    except pa.ArrowInvalid:
        return None


def to_numpy(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)
