"""Splits CSV text into rows. Only blank rows, comments and repeats of the header are left out.

Python's `csv` defines the result. PyArrow is much faster, but neither counts lines nor takes
rows of several widths, so it gets the blocks in which each line is a row of full width.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxreplay.tables._column import describe_column

MAX_LINE_CHARACTERS = 2**24
_COMMENT = re.compile(r"^ *#+(?: |$)", re.MULTILINE)  # It does not match #N/A, #12 or #sale.
_HEADER_PREFIX = re.compile(r'^ *#+ *(?=[\w"])')  # `numpy.savetxt` writes this before a header.
_STARTS_AS_NUMBER = re.compile(r"[-+]?\.?\d")
_LETTER = re.compile(r"[^\W\d]")
# The parsers take only a delimiter of one character, so this stands in for "::".
_STAND_IN_DELIMITER = "\x1f"


class Block(NamedTuple):
    """Some rows of a file."""

    cells: pa.Table  # It has a column of text for each column that is read.
    lines: np.ndarray  # int64[rows]: the line on which each row starts.
    characters: int  # The length of the text that the rows came from.


class _CsvReader(Protocol):
    """What `csv.reader` returns, whose class has no public name."""

    @property
    def line_num(self) -> int: ...

    def __iter__(self) -> Iterator[list[str]]: ...

    def __next__(self) -> list[str]: ...


def split_line(line: str, delimiter: str) -> list[str]:
    """Returns a line's trimmed cells, or none if it is not CSV."""
    try:
        return [cell.strip() for cell in next(_reader([line], delimiter))]
    except csv.Error:
        return []


def header_names(line: str, delimiter: str) -> list[str]:
    """Returns the names on a line, if that is a header."""
    return split_line(_HEADER_PREFIX.sub("", line), delimiter)


def _reader(lines: list[str], delimiter: str, *, strict: bool = False) -> _CsvReader:
    lines = [_for_parser(line, delimiter) for line in lines]
    return csv.reader(
        lines, delimiter=_for_parser(delimiter, delimiter), skipinitialspace=True, strict=strict
    )


def _for_parser(text: str, delimiter: str) -> str:
    """Returns the text with one character in place of each delimiter that has several."""
    return text.replace(delimiter, _STAND_IN_DELIMITER) if len(delimiter) > 1 else text


def _has_long_cell(cells: pa.Table) -> bool:
    """Returns whether Python's `csv` would refuse one of the cells for its length."""
    limit = csv.field_size_limit()
    large = [column for column in cells.columns if column.nbytes > limit]
    return any(pc.max(pc.binary_length(column)).as_py() > limit for column in large)


def _has_space_before_quote(codes: np.ndarray) -> bool:
    """Returns whether the bytes have a space before a quote, which only Python's `csv` skips."""
    return bool(np.any((codes[:-1] == ord(" ")) & (codes[1:] == ord('"'))))


class RowSplitter:
    """Reads some columns of a file whose layout is known. `CsvFile` describes the arguments."""

    def __init__(
        self, delimiter: str, names: list[str], header_line: int, places: Mapping[str, int]
    ) -> None:
        self._delimiter = delimiter
        self._names = names
        self._header_line = header_line
        self._places = places
        self._min_width = max(places.values()) + 1
        # Under a header such as 0,1,2, a row that equals it is data.
        self._header_has_words = any(_LETTER.search(names[place]) for place in places.values())
        self._line = 1  # The first line that has not been read.

    def blocks(self, texts: Iterable[str]) -> Iterator[Block]:
        """Yields the rows of each text. The texts are the file's lines in order, some at a time."""
        unfinished = ""  # A row whose quoted cell goes on in the next text.
        for new_text in texts:
            text = unfinished + new_text.removesuffix("\n") + "\n"
            text = self._below_header(text)
            block = self._split_with_arrow(text)
            unfinished = ""
            if block is None:
                block, unfinished = self._split_with_csv(text)
            if len(unfinished) > MAX_LINE_CHARACTERS:
                raise self._error(f"it has over {MAX_LINE_CHARACTERS:,} characters")
            yield block
        if unfinished:
            raise self._error("a quote is never closed")

    def _below_header(self, text: str) -> str:
        """Returns the text below the header, and raises if a line above it looks like a row."""
        while text and self._line <= self._header_line:
            line, _, text = text.partition("\n")
            if self._line < self._header_line and self._looks_like_row(line):
                raise ValueError(
                    f"line {self._line}: it looks like a row, but the header is on line "
                    f"{self._header_line}. Put the header first, or start a note with '# '."
                )
            self._line += 1
        return text

    def _looks_like_row(self, line: str) -> bool:
        """Returns whether a line has several numbers, and fills over half of the columns."""
        cells = [cell for cell in split_line(line, self._delimiter) if cell]
        numbers = [cell for cell in cells if _STARTS_AS_NUMBER.match(cell)]
        return len(numbers) > 1 and 2 * len(cells) > len(self._names) and not _COMMENT.match(line)

    def _split_with_arrow(self, text: str) -> Block | None:
        """Returns the rows of a text in which each line is a row of full width, or else None."""
        # A quote that is still open on the last line swallows the blank line that is added here.
        codes = np.frombuffer(_for_parser(text + "\n", self._delimiter).encode(), np.uint8)
        num_lines = int(np.count_nonzero(codes == ord("\n"))) - 1
        if "#" in text and _COMMENT.search(text):
            return None
        if '"' in text and _has_space_before_quote(codes):
            return None
        # PyArrow would fill each blank line out to the header's width, at any cost in memory.
        if not 0 < num_lines * len(self._names) <= len(text):
            return None

        table = self._parse_with_arrow(codes)
        if table is None or len(table) != num_lines + 1:
            return None
        cells = table[:num_lines].rename_columns(list(self._places))
        if self._may_skip_a_row(cells) or _has_long_cell(cells):
            return None
        lines = self._line + np.arange(num_lines)
        self._line += num_lines
        return Block(cells, lines, len(text))

    def _parse_with_arrow(self, codes: np.ndarray) -> pa.Table | None:
        """Returns the wanted columns as text, or None if a row is not of full width."""
        numbered_names = [str(place) for place in range(len(self._names))]
        wanted = {numbered_names[place]: pa.large_string() for place in self._places.values()}
        read_options = pyarrow.csv.ReadOptions(
            column_names=numbered_names, block_size=len(codes), use_threads=False
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=_for_parser(self._delimiter, self._delimiter),
            newlines_in_values=True,
            ignore_empty_lines=False,
        )
        convert_options = pyarrow.csv.ConvertOptions(
            include_columns=list(wanted), column_types=wanted, check_utf8=False
        )
        source = pa.py_buffer(codes)
        try:
            return pyarrow.csv.read_csv(source, read_options, parse_options, convert_options)
        except pa.ArrowInvalid:
            return None

    def _may_skip_a_row(self, cells: pa.Table) -> bool:
        """Returns whether some row is blank or repeats the header, as far as these cells show."""
        suspects = cells
        for name, place in self._places.items():
            trimmed = pc.utf8_trim_whitespace(pc.ascii_ltrim(suspects[name], "# "))
            header = self._names[place].lstrip("# ")
            suspects = suspects.filter(pc.or_(pc.equal(trimmed, ""), pc.equal(trimmed, header)))
            if not len(suspects):
                return False
        return True

    def _split_with_csv(self, text: str) -> tuple[Block, str]:
        """Returns the finished rows of a text, and the text of a last row that is unfinished."""
        lines = list(io.StringIO(text))
        reader = _reader([*lines, "\n"], self._delimiter)  # An open quote swallows the blank line.
        first_lines = []
        rows = []
        lines_read = 0
        try:
            for row in reader:
                if reader.line_num > len(lines):
                    break
                row_lines = lines[lines_read : reader.line_num]
                if len(row_lines) > 1:  # This raises if a stray quote has swallowed the next rows.
                    next(_reader(row_lines, self._delimiter, strict=True))
                if self._is_data(row, row_lines[0]):
                    first_lines.append(self._line)
                    rows.append([row[place] for place in self._places.values()])
                self._line += len(row_lines)
                lines_read = reader.line_num
        except csv.Error as error:
            raise self._error(str(error)) from error

        columns = list(zip(*rows, strict=True)) if rows else [()] * len(self._places)
        arrays = [pa.array(column, pa.large_string()) for column in columns]
        cells = pa.table(arrays, list(self._places))
        unfinished = "".join(lines[lines_read:])
        block = Block(cells, np.array(first_lines, np.int64), len(text) - len(unfinished))
        return block, unfinished

    def _is_data(self, row: list[str], line: str) -> bool:
        """Returns whether a row holds data. Raises if its cells do not match the columns."""
        if not "".join(row).strip() or self._repeats_header(line):
            return False
        if _COMMENT.match(line):
            if len(row) < self._min_width:
                return False
            raise ValueError(
                f"line {self._line}: it starts like a comment, but has the cells of a row. "
                "Remove it, or put its first cell in quotes."
            )
        has_surplus_cells = "".join(row[len(self._names) :]).strip()
        if len(row) < self._min_width or has_surplus_cells:
            raise self._width_error(len(row))
        return True

    def _repeats_header(self, line: str) -> bool:
        if not self._header_has_words:
            return False
        if self._names[self._min_width - 1] not in line:  # This spares splitting most lines again.
            return False
        return header_names(line, self._delimiter) == self._names

    def _width_error(self, width: int) -> ValueError:
        others = "the header has" if self._header_line else "other rows have"
        cause = f"it has {width} fields, but {others} {len(self._names)}"
        lost = [name for name, place in self._places.items() if place >= width]
        if lost:
            cause += f", so {describe_column(lost[0])} is missing"
        return self._error(cause)

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"line {self._line}: {cause}. Check its quotes and separators.")
