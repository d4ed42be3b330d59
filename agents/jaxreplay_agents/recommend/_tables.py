"""The named columns of a CSV, Parquet or JSON file.

PyArrow reads CSV and Parquet. It cannot read a JSON field that is 7 in one record and "7" in the
next, so `json` reads those. Nor does it count lines, so `csv` finds the one that an error names,
and reads on from a row whose width differs.
"""

import codecs
import collections
import contextlib
import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from tqdm import tqdm

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._names import described, find, numbered, plain
from jaxreplay_agents.recommend._sessions import Records, events, events_key

_HEADER_LINES = 100
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"^[ \t]*(#|//)[^\r\n]*", re.MULTILINE)
_rows = functools.partial(csv.reader, skipinitialspace=True)


class Table(NamedTuple):
    cells: pa.Table  # The named columns, under the user's names.
    locate: Callable[[int], str]  # From a row's index to its place in the file.
    decimal: str  # The mark that is usual in such a file.


def read_table(
    path: Path, names: Sequence[str], *, header: bool, decimal: str | None, progress: bool
) -> Table:
    """The format is told by the content, and compression by the name, such as `.gz`."""
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
    try:
        with pa.input_stream(path) as stream:
            start = stream.read(1024)
        if start.startswith(b"PAR1"):
            cells = _gather(path, _parquet_blocks(path, names, header), progress)
            return Table(cells, lambda row: f"{path}, row {row + 1}", ".")
        utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if utf16 else "utf-8-sig"
        text = _COMMENT.sub("", start.decode(encoding, "replace")).lstrip()
        if "\0" in text:
            raise InputError(f"{path} is not CSV, Parquet or JSON.")
        blocks: Iterator[pa.Table]
        places: Callable[[], Iterator[str]]
        if re.match(r"\[\s*[]{]|{", text):
            if not header:
                raise InputError(f"{path} is JSON, whose fields go by name and not by number.")
            read = _json_records if text.startswith("{") else _json_array
            rows = functools.partial(_json_rows, read, path, encoding, names, decimal)
            blocks, usual = (_json_table(path, block, names) for block in rows()), "."
            places = lambda: itertools.chain.from_iterable(rows())  # noqa: E731
        else:
            layout = (_csv_header if header else _csv_without_header)(path, encoding, names)
            blocks = _csv_blocks(path, encoding, layout)
            places = lambda: (f"line {at}" for at, _ in _csv_lines(path, encoding, layout))  # noqa: E731
            usual = "," if layout.delimiter == ";" else "."
        cells = _gather(path, blocks, progress)
    except (pa.ArrowException, OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error

    def locate(row: int) -> str:
        return f"{path}, {next(itertools.islice(places(), row, None))}"

    return Table(cells, locate, usual)


class _Header(NamedTuple):
    line: int  # 0 if there is none.
    delimiter: str
    width: int
    places: dict[str, int]  # Of the named columns.


def _csv_header(path: Path, encoding: str, names: Sequence[str]) -> _Header:
    """The line and the delimiter that yield the most of the names."""
    with _open(path, encoding) as file:
        lines = list(itertools.islice(file, _HEADER_LINES))
    wanted = set(map(plain, names))
    rows = (
        (number, delimiter, next(_rows([line], delimiter=delimiter)))
        for number, line in enumerate(lines or [""], 1)
        for delimiter in _DELIMITERS
    )
    line, delimiter, fields = max(
        rows, key=lambda row: (len(wanted & set(map(plain, row[2]))), len(row[2]) > 1)
    )
    return _Header(line, delimiter, len(fields), find(path, names, fields))


def _csv_without_header(path: Path, encoding: str, names: Sequence[str]) -> _Header:
    """The delimiter that cuts the most lines into one number of fields, and into enough."""
    with _open(path, encoding) as file:
        lines = list(itertools.islice(filter(str.strip, file), _HEADER_LINES))
    if not lines:
        raise InputError(f"{path} has no rows.")
    if all(re.fullmatch(r"[^:]*(::[^:]*)+", line) for line in lines):
        # PyArrow takes one character, so MovieLens's "::" leaves an empty field after each value.
        places = numbered(path, names, lines[0].count("::") + 1)
        return _Header(0, ":", lines[0].count(":") + 1, {n: 2 * at for n, at in places.items()})
    last, fits = max(map(int, names)), []
    for delimiter in _DELIMITERS:
        widths = collections.Counter(len(next(_rows([x], delimiter=delimiter))) for x in lines)
        [(width, count)] = widths.most_common(1)
        # A comma loses a tie, since it may be a decimal mark.
        fits.append((min(width, max(last, 2)), count, delimiter != ",", width, delimiter))
    *_, width, delimiter = max(fits)
    return _Header(0, delimiter, width, numbered(path, names, width))


def _csv_blocks(path: Path, encoding: str, header: _Header) -> Iterator[pa.Table]:
    fields, codec = list(map(str, range(header.width))), encoding.removesuffix("-sig")
    read = pyarrow.csv.ReadOptions(skip_rows=header.line, column_names=fields, encoding=codec)
    parse = pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True)
    convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(fields, pa.string()))
    convert.check_utf8 = False  # Only the named columns need be UTF-8.
    check_rows = functools.cache(lambda: sum(1 for _ in _csv_lines(path, encoding, header)))
    done = 0
    try:
        for block in pyarrow.csv.open_csv(path, read, parse, convert):
            text = b"".join(column.buffers()[2] for column in block.columns)
            if b"\n" in text or b"\r" in text:
                check_rows()  # A quote that is never closed swallows the next lines.
            filled = (pc.not_equal(pc.ascii_trim_whitespace(cells), "") for cells in block.columns)
            if not pc.all(first := next(filled)).as_py():
                block = block.filter(functools.reduce(pc.or_, filled, first))
            named = [block[place] for place in header.places.values()]
            if b'"' in text:  # PyArrow keeps the quotes of a cell that starts with a space.
                named = [pc.replace_substring_regex(cells, r'^ +"(.*)"$', r"\1") for cells in named]
            (table := pa.table(named, list(header.places))).validate(full=True)
            done += len(table)
            yield table
    except pa.ArrowInvalid:
        # PyArrow stops at a row of another width. That is a fault only if a named cell is in doubt.
        rest = itertools.islice(_csv_lines(path, encoding, header), done, None)
        while rows := [row for _, row in itertools.islice(rest, 2**16)]:
            yield pa.table({name: [row[at] for row in rows] for name, at in header.places.items()})


def _csv_lines(path: Path, encoding: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its first line. A faulty one raises."""
    with _open(path, encoding) as file:
        lines = itertools.islice(file, header.line, None)
        rows, line = _rows(lines, delimiter=header.delimiter, strict=True), header.line + 1
        try:
            for row in rows:
                if "".join(row).strip():
                    if (
                        len(row) <= max(header.places.values())
                        or "".join(row[header.width :]).strip()
                    ):
                        lost = [name for name, place in header.places.items() if place >= len(row)]
                        usual = "the header has" if header.line else "other rows have"
                        counts = f"it has {len(row)} fields, but {usual} {header.width}"
                        raise csv.Error(
                            f"{counts}, so {described(lost[0])} is missing" if lost else counts
                        )
                    for name, place in header.places.items():
                        if "\ufffd" in row[place]:
                            fault = f"{described(name)} is {row[place][:60]!r}, which is not UTF-8"
                            raise InputError(f"{path}, line {line}: {fault}. Save it as UTF-8.")
                    yield line, row
                line = header.line + rows.line_num + 1
        except csv.Error as error:
            hint = "Check its quotes and separators"
            raise InputError(f"{path}, line {line}: {error}. {hint}.") from error


def _json_decoder(decimal: str | None) -> json.JSONDecoder:
    """Numbers stay text, as in a CSV with that decimal mark, so that a long id keeps its digits."""
    mark = decimal or "."
    return json.JSONDecoder(parse_int=str, parse_float=lambda text: text.replace(".", mark))


def _json_rows(
    read: Callable[..., Iterator[Records]],
    path: Path,
    encoding: str,
    names: Sequence[str],
    decimal: str | None,
) -> Iterator[Records]:
    """Blocks of records, or of their events. The first block settles which."""
    for number, records in enumerate(read(path, encoding, decimal)):
        if not number:
            key = events_key(str(path), records.values(), names)
        yield records if key is None else events(str(path), records, key)


def _json_array(path: Path, encoding: str, decimal: str | None) -> Iterator[Records]:
    with _open(path, encoding) as file:
        text = _COMMENT.sub("", file.read())
    try:
        records = {f"record {n}": r for n, r in enumerate(_json_decoder(decimal).decode(text), 1)}
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not one JSON array: {error}.") from error
    for place, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, {place} is not a JSON object.")
    yield records


def _json_records(path: Path, encoding: str, decimal: str | None) -> Iterator[Records]:
    decoder = _json_decoder(decimal)

    def objects(*texts: str) -> list[dict[str, Any]]:
        """An object for each text, or else none. One call for many lines is much the faster."""
        with contextlib.suppress(RecursionError, ValueError):
            found = decoder.decode(f"[{','.join(texts)}]")
            if list(map(type, found)) == [dict] * len(texts):
                return found
        return []

    lines = _json_lines(path, encoding)
    while block := dict(itertools.islice(lines, 2**12)):
        if not (found := objects(*block.values())):
            line = next(line for line, text in block.items() if not objects(text))
            raise InputError(f"{path}, {line} is not one JSON object.")
        yield dict(zip(block, found, strict=True))


def _json_table(path: Path, records: Records, names: Sequence[str]) -> pa.Table:
    keys = set().union(*records.values())
    return pa.table({name: _json_column(path, records, keys, name) for name in names})


def _json_column(path: Path, records: Records, keys: set[str], name: str) -> pa.Array:
    values: list[Any] = [None] * len(records)
    spellings = {key for key in keys if plain(key) == plain(name)}
    for key in sorted(spellings, key=name.__eq__):  # The exact one comes last, and so wins.
        values = list(map(dict.get, records.values(), itertools.repeat(key), values))
    if set(map(type, values)) - {str, type(None)}:
        for place, value in zip(records, values, strict=True):
            if isinstance(value, list | dict):
                raise InputError(f"{path}, {place}: {name!r} is not one value.")
        values = [json.dumps(v) if isinstance(v, bool | float) and v == v else v for v in values]
    return pa.array(values, pa.string(), from_pandas=True)  # NaN is null.


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    with _open(path, encoding) as file:
        for line, text in enumerate(file, 1):
            if text.strip() and not _COMMENT.match(text):
                yield f"line {line}", text


def _parquet_blocks(path: Path, names: Sequence[str], header: bool) -> Iterator[pa.Table]:
    with pyarrow.parquet.ParquetFile(path) as file:
        fields = file.schema_arrow.names
        places = find(path, names, fields) if header else numbered(path, names, len(fields))
        fields = [fields[place] for place in places.values()]
        for block in file.iter_batches(2**18, columns=fields):
            yield pa.table([block[field] for field in fields], names=names)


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
    return pa.concat_tables(parts)


def _open(path: Path, encoding: str) -> TextIO:
    # A byte that is not UTF-8 is harmless in a title or an unused column. Ids are checked later.
    return io.TextIOWrapper(pa.input_stream(path), encoding, errors="replace", newline="")
