"""Reads a column of dates, epoch times or counters."""

import dataclasses
import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables._column import SAMPLE_ROWS, Column, cell_message, is_text, to_numpy, try_cast
from jaxreplay.tables._dates import ORDERS, parse_date
from jaxreplay.tables._numbers import NumberReader

_UTC = pa.timestamp("us", "UTC")
_CLOCK = (
    r"(?s)^(?P<before>(?:.*?[Tt,\s])??)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d{1,6})?)\d*)?(?P<after>(?:[^\d:.].*)?)$"
)

# A compact date, such as 2024013114, stops at the day, the hour, minute, second or millisecond.
_COMPACT_LENGTHS = (8, 10, 12, 14, 17)
_COMPACT_TO_ISO = "{}{}{}{}-{}{}-{}{}T{}{}:{}{}:{}{}.{}{}{}"
_COMPACT_SAMPLES = 1000

# An epoch time's size tells its unit: 1e11 is the year 5138 in seconds, and 1973 in milliseconds.
_SECONDS, _MILLISECONDS, _MICROSECONDS, _NANOSECONDS = range(4)
_UNIT_BOUNDS = (1e11, 1e14, 1e17)
_MIN_EPOCH_TIME = 1e8  # A column with a smaller number may be a counter, which has no unit.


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
    first_rows = dataclasses.replace(column, values=values[:SAMPLE_ROWS])
    if not is_text(column) or numbers.is_numeric(first_rows):
        return _times_from_numbers(column, numbers)
    for timestamp_type in (_UTC, pa.timestamp("us")):  # PyArrow reads ISO 8601.
        timestamps = try_cast(values, timestamp_type)
        if timestamps is not None:
            return _microseconds(timestamps)
    return _times_from_text(column, date_order)


def _times_from_text(column: Column, date_order: str | None) -> np.ndarray:
    """Returns the microseconds of times in any form that dateutil reads without a guess."""
    half_days, microseconds_since = _split_at_half_days(column.values)
    encoded = half_days.dictionary_encode()
    distinct_texts = encoded.dictionary.to_pylist()
    text_of_row = to_numpy(encoded.indices)

    def require_of_each_text(holds: list[bool], rule: str) -> None:
        column.require(np.array(holds)[text_of_row], rule)

    orders = [date_order] if date_order else ORDERS
    times_by_order = [[parse_date(text, order) for text in distinct_texts] for order in orders]
    times = min(times_by_order, key=lambda parsed: parsed.count(None))
    require_of_each_text(
        [time is not None for time in times],
        "but it must be a time, such as 2024-01-31 13:05:00 or 31 Jan 2024 1:05 PM +01:00",
    )
    for other_times in times_by_order:
        if None not in other_times:
            require_of_each_text(
                [time == other for time, other in zip(times, other_times, strict=True)],
                "where the day or the month may come first. Set date_order to 'dmy' or 'mdy'",
            )
    has_zone = [time is not None and time.tzinfo is not None for time in times]
    require_of_each_text(
        [each == has_zone[0] for each in has_zone], "but some times have a zone and others do not"
    )
    return _microseconds(pa.array(times, _UTC))[text_of_row] + microseconds_since


def _split_at_half_days(text: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns each text with its clock set back to 0:00 or 12:00, and the microseconds taken off.

    dateutil is slow, and this leaves it two texts for each day, in which AM and PM still hold.
    """
    before, hour, minute, second, after = pc.extract_regex(text, _CLOCK).flatten()
    hours = _clock_number(hour)
    seconds_since = hours % 12 * 3600 + _clock_number(minute) * 60 + _clock_number(second)
    clock = pc.if_else(hours < 12, "00:00", "12:00").cast(text.type)
    set_back = pc.binary_join_element_wise(before, clock, after, pa.scalar("", text.type))
    half_days = pc.coalesce(set_back, text)  # A text that has no clock stays as it is.
    return half_days, np.round(seconds_since * 10**6).astype(np.int64)


def _clock_number(digits: pa.Array) -> np.ndarray:
    """Returns float64[rows] from one group of `_CLOCK`, with 0 where that is absent or empty."""
    digits = pc.replace_substring(digits, ",", ".").fill_null("0")
    digits = pc.utf8_lpad(digits, width=1, padding="0")
    return to_numpy(digits.cast(pa.float64()))


def _times_from_numbers(column: Column, reader: NumberReader) -> np.ndarray:
    """Returns the microseconds of compact dates, epoch times or counters."""
    # Integers are read as such where they can be, since a float would round nanoseconds.
    is_temporal = pa.types.is_temporal(column.values.type)
    integers = None if is_temporal else try_cast(column.values, pa.int64())
    numbers = reader.read(column) if integers is None else to_numpy(integers)
    if numbers.ndim > 1:
        raise ValueError(cell_message(column, 0, "but it must be a time"))
    magnitudes = abs(numbers.astype(np.float64))
    column.require(magnitudes < 2.0**63, "but it must be a time")

    if _are_mostly_compact_dates(numbers):
        distinct, number_of_row = np.unique(numbers, return_inverse=True)
        dates = pa.array(map(_compact_date, distinct.tolist()), _UTC).take(number_of_row)
        column.require(dates.is_valid(), "but the others are dates, such as 20240131 or 2024013114")
        return _microseconds(dates)

    units = np.searchsorted(_UNIT_BOUNDS, magnitudes, side="right")
    if magnitudes.min() >= _MIN_EPOCH_TIME:
        column.require(units == units[0], "in another unit than the first time of the file")
    unit = int(units.max())
    if unit == _NANOSECONDS:
        microseconds = numbers // 1000
    else:
        microseconds = numbers * 1000 ** (_MICROSECONDS - unit)
    return np.round(microseconds).astype(np.int64)


def _are_mostly_compact_dates(numbers: np.ndarray) -> bool:
    """Returns whether most distinct numbers of an evenly spread sample are compact dates."""
    stride = max(len(numbers) // _COMPACT_SAMPLES, 1)
    sample = np.unique(numbers[::stride]).tolist()
    num_dates = sum(_compact_date(number) is not None for number in sample)
    return 2 * num_dates > len(sample)


def _compact_date(number: float) -> datetime.datetime | None:
    """Returns the time that a number such as 2024013114 spells, or None.

    As epoch times, these numbers would be before 1977 or after 2031.
    """
    digits = str(int(number))
    if number % 1 or len(digits) not in _COMPACT_LENGTHS or not "1970" <= digits[:4] <= "2099":
        return None
    digits = digits.ljust(max(_COMPACT_LENGTHS), "0")
    try:
        return datetime.datetime.fromisoformat(_COMPACT_TO_ISO.format(*digits))
    except ValueError:
        return None


def _microseconds(times: pa.Array) -> np.ndarray:
    return to_numpy(times.cast(pa.int64()))
