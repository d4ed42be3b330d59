"""Finds how each episode ended, in the formats that store their episodes apart."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._formats import done_flag


class Reason(enum.Enum):
    """What an episode's flags say of its end."""

    TERMINATED = enum.auto()
    TRUNCATED = enum.auto()
    IS_TERMINAL = enum.auto()  # It has `is_terminal`, which many writers set on every episode.
    DONE = enum.auto()  # Its flag says that it ended, but not why.
    NO_FLAG_SET = enum.auto()  # The file has flags, and none of them tells of an end.
    NO_FLAGS = enum.auto()  # The file has no flags.


class Outcome(NamedTuple):
    """What one episode's flags and rewards tell, without a look at the other episodes."""

    reason: Reason
    rows: int
    only_last_rewarded: bool
    has_final_row: bool = False  # Whether the last row logs the final observation, and no action.
    # Whether only the format says so. A writer that cut the episode short left a real action there.
    is_final_row_unflagged: bool = False
    repeats_reward: bool = False  # Whether the last row's reward is a copy of the one before.
    early_terminations: tuple[int, ...] = ()  # The rows before the end whose discount is 0.

    @property
    def steps(self) -> int:
        """The number of rows that have an action."""
        return self.rows - 1 if self.has_final_row else self.rows


def from_flags(
    flags: Mapping[str, np.ndarray], reward: np.ndarray | None, rows: int, *, is_rlds: bool
) -> Outcome:
    """Returns the outcome of one episode of LeRobot or RLDS.

    Args:
        flags: bool[rows] for those that the file has of `done`, `terminated`, `truncated`,
            `success`, `is_terminal`, `is_last` and `zero_discount`.
        reward: float[rows], of which the last may be NaN.
        is_rlds: Whether the format itself makes the last row the final observation.
    """
    reward = np.zeros(rows) if reward is None else np.nan_to_num(reward, posinf=0, neginf=0)
    is_end = np.zeros(rows, bool)
    for name, flag in flags.items():
        if name != "success":  # An episode may go on after a success.
            is_end |= flag

    # Writers that add a row for the final observation fill its other columns with zeros, or with
    # copies. A longer run of flags is another thing: it marks every row that is at the goal.
    ends_a_row_early = bool(rows > 1 and is_end[-2] and not is_end[-3:-2].any())
    repeats_reward = ends_a_row_early and bool(reward[-1] == reward[-2])
    last_has_own_reward = bool(reward[-1]) and not repeats_reward
    if is_rlds:
        has_final_row = rows > 1 or not last_has_own_reward
    else:
        has_final_row = ends_a_row_early and not last_has_own_reward

    last_step = max(rows - 2, 0) if has_final_row else rows - 1
    is_set_at_end = {name: bool(flag[last_step:].any()) for name, flag in flags.items()}
    zero_discount = flags.get("zero_discount", np.zeros(rows, bool))
    return Outcome(
        reason=_reason(is_set_at_end),
        rows=rows,
        only_last_rewarded=done_flag.is_only_last_rewarded(reward),
        has_final_row=has_final_row,
        is_final_row_unflagged=has_final_row and not is_end[last_step:].any(),
        repeats_reward=repeats_reward,
        early_terminations=tuple(np.flatnonzero(zero_discount[:last_step]).tolist()),
    )


def user_chose_ends(context: ReadContext) -> bool:
    """Returns whether the user has said how episodes end, with `done` or `time_limit`."""
    return context.done is not None or context.time_limit is not None


def find_terminations(outcomes: Sequence[Outcome], context: ReadContext) -> np.ndarray:
    """Returns bool[episodes], true for those of a file's or folder's episodes that terminated."""

    def has_reason(*reasons: Reason) -> np.ndarray:
        return np.array([outcome.reason in reasons for outcome in outcomes], bool)

    steps = np.array([outcome.steps for outcome in outcomes], int)
    only_last_rewarded = np.array([outcome.only_last_rewarded for outcome in outcomes], bool)
    terminated = has_reason(Reason.TERMINATED, Reason.IS_TERMINAL)
    undecided = has_reason(Reason.DONE)
    broken_off = has_reason(Reason.NO_FLAG_SET, Reason.NO_FLAGS)
    if user_chose_ends(context):
        undecided |= has_reason(Reason.NO_FLAGS)
        broken_off &= ~undecided
        if terminated.all():  # The file tells no time limit from a termination.
            undecided |= has_reason(Reason.IS_TERMINAL)

    if undecided.any():
        # The episodes whose reason is stated also show by their lengths where a time limit lies.
        ended = ~broken_off
        inferred = np.zeros(len(outcomes), bool)
        inferred[ended] = done_flag.infer_terminations(
            steps[ended], only_last_rewarded[ended], context
        )
        terminated[undecided] = inferred[undecided]
        overruled = ended & (terminated != inferred)
        if overruled.any():
            context.note(f"other flags overrule that for {overruled.sum():,} of the episodes.")

    would_lose_reward = broken_off & only_last_rewarded
    if would_lose_reward.any() and context.done != "truncated":
        terminated |= would_lose_reward
        context.note("an episode whose only reward is on its last row counts as terminated.")
    return terminated


def _reason(is_set_at_end: Mapping[str, bool]) -> Reason:
    """Returns the reason, given for each flag of the file whether it is set at the end."""
    present = is_set_at_end.keys()
    are_set = {name for name in present if is_set_at_end[name]}
    if not present:
        return Reason.NO_FLAGS
    if are_set & {"terminated", "success", "zero_discount"}:
        return Reason.TERMINATED
    if "truncated" in are_set:
        return Reason.TRUNCATED
    if "is_terminal" in are_set:
        return Reason.IS_TERMINAL
    if not are_set & {"done", "is_last"}:
        return Reason.NO_FLAG_SET

    # The episode has ended, and a flag that the file has and did not set rules out one reason.
    if "terminated" in present:
        return Reason.TRUNCATED
    if "truncated" in present:
        return Reason.TERMINATED
    if present & {"is_terminal", "zero_discount"}:
        return Reason.NO_FLAG_SET
    return Reason.DONE
