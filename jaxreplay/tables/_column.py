"""A column's cells, and the errors that name one of them."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables._text import UNDECODED

_TEXT_TYPES = ("string", "binary", "null")
_SCIENTIFIC = r"^\d[.,](\d+)[eE]\+(\d\d)$"  # Its groups are the decimals and the exponent.
_MAX_CELL_CHARACTERS = 60  # A message shows no more of a cell.
SAMPLE_ROWS = 100  # So many rows are tried first, where those usually settle a question.


@dataclasses.dataclass(frozen=True)
class Column:
    """The cells of a column, or of a block of its rows. Make one with `Column.of`.

    Attributes:
        name: The name that the user knows it by.
        values: A PyArrow array. Text is trimmed, and an empty cell is null.
        locate: A function from a row's index to its place in the file, such as "line 4".
    """

    name: str
    values: pa.Array
    locate: Callable[[int], str]

    @classmethod
    def of(cls, name: str, values: pa.ChunkedArray, locate: Callable[[int], str]) -> "Column":
        """Returns the column of a PyArrow table's cells, which may be text or have a type."""
        value_type = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        base_name = str(value_type).removeprefix("large_").removesuffix("_view")
        is_nested = value_type.num_fields > 0
        if base_name not in _TEXT_TYPES and not is_nested:
            return cls(name, values.cast(value_type).combine_chunks(), locate)
        try:
            text = pc.utf8_trim_whitespace(values.cast(pa.large_string())).combine_chunks()
        except pa.ArrowException:
            subject = f"{locate(0)}: {describe_column(name)}"
            raise ValueError(f"{subject} is of type {value_type}.") from None
        has_empty_cell = pc.min(pc.binary_length(text)).as_py() == 0
        if has_empty_cell:
            text = pc.if_else(pc.equal(text, ""), None, text)
        return cls(name, text, locate)

    def require(self, holds: np.ndarray | pa.BooleanArray, rule: str) -> None:
        """Raises at the first row where `holds` is false or null, and gives `rule` as the cause."""
        if not isinstance(holds, np.ndarray):
            holds = to_numpy(pc.fill_null(holds, False))
        if not holds.all():
            raise ValueError(cell_message(self, int(holds.argmin()), rule))

    def filled(self) -> "Column":
        """Returns this column, and raises if a cell is empty."""
        if self.values.null_count:
            self.require(self.values.is_valid(), rule="")  # An empty cell has its own message.
        return self

    def labels(self) -> pa.DictionaryArray:
        """Returns the cells as text, and raises where distinct labels may have become one."""
        encoded = self.values.dictionary_encode()
        distinct = encoded.dictionary.cast(pa.large_string())
        labels = pa.DictionaryArray.from_arrays(encoded.indices, distinct)
        is_suspect = pc.match_substring_regex(distinct, f"{UNDECODED}|{_SCIENTIFIC}")
        damaged = [label for label in distinct.filter(is_suspect).to_pylist() if _is_damaged(label)]
        if damaged:
            is_intact = pc.invert(pc.is_in(labels, pa.array(damaged, distinct.type)))
            self.require(is_intact, "which a spreadsheet has rounded. Save ids as text")
        return labels


def _is_damaged(suspect: str) -> bool:
    """Returns whether a label has lost bytes or digits. 1.23457E+17 has, and 1.20e+01 has not."""
    scientific = re.match(_SCIENTIFIC, suspect)
    if scientific is None:  # Then it is suspect for bytes that could not be decoded.
        return True
    decimals, exponent = scientific.groups()
    return len(decimals) < int(exponent)


def cell_message(column: Column, row: int, rule: str) -> str:
    """Returns the message for a cell that breaks a rule."""
    subject = f"{column.locate(row)}: {describe_column(column.name)}"
    cell = column.values[row].cast(pa.large_string()).as_py()
    if cell is None:
        return f"{subject} is missing."
    if UNDECODED in cell:
        rule = "which is not UTF-8. Save the file as UTF-8"
    return f"{subject} is {cell[:_MAX_CELL_CHARACTERS]!r}, {rule}."


def describe_column(name: str) -> str:
    """Returns a column's name as messages give it. In a file with no header, it is a number."""
    return f"column {name}" if name.isdecimal() else repr(name)


def is_text(column: Column) -> bool:
    """Returns whether a column's cells are text, and have no type of their own."""
    return pa.types.is_large_string(column.values.type)


def try_cast(values: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Returns the values as another type, or None if one of them does not fit it."""
    try:
        values[:SAMPLE_ROWS].cast(data_type)  # A cast that fails is slow, so try a few first.
        return values.cast(data_type)
    except pa.ArrowInvalid:
        return None


def to_numpy(values: pa.Array) -> np.ndarray:
    """Returns the values as a NumPy array, which is a copy if it has to be."""
    return values.to_numpy(zero_copy_only=False)
