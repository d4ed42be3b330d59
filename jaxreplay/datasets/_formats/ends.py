"""Where a table's episodes end and why, from whichever flags its writer kept."""

from collections.abc import Mapping

import numpy as np

FLAGS = ("terminated", "truncated", "done", "start", "d3rlpy_end")


def find(
    flags: Mapping[str, np.ndarray], rows: int, time_limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are terminated, and which end an episode for any reason."""
    none = np.zeros(rows, bool)
    # d3rlpy also sets `terminals` on the row before an episode's last, where it does not end.
    terminated = flags.get("terminated", none) & flags.get("d3rlpy_end", True)
    truncated = flags.get("truncated", none)
    ends = terminated | truncated | flags.get("done", none) | flags.get("d3rlpy_end", none)
    ends[:-1] |= flags.get("start", none)[1:]
    ends |= (cut := flags.get("cut", none))  # The episode's number changes, though no flag is set.
    if "terminated" in flags:
        truncated = truncated | (ends & ~terminated)

    # A file that flags a time limit knows better: D4RL's antmaze has 1,001 rows for 1,000 steps.
    if time_limit is not None and not truncated.any():
        row = np.arange(rows)
        step = row + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), row, 0))
        if "start" in flags and step.max() > time_limit:
            raise ValueError(f"it has an episode of {step.max()} steps, but {time_limit=}.")
        truncated = step % time_limit == 0
        if "truncated" not in flags:
            terminated = terminated & ~truncated
    # An end with no stated reason is a termination only if time limits can be ruled out.
    if "terminated" not in flags and ("truncated" in flags or time_limit is not None):
        terminated = ends & ~truncated & ~cut
    return terminated, ends | truncated


def terminates(last: Mapping[str, bool], steps: int, time_limit: int | None) -> bool:
    """The same rule, for an episode that is stored apart, from its last step's flags."""
    early = "truncated" in last or (time_limit is not None and steps < time_limit)
    ended_itself = last.get("done", False) and early and not last.get("truncated", False)
    return last.get("terminated", False) or ended_itself


def recorded_last(starts: np.ndarray, reward: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Flags the last row if its episode ended, which is when Stable-Baselines logs a return."""
    ended = np.zeros(len(reward), bool)
    if len(first_rows := np.flatnonzero(starts)) and returns.shape == first_rows.shape:
        last = reward[first_rows[-1] :].astype(np.float64)
        # The recorder may have summed in float32.
        ended[-1] = abs(last.sum() - returns[-1]) <= abs(last).sum() * len(last) * 2.0**-23
    return ended


def overrun(flags: Mapping[str, np.ndarray], reward: np.ndarray, is_maze: bool) -> np.ndarray:
    """The rows that only prolong a termination, in a log whose environment was not reset there.

    D4RL's antmaze was recorded to its time limit, and afterwards each row at the goal was given a
    reward and called terminal. Elsewhere, terminal rows in a run are episodes of one step.
    """
    at_goal, timeouts = flags["terminated"], flags["truncated"]
    repeats = np.append(False, (at_goal & ~timeouts)[:-1] & (at_goal | timeouts)[1:])
    # A reset would have restarted the clock, and the timeouts would be unevenly spaced.
    periods = np.diff(np.flatnonzero(timeouts), prepend=-1)
    steady = len(periods) > 1 and (periods == periods[0]).all()
    stays_at_goal = (reward == at_goal).all() and 2 * repeats.sum() >= at_goal.sum()
    return repeats & (is_maze or (steady and stays_at_goal))
