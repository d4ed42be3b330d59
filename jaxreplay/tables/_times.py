"""Reads a column of dates, epoch times or counters."""

import dataclasses
import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables._column import Column, fault, is_text, to_numpy, try_cast
from jaxreplay.tables._dates import ORDERS, parse_date
from jaxreplay.tables._numbers import NumberReader

_UTC = pa.timestamp("us", "UTC")
_CLOCK = (
    r"(?s)^(?P<before>(?:.*?[Tt,\s])??)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d{1,6})?)\d*)?(?P<after>(?:[^\d:.].*)?)$"
)
_COMPACT_DIGITS = (8, 10, 12, 14, 17)  # From the day to the millisecond.
_COMPACT_FIELDS = "{}{}{}{}-{}{}-{}{}T{}{}:{}{}:{}{}.{}{}{}"


def read_times(column: Column, numbers: NumberReader, date_order: str | None = None) -> np.ndarray:
    """Returns int64[rows], in microseconds since 1970. A time without a zone is taken as UTC.

    Args:
        column: All of a file's rows, since any of them may settle how the others are read.
        numbers: The file's reader of numbers, for times that are written as such.
        date_order: "dmy" or "mdy", for a column that leaves it open.
    """
    values = column.filled().values
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return _microseconds(values.cast(_UTC, safe=False))
    if not is_text(column) or numbers.is_numeric(dataclasses.replace(column, values=values[:100])):
        return _numbered_times(column, numbers)
    for kind in (_UTC, pa.timestamp("us")):
        iso_8601 = try_cast(values, kind)
        if iso_8601 is not None:
            return _microseconds(iso_8601)
    return _spelled_times(column, date_order)


def _spelled_times(column: Column, date_order: str | None) -> np.ndarray:
    half_days, since = _split_at_half_days(column.values)
    encoded = half_days.dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    orders = [date_order] if date_order else ORDERS
    readings = [[parse_date(text, order) for text in texts] for order in orders]
    times = min(readings, key=lambda reading: reading.count(None))
    rows = to_numpy(encoded.indices)

    parsed = np.array([time is not None for time in times])
    rule = "but it must be a time, such as 2024-01-31 13:05:00 or 31 Jan 2024 1:05 PM +01:00"
    column.require(parsed[rows], rule)
    for other in readings:
        if None not in other:
            rule = "where the day or the month may come first. Set date_order to 'dmy' or 'mdy'"
            column.require(np.equal(other, times)[rows], rule)  # type: ignore[arg-type]
    zoned = np.array([time is not None and time.tzinfo is not None for time in times])
    column.require(zoned[rows] == zoned[0], "but some times have a zone and others do not")
    return _microseconds(pa.array(times, _UTC))[rows] + since


def _split_at_half_days(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns each text with its clock set back to 0:00 or 12:00, and the microseconds taken off.

    dateutil is slow, and this leaves it two texts for each day, in which AM and PM still hold.
    """
    before, hour, minute, second, after = pc.extract_regex(text, _CLOCK).flatten()

    def number(digits: pa.Array) -> np.ndarray:
        digits = pc.utf8_lpad(pc.replace_substring(digits, ",", ".").fill_null("0"), 1, "0")
        return to_numpy(digits.cast(pa.float64()))

    hours = number(hour)
    seconds = hours % 12 * 3600 + number(minute) * 60 + number(second)
    clock = pc.if_else(hours < 12, "00:00", "12:00").cast(text.type)
    set_back = pc.binary_join_element_wise(before, clock, after, pa.scalar("", text.type))
    return pc.coalesce(set_back, text), np.round(seconds * 10**6).astype(np.int64)


def _numbered_times(column: Column, numbers: NumberReader) -> np.ndarray:
    is_temporal = pa.types.is_temporal(column.values.type)
    whole = None if is_temporal else try_cast(column.values, pa.int64())
    counts = numbers.read(column) if whole is None else to_numpy(whole)
    if counts.ndim > 1:
        raise ValueError(fault(column, 0, "but it must be a time"))
    size = abs(counts.astype(np.float64))
    column.require(size < 2.0**63, "but it must be a time")

    sample = np.unique(counts[:: max(len(counts) // 1000, 1)]).tolist()
    if 2 * sum(_compact_date(number) is not None for number in sample) > len(sample):
        distinct, rows = np.unique(counts, return_inverse=True)
        dates = pa.array(map(_compact_date, distinct.tolist()), _UTC).take(rows)
        column.require(dates.is_valid(), "but the others are dates, such as 20240131 or 2024013114")
        return _microseconds(dates)

    # 1e11 is the year 5138 in seconds, and 1973 in milliseconds.
    unit = np.searchsorted([1e11, 1e14, 1e17], size, side="right")
    if size.min() >= 1e8:
        column.require(unit == unit[0], "in another unit than the first time of the file")
    micros = counts // 1000 if unit.max() == 3 else counts * 1000 ** (2 - int(unit.max()))
    return np.round(micros).astype(np.int64)


def _compact_date(number: float) -> datetime.datetime | None:
    """Returns the time that a number such as 2024013114 spells, or None.

    As epoch times, these numbers would be before 1977 or after 2031.
    """
    digits = str(int(number))
    if number % 1 or len(digits) not in _COMPACT_DIGITS or not "1970" <= digits[:4] <= "2099":
        return None
    digits = digits.ljust(17, "0")
    try:
        return datetime.datetime.fromisoformat(_COMPACT_FIELDS.format(*digits))
    except ValueError:
        return None


def _microseconds(times: pa.Array) -> np.ndarray:
    return to_numpy(times.cast(pa.int64()))
