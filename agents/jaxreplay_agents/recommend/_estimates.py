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


def auc(percentiles: np.ndarray, responded: np.ndarray, users: np.ndarray) -> Sample:
    """The probability that a row with a response outranks one without, from each row's percentile.

    In this form, each row may have a ranking of its own: one that is no better than chance still
    gets 0.5, whatever its row tells of the response.
    """
    lead = mean(percentiles, responded, users).minus(mean(percentiles, ~responded, users))
    support = min(_effective(responded, users), _effective(~responded, users))
    return Sample(float(np.clip(0.5 + lead.value, 0, 1)), lead.errors, support)


def auc_within_users(scores: np.ndarray, responded: np.ndarray, users: np.ndarray) -> Sample:
    """The mean of each user's own AUC, over the users who have rows of both kinds."""
    # One order, by user and then by score, in which a user's rows start at `start`.
    start = users.astype(np.int64) * len(scores)
    keys = start + np.unique(scores, return_inverse=True)[1]
    rivals = np.sort(keys[~responded])
    below = (np.searchsorted(rivals, keys, "left") + np.searchsorted(rivals, keys, "right")) / 2
    wins = below - np.searchsorted(rivals, start)
    responses, others = (np.bincount(users, kind)[users] for kind in (responded, ~responded))
    weights = (responded & (others > 0)) / np.maximum(responses, 1)
    sample = mean(wins / np.maximum(others, 1), weights, users)
    return sample._replace(support=len(np.unique(users[weights > 0])))


def _effective(weights: np.ndarray, users: np.ndarray) -> float:
    """How many users of equal weight would be as good as these."""
    sums = np.bincount(users, weights)
    return float(sums.sum() ** 2 / (sums**2).sum()) if sums.any() else 0.0
