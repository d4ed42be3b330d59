"""Dates and times written as one number, such as 2024013114 for 14:00 on 31 January 2024."""

import contextlib
import datetime
import re

# From the day to the millisecond. As epoch times, these would be before 1977 or after 2031.
_COMPACT = re.compile(r"(19[7-9]\d|20\d\d)(\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(?:(\d\d)(\d{3})?)?)?)?")


def compact_time(number: float) -> int | None:
    """Microseconds since 1970, or None if the digits spell no date."""
    if number % 1 == 0 and (found := _COMPACT.fullmatch(str(int(number)))):
        year, month, day, hour, minute, second, millisecond = map(int, found.groups("0"))
        with contextlib.suppress(ValueError):
            time = datetime.datetime(year, month, day, hour, minute, second, tzinfo=datetime.UTC)
            return int(time.timestamp()) * 10**6 + millisecond * 1000
    return None


def corrected(micros: int) -> int:
    """The time meant, if this is a compact one that was read as an epoch time."""
    for unit, least, limit in [(10**6, 0, 10**11), (1000, 10**11, 10**14), (1, 10**14, 10**17)]:
        number, rest = divmod(micros, unit)
        if not rest and least <= number < limit and (time := compact_time(number)) is not None:
            return time
    return micros
