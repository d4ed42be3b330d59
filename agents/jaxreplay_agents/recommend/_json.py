"""The named fields of JSON records, as columns of text.

PyArrow cannot read a field that is 7 in one record and "7" in the next, so `json` reads them.
"""

import contextlib
import io
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from jaxreplay import tables
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._names import normalize_name
from jaxreplay_agents.recommend._sessions import Records, events, events_key

_COMMENT = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_BLOCK_LINES = 2**12


def is_json(start: str) -> bool:
    """Returns whether a file's first lines open an object, or an array of objects."""
    return bool(re.match(r"\s*(\[\s*([]{]|$)|{)", _COMMENT.sub("", start)))


class JsonLog:
    """A file with an object on each line, or with one array of objects."""

    def __init__(self, path: Path, start: str, names: Sequence[str], decimal: str | None) -> None:
        self._path = path
        self._names = names
        self._is_array = _COMMENT.sub("", start).lstrip().startswith("[")
        # Numbers stay text, as in a CSV with that decimal mark, so that a long id keeps its digits.
        mark = decimal or "."
        self._decoder = json.JSONDecoder(parse_int=str, parse_float=lambda x: x.replace(".", mark))

    def blocks(self) -> Iterator[pa.Table]:
        """Yields the named fields of one block of rows after another."""
        for records in self._rows():
            keys = set().union(*records.values())
            yield pa.table({name: _column(records, keys, name) for name in self._names})

    def locate(self, row: int) -> str:
        """Returns a row's place, such as "line 3, event 2", for which it reads the file again."""
        places = itertools.chain.from_iterable(self._rows())
        return next(itertools.islice(places, row, None))

    def _rows(self) -> Iterator[Records]:
        """Yields blocks of records, or of their events. The first block settles which."""
        file = str(self._path)
        blocks = [self._array()] if self._is_array else self._line_blocks()
        for number, records in enumerate(blocks):
            if number == 0:
                key = events_key(file, records.values(), self._names)
            yield records if key is None else events(file, records, key)

    def _array(self) -> Records:
        """Returns the records of a file that is one array."""
        text = _COMMENT.sub("", "".join(tables.read_text(self._path)))
        try:
            array = self._decoder.decode(text)
        except (RecursionError, ValueError) as error:
            raise InputError(f"{self._path} is not one JSON array: {error}.") from error
        for number, record in enumerate(array, 1):
            if not isinstance(record, dict):
                raise ValueError(f"record {number} is not a JSON object.")
        return {f"record {number}": record for number, record in enumerate(array, 1)}

    def _line_blocks(self) -> Iterator[Records]:
        """Yields the records of a file that has one on each line, in blocks."""
        lines = itertools.chain.from_iterable(map(io.StringIO, tables.read_text(self._path)))
        filled = (
            (f"line {number}", line)
            for number, line in enumerate(lines, 1)
            if line.strip() and not _COMMENT.match(line)
        )
        while block := dict(itertools.islice(filled, _BLOCK_LINES)):
            found = self._objects(*block.values())
            if not found:
                place = next(place for place, line in block.items() if not self._objects(line))
                raise ValueError(f"{place} is not one JSON object.")
            yield dict(zip(block, found, strict=True))

    def _objects(self, *lines: str) -> list[JsonObject]:
        """Returns an object for each line, or else none. One call for many is much the faster."""
        with contextlib.suppress(RecursionError, ValueError):
            found = self._decoder.decode(f"[{','.join(lines)}]")
            if list(map(type, found)) == [dict] * len(lines):
                return found
        return []


def _column(records: Records, keys: set[str], name: str) -> pa.Array:
    """Returns each record's value of one field as text, under any spelling of the field's name."""
    values: list[object] = [None] * len(records)
    spellings = {key for key in keys if normalize_name(key) == normalize_name(name)}
    # The exact spelling comes last, and so wins.
    for key in sorted(spellings, key=lambda spelling: spelling == name):
        # This is `record.get(key, value)` for each record, in a loop that runs in C.
        values = list(map(dict.get, records.values(), itertools.repeat(key), values))
    if set(map(type, values)) - {str, type(None)}:
        values = [
            _as_text(value, place, name) for place, value in zip(records, values, strict=True)
        ]
    return pa.array(values, pa.string(), from_pandas=True)  # NaN is null.


def _as_text(value: object, place: str, name: str) -> object:
    """Returns a bool or an infinity as text, and any other single value as it is."""
    if isinstance(value, list | dict):
        raise ValueError(f"{place}: {name!r} is not one value.")
    if isinstance(value, bool | float) and not math.isnan(value):
        return json.dumps(value)
    return value
