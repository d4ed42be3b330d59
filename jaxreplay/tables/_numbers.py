"""Reads cells as numbers, and settles which decimal mark each column has."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables import _lists, _spelling
from jaxreplay.tables._column import SAMPLE_ROWS, Column, cell_message, is_text, to_numpy, try_cast

_OTHER_MARK = {".": ",", ",": "."}


class NumberReader:
    """Reads the numeric columns of one file, whole or a block at a time. Call `finish` last.

    A cell such as 1.250 is read with the decimal mark that another cell of its column shows. If
    none does, its own mark must be the one that the other columns show, or else the usual one.

    Args:
        usual_decimal: The mark to expect of a file in which no cell shows one.
        decimal: The mark of every column, if the user has named it.
    """

    def __init__(self, usual_decimal: str = ".", decimal: str | None = None) -> None:
        self._usual_decimal = usual_decimal
        self._decimal = decimal
        self._shown_marks: dict[str, str] = {}  # The mark that each column's cells have shown.
        # For a column and a mark that was only assumed to be decimal, the error if it is not.
        self._assumed_marks: dict[tuple[str, str], str] = {}
        self._row_shapes: dict[str, tuple[int, ...]] = {}  # Each column's, in the blocks so far.

    @staticmethod
    def is_numeric(column: Column) -> bool:
        """Returns whether a column is meant as numbers, though `read` may refuse some cells.

        That is so if most of its rows, or most of its distinct values, are numbers with or without
        a unit.
        """
        if not is_text(column):
            return not pa.types.is_temporal(column.values.type)
        if try_cast(column.values, pa.float64()) is not None:
            return True
        distinct, counts = column.values.drop_null().value_counts().flatten()
        is_amount = _spelling.is_amount(distinct)
        if 2 * is_amount.sum() > len(distinct):
            return True
        is_number = is_amount | _spelling.is_number(_spelling.normalize(distinct), ".")
        rows_per_value = to_numpy(counts)
        return bool(2 * rows_per_value[is_number].sum() >= rows_per_value.sum())

    def read(self, column: Column) -> np.ndarray:
        """Returns float64[rows], with NaN for an empty cell, and more axes for cells of lists."""
        if pa.types.is_temporal(column.values.type):
            raise ValueError(cell_message(column, 0, "but it must be a number"))
        if not is_text(column):
            return to_numpy(column.values.cast(pa.float64(), safe=False))
        values = self._read_text(column)
        self._row_shapes[column.name] = values.shape[1:]
        return values

    def finish(self) -> bool:
        """Raises if the file has left a cell with two readings.

        Returns whether every block must be read again, since a later one showed that a mark in an
        earlier one stood for thousands. That cannot be so if each column was read whole.
        """
        marks_of_file = set(self._shown_marks.values()) or {self._usual_decimal}
        must_read_again = False
        for (name, assumed_mark), error in self._assumed_marks.items():
            if name in self._shown_marks:
                must_read_again |= self._shown_marks[name] != assumed_mark
            elif marks_of_file != {assumed_mark}:
                raise ValueError(error)
        return must_read_again

    def _read_text(self, column: Column) -> np.ndarray:
        row_shape = self._row_shapes.get(column.name)
        had_lists = bool(row_shape)
        if not had_lists:  # Most columns are plain numbers, which PyArrow reads fastest.
            floats = try_cast(column.values, pa.float64())
            if floats is not None and self._decimal_mark(column, column.values) == ".":
                return to_numpy(floats)

        text = _spelling.normalize(column.values)
        if had_lists or _lists.holds_lists(text):
            return _lists.read_lists(column, text, row_shape)
        mark = self._decimal_mark(column, text)
        fits = _spelling.is_number(text, mark)
        if not fits.all():
            fits_either = fits | _spelling.is_number(text, _OTHER_MARK[mark])
            column.require(fits_either, "but it must be a number, with no unit or currency")
            column.require(fits, f"but it must be a number, with {mark!r} as its decimal mark")
        return _spelling.to_floats(text, mark)

    def _decimal_mark(self, column: Column, text: pa.Array) -> str:
        """Returns the decimal mark to read a block with, and notes what the block shows of it."""
        known = self._decimal or self._shown_marks.get(column.name)
        if known:
            return known
        present = [mark for mark in _spelling.DECIMAL_MARKS if _any_contains(text, mark)]
        if not present:
            return "."
        # The first rows usually show the mark, which spares a search of the rest.
        shown = _mark_that_fits_more(text[:SAMPLE_ROWS]) or _mark_that_fits_more(text)
        if shown:
            self._shown_marks[column.name] = shown
            return shown

        # Every cell can be read both ways, so `finish` must decide.
        for mark in present:
            row = pc.index(pc.match_substring(text, mark), True).as_py()
            rule = (
                f"where {mark!r} may mark decimals or thousands. Save the file with commas "
                "between cells, points for decimals, and no mark for thousands"
            )
            self._assumed_marks.setdefault((column.name, mark), cell_message(column, row, rule))
        return present[0]


def _any_contains(text: pa.Array, mark: str) -> bool:
    """Returns whether any cell has a mark. One search of them all is faster than one of each."""
    as_one_list = pa.LargeListArray.from_arrays([0, len(text)], text.fill_null(""))
    joined = pc.binary_join(as_one_list, pa.scalar("", text.type))[0].as_py()
    return mark in joined


def _mark_that_fits_more(text: pa.Array) -> str | None:
    """Returns the decimal mark that more cells fit, or None if they fit both alike."""
    with_point = _spelling.is_number(text, ".").sum()
    with_comma = _spelling.is_number(text, ",").sum()
    if with_point == with_comma:
        return None
    return "." if with_point > with_comma else ","
