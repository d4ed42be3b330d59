"""Whether an episode terminated or was truncated, where its flag only says that it ended."""

import numpy as np

from jaxreplay.datasets._reading import Reading


def terminations(lengths: np.ndarray, only_last_pays: np.ndarray, reading: Reading) -> np.ndarray:
    """Returns bool[episodes]: which terminated. It notes why, for `inspect`.

    Args:
        lengths: The steps of every episode of the file or folder that has the flag.
        only_last_pays: Whether an episode's only reward is on a row that truncation would drop.
    """
    if not len(lengths):
        return np.zeros(0, bool)
    limit, reason = _time_limit(lengths, reading)
    terminated = np.ones(len(lengths), bool) if limit is None else lengths < limit
    if reading.done == "truncated":
        terminated[:] = False

    rescued = only_last_pays & ~terminated
    if reading.done is None and rescued.any():
        terminated |= rescued
        reason += f", and {rescued.sum():,} that reach it have their only reward on their last row"

    counts = f"{terminated.sum():,} as terminated and {(~terminated).sum():,} as truncated"
    reading.note(
        f"its flag only says that an episode ended. Of all that have it, it counts {counts}, "
        f"since {reason}."
    )
    return terminated


def only_last_pays(reward: np.ndarray | None) -> bool:
    """Returns whether one episode has a reward on its last row, and on no other."""
    return reward is not None and bool(reward[-1]) and not reward[:-1].any()


def shared_greatest(lengths: np.ndarray) -> tuple[int, int]:
    """Returns the greatest length, and how many episodes have it."""
    longest = int(lengths.max())
    return longest, int((lengths == longest).sum())


def _time_limit(lengths: np.ndarray, reading: Reading) -> tuple[int | None, str]:
    """Returns the length at which an episode is truncated, if any, and the reason in words."""
    if reading.done == "truncated":
        return None, "done is 'truncated'"
    if reading.time_limit is not None:
        return reading.time_limit, f"the time limit is {reading.time_limit:,}"
    if reading.done == "terminated":
        return None, "done is 'terminated'"

    where = ""
    if len(lengths) == 1:  # Files of one episode each count as one folder.
        lengths = np.array(reading.lone_lengths(int(lengths[0])))
        where = " among the files of one episode" if len(lengths) > 1 else ""
    longest, sharing = shared_greatest(lengths)
    if longest == 1:
        return None, "each has one step"
    if reading.env_limit is not None and longest <= reading.env_limit:
        reason = f"the environment's time limit is {reading.env_limit:,}"
        if sharing > 1 and longest < reading.env_limit:
            reason += f". If the log's was {longest:,}, which {sharing:,} reach, give that instead"
        return reading.env_limit, reason
    if sharing < 2:
        return None, f"no two share the greatest length{where}, as they would at a time limit"
    evidence = f"{sharing:,} share the greatest length{where}"
    return longest, f"{evidence}, which suggests that the time limit is {longest:,}"
