"""A log of impressions in memory, in order of user and time."""

import dataclasses
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.pytrees import require_at_least
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._vocabulary import EMPTY, Labels, Vocabulary


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Impressions:
    """Rows sorted by user, time, item and reward. `len()` is their number.

    Attributes:
        columns: What they were read with.
        user: Ids as `codes` (int32[rows]) into `names` (text), or None.
        item: The same.
        time: int64[rows], in microseconds.
        reward: float32[rows].
        propensity: float64[rows], or None.
        features: By name, float64[rows] with NaN for an empty cell, or ids with code -1 for one.
        returns_later: bool[rows]: whether the row's user comes back in rows that `earliest` has
            cut off. None for a whole log.
    """

    columns: Columns
    user: Labels | None
    item: Labels
    time: np.ndarray
    reward: np.ndarray
    propensity: np.ndarray | None
    features: dict[str, np.ndarray | Labels]
    returns_later: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.time)

    def __repr__(self) -> str:
        users = "no" if self.user is None else f"{len(self.user.names):,}"
        return (
            f"{len(self):,} impressions of {len(self.item.names):,} items, {users} user ids, "
            f"mean reward {self.reward.mean(dtype=np.float64):.4g}"
        )

    def earliest(self, share: float) -> "Impressions":
        """That share of the rows, by time. Rows of one time stay together, on the later side.

        A user who has later rows has not left, so their episode is truncated at the cut.
        """
        if not 0 < share <= 1:
            raise InputError(f"share is {share}, but it must be above 0 and at most 1.")
        if share == 1:
            return self
        count = min(round(share * len(self)), len(self) - 1)
        is_early = self.time < np.partition(self.time, count)[count]
        if not is_early.any():
            cause = "share one time" if count else "are less than a row"
            raise InputError(f"the log cannot be split: its earliest {share:.0%} {cause}.")
        episode = episode_of(self)
        returns_later = np.isin(episode, episode[~is_early])
        if self.returns_later is not None:
            returns_later |= self.returns_later
        marked = dataclasses.replace(self, returns_later=returns_later)
        return marked._take(np.flatnonzero(is_early))

    def episodes(self, *, max_history: int = 10, truncate: bool = False) -> Episodes:
        """Each user's rows as an episode, ready to `fill` a buffer. An action is an item's code.

        A user's last row is terminal. With `truncate`, or if they return after the cut of
        `earliest`, it is cut short and so bootstraps.
        """
        return episodes(self, Vocabulary.of(self.item, self.features), max_history, truncate)

    def latest(self, user: str | int) -> tuple[list[tuple[str, float]], dict[str, Any]]:
        """A user's history and last user features, for `top`. Both are empty for a stranger."""
        if self.user is None:
            raise InputError("this log was read without a user column.")
        rows = np.flatnonzero((self.user.names == str(user))[self.user.codes])
        history = list(zip(self.item.text(rows), self.reward[rows].tolist(), strict=True))
        features = {}
        for name in self.columns.user_features if history else ():
            if isinstance(values := self.features[name], Labels):
                features[name] = values.text(rows)[-1]
            else:
                features[name] = None if np.isnan(last := values[rows[-1]]) else float(last)
        return history, features

    def _take(self, rows: np.ndarray) -> "Impressions":
        def take(values: Any) -> Any:
            return None if values is None else values.take(rows)

        names = ("user", "item", "time", "reward", "propensity", "returns_later")
        features = {name: take(values) for name, values in self.features.items()}
        taken = {name: take(getattr(self, name)) for name in names}
        return dataclasses.replace(self, features=features, **taken)


def episode_of(log: Impressions) -> np.ndarray:
    """[rows]: the number of each row's episode, which never falls."""
    return np.arange(len(log)) if log.user is None else log.user.codes


def episodes(
    log: Impressions, vocabulary: Vocabulary, max_history: int, truncate: bool
) -> Episodes:
    require_at_least(1, max_history=max_history)
    rows, episode = np.arange(len(log)), episode_of(log).astype(np.int64)
    first = np.diff(episode, prepend=-1) > 0
    last = np.roll(first, -1)
    action = log.item.among(vocabulary.items)

    # The rows lie on a tape, with a gap before each episode. A history is a window on the tape.
    place = rows + max_history * (episode + 1)
    items = np.full(place[-1] + 1, EMPTY, np.int32)
    rewards = np.zeros(place[-1] + 1, np.float32)
    items[place], rewards[place] = action, log.reward
    features = vocabulary.encode(log.features, len(log))

    def state(end: np.ndarray, row: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "items": sliding_window_view(items, max_history)[end - max_history],
            "rewards": sliding_window_view(rewards, max_history)[end - max_history],
            **{name: values[row] for name, values in features.items()},
        }

    # Rows of one time were shown together, so none of them may see another's response.
    later = first | (log.time != np.roll(log.time, 1))
    end = np.maximum.accumulate(np.where(later, place, 0))
    following = rows + ~last
    stays = np.full(len(log), bool(truncate))
    if log.returns_later is not None:
        stays |= log.returns_later
    steps = jxr.Step(
        obs=state(end, rows),
        action=action,
        reward=log.reward,
        next_obs=state(np.where(last, place + 1, end[following]), following),
        terminated=last & ~stays,
        truncated=last & stays,
    )
    returns = np.add.reduceat(log.reward, rows[first], dtype=np.float64)
    return Episodes(steps, returns, len(log))
