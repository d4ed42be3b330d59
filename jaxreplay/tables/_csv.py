"""Finds a CSV file's header and delimiter."""

import collections
import contextlib
import dataclasses
import io
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path

from jaxreplay.tables import _rows
from jaxreplay.tables._text import read_text

_MAX_HEADER_LINE = 100  # The header and the delimiter are looked for in so many lines.
_MAX_NAME_CHARACTERS = 256
_NO_HEADER = 0
_DELIMITERS = (",", ";", "\t", "|", "::")


@dataclasses.dataclass(frozen=True)
class CsvFile:
    """A CSV file's layout. Make one with `with_header` or `without_header`.

    Attributes:
        path: The file.
        delimiter: What separates its cells.
        names: The header's names, or "1", "2" and so on.
        header_line: The header's line, counted from 1, or 0 if there is none.
    """

    path: Path
    delimiter: str
    names: list[str]
    header_line: int

    @classmethod
    def with_header(cls, path: Path, score: Callable[[list[str]], int]) -> "CsvFile":
        """Returns the layout of the first line and delimiter whose names `score` rates highest."""
        candidates = (
            cls(path, delimiter, _rows.header_names(line, delimiter), number)
            for number, line in enumerate(_first_lines(path), 1)
            for delimiter in _DELIMITERS
        )

        def rank(file: CsvFile) -> tuple[int, bool]:
            # A row that is cut at the wrong delimiter is one long cell, which is slow to score.
            short = [name for name in file.names if len(name) <= _MAX_NAME_CHARACTERS]
            return score(short), len(file.names) > 1

        return max(candidates, key=rank, default=cls(path, ",", names=[], header_line=1))

    @classmethod
    def without_header(cls, path: Path, min_width: int) -> "CsvFile":
        """Returns the layout whose delimiter cuts the most lines into one width.

        A delimiter that gives `min_width` cells or more comes before any that does not.
        """
        lines = [line for line in _first_lines(path) if line.strip()]
        candidates = []
        for delimiter in _DELIMITERS:
            width, num_lines = _most_common_width(lines, delimiter)
            capped_width = min(width, max(min_width, 2))
            wins_a_tie = delimiter != ","  # A comma may be a decimal mark.
            candidates.append(((capped_width, num_lines, wins_a_tie), width, delimiter))
        _, width, delimiter = max(candidates)
        names = [str(number) for number in range(1, width + 1)]
        return cls(path, delimiter, names, _NO_HEADER)

    @property
    def usual_decimal(self) -> str:
        """The decimal mark that usually goes with this file's delimiter."""
        return "," if self.delimiter == ";" else "."

    def blocks(
        self, places: Mapping[str, int], block_bytes: int = 2**21
    ) -> Generator[_rows.Block, None, None]:
        """Yields the rows below the header, a block at a time.

        A block has `cells`, a PyArrow table of text; `lines`, the line on which each row starts;
        and `characters`, the length of its text. It may have no rows.

        Args:
            places: For each column to read, its name in `cells` and its index in `names`.
            block_bytes: About how much text a block holds.
        """
        splitter = _rows.RowSplitter(self.delimiter, self.names, self.header_line, places)
        with contextlib.closing(
            read_text(self.path, block_bytes, _rows.MAX_LINE_CHARACTERS)
        ) as texts:
            yield from splitter.blocks(texts)


def _most_common_width(lines: list[str], delimiter: str) -> tuple[int, int]:
    """Returns the number of cells that the most lines have, and how many lines have it."""
    if not lines:
        return 0, 0
    widths = collections.Counter(len(_rows.split_line(line, delimiter)) for line in lines)
    return widths.most_common(1)[0]


def _first_lines(path: Path) -> Iterator[str]:
    """Yields the lines in which the header may be."""
    with contextlib.closing(read_text(path, 2**16, _rows.MAX_LINE_CHARACTERS)) as texts:
        lines = itertools.chain.from_iterable(map(io.StringIO, texts))
        yield from itertools.islice(lines, _MAX_HEADER_LINE)
