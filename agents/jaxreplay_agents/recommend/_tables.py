"""The named columns of a CSV, Parquet or JSON file."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from tqdm import tqdm

from jaxreplay import tables
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend import _json
from jaxreplay_agents.recommend._columns import Columns, names_in
from jaxreplay_agents.recommend._names import find_columns, normalize_name, numbered_columns

_PARQUET_START = b"PAR1"
_PARQUET_BLOCK_ROWS = 2**18
_SNIFFED_SIZE = 2**16  # So much of a text's start tells its format.


class Table(NamedTuple):
    """The cells that were read from one file."""

    cells: pa.Table  # It has the named columns, under the user's names.
    locate: Callable[[int], str]  # It maps a row's index to its place, such as "line 4".
    usual_decimal: str = "."


@contextlib.contextmanager
def errors_in(path: Path) -> Iterator[None]:
    """Turns a fault in a file into an `InputError` that starts with the file's name."""
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error
    except ValueError as error:
        raise InputError(f"{path}, {error}") from error


def read_table(path: Path, columns: Columns, progress: bool) -> Table:
    """Reads a file whose format is told by its content, and its compression by its name."""
    names = names_in(columns)
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
    with path.open("rb") as file:
        is_parquet = file.read(len(_PARQUET_START)) == _PARQUET_START
    if is_parquet:
        cells = _gather(path, _parquet_blocks(path, names, columns.header), progress)
        return Table(cells, lambda row: f"row {row + 1}")

    with contextlib.closing(tables.read_text(path, _SNIFFED_SIZE)) as texts:
        start = next(texts, "")
    if "\0" in start[:1024]:
        raise InputError(f"{path} is not CSV, Parquet or JSON. If it is text, save it as UTF-8.")
    if not _json.is_json(start):
        return _read_csv(path, names, columns.header, progress)
    if not columns.header:
        raise InputError(f"{path} is JSON, whose fields go by name and not by number.")
    log = _json.JsonLog(path, start, names, columns.decimal)
    return Table(_gather(path, log.blocks(), progress), log.locate)


def _read_csv(path: Path, names: Sequence[str], header: bool, progress: bool) -> Table:
    if header:
        wanted = set(map(normalize_name, names))

        def count_matches(found: Iterable[str]) -> int:
            return len(wanted & set(map(normalize_name, found)))

        file = tables.CsvFile.with_header(path, count_matches)
        places = find_columns(path, names, file.names)
    else:
        file = tables.CsvFile.without_header(path, max(map(int, names)))
        places = numbered_columns(path, names, len(file.names))
    lines = []

    def blocks() -> Iterator[pa.Table]:
        for block in file.blocks(places):
            lines.append(block.lines)
            yield block.cells

    cells = _gather(path, blocks(), progress)
    return Table(cells, lambda row: f"line {np.concatenate(lines)[row]}", file.usual_decimal)


def _parquet_blocks(path: Path, names: Sequence[str], header: bool) -> Iterator[pa.Table]:
    with pyarrow.parquet.ParquetFile(path) as file:
        fields = file.schema_arrow.names
        if header:
            places = find_columns(path, names, fields)
        else:
            places = numbered_columns(path, names, len(fields))
        fields = [fields[place] for place in places.values()]
        for block in file.iter_batches(_PARQUET_BLOCK_ROWS, columns=fields):
            yield pa.table([block[field] for field in fields], names=names)


def _gather(path: Path, blocks: Iterable[pa.Table], progress: bool) -> pa.Table:
    """Returns the blocks as one table. Raises if that has no rows."""
    parts = []
    with tqdm(
        desc=path.name, unit=" rows", unit_scale=True, delay=2, leave=False, disable=not progress
    ) as bar:
        for block in blocks:
            parts.append(block)
            bar.update(len(block))
    if not sum(map(len, parts)):
        raise InputError(f"{path} has no rows.")
    return pa.concat_tables(parts)
