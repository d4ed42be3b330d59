"""A CSV file as named arrays. It is parsed into a temporary file, from which columns are read."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxreplay import tables
from jaxreplay.datasets import _columns
from jaxreplay.datasets._files.row_reader import RowReader
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._size_limit import SizeLimit

_BLOCK_CHARACTERS = 2**21
_MAX_BYTES_IN_MEMORY = 2**24  # Beyond this, the temporary file moves to the disk.
_MAX_INTEGER = 2**62  # A greater float might not convert to int64.
_TEXT_SAMPLE_CELLS = 100


class _StoredBlock(NamedTuple):
    """Where some rows of one column lie in the temporary file, as float64."""

    offset: int
    shape: tuple[int, ...]


class Csv(Mapping[str, np.ndarray]):
    """A `ColumnFile` that lists the header's names, and gives the columns that `parse` has read.

    The header is the line, and the delimiter the one, whose names `score` rates highest.
    """

    def __init__(
        self, path: Path, size_limit: SizeLimit, score: Callable[[list[str]], int]
    ) -> None:
        self._file = tables.CsvFile.with_header(path, score)
        self._size_limit = size_limit
        self._parsed = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._blocks: dict[str, list[_StoredBlock]] = {}
        self._lines: list[np.ndarray] = []  # For each block, the line on which each row starts.
        self._continuous: set[str] = set()  # The columns whose values cannot be discrete.
        self._integers: set[str] = set()  # The columns that are read as int64.
        self._texts: dict[str, np.ndarray] = {}  # For a column of text, what its numbers stand for.

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.names)

    def __len__(self) -> int:
        return len(self._file.names)

    def __contains__(self, name: object) -> bool:
        return name in self._blocks

    def __getitem__(self, name: str) -> np.ndarray:
        return self.row_reader(name).read_all()

    def row_reader(self, name: str) -> RowReader:
        shapes = [block.shape for block in self._blocks[name]] or [(0,)]
        rows = sum(shape[0] for shape in shapes)
        row_shape = shapes[0][1:]
        return RowReader((rows, *row_shape), self._read_blocks(name))

    def leaves(self, name: str) -> list[str]:
        return [name]

    def close(self) -> None:
        """Removes the temporary file."""
        self._parsed.close()

    def parse(self, names: Sequence[str], labels: Sequence[str], extras: Sequence[str]) -> None:
        """Reads columns of numbers.

        Args:
            labels: Those that hold any text, which gets a number.
            extras: Those that are read as text, if that is what their first rows hold.
        """
        numbers = tables.NumberReader(self._file.usual_decimal)
        self._parse_once(names, labels, extras, numbers)
        must_read_again = numbers.finish()
        if must_read_again:
            self._parse_once(names, labels, extras, numbers)

    def use_integers_if_discrete(self, names: Sequence[str]) -> None:
        """Has these columns read as integers, if all of them could number discrete values."""
        if self._continuous.isdisjoint(names):
            self._integers.update(names)

    def line_of(self, row: int) -> int:
        """Returns the line of the file on which a row starts."""
        return int(np.concatenate(self._lines)[row])

    def _parse_once(
        self,
        names: Sequence[str],
        labels: Sequence[str],
        extras: Sequence[str],
        numbers: "tables.NumberReader",
    ) -> None:
        """Parses the columns into the temporary file, in place of whatever that held."""
        self._parsed.seek(0)
        self._blocks = {name: [] for name in names}
        self._lines = []
        self._continuous = set()

        label_numbers: dict[str, dict[str, int]] = {name: {} for name in labels}
        text_numbers: dict[str, dict[str, int]] = {}
        characters = 0
        places = {name: self._file.names.index(name) for name in names}
        blocks = self._file.blocks(places, _BLOCK_CHARACTERS)
        with progress(None, "rows") as bar, contextlib.closing(blocks):
            for block in blocks:
                characters += block.characters
                self._size_limit.check("its text", characters)
                if not len(block.lines):
                    continue
                locate = functools.partial(_name_line, block.lines)
                for name in names:
                    column = tables.Column.of(name, block.cells[name], locate)
                    is_first_block = not self._lines
                    if is_first_block and name in extras and _holds_text(column):
                        text_numbers[name] = {}
                    if name in text_numbers:
                        self._store(name, _number_texts(column, text_numbers[name]))
                    elif name in labels:
                        self._store(name, _number_labels(column.filled(), label_numbers[name]))
                    else:
                        self._store(name, numbers.read(column.filled()))
                self._lines.append(block.lines)
                bar.update(len(block.lines))
        self._texts = {name: np.array(list(known), object) for name, known in text_numbers.items()}

    def _store(self, name: str, values: np.ndarray) -> None:
        """Appends a block of one column to the temporary file."""
        if name not in self._continuous and not _columns.could_be_discrete(values):
            self._continuous.add(name)
        self._blocks[name].append(_StoredBlock(self._parsed.tell(), values.shape))
        self._parsed.write(values.tobytes())

    def _read_blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yields the blocks of one column from the temporary file."""
        for offset, shape in self._blocks[name]:
            self._parsed.seek(offset)
            stored = self._parsed.read(math.prod(shape) * np.dtype(np.float64).itemsize)
            block = np.frombuffer(stored, np.float64).reshape(shape)
            if name in self._texts:
                yield self._texts[name][block.astype(np.int64)]
            elif name in self._integers:
                yield np.minimum(block, _MAX_INTEGER).astype(np.int64)
            else:
                yield block.copy()  # A view of bytes would be read-only.


def _name_line(lines: np.ndarray, row: int) -> str:
    return f"line {lines[row]}"


def _holds_text(column: "tables.Column") -> bool:
    """Returns whether most cells are no numbers, flags or lists. A few may only be bad cells."""
    if tables.NumberReader.is_numeric(column):
        return False
    distinct = column.values.drop_null().unique()[:_TEXT_SAMPLE_CELLS]
    num_readable = 0
    for row in range(len(distinct)):
        with contextlib.suppress(ValueError):
            tables.NumberReader().read(dataclasses.replace(column, values=distinct[row : row + 1]))
            num_readable += 1
    return 2 * num_readable < len(distinct)


def _number_texts(column: "tables.Column", known: dict[str, int]) -> np.ndarray:
    """Returns what `_number_labels` does, but an empty cell is an empty text."""
    return _number_labels(dataclasses.replace(column, values=column.values.fill_null("")), known)


def _number_labels(column: "tables.Column", known: dict[str, int]) -> np.ndarray:
    """Returns float64[rows], a number for each label. New labels are added to `known`."""
    labels = column.labels()
    numbers = [known.setdefault(label, len(known)) for label in labels.dictionary.to_pylist()]
    return np.array(numbers, np.float64)[labels.indices.to_numpy()]
