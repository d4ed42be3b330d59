"""A CSV file as named arrays. It is parsed once, into a spool from which the columns are read."""

import contextlib
import csv
import functools
import io
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files.cells import Cells
from jaxreplay.datasets._files.forward import Forward
from jaxreplay.datasets._progress import progress

_HEADER_LINES, _DELIMITERS, _LONGEST_LINE = 100, ",;\t|", 2**24
_BLOCK_CHARACTERS, _SPOOL_BYTES = 2**20, 2**24
_rows = functools.partial(csv.reader, skipinitialspace=True)


class Csv(Mapping[str, np.ndarray]):
    """Lists the header's names. After `parse`, it gives the columns that were parsed.

    The header is the line, and the delimiter the one, whose names `score` rates highest.
    """

    def __init__(self, path: Path, allowance: Allowance, score: Callable[[list[str]], int]) -> None:
        self._path, self._allowance = path, allowance
        with contextlib.closing(self._text()) as text:
            start = list(itertools.islice(text, _HEADER_LINES))
        headers = (
            (number, delimiter, [name.strip() for name in row])
            for number, line in enumerate(start or [""], 1)
            for delimiter in _DELIMITERS
            for row in _rows([line.lstrip("# ")[: csv.field_size_limit()]], delimiter=delimiter)
        )
        self._header_line, self._delimiter, self._names = max(
            headers, key=lambda header: (score(header[2]), len(header[2]) > 1)
        )
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._blocks: dict[str, list[tuple[int, tuple[int, ...]]]] = {}  # Offsets and shapes.
        self._lines: list[np.ndarray] = []
        self._fractional: set[str] = set()
        self._integers: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._blocks

    def __getitem__(self, name: str) -> np.ndarray:
        return self.forward(name).whole()

    def close(self) -> None:
        self._spool.close()

    def parse(self, names: Sequence[str], labels: Sequence[str]) -> None:
        """Reads columns of numbers. Those among `labels` hold any text, which gets a number."""
        cells, numbered = Cells(self._delimiter), dict[str, int]()
        places = {name: self._names.index(name) for name in names}
        self._blocks = {name: [] for name in names}
        with progress(None, "rows") as bar:
            for lines, rows in self._row_blocks(max(places.values())):
                for name, place in places.items():
                    texts = [row[place] for row in rows]
                    if name in labels:
                        ids = [numbered.setdefault(text.strip(), len(numbered)) for text in texts]
                        column = np.array(ids, np.float64)
                    else:
                        column = cells.numbers(name, texts, lines)
                    if not _columns.could_be_discrete(column):
                        self._fractional.add(name)
                    self._blocks[name].append((self._spool.tell(), column.shape))
                    self._spool.write(column.tobytes())
                self._lines.append(np.array(lines))
                bar.update(len(rows))
        cells.finish()

    def as_integers(self, names: Sequence[str]) -> None:
        """Has these columns read as integers, if all could number discrete values."""
        if self._fractional.isdisjoint(names):
            self._integers.update(names)

    def forward(self, name: str) -> Forward:
        def blocks() -> Iterator[np.ndarray]:
            for offset, shape in self._blocks[name]:
                self._spool.seek(offset)
                self._spool.readinto((block := np.empty(shape)).data)
                yield block

        shapes = [shape for _, shape in self._blocks[name]] or [(0,)]
        shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        if name not in self._integers:
            return Forward(shape, blocks())
        return Forward(shape, (np.minimum(block, 2**62).astype(np.int64) for block in blocks()))

    def leaves(self, name: str) -> list[str]:
        return [name]

    def line_of(self, row: int) -> int:
        return int(np.concatenate(self._lines)[row])

    def _text(self) -> Generator[str, None, None]:
        import pyarrow

        # PyArrow unpacks by the name's ending, such as `.gz`. No number has a byte beyond ASCII.
        with io.TextIOWrapper(pyarrow.input_stream(self._path), "utf-8-sig", "replace") as file:
            for number in itertools.count(1):
                if not (line := file.readline(_LONGEST_LINE)):
                    return
                if len(line) == _LONGEST_LINE:
                    raise ValueError(f"line {number} has over {_LONGEST_LINE:,} characters.")
                yield line

    def _row_blocks(self, last_needed: int) -> Iterator[tuple[list[int], list[list[str]]]]:
        """The rows below the header, less blank ones and comments, and the lines they start on."""
        width, size, lines, rows = len(self._names), 0, [], []
        with contextlib.closing(self._text()) as text:
            body = itertools.islice(text, self._header_line, None)
            reader = _rows(body, delimiter=self._delimiter, strict=True)
            line = self._header_line + 1
            try:
                for row in reader:
                    joined = "".join(row)
                    size += len(joined) + len(row) + 1
                    if joined.strip() and not joined.startswith("#") and row != self._names:
                        if len(row) <= last_needed or "".join(row[width:]).strip():
                            raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
                        lines.append(line)
                        rows.append(row)
                    line = self._header_line + reader.line_num + 1
                    if size >= _BLOCK_CHARACTERS:
                        self._allowance.spend(f"line {line}", [size])
                        if rows:
                            yield lines, rows
                        size, lines, rows = 0, [], []
            except csv.Error as error:
                raise ValueError(
                    f"line {line}: {error}. Check its quotes and separators."
                ) from error
        if rows:
            yield lines, rows
