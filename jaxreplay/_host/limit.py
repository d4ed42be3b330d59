"""Ties the rate of draws to the rate of adds."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from jaxreplay._base import checks


@dataclass(frozen=True)
class RateLimit:
    """For `Stateful(limit=)`: whichever side is ahead waits, so that the replay ratio holds.

    Let `debt = samples_per_insert * (added - min_size) - drawn`, where `drawn` counts valid rows.
    A draw waits until `min_size` items were added, and while it would take `debt` below `-slack`.
    An add waits while it would take `debt` above `slack`. Both never wait at once: no add is held
    before `min_size` or while a draw lacks items, and no draw while an add lacks room.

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
        for name in ("samples_per_insert", *["slack"] * (self.slack is not None)):
            value = checks.hyperparameter(name, vars(self)[name], positive=True)
            if np.ndim(value):
                raise ValueError(f"{name} must be one number, but is {value!r}.")
            vars(self)[name] = float(value)
        vars(self).update(min_size=checks.whole_number("min_size", self.min_size, least=0))


class Pace:
    """The counts of one limit. They are fractions, since rounding could make both sides wait."""

    def __init__(self, limit: RateLimit) -> None:
        self._limit, self._ratio = limit, Fraction(str(limit.samples_per_insert))
        self._given = Fraction(str(limit.slack or 0))
        self._largest, self._slack = (0, 0), self._given  # An add's rows, and a draw's.
        self._terms = [limit.samples_per_insert, limit.min_size]
        self.drawn = 0

    def expect(self, *, add: int = 0, draw: int = 0) -> bool:
        """Notes the size of a call, and says whether the slack grew."""
        largest = max(self._largest[0], add), max(self._largest[1], draw)
        if largest == self._largest:
            return False
        if self._given and (least := self._least_slack(largest)) > self._slack:
            raise ValueError(
                f"With adds of {largest[0]} and draws of {largest[1]}, both could wait for ever "
                f"under {self._limit}. Give it a slack of at least {float(least):g}, or none."
            )
        before = self._slack
        self._largest, self._slack = largest, max(before, self._least_slack(largest))
        return self._slack > before

    def lets_add(self, added: int, n: int) -> bool:
        return not n or added < self._limit.min_size or self._debt(added + n) <= self._slack

    def lets_draw(self, added: int, n: int) -> bool:
        return added >= self._limit.min_size and self._debt(added) - n >= -self._slack

    def rebase(self, old: int, new: int) -> None:
        """Keeps the debt as it is, although `added` jumps."""
        debt = self._debt(old) if old >= self._limit.min_size else 0
        self.drawn = max(round(self._ratio * (new - self._limit.min_size) - debt), 0)

    def counts(self) -> dict[str, Any]:
        return {"under": self._terms, "drawn": self.drawn, "largest": list(self._largest)}

    def adopt(self, counts: dict[str, Any]) -> None:
        """Under other terms they would be a debt that was never run up, so they are ignored."""
        if counts["under"] == self._terms:
            self.drawn, self._largest = counts["drawn"], tuple(counts["largest"])
            self._slack = max(self._given, self._least_slack(self._largest))

    def _debt(self, added: int) -> Fraction:
        return self._ratio * (added - self._limit.min_size) - self.drawn

    def _least_slack(self, largest: tuple[int, int]) -> Fraction:
        return (self._ratio * largest[0] + largest[1]) / 2
