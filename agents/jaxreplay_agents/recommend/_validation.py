"""How much of what a network adds to popularity holds on rows that it did not train on."""

import zlib
from typing import NamedTuple

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents.recommend._batches import in_batches
from jaxreplay_agents.recommend._impressions import Impressions, episode_of
from jaxreplay_agents.recommend._network import States, Weights, value_parts

_HELD_OUT_SHARE = 0.1
_RIVALS = 4  # Each row's item is compared with so many others.
_STANDARD_ERRORS = 2.0  # A slope must exceed so many to be significant.
_LEAST_SLOPE = 0.25  # On a large log, gains that are nearly all noise can still be significant.
_MOST_ROWS = 2**17
_TIME_BINS = 20
_STAGE_BINS = 10
_ROWS_PER_BIN = 100
_SINGLE_ROW_USERS = -1  # This is the group of all users who have one row.

_value_parts = jax.jit(jax.vmap(value_parts, in_axes=(None, None, None, 1), out_axes=1))


def validation_rows(log: Impressions) -> np.ndarray:
    """Returns which rows to hold out: those of a tenth of the users, and the latest tenth.

    Those users show whole returns. They are drawn by their ids, so that a later call on a longer
    log holds out the same ones.
    """
    if log.user is None:
        is_drawn = np.random.default_rng(0).random(len(log)) < _HELD_OUT_SHARE
    else:
        hashes = np.array([zlib.crc32(name.encode()) for name in log.user.names])
        has_few_rows = np.bincount(log.user.codes) <= _HELD_OUT_SHARE * len(log)
        drawn_users = (hashes < _HELD_OUT_SHARE * 2**32) & has_few_rows
        is_drawn = drawn_users[log.user.codes]
    is_late = log.time > np.quantile(log.time, 1 - _HELD_OUT_SHARE, method="higher")
    held_out = is_drawn | is_late
    if held_out.all():  # Nothing would be left to train on.
        return np.zeros_like(held_out)
    return held_out


class Finding(NamedTuple):
    """What the held-out rows say of a network."""

    trust: float  # The model keeps this share of its gains.
    discount_helps: bool  # It is true if items of a higher gain earn more after their own row.


class _Slope(NamedTuple):
    """A regression's slope, and how far it may be off."""

    value: float
    margin: float

    @property
    def is_significant(self) -> bool:
        return self.value > max(self.margin, _LEAST_SLOPE)


class Validation(NamedTuple):
    """The held-out rows, prepared for judging one network after another.

    Attributes:
        obs: The states of the whole log.
        rows: [rows]. The places of the held-out rows in the log.
        users: [rows]. Each row's user.
        items: [rows, 1 + rivals]. The item that was shown, and then others to compare it with.
        reward: [rows]. What each row earned.
        later_reward: [rows]. The discounted rewards of the user's rows of a later time.
        periods: [rows, bins]. The row's time, one-hot.
        stages: [rows, bins]. How many of its user's rows came before it, one-hot.
    """

    obs: States
    rows: np.ndarray
    users: np.ndarray
    items: np.ndarray
    reward: np.ndarray
    later_reward: np.ndarray
    periods: np.ndarray
    stages: np.ndarray

    @classmethod
    def of(
        cls, log: Impressions, steps: jxr.Step, held_out: np.ndarray, gamma: float
    ) -> "Validation":
        """Returns the validation on the held-out rows, or on a sample of them if they are many."""
        rng = np.random.default_rng(0)
        rows = np.flatnonzero(held_out)
        episode = episode_of(log)
        users = episode[rows]
        time = log.time[rows]
        reward = log.reward[rows].astype(float)

        # Rivals are a user's own items, or for a user of one row, those of other such users.
        groups = np.where(np.bincount(episode)[users] > 1, users, _SINGLE_ROW_USERS)
        items = _with_rivals(steps.action[rows], groups, rng)

        # Rows of one time were shown together, so none of them led to another's reward.
        occasions = np.cumsum((users != np.roll(users, 1)) | (time != np.roll(time, 1)))
        whole_return = discounted_returns(reward, users, gamma)
        later_reward = whole_return - discounted_returns(reward, occasions, gamma)
        earlier_rows = rows - np.searchsorted(episode, users)

        kept = np.sort(rng.permutation(len(rows))[:_MOST_ROWS])
        return cls(
            obs=steps.obs,
            rows=rows[kept],
            users=users[kept],
            items=items[kept],
            reward=reward[kept],
            later_reward=later_reward[kept],
            periods=_quantile_bins(time[kept], _TIME_BINS),
            stages=_quantile_bins(earlier_rows[kept], _STAGE_BINS),
        )

    def judge(self, params: Weights, scale: float, earlier_trust: float) -> Finding:
        """Returns how far to trust a network, by regressing what each row earned on its gain.

        The `earlier_trust` stands if these rows are too few to tell it from none.
        """
        if not self.rows.size:
            return Finding(earlier_trust, discount_helps=False)
        now, later = self._slopes(params, scale)
        if later.is_significant:
            # The prior is myopic, so any less trust would lean that way.
            return Finding(1.0, discount_helps=True)
        if now.is_significant:
            return Finding(min(now.value, 1.0), discount_helps=False)
        is_still_possible = earlier_trust < now.value + now.margin
        return Finding(earlier_trust if is_still_possible else 0.0, discount_helps=False)

    def _slopes(self, params: Weights, scale: float) -> tuple[_Slope, _Slope]:
        """Returns how a row's own reward, and the later ones, rise with its item's gain."""
        untrusted, gains = in_batches(_value_parts, params, scale, self.obs, self.rows, self.items)
        untrusted = untrusted.astype(float)
        gains = gains.astype(float)
        prior = scale * params["item_priors"][self.items[:, 0]]
        state_value = untrusted[:, :1] - prior[:, None]
        gain = gains[:, 0]
        lead = gain - gains[:, 1:].mean(axis=1)  # This is the gain over the item's rivals.

        # What the state and the time predict is taken out. An item of the log's last days is
        # followed by few rewards, and is not to blame for that.
        controls = np.hstack([self.periods, self.periods * state_value, self.stages])
        table = np.column_stack([gain, lead, self.reward - prior, self.later_reward])
        gain, lead, reward, later_reward = _residuals(table, controls).T

        # Either comparison can mislead, so a slope must hold in both. That with all items credits
        # knowing who is shown what. That with the user's own uses items which are in the state.
        def weaker_slope(earned: np.ndarray) -> _Slope:
            among_all = _slope(earned, gain, instrument=gain, users=self.users)
            among_rivals = _slope(earned, gain, instrument=lead, users=self.users)
            return min(among_all, among_rivals, key=lambda slope: slope.value - slope.margin)

        return weaker_slope(reward), weaker_slope(later_reward)


def _with_rivals(action: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns [rows, 1 + rivals]: each row's item, and then random items of its group."""
    by_group = np.argsort(groups, kind="stable")
    items = np.repeat(action[:, None], 1 + _RIVALS, axis=1)
    for rival in range(1, 1 + _RIVALS):
        shuffled_within_groups = np.lexsort([rng.random(len(action)), groups])
        items[by_group, rival] = action[shuffled_within_groups]
    return items


def _residuals(table: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Returns each column of the table, less what a linear fit to the controls explains."""
    coefficients, *_ = np.linalg.lstsq(controls.T @ controls, controls.T @ table, rcond=None)
    return table - controls @ coefficients


def _slope(y: np.ndarray, x: np.ndarray, instrument: np.ndarray, users: np.ndarray) -> _Slope:
    """Returns the slope of `y` on the part of `x` that goes with `instrument`."""
    spread = instrument @ x
    if spread <= 0:
        return _Slope(0.0, np.inf)
    value = instrument @ y / spread
    errors = instrument * (y - value * x) / spread
    by_row = float(np.linalg.norm(errors))
    by_user = float(np.linalg.norm(np.bincount(users, errors)))
    # The larger counts, since summed by user, the errors of a few users would cancel.
    return _Slope(float(value), _STANDARD_ERRORS * max(by_row, by_user))


def _quantile_bins(values: np.ndarray, most: int) -> np.ndarray:
    """Returns each value's quantile as a one-hot [rows, bins], with enough rows in each bin."""
    count = int(np.clip(len(values) // _ROWS_PER_BIN, 1, most))
    rank = np.searchsorted(np.sort(values), values)
    return np.eye(count)[rank * count // max(len(values), 1)]


def discounted_returns(reward: np.ndarray, users: np.ndarray, gamma: float) -> np.ndarray:
    """Returns each row's discounted return, where a user's rows are together and in order."""
    total = reward.copy()
    span = 1  # Each total sums so many rows so far, and each round doubles that.
    while True:
        same_user = users[span:] == users[:-span]
        if not same_user.any():
            return total
        total[:-span] += gamma**span * same_user * total[span:]
        span *= 2
