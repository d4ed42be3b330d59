"""Splits CSV text into rows. Only blank rows, comments and repeats of the header are left out.

Python's `csv` defines the result. PyArrow is much faster, but neither counts lines nor takes
rows of several widths, so it gets the blocks in which each line is a row of full width.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxreplay.tables._column import described

LONGEST_LINE = 2**24
_COMMENT = re.compile(r"^ *#+(?: |$)", re.MULTILINE)  # But not #N/A, #12 or #sale.
_HEADER_PREFIX = re.compile(r'^ *#+ *(?=[\w"])')  # As `numpy.savetxt` writes it.
_STARTS_AS_NUMBER = re.compile(r"[-+]?\.?\d")


class Block(NamedTuple):
    cells: pa.Table
    lines: np.ndarray  # int64[rows]
    characters: int


def split_line(line: str, delimiter: str) -> list[str]:
    """Returns a line's trimmed cells, or none if it is not CSV."""
    try:
        return [cell.strip() for cell in next(_reader([line], delimiter))]
    except csv.Error:
        return []


def header_names(line: str, delimiter: str) -> list[str]:
    return split_line(_HEADER_PREFIX.sub("", line), delimiter)


def _reader(lines: list[str], delimiter: str, *, strict: bool = False) -> Any:
    lines = [_shorten(line, delimiter) for line in lines]
    short = _shorten(delimiter, delimiter)
    return csv.reader(lines, delimiter=short, skipinitialspace=True, strict=strict)


def _shorten(text: str, delimiter: str) -> str:
    """Replaces the delimiter "::" with one character, which is all that the parsers take."""
    return text.replace(delimiter, "\x1f") if len(delimiter) > 1 else text


def _has_long_cell(cells: pa.Table) -> bool:
    limit = csv.field_size_limit()
    large = [column for column in cells.columns if column.nbytes > limit]
    return any(pc.max(pc.binary_length(column)).as_py() > limit for column in large)


class RowSplitter:
    """Reads some columns of a file whose layout is known."""

    def __init__(
        self, delimiter: str, names: list[str], header_line: int, places: Mapping[str, int]
    ) -> None:
        self._delimiter = delimiter
        self._names = names
        self._header_line = header_line
        self._places = places
        self._min_width = max(places.values()) + 1
        # Under a header such as 0,1,2, a row that equals it is data.
        self._header_has_words = any(re.search(r"[^\W\d]", names[at]) for at in places.values())
        self._line = 1  # The first line that has not been read.

    def blocks(self, texts: Iterable[str]) -> Iterator[Block]:
        unfinished = ""  # A row whose quoted cell goes on in the next text.
        for new_text in texts:
            text = self._below_header(unfinished + new_text.removesuffix("\n") + "\n")
            block = self._split_with_arrow(text)
            unfinished = ""
            if block is None:
                block, unfinished = self._split_with_csv(text)
            if len(unfinished) > LONGEST_LINE:
                raise self._error(f"it has over {LONGEST_LINE:,} characters")
            yield block
        if unfinished:
            raise self._error("a quote is never closed")

    def _below_header(self, text: str) -> str:
        """Drops the header and the lines above it, and raises if one of those looks like a row."""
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
        cells = [cell for cell in split_line(line, self._delimiter) if cell]
        numbers = [cell for cell in cells if _STARTS_AS_NUMBER.match(cell)]
        return len(numbers) > 1 and 2 * len(cells) > len(self._names) and not _COMMENT.match(line)

    def _split_with_arrow(self, text: str) -> Block | None:
        """Returns the rows of a text in which each line is a row of full width, or else None."""
        # A quote that is still open on the last line swallows the blank line that is added here.
        codes = np.frombuffer(_shorten(text + "\n", self._delimiter).encode(), np.uint8)
        count = int(np.count_nonzero(codes == ord("\n"))) - 1
        has_comment = "#" in text and _COMMENT.search(text)
        has_padded_quote = '"' in text and np.any(
            (codes[:-1] == ord(" ")) & (codes[1:] == ord('"'))
        )
        # PyArrow would fill each blank line out to the header's width, at any cost in memory.
        if has_comment or has_padded_quote or not 0 < count * len(self._names) <= len(text):
            return None
        fields = [str(place) for place in range(len(self._names))]
        wanted = {fields[place]: pa.large_string() for place in self._places.values()}
        read = pyarrow.csv.ReadOptions(
            column_names=fields, block_size=len(codes), use_threads=False
        )
        parse = pyarrow.csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
        parse.delimiter = _shorten(self._delimiter, self._delimiter)
        convert = pyarrow.csv.ConvertOptions(
            include_columns=list(wanted), column_types=wanted, check_utf8=False
        )
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(codes), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        cells = table[:count].rename_columns(list(self._places))
        if len(table) != count + 1 or self._may_skip_a_row(cells) or _has_long_cell(cells):
            return None
        lines = self._line + np.arange(count)
        self._line += count
        return Block(cells, lines, len(text))

    def _may_skip_a_row(self, cells: pa.Table) -> bool:
        """Whether some row is blank or repeats the header, as far as these cells show."""
        for name, place in self._places.items():
            trimmed = pc.utf8_trim_whitespace(pc.ascii_ltrim(cells[name], "# "))
            header = self._names[place].lstrip("# ")
            cells = cells.filter(pc.or_(pc.equal(trimmed, ""), pc.equal(trimmed, header)))
            if not len(cells):
                return False
        return True

    def _split_with_csv(self, text: str) -> tuple[Block, str]:
        """Returns the finished rows of a text, and the text of a last row that is unfinished."""
        lines = list(io.StringIO(text))
        reader = _reader([*lines, "\n"], self._delimiter)  # An open quote swallows the blank line.
        starts = []
        rows = []
        done = 0
        try:
            for row in reader:
                if reader.line_num > len(lines):
                    break
                source = lines[done : reader.line_num]
                if len(source) > 1:  # Raises if a stray quote has swallowed the next rows.
                    next(_reader(source, self._delimiter, strict=True))
                if self._is_data(row, source[0]):
                    starts.append(self._line)
                    rows.append([row[place] for place in self._places.values()])
                self._line += len(source)
                done = reader.line_num
        except csv.Error as error:
            raise self._error(str(error)) from error
        columns = list(zip(*rows, strict=True)) or [()] * len(self._places)
        arrays = [pa.array(column, pa.large_string()) for column in columns]
        unfinished = "".join(lines[done:])
        cells = pa.table(arrays, list(self._places))
        return Block(cells, np.array(starts, np.int64), len(text) - len(unfinished)), unfinished

    def _is_data(self, row: list[str], line: str) -> bool:
        """Whether a row holds data. Raises if its cells cannot be matched with the columns."""
        if not "".join(row).strip() or self._repeats_header(line):
            return False
        if _COMMENT.match(line):
            if len(row) < self._min_width:
                return False
            raise ValueError(
                f"line {self._line}: it starts like a comment, but has the cells of a row. "
                "Remove it, or put its first cell in quotes."
            )
        width = len(self._names)
        if len(row) < self._min_width or "".join(row[width:]).strip():
            others = "the header has" if self._header_line else "other rows have"
            cause = f"it has {len(row)} fields, but {others} {width}"
            lost = [name for name, place in self._places.items() if place >= len(row)]
            raise self._error(f"{cause}, so {described(lost[0])} is missing" if lost else cause)
        return True

    def _repeats_header(self, line: str) -> bool:
        if not self._header_has_words or self._names[self._min_width - 1] not in line:
            return False
        return header_names(line, self._delimiter) == self._names

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"line {self._line}: {cause}. Check its quotes and separators.")
