"""The named columns of a CSV, Parquet or JSON Lines file.

PyArrow reads a text file. Python's own parsers are slower, but they count lines and forgive more,
so they take over where PyArrow gives up, and they find the line that an error names.
"""

import codecs
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
from tqdm import tqdm

from jaxreplay_agents._errors import InputError

_HEADER_LINES = 100
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"^\s*(#|//).*", re.MULTILINE)
_BLOCK = 2**24
_rows = functools.partial(csv.reader, skipinitialspace=True)

Records = Iterator[tuple[int, list[str | None]]]  # A line number, and the named fields.


class Table(NamedTuple):
    cells: pa.Table  # The named columns, under the user's names.
    locate: Callable[[int], str]  # From a row's index to its place in the file.
    decimal: str  # The mark that is usual in such a file.


def read_table(path: Path, names: Sequence[str], progress: bool) -> Table:
    """The format is told by the content, and compression by the name, such as `.gz`."""
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
    try:
        with pa.input_stream(path) as stream:
            start = stream.read(1024)
        if start.startswith(b"PAR1"):
            cells = _gather(path, _parquet_blocks(path, names), progress)
            return Table(cells, lambda row: f"{path}, row {row + 1}", ".")
        utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if utf16 else "utf-8-sig"
        text = _COMMENT.sub("", start.decode(encoding, "replace")).lstrip()
        if "\0" in text or text.startswith("[{") or re.match(r"\[\s+\{", text):
            raise InputError(f"{path} is not CSV, Parquet or JSON Lines (an object on each line).")
        reader = (_JsonLines if text.startswith("{") else _Csv)(path, encoding, names)
        try:
            cells = _gather(path, reader.blocks(), progress)
        except (pa.ArrowException, _GaveUp, UnicodeError):
            cells = _gather(path, _slow_blocks(reader.records(), names), progress)
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error

    def locate(row: int) -> str:
        return f"{path}, line {next(itertools.islice(reader.records(), row, None))[0]}"

    return Table(cells, locate, reader.decimal)


class _GaveUp(Exception):
    """PyArrow's reading of this file cannot be trusted."""


class _Csv:
    def __init__(self, path: Path, encoding: str, names: Sequence[str]) -> None:
        self.path, self.encoding, self.names = path, encoding, names
        with _open(path, encoding) as file:
            lines = list(itertools.islice(file, _HEADER_LINES))
        wanted = set(map(_plain, names))
        rows = (
            (number, delimiter, next(_rows([line], delimiter=delimiter)))
            for number, line in enumerate(lines or [""], 1)
            for delimiter in _DELIMITERS
        )
        self.skip, self.delimiter, header = max(
            rows, key=lambda row: (len(wanted & set(map(_plain, row[2]))), len(row[2]) > 1)
        )
        self.width, self.places = len(header), _find(str(path), names, header)
        self.decimal = "," if self.delimiter == ";" else "."

    def blocks(self) -> Iterator[pa.Table]:
        fields = [str(place) for place in range(self.width)]
        encoding = self.encoding.removesuffix("-sig")
        for block in pyarrow.csv.open_csv(
            self.path,
            pyarrow.csv.ReadOptions(skip_rows=self.skip, column_names=fields, encoding=encoding),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string())),
        ):
            # A stray quote swallows the lines after it, and one after a space stays in the value.
            text = b"".join(column.buffers()[2] for column in block.columns)
            if b"\n" in text or b"\r" in text or b'"' in text:
                raise _GaveUp
            filled = (pc.not_equal(pc.utf8_trim_whitespace(cells), "") for cells in block.columns)
            if not pc.all(first := next(filled)).as_py():
                block = block.filter(functools.reduce(pc.or_, filled, first))
            yield pa.table(block.select(self.places).columns, names=self.names)

    def records(self) -> Records:
        with _open(self.path, self.encoding) as file:
            lines = itertools.islice(file, self.skip, None)
            rows = _rows(lines, delimiter=self.delimiter, strict=True)
            line = self.skip + 1
            try:
                for row in rows:
                    if "".join(row).strip():
                        if len(row) <= max(self.places) or "".join(row[self.width :]).strip():
                            raise csv.Error(self._misfit(row))
                        yield line, [row[place] for place in self.places]
                    line = self.skip + rows.line_num + 1
            except csv.Error as error:
                hint = "Check its quotes and separators"
                raise InputError(f"{self.path}, line {line}: {error}. {hint}.") from error

    def _misfit(self, row: list[str]) -> str:
        lost = [name for name, at in zip(self.names, self.places, strict=True) if at >= len(row)]
        counts = f"it has {len(row)} fields, but the header has {self.width}"
        return f"{counts}, so {lost[0]!r} is missing" if lost else counts


class _JsonLines:
    decimal = "."

    def __init__(self, path: Path, encoding: str, names: Sequence[str]) -> None:
        self.path, self.encoding, self.names = path, encoding, names

    def blocks(self) -> Iterator[pa.Table]:
        with _open(self.path, self.encoding) as file:
            while text := file.read(_BLOCK) + file.readline():
                block = pyarrow.json.read_json(pa.BufferReader(text.encode()))
                keys = block.column_names
                if len(set(map(_plain, keys))) < len(keys) or not all(
                    _matches(name, keys) for name in self.names
                ):
                    raise _GaveUp
                block = block.select(_find(str(self.path), self.names, keys))
                for cells in block.columns:
                    # It reads an integer past int64 as a float, which loses an id's last digits.
                    if cells.type == pa.float64() and pc.max(pc.abs(cells)).as_py() >= 2**53:
                        raise _GaveUp
                yield block.rename_columns(self.names)

    def records(self) -> Records:
        @functools.cache
        def spelled(keys: tuple[str, ...]) -> list[str | None]:
            return [next((keys[at] for at in _matches(name, keys)), None) for name in self.names]

        with _open(self.path, self.encoding) as file:
            for line, text in enumerate(file, 1):
                if not text.strip() or _COMMENT.match(text):
                    continue
                try:
                    record = json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
                    values = [record.get(key) for key in spelled(tuple(record.keys()))]
                except (AttributeError, RecursionError, ValueError) as error:
                    raise InputError(f"{self.path}, line {line} is not one JSON object.") from error
                for name, value in zip(self.names, values, strict=True):
                    if isinstance(value, list | dict):
                        raise InputError(f"{self.path}, line {line}: {name!r} is not one value.")
                yield line, [str(v).lower() if isinstance(v, bool) else v for v in values]


def _parquet_blocks(path: Path, names: Sequence[str]) -> Iterator[pa.Table]:
    with pyarrow.parquet.ParquetFile(path) as file:
        fields = file.schema_arrow.names
        fields = [fields[place] for place in _find(str(path), names, fields)]
        for block in file.iter_batches(2**18, columns=fields):
            yield pa.table([block[field] for field in fields], names=names)


def _slow_blocks(records: Records, names: Sequence[str]) -> Iterator[pa.Table]:
    while rows := [values for _, values in itertools.islice(records, 2**16)]:
        yield pa.table([pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)], names)


def _gather(path: Path, blocks: Iterable[pa.Table], progress: bool) -> pa.Table:
    parts = []
    with tqdm(
        desc=path.name, unit=" rows", unit_scale=True, delay=2, leave=False, disable=not progress
    ) as bar:
        for block in blocks:
            parts.append(block)
            bar.update(len(block))
    if not sum(map(len, parts)):
        raise InputError(f"{path} has no rows.")
    return pa.concat_tables(parts, promote_options="permissive")


def _open(path: Path, encoding: str) -> TextIO:
    # A byte that is not UTF-8 is harmless in a title or an unused column. Ids are checked later.
    return io.TextIOWrapper(pa.input_stream(path), encoding, errors="replace", newline="")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold() or name


def _matches(name: str, fields: Sequence[str]) -> list[int]:
    exact = [place for place, field in enumerate(fields) if field == name]
    return exact or [place for place, field in enumerate(fields) if _plain(field) == _plain(name)]


def _find(file: str, names: Sequence[str], fields: Sequence[str]) -> list[int]:
    """Where each name is, as it is spelled or else without regard to case and punctuation."""
    places = [_matches(name, fields) for name in names]
    for name, found in zip(names, places, strict=True):
        if len(found) != 1:
            shown = [fields[place] for place in found] or fields
            listing = ", ".join(repr(field[:40]) for field in shown[:40]) or "none"
            count = "more than one" if found else "no"
            raise InputError(f"{file} has {count} column {name!r}. It has: {listing}.")
    return [found[0] for found in places]
