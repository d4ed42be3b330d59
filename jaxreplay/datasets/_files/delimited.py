"""A CSV file as named arrays. It is parsed into a spool, from which the columns are read."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxreplay import tables
from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files.forward import Forward
from jaxreplay.datasets._progress import progress

_BLOCK_CHARACTERS = 2**21
_SPOOL_BYTES = 2**24


class Csv(Mapping[str, np.ndarray]):
    """Lists the header's names. After `parse`, it gives the columns that were parsed.

    The header is the line, and the delimiter the one, whose names `score` rates highest.
    """

    def __init__(self, path: Path, allowance: Allowance, score: Callable[[list[str]], int]) -> None:
        self._file = tables.CsvFile.with_header(path, score)
        self._allowance = allowance
        self._spool = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._blocks: dict[str, list[tuple[int, tuple[int, ...]]]] = {}  # Offsets and shapes.
        self._lines: list[np.ndarray] = []
        self._fractional: set[str] = set()
        self._integers: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.names)

    def __len__(self) -> int:
        return len(self._file.names)

    def __contains__(self, name: object) -> bool:
        return name in self._blocks

    def __getitem__(self, name: str) -> np.ndarray:
        return self.forward(name).whole()

    def close(self) -> None:
        self._spool.close()

    def parse(self, names: Sequence[str], labels: Sequence[str]) -> None:
        """Reads columns of numbers. Those among `labels` hold any text, which gets a number."""
        numbers = tables.NumberReader(self._file.usual_decimal)
        self._fill_spool(names, labels, numbers)
        must_read_again = numbers.finish()
        if must_read_again:
            self._fill_spool(names, labels, numbers)

    def as_integers(self, names: Sequence[str]) -> None:
        """Has these columns read as integers, if all could number discrete values."""
        if self._fractional.isdisjoint(names):
            self._integers.update(names)

    def forward(self, name: str) -> Forward:
        def blocks() -> Iterator[np.ndarray]:
            for offset, shape in self._blocks[name]:
                block = np.empty(shape)
                self._spool.seek(offset)
                block[...] = np.frombuffer(self._spool.read(block.nbytes)).reshape(shape)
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

    def _fill_spool(
        self, names: Sequence[str], labels: Sequence[str], numbers: "tables.NumberReader"
    ) -> None:
        self._spool.seek(0)
        self._blocks = {name: [] for name in names}
        self._lines = []
        self._fractional = set()
        label_numbers: dict[str, dict[str, int]] = {name: {} for name in labels}
        characters = 0
        places = {name: self._file.names.index(name) for name in names}
        blocks = self._file.blocks(places, _BLOCK_CHARACTERS)
        with progress(None, "rows") as bar, contextlib.closing(blocks):
            for block in blocks:
                characters += block.characters
                self._allowance.check("its text", characters)
                if not len(block.lines):
                    continue
                locate = functools.partial(_locate, block.lines)
                for name in names:
                    column = tables.Column.of(name, block.cells[name], locate).filled()
                    if name in labels:
                        self._append(name, _number_labels(column, label_numbers[name]))
                    else:
                        self._append(name, numbers.read(column))
                self._lines.append(block.lines)
                bar.update(len(block.lines))

    def _append(self, name: str, values: np.ndarray) -> None:
        if name not in self._fractional and not _columns.could_be_discrete(values):
            self._fractional.add(name)
        self._blocks[name].append((self._spool.tell(), values.shape))
        self._spool.write(values.tobytes())


def _locate(lines: np.ndarray, row: int) -> str:
    return f"line {lines[row]}"


def _number_labels(column: "tables.Column", known: dict[str, int]) -> np.ndarray:
    """Returns float64[rows], a number for each label. New labels are added to `known`."""
    labels = column.labels()
    numbers = [known.setdefault(label, len(known)) for label in labels.dictionary.to_pylist()]
    return np.array(numbers, np.float64)[labels.indices.to_numpy()]
