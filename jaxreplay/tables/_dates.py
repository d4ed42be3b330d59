"""Parses a date with dateutil, and refuses wherever dateutil would fill in or guess."""

import datetime
import re

from dateutil import parser

ORDERS = ("dmy", "mdy")
_YEAR_FIRST = re.compile(r"\D*\d{4}(\D|\d{4})")
# Its groups are the first number, and the separator unless that is a hyphen. It does not match
# 24-01-31, whose year is as likely to come first.
_YEAR_LAST = re.compile(r"(?<![\d:])(\d\d?)(?:([/.])\d\d?\2(?:\d\d){1,2}|-\d\d?-\d{4})(?!\d)")
_NAME_BEFORE_OFFSET = re.compile(r"(GMT|UTC|Z)\s*(?=[-+])")  # dateutil takes GMT+3 for -03:00.
# dateutil fills in from a default. These differ in their years, months and days.
_DEFAULTS = (datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 3))


class _Conventions(parser.parserinfo):
    """dateutil's names of months and days, with a fixed rule for years of two digits."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Puts a year of two digits in 1969 to 2068, as POSIX does, whatever today's date."""
        if year >= 100 or century_specified:
            return year
        return year + (1900 if year >= 69 else 2000)


_CONVENTIONS = _Conventions()


def parse_date(text: str, order: str) -> datetime.datetime | None:
    """Returns the time that a text spells, or None. `order` applies to dates such as 1/2/2024."""
    text = _NAME_BEFORE_OFFSET.sub(" ", text.upper())
    has_month_name = any(_CONVENTIONS.month(word) for word in re.findall("[A-Z]+", text))
    if has_month_name or _YEAR_FIRST.match(text):
        return _parse_complete_date(text, day_first=False)

    year_last = _YEAR_LAST.search(text)
    if year_last is None:
        return None
    first_number, separator = year_last.groups()
    day_first = order == "dmy" or separator == "."
    time = _parse_complete_date(text, day_first=day_first)
    if time is None:
        return None
    # dateutil tries the other order where this one fails.
    kept_the_order = int(first_number) == (time.day if day_first else time.month)
    return time if kept_the_order else None


def _parse_complete_date(text: str, *, day_first: bool) -> datetime.datetime | None:
    """Returns the time, or None unless the text has a year, a month and a day."""
    try:
        first, second = (
            parser.parse(text, _CONVENTIONS, default=default, dayfirst=day_first, tzinfos=_zone)
            for default in _DEFAULTS
        )
    except (ArithmeticError, ValueError):
        return None
    return first if first == second else None


def _zone(name: str | None, offset: int | None) -> datetime.tzinfo | None:
    """Returns the zone of an offset in seconds, and raises for a name such as CST."""
    if name not in (None, "UTC", "GMT"):
        raise ValueError(f"{name} may be one of several zones.")
    return None if offset is None else datetime.timezone(datetime.timedelta(seconds=offset))
