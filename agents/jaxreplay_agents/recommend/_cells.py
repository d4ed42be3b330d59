"""One column's cells as ids, numbers or times, however they are spelled."""

import contextlib
import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._compact_times import compact_time
from jaxreplay_agents.recommend._names import described
from jaxreplay_agents.recommend._tables import Table
from jaxreplay_agents.recommend._vocabulary import EMPTY, UNKNOWN, Labels

_GROUPING = {".": ", \xa0\u202f'", ",": ". \xa0\u202f'"}
_NUMBER = {
    mark: rf"(?i)^[-+]?((([1-9]\d?\d?([{groups}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
    r"(e[-+]?\d+)?|nan|inf|infinity)$"
    for mark, groups in _GROUPING.items()
}
_MOMENT = (
    r"(?i)^(?P<date>.+?)(?:[T, ]+(?P<hour>[01]?\d|2[0-3])"
    r"(?P<rest>:[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?)\s*(?P<half>[AP]M)?"
    r"\s*(?P<zone>Z|UTC|GMT|[-+](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?)?$"
)
_DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y"]
_DATES += ["%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"]
_ORDERED_DATES = {
    "dmy": ["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"],
    "mdy": ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"],
}
HOUR = 3600 * 10**6  # In microseconds.
_UTC = pa.timestamp("us", "UTC")


class Cells(NamedTuple):
    """A column of one file. Text is trimmed, and an empty cell is null."""

    name: str
    values: pa.Array
    table: Table
    decimal: str | None

    @classmethod
    def of(cls, table: Table, name: str, decimal: str | None) -> "Cells":
        values = table.cells[name]
        kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
        text = str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")
        try:
            if text or pa.types.is_null(kind) or pa.types.is_nested(kind):
                values = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
                values = pc.if_else(pc.equal(values, ""), None, values)
            else:
                values = values.cast(kind)
        except pa.ArrowException as error:
            raise InputError(f"{table.locate(0)}: {name!r} is of type {kind}.") from error
        return cls(name, values.combine_chunks(), table, decimal)

    @property
    def is_text(self) -> bool:
        return pa.types.is_large_string(self.values.type)

    def fail(self, row: int, rule: str) -> NoReturn:
        value = self.values[row].cast(pa.large_string()).as_py()
        state = "is missing" if value is None else f"is {value[:60]!r}, {rule}"
        raise InputError(f"{self.table.locate(row)}: {described(self.name)} {state}.")

    def require(self, holds: Any, rule: str) -> None:
        """Fails at the first row where `holds` is false or null."""
        holds = holds if isinstance(holds, np.ndarray) else _numpy(pc.fill_null(holds, False))
        if not holds.all():
            self.fail(int(holds.argmin()), rule)

    def without_unknowns(self) -> "Cells":
        """With null for each word that stands for no value, such as NA."""
        if not self.is_text:
            return self
        unknown = pc.is_in(pc.ascii_lower(self.values), pa.array(UNKNOWN, self.values.type))
        return self._replace(values=pc.if_else(unknown, None, self.values))

    def present(self) -> "Cells":
        self.require(self.values.is_valid(), "")
        return self


def ids(cells: Cells) -> pa.DictionaryArray:
    """Each value as text, so that 7 in one file and "7" in another are one id."""
    values = cells.values
    if pa.types.is_floating(values.type):
        numbers = _numpy(values)
        exact = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        cells.require(~(abs(numbers) >= exact), "a float that has lost digits. Save ids as text")
        if ((numbers % 1 == 0) | np.isnan(numbers)).all():
            values = pa.array(numbers, from_pandas=True).cast(pa.int64())
    encoded = values.dictionary_encode()
    names = encoded.dictionary.cast(pa.large_string())
    for pattern, rule in [
        (r"^\d[.,]\d+[eE]\+\d\d$", "which a spreadsheet has rounded. Save ids as text"),
        ("\ufffd", "which is not UTF-8. Save the file as UTF-8"),
    ]:
        if pc.any(bad := pc.match_substring_regex(names, pattern)).as_py():
            cells.require(pc.invert(bad.take(encoded.indices).fill_null(False)), rule)
    # pandas writes 7 as 7.0 in a column that has, or once had, an empty cell.
    if pc.all(pc.match_substring_regex(names, r"^-?\d+[.,]0$")).as_py():
        names = pc.utf8_slice_codeunits(names, 0, -2)
    return pa.DictionaryArray.from_arrays(encoded.indices, names)


def labels(parts: Sequence[pa.DictionaryArray]) -> Labels:
    """The ids of several files, numbered in an order that does not depend on that of the rows."""
    joined = pa.chunked_array(parts).combine_chunks()
    names = joined.dictionary
    ranked = order(pc.binary_length(names), names)
    codes = np.full(len(names) + 1, EMPTY, np.int32)
    codes[ranked] = np.arange(len(names))
    return Labels(codes[_numpy(joined.indices.fill_null(EMPTY))], _numpy(names.take(ranked)))


def order(*keys: Any) -> np.ndarray:
    """The indexes that sort by the first key, then by the second, and so on."""
    table = pa.table({str(place): key for place, key in enumerate(keys)})
    return _numpy(pc.sort_indices(table, [(name, "ascending") for name in table.column_names]))


def looks_numeric(cells: Cells) -> bool:
    """Whether most values are numbers. The others are then mistakes, which `numbers` reports."""
    if not cells.is_text:
        return not pa.types.is_temporal(cells.values.type)
    values, counts = _digits(cells.values.drop_null()).value_counts().flatten()
    fits = _numpy(pc.match_substring_regex(values, "|".join(_NUMBER.values())))
    return 2 * _numpy(counts)[fits].sum() >= _numpy(counts).sum()


def numbers(cells: Cells) -> np.ndarray:
    """float64[rows], with NaN for an empty cell."""
    values, usual = cells.values, cells.decimal or cells.table.decimal
    if pa.types.is_temporal(values.type):
        cells.fail(0, "but it must be a number")
    if not cells.is_text:
        return _numpy(values.cast(pa.float64(), safe=False))
    if usual == "." and (plain := _cast(values, pa.float64())) is not None:
        return _numpy(plain)

    text, other = _digits(values), ",."[usual == ","]
    marks = [usual] if cells.decimal else [usual, other]
    fits = {m: _numpy(pc.match_substring_regex(text, _NUMBER[m]).fill_null(True)) for m in marks}
    mark = max(marks, key=lambda mark: fits[mark].sum())
    cells.require(fits[mark], f"but it must be a number, with {mark!r} as its decimal mark")
    if other in fits and fits[other].all() and mark == usual:
        cells.require(
            pc.invert(pc.match_substring(text, other).fill_null(False)),
            f"where {other!r} may mark decimals or thousands. Set decimal to '.' or ','",
        )
    text = pc.replace_substring_regex(text, f"[{_GROUPING[mark]}]", "")
    return _numpy(pc.replace_substring(text, ",", ".").cast(pa.float64()))


def looked_up(cells: Cells, worths: Mapping[str, float]) -> np.ndarray:
    """float64[rows]: what each row's label is worth."""
    column = labels([ids(cells)])
    places = column.among(list(worths))
    cells.require(places >= 0, f"but reward_values has only {', '.join(map(repr, worths))}")
    return np.array(list(worths.values()))[places]


def times(cells: Cells, date_order: str | None) -> np.ndarray:
    """int64[rows], in microseconds since 1970. A time without a zone is taken as UTC."""
    values = cells.values
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return _numpy(values.cast(_UTC, safe=False).cast(pa.int64()))
    if not cells.is_text or looks_numeric(cells._replace(values=values[:100])):
        return _numbered_times(cells)
    for kind in (_UTC, pa.timestamp("us")):
        if (stamps := _cast(values, kind)) is not None:
            return _numpy(stamps.cast(pa.int64()))
    return _spelled_times(cells, date_order)


def _numbered_times(cells: Cells) -> np.ndarray:
    whole = None if pa.types.is_temporal(cells.values.type) else _cast(cells.values, pa.int64())
    counts = numbers(cells) if whole is None else _numpy(whole)
    size = abs(counts.astype(np.float64))
    cells.require(size < 2.0**63, "but it must be a time")
    sample = np.unique(counts[:: max(len(counts) // 1000, 1)]).tolist()
    if 2 * sum(compact_time(number) is not None for number in sample) > len(sample):
        distinct, places = np.unique(counts, return_inverse=True)
        dates = pa.array(map(compact_time, distinct.tolist()), pa.int64()).take(places)
        cells.require(dates.is_valid(), "but the others are dates, such as 20240131 or 2024013114")
        return _numpy(dates)
    # 1e11 is the year 5138 in seconds, and 1973 in milliseconds.
    unit = np.searchsorted([1e11, 1e14, 1e17], size, side="right")
    if size.min() >= 1e8:
        cells.require(unit == unit[0], "in another unit than the first time of the file")
    micros = counts // 1000 if unit.max() == 3 else counts * 1000 ** (2 - int(unit.max()))
    return np.round(micros).astype(np.int64)


def _spelled_times(cells: Cells, date_order: str | None) -> np.ndarray:
    """`strptime` reads each distinct date, and PyArrow the time of day, respelled as ISO 8601."""
    parts = pc.extract_regex(cells.values, _MOMENT)
    cells.require(parts.is_valid(), "but it must be a time")
    date, hour, rest, half, zone = (part.cast(pa.string()) for part in parts.flatten())

    orders = [date_order] if date_order else _ORDERED_DATES
    readings = [_midnights(date, [*_DATES, *_ORDERED_DATES[order]]) for order in orders]
    midnight = min(readings, key=lambda reading: reading.null_count)
    cells.require(midnight.is_valid(), "but it must be a time, such as 2024-01-31 13:05:00")
    rule = "where the day or the month may come first. Set date_order to 'dmy' or 'mdy'"
    for other in readings:
        if not other.null_count:
            cells.require(pc.equal(other, midnight), rule)
    zoned = _numpy(pc.not_equal(zone, ""))
    cells.require(zoned == zoned[0], "but some times have a zone and others do not")

    hour, half = _numpy(pc.utf8_lpad(hour, 1, "0").cast(pa.int64())), pc.utf8_upper(half)
    hour = np.where(pc.equal(half, ""), hour, hour % 12 + 12 * _numpy(pc.equal(half, "PM")))
    rest = pc.utf8_slice_codeunits(pc.replace_substring(rest, ",", "."), 0, len(":00:00.000000"))
    offset = pc.if_else(pc.match_substring_regex(zone, "^[-+]"), zone, "Z")
    past_hour = pc.binary_join_element_wise("1970-01-01T00", rest, offset, "").cast(_UTC)
    return _numpy(midnight.cast(pa.int64())) + hour * HOUR + _numpy(past_hour.cast(pa.int64()))


def _midnights(dates: pa.Array, formats: Sequence[str]) -> pa.Array:
    """The start of each date, or null where no format fits."""

    def parse(text: str) -> datetime.datetime | None:
        for spelling in formats:
            with contextlib.suppress(ValueError):
                return datetime.datetime.strptime(text, spelling)
        return None

    encoded = dates.dictionary_encode()
    return pa.array(map(parse, encoded.dictionary.to_pylist()), _UTC).take(encoded.indices)


def _digits(text: pa.Array) -> pa.Array:
    for spelling, digits in [("\u2212", "-"), ("(?i)^(true|yes)$", "1"), ("(?i)^(false|no)$", "0")]:
        text = pc.replace_substring_regex(text, spelling, digits)
    return text


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array | None:
    try:
        values[:100].cast(kind)  # A cast that fails is slow, so try a few first.
        return values.cast(kind)
    except pa.ArrowInvalid:
        return None


def _numpy(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)
