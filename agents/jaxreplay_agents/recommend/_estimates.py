"""Estimates with intervals.

Each is a value and every row's share of its error. The shares of one user's rows are summed before
they are squared, since those rows are not independent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._impressions import Impressions, episode_of

FEWEST_USERS = 10  # An estimate that rests on fewer is too thin.
_Z_95 = 1.959964  # A 95% interval reaches so many standard errors each way.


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


class Statistic(NamedTuple):
    """A value, with each row's share of its error."""

    value: float
    errors: np.ndarray  # [rows]
    support: float  # It rests on the responses of so many users.

    def minus(self, other: "Statistic") -> "Statistic":
        """Returns the difference from another statistic of the same rows."""
        support = min(self.support, other.support)
        return Statistic(self.value - other.value, self.errors - other.errors, support)

    def estimate(self, users: np.ndarray) -> Estimate:
        """Returns the value with its interval. `users` has the number of each row's user."""
        margin = _Z_95 * float(np.linalg.norm(np.bincount(users, self.errors)))
        thin = self.support < FEWEST_USERS
        return Estimate(self.value, self.value - margin, self.value + margin, thin)


def off_policy(log: Impressions, probability: ArrayLike) -> tuple[Estimate, Estimate]:
    """Returns the IPS and the self-normalized estimate of another policy's reward per impression.

    `probability` is that with which the policy shows each row's item: a scalar, or `[rows]` in
    the order of `log`.
    """
    if log.propensity is None:
        raise InputError("this log was read without a propensity column.")
    target = np.asarray(probability, np.float64)
    if target.shape not in ((), (len(log),)) or not ((target >= 0) & (target <= 1)).all():
        raise InputError(f"probability must be from 0 to 1: a scalar, or of shape ({len(log)},).")
    users = episode_of(log)
    weights = target / log.propensity
    ips = weighted_mean(weights * log.reward, np.ones(len(log)), users)
    self_normalized = weighted_mean(log.reward, weights, users)
    return ips.estimate(users), self_normalized.estimate(users)


def weighted_mean(values: np.ndarray, weights: np.ndarray, users: np.ndarray) -> Statistic:
    """Returns the weighted mean of the values, which is NaN if no row has a weight."""
    if not weights.any():
        return Statistic(np.nan, np.zeros(len(values)), support=0)
    weights = weights / weights.sum()
    value = float(weights @ values)
    errors = weights * (values - value)
    return Statistic(value, errors, _effective_users(abs(weights * values), users))


def auc(percentiles: np.ndarray, responded: np.ndarray, users: np.ndarray) -> Statistic:
    """Returns the probability that a row with a response outranks one without.

    It takes each row's percentile, so each row may have a ranking of its own. One that is no better
    than chance still gets 0.5, whatever its row tells of the response.
    """
    with_response = weighted_mean(percentiles, responded, users)
    without_response = weighted_mean(percentiles, ~responded, users)
    lead = with_response.minus(without_response)
    support = min(_effective_users(responded, users), _effective_users(~responded, users))
    return Statistic(float(np.clip(0.5 + lead.value, 0, 1)), lead.errors, support)


def auc_within_users(scores: np.ndarray, responded: np.ndarray, users: np.ndarray) -> Statistic:
    """Returns the mean of each user's own AUC, over the users who have rows of both kinds."""
    # These keys order all rows by user and then by score. A user's keys begin at `first_key`.
    first_key = users.astype(np.int64) * len(scores)
    _, score_rank = np.unique(scores, return_inverse=True)
    keys = first_key + score_rank

    # A row wins against each row of its user with no response and a lower score. A tie counts half.
    ignored = np.sort(keys[~responded])
    below = (np.searchsorted(ignored, keys, "left") + np.searchsorted(ignored, keys, "right")) / 2
    wins = below - np.searchsorted(ignored, first_key)

    user_responses = np.bincount(users, responded)[users]
    user_others = np.bincount(users, ~responded)[users]
    weights = (responded & (user_others > 0)) / np.maximum(user_responses, 1)
    statistic = weighted_mean(wins / np.maximum(user_others, 1), weights, users)
    return statistic._replace(support=len(np.unique(users[weights > 0])))


def _effective_users(weights: np.ndarray, users: np.ndarray) -> float:
    """Returns how many users of equal weight would be as good as these."""
    sums = np.bincount(users, weights)
    return float(sums.sum() ** 2 / (sums**2).sum()) if sums.any() else 0.0
