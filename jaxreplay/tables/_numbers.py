"""Reads cells as numbers, and settles which decimal mark each column has."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables import _lists, _spelling
from jaxreplay.tables._column import Column, fault, is_text, to_numpy, try_cast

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
        self._shown: dict[str, str] = {}  # The mark that a column's cells have shown.
        # For a column and a mark that was only assumed to be decimal, the error if it is not.
        self._assumed: dict[tuple[str, str], str] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    @staticmethod
    def is_numeric(column: Column) -> bool:
        """Whether a column is meant as numbers, though `read` may refuse its units or stray words.

        That is so if most of its rows, or most of its distinct values, are amounts.
        """
        if not is_text(column):
            return not pa.types.is_temporal(column.values.type)
        if try_cast(column.values, pa.float64()) is not None:
            return True
        distinct, counts = column.values.drop_null().value_counts().flatten()
        counts = to_numpy(counts)
        amounts = _spelling.is_amount(distinct)
        if 2 * amounts.sum() > len(distinct):
            return True
        numbers = amounts | _spelling.is_number(_spelling.respell(distinct), ".")
        return bool(2 * counts[numbers].sum() >= counts.sum())

    def read(self, column: Column) -> np.ndarray:
        """Returns float64[rows], with NaN for an empty cell, and more axes for cells of lists."""
        if pa.types.is_temporal(column.values.type):
            raise ValueError(fault(column, 0, "but it must be a number"))
        if not is_text(column):
            return to_numpy(column.values.cast(pa.float64(), safe=False))
        values = self._read_text(column)
        self._shapes[column.name] = values.shape[1:]
        return values

    def finish(self) -> bool:
        """Raises if the file has left a cell with two readings.

        Returns whether every block must be read again, since a later one showed that a mark in an
        earlier one stood for thousands. That cannot be so if each column was read whole.
        """
        file_marks = set(self._shown.values()) or {self._usual_decimal}
        misread = False
        for (name, mark), error in self._assumed.items():
            if name in self._shown:
                misread = misread or self._shown[name] != mark
            elif file_marks != {mark}:
                raise ValueError(error)
        return misread

    def _read_text(self, column: Column) -> np.ndarray:
        shape = self._shapes.get(column.name)
        plain = None if shape else try_cast(column.values, pa.float64())
        if plain is not None and self._mark(column, column.values) == ".":
            return to_numpy(plain)
        text = _spelling.respell(column.values)
        if shape or _lists.holds_lists(text):
            return _lists.read_lists(column, text, shape)
        mark = self._mark(column, text)
        fits = _spelling.is_number(text, mark)
        other_fits = fits if fits.all() else _spelling.is_number(text, _OTHER_MARK[mark])
        column.require(fits | other_fits, "but it must be a number, with no unit or currency")
        column.require(fits, f"but it must be a number, with {mark!r} as its decimal mark")
        return _spelling.to_floats(text, mark)

    def _mark(self, column: Column, text: pa.Array) -> str:
        """Returns the decimal mark to read a block with, and notes what the block shows of it."""
        known = self._decimal or self._shown.get(column.name)
        if known:
            return known
        present = [mark for mark in _spelling.MARKS if _contains(text, mark)]
        if not present:
            return "."
        # The first rows usually show the mark, which spares a search of the rest.
        shown = _shown_mark(text[:100]) or _shown_mark(text)
        if shown:
            self._shown[column.name] = shown
            return shown
        for mark in present:
            row = pc.index(pc.match_substring(text, mark), True).as_py()
            rule = (
                f"where {mark!r} may mark decimals or thousands. Save the file with commas "
                "between cells, points for decimals, and no mark for thousands"
            )
            self._assumed.setdefault((column.name, mark), fault(column, row, rule))
        return present[0]


def _contains(text: pa.Array, mark: str) -> bool:
    """Whether any cell contains a mark. One search of them all is faster than one of each."""
    cells = pa.LargeListArray.from_arrays([0, len(text)], text.fill_null(""))
    return mark in pc.binary_join(cells, pa.scalar("", text.type))[0].as_py()


def _shown_mark(text: pa.Array) -> str | None:
    """Returns the decimal mark that more cells fit, or None if they fit both alike."""
    point, comma = (_spelling.is_number(text, mark).sum() for mark in _spelling.MARKS)
    if point == comma:
        return None
    return "." if point > comma else ","
