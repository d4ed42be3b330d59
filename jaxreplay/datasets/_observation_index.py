"""Finds the steps that may continue a step: those whose `obs` is that step's `next_obs`."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._base.matching import observations_match
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._columns import take_rows

NO_STEP = -1

_BLOCK_VALUES = 2**20
_SEARCH_EPSILONS = 16  # This is more than `observations_match` allows, so no match is overlooked.


class Keys(NamedTuple):
    """One number for each observation, by which to sort and search them: a random projection."""

    obs: np.ndarray  # float64[steps]
    next_obs: np.ndarray  # float64[steps]
    radius: float  # The keys of observations that match lie no further apart.


class Candidates(NamedTuple):
    """What a search has found for each of the steps that it was given."""

    number: np.ndarray  # int[steps]: how many steps may continue it.
    latest: np.ndarray  # int[steps]: the latest of those, or `NO_STEP`.


class ObservationIndex:
    """A buffer's steps in the order of their adds, which can be compared and searched.

    Attributes:
        num_steps: How many steps there are.
        ended: bool[steps], true where a step is terminated or truncated.
    """

    def __init__(self, obs: PyTree, next_obs: PyTree, ended: np.ndarray) -> None:
        self.num_steps = len(ended)
        self.ended = ended
        self._obs = obs
        self._next_obs = next_obs
        self._is_continued: dict[int, np.ndarray] = {}

    @functools.cached_property
    def keys(self) -> Keys:
        """The observations' keys, which are computed only once a search needs them."""
        return _compute_keys(self._obs, self._next_obs, self.num_steps)

    def match(self, earlier: slice | np.ndarray, later: slice | np.ndarray) -> np.ndarray:
        """Returns whether the `next_obs` of each of `earlier` is the `obs` of each of `later`."""
        reached = take_rows(self._next_obs, earlier)
        following = take_rows(self._obs, later)
        return np.asarray(observations_match(reached, following, np))

    def is_continued_after(self, distance: int) -> np.ndarray:
        """Returns bool[steps], true where the step `distance` rows later continues a step."""
        if distance not in self._is_continued:
            matches = np.zeros(self.num_steps, bool)
            matches[:-distance] = self.match(np.s_[:-distance], np.s_[distance:])
            self._is_continued[distance] = matches & ~self.ended
        return self._is_continued[distance]

    def search(self, steps: np.ndarray, among: np.ndarray | None = None) -> Candidates:
        """Returns, by their keys, the steps that may continue each of `steps`.

        Args:
            steps: The indices of the steps to be continued.
            among: The indices of the steps to search. By default these are all.
        """
        if not len(steps):
            return Candidates(number=np.zeros(0, int), latest=np.zeros(0, int))
        if among is None:
            among = np.arange(self.num_steps)
        by_key = among[np.argsort(self.keys.obs[among])]
        sorted_keys = self.keys.obs[by_key]
        wanted_keys = self.keys.next_obs[steps]
        starts = np.searchsorted(sorted_keys, wanted_keys - self.keys.radius, "left")
        stops = np.searchsorted(sorted_keys, wanted_keys + self.keys.radius, "right")
        return Candidates(number=stops - starts, latest=_latest_in_ranges(by_key, starts, stops))


def _latest_in_ranges(steps: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Returns `steps[start:stop].max()` for each range, or `NO_STEP` for an empty one."""
    # Where observations recur, many ranges are the same, and each is then reduced only once.
    base = len(steps) + 1
    distinct, inverse = np.unique(starts * base + stops, return_inverse=True)
    edges = np.stack(np.divmod(distinct, base), axis=1).ravel()  # [start, stop, start, stop, ...]

    # `reduceat` reduces from each edge to the next, so every second result is that of a range. It
    # needs each edge to be a valid index, so one more element is appended.
    latest = np.maximum.reduceat(np.append(steps, NO_STEP), edges)[::2]
    return np.where(stops > starts, latest[inverse], NO_STEP)


def _compute_keys(obs: PyTree, next_obs: PyTree, num_steps: int) -> Keys:
    """Returns the sum of each observation's values, under random weights."""
    rng = np.random.default_rng(0)
    obs_keys = np.zeros(num_steps)
    next_obs_keys = np.zeros(num_steps)
    radius = 0.0
    for column, next_column in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        weights = rng.normal(size=column[0].size)
        if column.dtype.kind == "f":
            # A field counts in units of its magnitude, so that a large one hides no other.
            magnitude = max(next_column.max(initial=1), -next_column.min(initial=0))
            tolerance = _SEARCH_EPSILONS * float(np.finfo(column.dtype).eps)
            radius += tolerance * float(abs(weights).sum())
            weights /= float(magnitude)
        obs_keys += _weighted_sums(column, weights)
        next_obs_keys += _weighted_sums(next_column, weights)
    return Keys(obs_keys, next_obs_keys, radius)


def _weighted_sums(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each row's weighted sum. A matrix product could round equal rows differently."""
    rows = column.reshape(len(column), len(weights))
    blocks = np.array_split(rows, rows.size // _BLOCK_VALUES + 1)
    return np.concatenate([(block * weights).sum(axis=1) for block in blocks])
