"""Infers whether an episode terminated or was truncated, where its flag only says that it ended."""

from typing import NamedTuple

import numpy as np

from jaxreplay.datasets._context import ReadContext


class _TimeLimit(NamedTuple):
    """The length at which an episode counts as truncated, if any, and the reason in words."""

    steps: int | None
    reason: str


def infer_terminations(
    lengths: np.ndarray, only_last_rewarded: np.ndarray, context: ReadContext
) -> np.ndarray:
    """Returns bool[episodes], true for those that terminated. It notes why, for `inspect`.

    Args:
        lengths: The steps of every episode of the file or folder that has the flag.
        only_last_rewarded: Whether an episode's only reward is on a row that truncation would drop.
    """
    if not len(lengths):
        return np.zeros(0, bool)
    limit, reason = _infer_time_limit(lengths, context)
    if context.done == "truncated":
        terminated = np.zeros(len(lengths), bool)
    elif limit is None:
        terminated = np.ones(len(lengths), bool)
    else:
        terminated = lengths < limit

    would_lose_reward = only_last_rewarded & ~terminated
    if context.done is None and would_lose_reward.any():
        terminated |= would_lose_reward
        count = would_lose_reward.sum()
        reason += f", and {count:,} that reach it have their only reward on their last row"

    counts = f"{terminated.sum():,} as terminated and {(~terminated).sum():,} as truncated"
    context.note(
        f"its flag only says that an episode ended. Of all that have it, it counts {counts}, "
        f"since {reason}."
    )
    return terminated


def is_only_last_rewarded(reward: np.ndarray | None) -> bool:
    """Returns whether one episode has a reward on its last row, and on no other."""
    return reward is not None and bool(reward[-1]) and not reward[:-1].any()


def longest_and_count(lengths: np.ndarray) -> tuple[int, int]:
    """Returns the greatest length, and how many episodes have it."""
    longest = int(lengths.max())
    return longest, int((lengths == longest).sum())


def _infer_time_limit(lengths: np.ndarray, context: ReadContext) -> _TimeLimit:
    """Returns the time limit that the user's options give, or else the episodes' lengths."""
    if context.done == "truncated":
        return _TimeLimit(None, "done is 'truncated'")
    if context.time_limit is not None:
        return _TimeLimit(context.time_limit, f"the time limit is {context.time_limit:,}")
    if context.done == "terminated":
        return _TimeLimit(None, "done is 'terminated'")

    among = ""
    if len(lengths) == 1:  # Files of one episode each count as one folder.
        lengths = np.array(context.single_episode_lengths(int(lengths[0])))
        if len(lengths) > 1:
            among = " among the files of one episode"
    longest, count = longest_and_count(lengths)
    if longest == 1:
        return _TimeLimit(None, "each has one step")
    if context.env_limit is not None and longest <= context.env_limit:
        reason = f"the environment's time limit is {context.env_limit:,}"
        if count > 1 and longest < context.env_limit:
            reason += f". If the log's was {longest:,}, which {count:,} reach, give that instead"
        return _TimeLimit(context.env_limit, reason)
    if count < 2:
        reason = f"no two share the greatest length{among}, as they would at a time limit"
        return _TimeLimit(None, reason)
    evidence = f"{count:,} share the greatest length{among}"
    return _TimeLimit(longest, f"{evidence}, which suggests that the time limit is {longest:,}")
