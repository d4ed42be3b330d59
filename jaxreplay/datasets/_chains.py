"""Puts the steps of a `Buffer` back into episodes, though it does not know their environments.

A step continues an earlier one that did not end, and whose `next_obs` is its own `obs`. Where
observations recur, as discrete ones do, that leaves a choice. The order of the rows then decides:
environments that each give a row to every add lie a fixed number of rows apart, their stride.
"""

import bisect
import functools

import jax
import numpy as np

from jaxreplay._base.matching import observations_match
from jaxreplay._common.pytrees import PyTree

_NO_STEP = -1
_PROBES = 64  # How many steps are tried against every stride.
_BY_CHANCE = 3  # So many matches of recurring observations prove nothing.
_BLOCK_VALUES = 2**20
_SEARCH_EPSILONS = 16  # More than `observations_match` allows, so that no match is overlooked.

_OTHER_WAYS = (
    "A TrajectoryBuffer keeps environments apart, and unrelated=True gives each step as an episode "
    "of its own."
)


def find_chains(
    obs: PyTree, next_obs: PyTree, ended: np.ndarray, num_envs: int | None
) -> np.ndarray:
    """Returns int[steps], a number that the steps of one environment, or of one episode, share.

    The steps are in the order in which they were added. Steps with the same number follow each
    other in time, and an episode ends wherever one does not continue the one before.
    """
    rows = _Rows(obs, next_obs, ended)
    stride = num_envs or 1
    if num_envs is None and rows.is_regular(1) and rows.is_regular(2):
        raise _undecidable(num_envs)  # The observations never change, so they tell nothing.
    if rows.is_regular(stride) or not rows.has_stray_continuation(stride):
        return np.arange(rows.count) % stride

    rival = rows.rival_of(stride)
    if rival is not None and rows.is_regular(rival) and rows.links(rival) > rows.links(stride):
        if num_envs is not None:
            raise _wrong_count(num_envs, str(rival))
        return np.arange(rows.count) % rival

    previous = rows.link_by_observation()
    is_sure = previous is not None and rows.has_sure_continuation(stride)
    if not is_sure and rows.is_cut_by_resets(stride, rival):
        return np.arange(rows.count) % stride
    if previous is None:
        raise _undecidable(num_envs)
    if rows.is_shuffled(previous):
        raise ValueError(f"the buffer's steps are not in order of time. {_OTHER_WAYS}")
    at_once = _most_open_episodes(previous)
    if num_envs is not None and at_once > num_envs:
        raise _wrong_count(num_envs, f"at least {at_once}")
    return _first_steps(previous)


def _wrong_count(num_envs: int, found: str) -> ValueError:
    return ValueError(
        f"num_envs is {num_envs}, but the steps continue each other as those of {found} "
        "environments do. Leave num_envs out."
    )


def _undecidable(num_envs: int | None) -> ValueError:
    if num_envs is None:
        advice = "If each environment gave a row to every add, pass their number as num_envs."
    else:
        advice = f"Either num_envs={num_envs} is wrong, or rows were masked or removed."
    return ValueError(
        "the buffer's episodes cannot be told apart, since several steps share an observation. "
        f"{advice} {_OTHER_WAYS}"
    )


class _Rows:
    """The steps in the order of their adds, and the evidence of how they chain."""

    def __init__(self, obs: PyTree, next_obs: PyTree, ended: np.ndarray) -> None:
        self.count = len(ended)
        self._obs = obs
        self._next_obs = next_obs
        self._ended = ended
        self._continued: dict[int, np.ndarray] = {}

    def is_regular(self, stride: int) -> bool:
        """Whether every step that did not end is continued `stride` rows later, if there is one."""
        if 2 * stride > self.count or not self.links(stride) or len(self._breaks(stride)):
            return False
        # A row that was masked in the last add leaves no break.
        return stride == 1 or not self.has_sure_continuation(stride)

    def links(self, stride: int) -> int:
        """Returns how many steps are continued `stride` rows later."""
        return int(self._is_continued(stride).sum())

    def has_stray_continuation(self, stride: int) -> bool:
        """Whether a step that `stride` cuts off may go on in a later one that it takes as first."""
        starts = np.flatnonzero(self._is_start(stride))
        loose_ends = self._loose_ends(stride)
        _, latest = self._search(loose_ends, starts)
        return bool((latest > loose_ends).any())

    def rival_of(self, stride: int) -> int | None:
        """Returns the stride that continues most of the steps that `stride` does not."""
        breaks = self._breaks(stride)
        hits = np.zeros(self.count // 2 + 1, int)
        for step in breaks[:: len(breaks) // _PROBES + 1]:
            ahead = self._keys.obs[step + 1 : step + len(hits)]
            hits[1 : len(ahead) + 1] += abs(ahead - self._keys.next_obs[step]) <= self._keys.radius
        return int(hits.argmax()) if hits.any() else None

    def is_cut_by_resets(self, stride: int, rival: int | None) -> bool:
        """Whether the breaks of `stride` are unflagged resets, so that other matches are chance."""
        breaks = self._breaks(stride)
        if not len(breaks):
            return True

        # If the rows were of other environments, another stride would do about as well.
        others = [other for other in (stride + 1, rival) if other and other < self.count]
        if any(1.5 * self._break_rate(stride) > self._break_rate(other) for other in others):
            return False

        # By chance, few breaks would match just one first step, and a later one.
        matches, latest = self._search(breaks, np.flatnonzero(self._is_start(stride)))
        if np.sum((matches == 1) & (latest > breaks)) > len(breaks) / 2 + _BY_CHANCE:
            return False
        if rival is None:
            return True

        # Nor would they resume at one distance. It is shorter than the stride after a masked row,
        # and longer if each environment adds several steps at a time.
        tested = breaks[breaks + rival < self.count]
        is_continued = self._is_continued(rival)[tested]
        resumed = np.sum(is_continued & self._is_start(stride)[tested + rival])
        if rival < stride:
            return bool(resumed < len(tested) / 2)
        return not (is_continued.all() and resumed > _BY_CHANCE)

    def link_by_observation(self) -> np.ndarray | None:
        """Returns int[steps], the step that each continues, or None if there is a choice."""
        keys = self._keys
        previous = np.full(self.count, _NO_STEP)
        waiting: list[tuple[float, int]] = []  # Steps that nothing continues yet, by `next_obs`.
        last_linked: dict[float, int] = {}
        nearest_contest = np.inf
        for step, key in enumerate(keys.obs.tolist()):
            low = bisect.bisect_left(waiting, (key - keys.radius, 0))
            high = bisect.bisect_right(waiting, (key + keys.radius, self.count))
            found = self._matching(step, key, waiting[low:high])
            if len(found) > 1:
                return None
            if found:
                del waiting[bisect.bisect_left(waiting, found[0])]
                previous[step] = last_linked[key] = found[0][1]
            elif key in last_linked:
                # This step too could continue the one that an earlier step was linked to.
                nearest_contest = min(nearest_contest, step - last_linked[key])
            if not self._ended[step]:
                bisect.insort(waiting, (float(keys.next_obs[step]), step))

        linked = np.flatnonzero(previous != _NO_STEP)
        longest_wait = (linked - previous[linked]).max(initial=0)
        return None if nearest_contest <= 2 * longest_wait else previous

    def has_sure_continuation(self, stride: int) -> bool:
        """As `has_stray_continuation`, by an observation that occurs only once."""
        loose_ends = self._loose_ends(stride)
        matches, latest = self._search(loose_ends, np.arange(self.count))
        return bool(((matches == 1) & (latest > loose_ends) & self._is_start(stride)[latest]).any())

    def is_shuffled(self, previous: np.ndarray) -> bool:
        """Whether many steps are continued only by one that was added before them."""
        loose_ends = np.setdiff1d(np.flatnonzero(~self._ended), previous)
        matches, latest = self._search(loose_ends, np.arange(self.count))
        is_backward = (matches == 1) & (latest < loose_ends) & (previous[latest] == _NO_STEP)
        return bool(is_backward.sum() > self.count / 10)

    @functools.cached_property
    def _keys(self) -> "_Keys":
        return _Keys(self._obs, self._next_obs)

    def _is_continued(self, stride: int) -> np.ndarray:
        """Returns bool[steps]: whether the step `stride` rows later continues each."""
        if stride not in self._continued:
            is_continued = np.zeros(self.count, bool)
            is_continued[:-stride] = self._match(slice(None, -stride), slice(stride, None))
            self._continued[stride] = is_continued & ~self._ended
        return self._continued[stride]

    def _is_start(self, stride: int) -> np.ndarray:
        """Returns bool[steps]: whether each does not continue the step `stride` rows earlier."""
        is_start = np.ones(self.count, bool)
        is_start[stride:] = ~self._is_continued(stride)[:-stride]
        return is_start

    def _breaks(self, stride: int) -> np.ndarray:
        """Returns the steps that did not end, yet the row `stride` later does not continue."""
        return np.flatnonzero((~self._ended & ~self._is_continued(stride))[:-stride])

    def _break_rate(self, stride: int) -> float:
        breaks = len(self._breaks(stride))
        return breaks / max(breaks + self.links(stride), 1)

    def _loose_ends(self, stride: int) -> np.ndarray:
        """Returns the breaks, and the steps of the last `stride` rows that did not end."""
        return np.flatnonzero(~self._ended & ~self._is_continued(stride))

    def _match(self, earlier: slice | np.ndarray, later: slice | np.ndarray) -> np.ndarray:
        reached = jax.tree.map(lambda column: column[earlier], self._next_obs)
        following = jax.tree.map(lambda column: column[later], self._obs)
        return np.asarray(observations_match(reached, following, np))

    def _matching(
        self, step: int, key: float, near: list[tuple[float, int]]
    ) -> list[tuple[float, int]]:
        """Returns those of the waiting steps that `step` continues. Exact matches come first."""
        exact = [entry for entry in near if entry[0] == key]
        if exact or not near:
            return exact
        earlier = np.array([entry[1] for entry in near])
        matches = self._match(earlier, np.full(len(near), step))
        return [entry for entry, is_match in zip(near, matches, strict=True) if is_match]

    def _search(self, steps: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each step, how many of `among` may continue it, and the latest of those."""
        if not len(steps):
            return steps, steps
        keys = self._keys
        by_key = among[np.argsort(keys.obs[among])]
        low = np.searchsorted(keys.obs[by_key], keys.next_obs[steps] - keys.radius, "left")
        high = np.searchsorted(keys.obs[by_key], keys.next_obs[steps] + keys.radius, "right")
        # Where observations recur, many steps share a range, which is then reduced only once.
        ranges, which = np.unique(low * (len(among) + 1) + high, return_inverse=True)
        edges = np.stack(np.divmod(ranges, len(among) + 1), axis=1).ravel()
        latest = np.maximum.reduceat(np.append(by_key, _NO_STEP), edges)[::2][which]
        return high - low, np.where(high > low, latest, _NO_STEP)


class _Keys:
    """One number for each observation, by which to sort and search them: a random projection.

    Attributes:
        obs: float64[steps].
        next_obs: float64[steps].
        radius: The keys of observations that match lie no further apart.
    """

    def __init__(self, obs: PyTree, next_obs: PyTree) -> None:
        rng = np.random.default_rng(0)
        fields = list(zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True))
        self.obs = np.zeros(len(fields[0][0]))
        self.next_obs = np.zeros(len(fields[0][0]))
        self.radius = 0.0
        for column, next_column in fields:
            weights = rng.normal(size=column[0].size)
            if column.dtype.kind == "f":
                # In units of the field's magnitude, so that a large field drowns no other.
                magnitude = max(next_column.max(initial=1), -next_column.min(initial=0))
                tolerance = _SEARCH_EPSILONS * float(np.finfo(column.dtype).eps)
                self.radius += tolerance * float(abs(weights).sum())
                weights /= float(magnitude)
            self.obs += _project(column, weights)
            self.next_obs += _project(next_column, weights)


def _project(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns each row's weighted sum. A matrix product could round equal rows differently."""
    rows = column.reshape(len(column), len(weights))
    blocks = np.array_split(rows, rows.size // _BLOCK_VALUES + 1)
    return np.concatenate([(block * weights).sum(axis=1) for block in blocks])


def _most_open_episodes(previous: np.ndarray) -> int:
    """Returns the most episodes that were under way at once, and so the fewest environments."""
    linked = np.flatnonzero(previous != _NO_STEP)
    change = np.zeros(len(previous), int)
    change[previous[linked]] += 1
    change[linked] -= 1
    waiting = np.cumsum(change)
    # A step that nothing continues still takes an environment while the others wait.
    is_last = ~np.isin(np.arange(len(previous)), previous)
    return int((waiting + is_last).max())


def _first_steps(previous: np.ndarray) -> np.ndarray:
    """Returns int[steps], the first step of each one's episode."""
    first = np.where(previous == _NO_STEP, np.arange(len(previous)), previous)
    while (first != first[first]).any():
        first = first[first]
    return first
