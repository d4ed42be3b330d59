"""How much of what a network adds to popularity holds on rows that it did not train on."""

import zlib
from typing import NamedTuple

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents.recommend import _agent
from jaxreplay_agents.recommend._impressions import Impressions, episode_of
from jaxreplay_agents.recommend._scan import scan

_SHARE = 0.1
_RIVALS = 4
_Z = 2.0  # Standard errors.
_LEAST_SLOPE = 0.25  # On a large log, gains that are nearly all noise can still be significant.
_MOST_ROWS = 2**17

_parts = jax.jit(jax.vmap(_agent.parts, in_axes=(None, None, None, 1), out_axes=1))


def validation_rows(log: Impressions) -> np.ndarray:
    """bool[rows]: a tenth of the users, who show whole returns, and the latest tenth of the rows.

    Users are drawn by their ids, so that a later call on a longer log holds out the same ones.
    """
    if log.user is None:
        drawn = np.random.default_rng(0).random(len(log)) < _SHARE
    else:
        hashes = np.array([zlib.crc32(name.encode()) for name in log.user.names])
        small = np.bincount(log.user.codes) <= _SHARE * len(log)
        drawn = ((hashes < _SHARE * 2**32) & small)[log.user.codes]
    held = drawn | (log.time > np.quantile(log.time, 1 - _SHARE, method="higher"))
    return held & ~held.all()


class Finding(NamedTuple):
    trust: float  # The share of its gains that the model keeps.
    discount_helps: bool  # Whether items of a higher gain earn more after their own row.


class Validation(NamedTuple):
    obs: _agent.State  # Of the whole log.
    rows: np.ndarray
    users: np.ndarray  # [rows]
    items: np.ndarray  # [rows, 1 + rivals]: the item that was shown, and then others.
    reward: np.ndarray  # [rows]
    later: np.ndarray  # [rows]: the discounted rewards of the user's rows of a later time.
    periods: np.ndarray  # [rows, bins], one-hot: the row's time.
    stages: np.ndarray  # The same, for how many of its user's rows came before it.

    @classmethod
    def of(cls, log: Impressions, steps: jxr.Step, held: np.ndarray, gamma: float) -> "Validation":
        rows, episode, rng = np.flatnonzero(held), episode_of(log), np.random.default_rng(0)
        users, action, reward = episode[rows], steps.action[rows], log.reward[rows].astype(float)
        # Rivals are a user's own items, or for a user of one row, those of other such users.
        groups = np.where(np.bincount(episode)[users] > 1, users, -1)
        places = np.argsort(groups, kind="stable")
        items = np.repeat(action[:, None], 1 + _RIVALS, axis=1)
        for rival in range(1, 1 + _RIVALS):
            items[places, rival] = action[np.lexsort([rng.random(len(rows)), groups])]
        # Rows of one time were shown together, so none of them led to another's reward.
        time = log.time[rows]
        occasions = np.cumsum((users != np.roll(users, 1)) | (time != np.roll(time, 1)))
        later = returns(reward, users, gamma) - returns(reward, occasions, gamma)

        kept = np.sort(rng.permutation(len(rows))[:_MOST_ROWS])
        periods = _bins(time[kept], 20)
        stages = _bins((rows - np.searchsorted(episode, users))[kept], 10)
        rows, users, items, reward, later = (x[kept] for x in (rows, users, items, reward, later))
        return cls(steps.obs, rows, users, items, reward, later, periods, stages)

    def judge(self, params: _agent.Params, scale: float, earlier: float) -> Finding:
        """Regresses what each row earned on its item's gain.

        The `earlier` trust stands if these rows are too few to tell it from none.
        """
        if not self.rows.size:
            return Finding(earlier, False)
        parts = scan(_parts, params, scale, self.obs, self.rows, self.items)
        plains, gains = (part.astype(float) for part in parts)
        prior, gain = scale * params["item_priors"][self.items[:, 0]], gains[:, 0]
        state = plains[:, :1] - prior[:, None]
        # What the state and the time predict is taken out. An item of the log's last days is
        # followed by few rewards, and is not to blame for that.
        known = np.hstack([self.periods, self.periods * state, self.stages])
        lead = gain - gains[:, 1:].mean(axis=1)
        table = np.column_stack([gain, lead, self.reward - prior, self.later])
        table -= known @ np.linalg.lstsq(known.T @ known, known.T @ table, rcond=None)[0]
        gain, lead, *earnings = table.T

        # Either comparison can mislead, so a slope must hold in both. That with all items credits
        # knowing who is shown what. That with the user's own uses items which are in the state.
        def weaker(earned: np.ndarray) -> _Slope:
            slopes = (_slope(earned, gain, each, self.users) for each in (gain, lead))
            return min(slopes, key=lambda each: each.value - each.margin)

        now, later = map(weaker, earnings)
        if later.counts:
            return Finding(1.0, True)  # The prior is myopic, so any less would lean that way.
        if now.counts:
            return Finding(min(now.value, 1.0), False)
        return Finding(earlier if earlier < now.value + now.margin else 0.0, False)


class _Slope(NamedTuple):
    value: float
    margin: float

    @property
    def counts(self) -> bool:
        return self.value > max(self.margin, _LEAST_SLOPE)


def _slope(y: np.ndarray, x: np.ndarray, instrument: np.ndarray, users: np.ndarray) -> _Slope:
    """Of `y` on the part of `x` that goes with `instrument`."""
    if (spread := instrument @ x) <= 0:
        return _Slope(0.0, np.inf)
    value = instrument @ y / spread
    errors = instrument * (y - value * x) / spread
    # Summed by user, the errors of a few users would cancel.
    error = max(float(np.linalg.norm(each)) for each in (errors, np.bincount(users, errors)))
    return _Slope(float(value), _Z * error)


def _bins(values: np.ndarray, most: int) -> np.ndarray:
    """[rows, bins]: one-hot quantiles, of about a hundred rows or more each."""
    count = int(np.clip(len(values) // 100, 1, most))
    return np.eye(count)[np.searchsorted(np.sort(values), values) * count // max(len(values), 1)]


def returns(reward: np.ndarray, users: np.ndarray, gamma: float) -> np.ndarray:
    """Each row's discounted return, where a user's rows are together and in order."""
    total, reach = reward.copy(), 1
    while (same := users[reach:] == users[:-reach]).any():
        total[:-reach] += gamma**reach * same * total[reach:]
        reach *= 2
    return total
