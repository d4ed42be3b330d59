"""Puts the steps of a `Buffer` back into episodes, though it does not know their environments.

A step continues an earlier one that did not end, and whose `next_obs` is its own `obs`. Where
observations recur, as discrete ones do, that leaves a choice. The order of the rows then decides:
environments that each give a row to every add lie a fixed number of rows apart, their stride.
"""

import bisect

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._observation_index import NO_STEP, ObservationIndex
from jaxreplay.datasets._strides import Stride

_WaitingStep = tuple[float, int]  # The key of a step's `next_obs`, and the step.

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
    index = ObservationIndex(obs, next_obs, ended)
    stride = Stride(index, num_envs or 1)
    if num_envs is None and stride.fits_exactly() and Stride(index, 2).fits_exactly():
        raise _ambiguity_error(num_envs)  # The observations never change, so they tell nothing.

    # The expected stride is taken unless some step speaks against it.
    if stride.fits_exactly() or not stride.may_cut_an_episode():
        return stride.chains()

    # Another number of environments may explain every step.
    other = stride.best_alternative()
    if other is not None and other.fits_exactly() and other.count_links() > stride.count_links():
        if num_envs is not None:
            raise _wrong_num_envs_error(num_envs, str(other.distance))
        return other.chains()

    # The expected stride may still be right, if environments were reset with no flag.
    previous = _link_by_observation(index)
    stride_is_refuted = previous is not None and stride.surely_cuts_an_episode()
    if not stride_is_refuted and stride.breaks_only_at_resets(other):
        return stride.chains()

    # No stride fits, so the observations alone must tell.
    if previous is None:
        raise _ambiguity_error(num_envs)
    if _is_shuffled(index, previous):
        raise ValueError(f"the buffer's steps are not in order of time. {_OTHER_WAYS}")
    min_num_envs = _max_concurrent_episodes(previous)
    if num_envs is not None and min_num_envs > num_envs:
        raise _wrong_num_envs_error(num_envs, f"at least {min_num_envs}")
    return _first_steps(previous)


def _link_by_observation(index: ObservationIndex) -> np.ndarray | None:
    """Returns int[steps], the step that each continues or `NO_STEP`, or None if that is unclear."""
    keys = index.keys
    previous = np.full(index.num_steps, NO_STEP)
    waiting: list[_WaitingStep] = []  # The steps that nothing continues yet, kept sorted.
    last_continued: dict[float, int] = {}  # For each key, the last step that was continued by it.
    shortest_other_link = np.inf

    for step, key in enumerate(keys.obs.tolist()):
        matches = _matching_steps(index, waiting, step, key)
        if len(matches) > 1:
            return None
        if matches:
            del waiting[bisect.bisect_left(waiting, matches[0])]
            _, earlier_step = matches[0]
            previous[step] = earlier_step
            last_continued[key] = earlier_step
        elif key in last_continued:
            # This step too could continue the one that an earlier step was linked to.
            shortest_other_link = min(shortest_other_link, step - last_continued[key])
        if not index.ended[step]:
            bisect.insort(waiting, (float(keys.next_obs[step]), step))

    # Such a link is ruled out only if it is much longer than any that was made.
    linked = np.flatnonzero(previous != NO_STEP)
    longest_link = (linked - previous[linked]).max(initial=0)
    return previous if shortest_other_link > 2 * longest_link else None


def _matching_steps(
    index: ObservationIndex, waiting: list[_WaitingStep], step: int, key: float
) -> list[_WaitingStep]:
    """Returns the waiting steps that `step` continues. If some match exactly, it returns those."""
    radius = index.keys.radius
    start = bisect.bisect_left(waiting, (key - radius, 0))
    stop = bisect.bisect_right(waiting, (key + radius, index.num_steps))
    near = waiting[start:stop]
    exact = [(near_key, near_step) for near_key, near_step in near if near_key == key]
    if exact or not near:
        return exact
    near_steps = np.array([near_step for _, near_step in near])
    matches = index.match(near_steps, np.full(len(near), step))
    return [entry for entry, is_match in zip(near, matches, strict=True) if is_match]


def _is_shuffled(index: ObservationIndex, previous: np.ndarray) -> bool:
    """Returns whether over a tenth of the steps are continued only by an earlier one."""
    loose_ends = np.setdiff1d(np.flatnonzero(~index.ended), previous)
    candidates = index.search(loose_ends)
    has_one_earlier = (candidates.number == 1) & (candidates.latest < loose_ends)
    candidate_is_unlinked = previous[candidates.latest] == NO_STEP
    return bool((has_one_earlier & candidate_is_unlinked).sum() > index.num_steps / 10)


def _max_concurrent_episodes(previous: np.ndarray) -> int:
    """Returns the most episodes that were under way at once, and so the fewest environments."""
    linked = np.flatnonzero(previous != NO_STEP)
    change = np.zeros(len(previous), int)
    change[previous[linked]] += 1  # From this row on, a step waits to be continued.
    change[linked] -= 1
    num_waiting = np.cumsum(change)
    # A step that nothing continues still takes an environment while the others wait.
    is_last = ~np.isin(np.arange(len(previous)), previous)
    return int((num_waiting + is_last).max())


def _first_steps(previous: np.ndarray) -> np.ndarray:
    """Returns int[steps], the first step of each one's episode."""
    first = np.where(previous == NO_STEP, np.arange(len(previous)), previous)
    while (first != first[first]).any():  # Each round doubles how far back a step points.
        first = first[first]
    return first


def _wrong_num_envs_error(num_envs: int, found: str) -> ValueError:
    return ValueError(
        f"num_envs is {num_envs}, but the steps continue each other as those of {found} "
        "environments do. Leave num_envs out."
    )


def _ambiguity_error(num_envs: int | None) -> ValueError:
    if num_envs is None:
        advice = "If each environment gave a row to every add, pass their number as num_envs."
    else:
        advice = f"Either num_envs={num_envs} is wrong, or rows were masked or removed."
    return ValueError(
        "the buffer's episodes cannot be told apart, since several steps share an observation. "
        f"{advice} {_OTHER_WAYS}"
    )
