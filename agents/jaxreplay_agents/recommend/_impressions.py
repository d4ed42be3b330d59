"""A log of impressions in memory, in order of user and time."""

import dataclasses

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._vocabulary import EMPTY, FeatureValue, Labels, Vocabulary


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
        """Returns that share of the rows, by time.

        Rows of one time stay together, on the later side. A user who has later rows has not left,
        so their episode is truncated at the cut.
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
        """Returns each user's rows as an episode, to `fill` a buffer. An action is an item's code.

        A user's last row is terminal. With `truncate`, or if they return after the cut of
        `earliest`, it is cut short and so bootstraps.
        """
        vocabulary = Vocabulary.of(self.item, self.features)
        return to_episodes(self, vocabulary, max_history, truncate)

    def latest(self, user: str | int) -> tuple[list[tuple[str, float]], dict[str, FeatureValue]]:
        """Returns a user's history and last user features, for `top`.

        Both are empty for a stranger.
        """
        if self.user is None:
            raise InputError("this log was read without a user column.")
        rows = np.flatnonzero((self.user.names == str(user))[self.user.codes])
        history = list(zip(self.item.text(rows), self.reward[rows].tolist(), strict=True))
        if not history:
            return [], {}
        names = self.columns.user_features
        return history, {name: _feature_at(self.features[name], rows[-1]) for name in names}

    def _take(self, rows: np.ndarray) -> "Impressions":
        """Returns a log of these rows, in this order."""
        names = ("user", "item", "time", "reward", "propensity", "returns_later")
        fields = {name: getattr(self, name) for name in names}
        taken = {name: values.take(rows) for name, values in fields.items() if values is not None}
        features = {name: values.take(rows) for name, values in self.features.items()}
        return dataclasses.replace(self, features=features, **taken)


def _feature_at(values: np.ndarray | Labels, row: int) -> FeatureValue:
    if isinstance(values, Labels):
        return values.text(np.array([row]))[0]
    return None if np.isnan(values[row]) else float(values[row])


def episode_of(log: Impressions) -> np.ndarray:
    """Returns the number of each row's episode, which never falls from one row to the next."""
    return np.arange(len(log)) if log.user is None else log.user.codes


def to_episodes(
    log: Impressions, vocabulary: Vocabulary, max_history: int, truncate: bool
) -> Episodes:
    """Returns each user's rows as an episode, with items and labels numbered by the vocabulary."""
    require_at_least(1, max_history=max_history)
    rows = np.arange(len(log))
    episode = episode_of(log).astype(np.int64)
    is_first = np.diff(episode, prepend=-1) > 0
    is_last = np.roll(is_first, -1)
    action = log.item.among(vocabulary.items)

    # All rows lie in one array, with `max_history` empty places before each episode. A state's
    # history is then the window that ends just before some position.
    position = rows + max_history * (episode + 1)
    items = np.full(position[-1] + 1, EMPTY, np.int32)
    items[position] = action
    rewards = np.zeros(position[-1] + 1, np.float32)
    rewards[position] = log.reward
    features = vocabulary.encode(log.features, len(log))

    def states(history_end: np.ndarray, row: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "items": sliding_window_view(items, max_history)[history_end - max_history],
            "rewards": sliding_window_view(rewards, max_history)[history_end - max_history],
            **{name: values[row] for name, values in features.items()},
        }

    # Rows of one time were shown together, so none of them may see another's response.
    begins_a_time = is_first | (log.time != np.roll(log.time, 1))
    history_end = np.maximum.accumulate(np.where(begins_a_time, position, 0))
    next_row = np.where(is_last, rows, rows + 1)
    next_history_end = np.where(is_last, position + 1, history_end[next_row])

    user_stays = np.full(len(log), bool(truncate))
    if log.returns_later is not None:
        user_stays |= log.returns_later
    steps = jxr.Step(
        obs=states(history_end, rows),
        action=action,
        reward=log.reward,
        next_obs=states(next_history_end, next_row),
        terminated=is_last & ~user_stays,
        truncated=is_last & user_stays,
    )
    returns = np.add.reduceat(log.reward, rows[is_first], dtype=np.float64)
    return Episodes(steps, returns, len(log))
