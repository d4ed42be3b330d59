"""Puts lists and other libraries' errors into a form that fits a message of one line."""

import itertools
from collections.abc import Iterable

_MAX_CHARACTERS = 400
_MAX_RANGES = 20


def one_line(text: object) -> str:
    """Returns a text or an error's message, with one space for each run of white space."""
    return " ".join(str(text).split())


def format_names(names: Iterable[str]) -> str:
    """Returns the names with commas between them. A long list ends in "and more"."""
    text = one_line(", ".join(names))
    if len(text) <= _MAX_CHARACTERS:
        return text
    start = text[:_MAX_CHARACTERS]
    complete_names, _, _ = start.rpartition(", ")
    return f"{complete_names or start} and more"


def format_ranges(numbers: Iterable[int]) -> str:
    """Returns the numbers in a form such as "2, 10 to 99". A long list ends in "and more"."""
    ranges = []
    # Within a run of consecutive numbers, a number less its index is constant.
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        ranges.append(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]))
    text = ", ".join(ranges[:_MAX_RANGES])
    return f"{text} and more" if len(ranges) > _MAX_RANGES else text
