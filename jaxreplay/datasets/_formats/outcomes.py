"""How each episode ended, in the formats that store their episodes apart."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets._formats import done
from jaxreplay.datasets._reading import Reading


class Reason(enum.Enum):
    """What an episode's flags say of its end."""

    TERMINATED = enum.auto()
    TRUNCATED = enum.auto()
    TERMINAL = enum.auto()  # It has `is_terminal`, which many writers set on every episode.
    ENDED = enum.auto()  # Its flag does not say why.
    OPEN = enum.auto()  # None of the file's flags is set.
    UNFLAGGED = enum.auto()  # The file has no flags.


class Outcome(NamedTuple):
    """What one episode's flags and rewards tell, without a look at the other episodes."""

    reason: Reason
    rows: int
    only_last_pays: bool
    has_final_row: bool = False  # Whether the last row logs the final observation, and no action.
    repeats_reward: bool = False  # Whether that row's reward is a copy of the one before.
    early_terminations: tuple[int, ...] = ()  # The rows before the end whose discount is 0.

    @property
    def steps(self) -> int:
        return self.rows - self.has_final_row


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
    ends = np.zeros(rows, bool)
    for name, flag in flags.items():
        if name != "success":  # An episode may go on after a success.
            ends |= flag

    # Writers that add a row for the final observation fill its other columns with zeros, or with
    # copies. A longer run of flags is another thing: it marks every row that is at the goal.
    ends_a_row_early = rows > 1 and ends[-2] and not ends[-3:-2].any()
    repeats_reward = bool(ends_a_row_early and reward[-1] == reward[-2])
    last_pays = bool(reward[-1]) and not repeats_reward
    if is_rlds:
        has_final_row = rows > 1 or not last_pays
    else:
        has_final_row = bool(ends_a_row_early) and not last_pays

    last_step = max(rows - 1 - has_final_row, 0)
    at_end = {name: bool(flag[last_step:].any()) for name, flag in flags.items()}
    zero_discount = flags.get("zero_discount", np.zeros(rows, bool))
    return Outcome(
        reason=_reason(at_end),
        rows=rows,
        only_last_pays=done.only_last_pays(reward),
        has_final_row=has_final_row,
        repeats_reward=repeats_reward,
        early_terminations=tuple(np.flatnonzero(zero_discount[:last_step]).tolist()),
    )


def is_directed(reading: Reading) -> bool:
    """Returns whether the user has said how episodes end, with `done` or `time_limit`."""
    return reading.done is not None or reading.time_limit is not None


def terminations(outcomes: Sequence[Outcome], reading: Reading) -> np.ndarray:
    """Returns bool[episodes]: which of all the episodes of a file or folder terminated."""

    def having(*reasons: Reason) -> np.ndarray:
        return np.array([outcome.reason in reasons for outcome in outcomes], bool)

    steps = np.array([outcome.steps for outcome in outcomes], int)
    only_last_pays = np.array([outcome.only_last_pays for outcome in outcomes], bool)
    terminated = having(Reason.TERMINATED, Reason.TERMINAL)
    undecided = having(Reason.ENDED)
    unflagged = having(Reason.OPEN, Reason.UNFLAGGED)
    if is_directed(reading):
        undecided |= having(Reason.UNFLAGGED)
        unflagged &= ~undecided
        if terminated.all():  # The file tells no time limit from a termination.
            undecided |= having(Reason.TERMINAL)

    if undecided.any():
        # The episodes whose reason is stated also show by their lengths where a time limit lies.
        flagged = ~unflagged
        by_length = np.zeros(len(outcomes), bool)
        by_length[flagged] = done.terminations(steps[flagged], only_last_pays[flagged], reading)
        terminated[undecided] = by_length[undecided]
        overruled = flagged & (terminated != by_length)
        if overruled.any():
            reading.note(f"other flags overrule that for {overruled.sum():,} of the episodes.")

    rescued = unflagged & only_last_pays
    if rescued.any() and reading.done != "truncated":
        terminated |= rescued
        reading.note("an episode whose only reward is on its last row counts as terminated.")
    return terminated


def _reason(at_end: Mapping[str, bool]) -> Reason:
    """Returns the reason, given for each flag of the file whether it is set at the end."""
    if at_end.get("terminated") or at_end.get("success") or at_end.get("zero_discount"):
        return Reason.TERMINATED
    if at_end.get("truncated"):
        return Reason.TRUNCATED
    if at_end.get("is_terminal"):
        return Reason.TERMINAL
    if not (at_end.get("done") or at_end.get("is_last")):
        return Reason.OPEN if at_end else Reason.UNFLAGGED
    if "terminated" in at_end:
        return Reason.TRUNCATED
    if "truncated" in at_end:
        return Reason.TERMINATED
    if "is_terminal" in at_end or "zero_discount" in at_end:
        return Reason.OPEN
    return Reason.ENDED
