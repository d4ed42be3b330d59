"""Ties the rate of draws to the rate of adds, by two predicates that know nothing of threads."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from jaxreplay._base import checks


@dataclass(frozen=True)
class RateLimit:
    """For `Stateful(limit=)`: whichever side is ahead waits, so that the replay ratio holds.

    Let `debt = samples_per_insert * (added - min_size) - drawn`, where `drawn` counts valid rows.
    A draw waits until `min_size` items were added, and while it would take `debt` below `-slack`.
    An add waits while it would take `debt` above `slack`. Both never wait at once: no add is held
    before `min_size` or while a draw lacks items, and no draw while an add lacks room.
    An eviction lowers `debt` to at most `samples_per_insert * size`.

    Args:
        slack: At least half of `samples_per_insert * largest add + largest draw`, which is also
            the default. A call that is too large for a given slack raises `ValueError`.

    >>> replay = jxr.Stateful(jxr.uniform(100), 0, limit=jxr.RateLimit(2, min_size=4, slack=8))
    >>> replay.add(np.arange(4))
    >>> len(replay.sample(8).data)
    8
    >>> replay.sample(1, timeout=0)
    Traceback (most recent call last):
    TimeoutError: After 0 s, the draw still waits for more adds, as the rate limit asks.
    """

    samples_per_insert: float
    min_size: int = 1
    slack: float | None = None

    def __post_init__(self) -> None:
        names = ["samples_per_insert"] if self.slack is None else ["samples_per_insert", "slack"]
        for name in names:
            value = checks.hyperparameter(name, vars(self)[name], positive=True)
            if np.ndim(value):
                raise ValueError(f"{name} must be one number, but is {value!r}.")
            vars(self)[name] = float(value)
        vars(self).update(min_size=checks.whole_number("min_size", self.min_size, least=0))


class Usage(NamedTuple):
    """What a limit counts, besides the items that were added."""

    drawn: int = 0  # The valid rows of all draws.
    largest_add: int = 0
    largest_draw: int = 0


def can_add(limit: RateLimit, usage: Usage, added: int, rows: int) -> bool:
    """Returns whether `rows` more items may join the `added` so far."""
    if rows == 0 or added < limit.min_size:
        return True
    return _debt(limit, usage, added + rows) <= _slack(limit, usage)


def rows_to_add(limit: RateLimit, usage: Usage, added: int) -> int:
    """Returns for how many rows `can_add` holds, if they come one at a time."""
    headroom = _slack(limit, usage) - _debt(limit, usage, added)
    return max(headroom // _exact(limit.samples_per_insert), limit.min_size - added, 0)


def can_draw(limit: RateLimit, usage: Usage, added: int, rows: int) -> bool:
    """Returns whether `rows` more may be drawn."""
    if added < limit.min_size:
        return False
    return _debt(limit, usage, added) - rows >= -_slack(limit, usage)


def with_call_size(limit: RateLimit, usage: Usage, *, add: int = 0, draw: int = 0) -> Usage:
    """Returns the usage with the size of a call noted. Raises if a given slack is too small."""
    if add <= usage.largest_add and draw <= usage.largest_draw:
        return usage
    new = Usage(usage.drawn, max(usage.largest_add, add), max(usage.largest_draw, draw))
    if limit.slack is not None and _slack(limit, new) > _slack(limit, usage):
        raise ValueError(
            f"With adds of {new.largest_add} and draws of {new.largest_draw}, both could wait for "
            f"ever under {limit}. Give it a slack of at least {float(_slack(limit, new)):g}, or "
            "none."
        )
    return new


def with_same_debt(limit: RateLimit, usage: Usage, added_before: int, added: int) -> Usage:
    """Returns the usage that keeps the debt as it was, although the count of adds has jumped."""
    debt = _debt(limit, usage, added_before) if added_before >= limit.min_size else 0
    drawn = round(_owed(limit, added) - debt)
    return usage._replace(drawn=max(drawn, 0))


def with_payable_debt(limit: RateLimit, usage: Usage, added: int, size: int) -> Usage:
    """Returns the usage with no more debt than the `size` items that are left can account for."""
    max_debt = _exact(limit.samples_per_insert) * size
    min_drawn = math.ceil(_owed(limit, added) - max_debt)
    return usage._replace(drawn=max(usage.drawn, min_drawn))


def _owed(limit: RateLimit, added: int) -> Fraction:
    """Returns how many rows the limit wants drawn in all, for so many added items."""
    return _exact(limit.samples_per_insert) * (added - limit.min_size)


def _debt(limit: RateLimit, usage: Usage, added: int) -> Fraction:
    return _owed(limit, added) - usage.drawn


def _slack(limit: RateLimit, usage: Usage) -> Fraction:
    """Returns the limit's slack, or the least with which adds and draws never both wait."""
    min_slack = (_exact(limit.samples_per_insert) * usage.largest_add + usage.largest_draw) / 2
    return max(min_slack, _exact(limit.slack or 0))


@functools.lru_cache(maxsize=128)
def _exact(number: float) -> Fraction:
    """Returns a number as it was written. With floats, rounding could make both sides wait."""
    return Fraction(str(number))
