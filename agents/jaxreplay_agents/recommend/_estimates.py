"""Estimates with intervals.

Each is a value and every row's share of its error. The shares of one user's rows are summed before
they are squared, since those rows are not independent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._impressions import Impressions, episode_of

FEWEST = 10
_Z = 1.959964


class Estimate(NamedTuple):
    """A value and its 95% interval. If `thin`, too few users bear on it to trust either."""

    value: float
    low: float
    high: float
    thin: bool

    def __str__(self) -> str:
        if self.thin:
            return "too thin" if np.isnan(self.value) else f"{self.value:.4g} (too thin)"
        return f"{self.value:.4g} ({self.low:.4g} to {self.high:.4g})"


class Sample(NamedTuple):
    value: float
    errors: np.ndarray  # [rows]
    support: float  # How many users' responses it rests on.

    def minus(self, other: "Sample") -> "Sample":
        support = min(self.support, other.support)
        return Sample(self.value - other.value, self.errors - other.errors, support)

    def estimate(self, users: np.ndarray) -> Estimate:
        margin = _Z * float(np.linalg.norm(np.bincount(users, self.errors)))
        return Estimate(self.value, self.value - margin, self.value + margin, self.support < FEWEST)


def off_policy(log: Impressions, probability: ArrayLike) -> tuple[Estimate, Estimate]:
    """The IPS and the self-normalized estimate of another policy's reward per impression.

    `probability` is that with which the policy shows each row's item: a scalar, or `[rows]` in
    the order of `log`.
    """
    if log.propensity is None:
        raise InputError("this log was read without a propensity column.")
    target = np.asarray(probability, np.float64)
    if target.shape not in ((), (len(log),)) or not ((target >= 0) & (target <= 1)).all():
        raise InputError(f"probability must be from 0 to 1: a scalar, or of shape ({len(log)},).")
    users, weights = episode_of(log), target / log.propensity
    return (
        mean(weights * log.reward, np.ones(len(log)), users).estimate(users),
        mean(log.reward, weights, users).estimate(users),
    )


def mean(values: np.ndarray, weights: np.ndarray, users: np.ndarray) -> Sample:
    if not weights.any():
        return Sample(np.nan, np.zeros(len(values)), 0)
    weights = weights / weights.sum()
    value = float(weights @ values)
    return Sample(value, weights * (values - value), _effective(abs(weights * values), users))


def auc(scores: np.ndarray, responded: np.ndarray, users: np.ndarray) -> Sample:
    """The probability that a row with a response outscores one without (DeLong et al., 1988)."""
    if responded.all() or not responded.any():
        return Sample(np.nan, np.zeros(len(scores)), 0)

    def share_below(rivals: np.ndarray) -> np.ndarray:
        rivals = np.sort(rivals)
        below = np.searchsorted(rivals, scores, "left") + np.searchsorted(rivals, scores, "right")
        return below / (2 * len(rivals))

    wins = mean(share_below(scores[~responded]), responded, users)
    losses = mean(1 - share_below(scores[responded]), ~responded, users)
    support = min(_effective(responded, users), _effective(~responded, users))
    return Sample(wins.value, wins.errors + losses.errors, support)


def _effective(weights: np.ndarray, users: np.ndarray) -> float:
    """How many users of equal weight would be as good as these."""
    sums = np.bincount(users, weights)
    return float(sums.sum() ** 2 / (sums**2).sum()) if sums.any() else 0.0
