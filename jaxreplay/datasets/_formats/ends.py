"""Where a table's episodes end and why, from whichever flags its writer kept."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxreplay.datasets._formats import done
from jaxreplay.datasets._reading import Reading

# Columns of bool[rows]. A file's own are those of `FLAGS`. The others are worked out:
#   masked, no_discount, invalid: `masks`, `discount` or `valids` is 0.
#   open: No later row tells that this environment's episode is over. It is always there.
#   changes: The next row has another episode's id, or its counter restarts.
#   gap: The counter skips, so rows are missing before the next.
#   autoreset: The environment only reset on this row.
#   jump: The next observation is not the next row's observation.
Flags = dict[str, np.ndarray]

FLAGS = ("terminated", "truncated", "done", "start", "d3rlpy_end")
_LEAST_TIED = 3  # Fewer runs may share a length by chance, so they do not overrule an environment.


class Rows(NamedTuple):
    """What a table tells of its steps, episode after episode."""

    flags: Flags
    reward: np.ndarray | None
    has_next: bool  # Whether the last row of a truncated episode still gives a step.
    may_flag_limits: bool  # Whether a flag of terminations may be set at a time limit too.

    def flag(self, name: str) -> np.ndarray:
        """Returns a flag, which is never set if the file lacks it."""
        return self.flags.get(name, np.zeros_like(self.flags["open"]))


def flagged(flags: Flags, rows: int) -> np.ndarray:
    """Returns bool[rows]: the rows whose own flag says that they end an episode."""
    none = np.zeros(rows, bool)
    # d3rlpy also sets `terminals` on the row before an episode's last, where it does not end.
    last = flags.get("d3rlpy_end", flags.get("terminated", none))
    return last | flags.get("truncated", none) | flags.get("done", none)


def steps_so_far(ends: np.ndarray) -> np.ndarray:
    """Returns int[rows]: each row's place in its episode, from 1."""
    row = np.arange(len(ends))
    return row + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), row, 0))


def can_find(rows: Rows, reading: Reading) -> bool:
    """Returns whether anything tells where episodes end."""
    if reading.time_limit or rows.flags.keys() & {*FLAGS, "changes", "masked", "no_discount"}:
        return True
    # With no flag, a log can only be of episodes that all met the limit.
    lengths = steps_so_far(rows.flag("open"))[rows.flag("open")]
    return reading.env_limit is not None and not (lengths % reading.env_limit).any()


def find(rows: Rows, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
    """Returns which rows are terminated, and which end an episode for any reason."""
    rows = _with_masks_as_flags(rows)
    # The file states that these episodes are over. Others only break off.
    stated = flagged(rows.flags, len(rows.flag("open"))) | _before_starts(rows)
    ends = stated | rows.flag("open") | rows.flag("jump")
    ends[-1] = True
    limit = _limit_to_cut_at(rows, stated, ends, reading)
    at_limit = np.zeros_like(ends) if limit is None else steps_so_far(ends) % limit == 0
    if "terminated" in rows.flags:
        terminated = _flagged_terminations(rows, stated, ends, at_limit, reading)
    elif "truncated" in rows.flags:
        terminated = _other_than_truncations(rows, stated, reading) & ~at_limit
    else:
        terminated = _inferred_terminations(rows, stated, ends | at_limit, reading)
    return terminated, ends | at_limit | rows.flag("gap")


def _before_starts(rows: Rows) -> np.ndarray:
    """Returns the rows after which another episode is seen to begin."""
    return (np.roll(rows.flag("start"), -1) | rows.flag("changes")) & ~rows.flag("open")


def _with_masks_as_flags(rows: Rows) -> Rows:
    """Reads a 0 in `masks` or `discount` as a termination, or as a mere end if every end has it."""
    zeros = rows.flags.get("masked", rows.flags.get("no_discount"))
    if zeros is None or "terminated" in rows.flags:
        return rows
    if not rows.flags.keys() & {*FLAGS, "changes"}:
        return rows._replace(flags=rows.flags | {"done": zeros})
    stated = flagged(rows.flags, len(zeros)) | _before_starts(rows)
    if "no_discount" in rows.flags and (zeros & ~stated & ~rows.flag("open")).any():
        return rows  # It may be a price's.
    says_why = (stated & ~zeros).any()
    return rows._replace(flags=rows.flags | {"terminated" if says_why else "done": zeros})


def _flags_own_limits(rows: Rows, stated: np.ndarray) -> bool:
    """Returns whether some episode ends on a time limit that the file shows.

    Such a file knows better than the user: D4RL's antmaze has 1,001 rows for 1,000 steps.
    """
    has_other_ends = "terminated" in rows.flags and (stated & ~rows.flag("terminated")).any()
    return bool(has_other_ends or rows.flag("truncated").any())


def _limit_to_cut_at(
    rows: Rows, stated: np.ndarray, ends: np.ndarray, reading: Reading
) -> int | None:
    """Returns the number of steps after which an episode ends, flagged or not."""
    if _flags_own_limits(rows, stated):
        return None
    lengths = steps_so_far(ends)[ends]
    if reading.time_limit is None:
        return _env_limit_to_cut_at(rows, stated, lengths, reading)
    only_starts = "changes" in rows.flags and not rows.flags.keys() & FLAGS
    if ("start" in rows.flags or only_starts) and lengths.max() > reading.time_limit:
        raise ValueError(
            f"it has an episode of {lengths.max()} steps, but time_limit={reading.time_limit}."
        )
    return reading.time_limit


def _env_limit_to_cut_at(
    rows: Rows, stated: np.ndarray, lengths: np.ndarray, reading: Reading
) -> int | None:
    """Returns the environment's limit, unless the file shows that it was recorded under another."""
    limit = reading.env_limit
    if limit is None or limit == 1 or rows.flags.keys() & {"truncated", "d3rlpy_end"}:
        return None
    longest, sharing = done.shared_greatest(lengths)
    if longest <= limit:
        return None if "done" in rows.flags else limit  # `done.terminations` takes it from here.

    # Next observations show no reset if the logger took them from the next row.
    inner_ends = stated & ~rows.flag("open")
    shows_resets = "jump" in rows.flags and (rows.flag("jump").any() or not inner_ends.any())
    shows_all_ends = shows_resets or rows.flags.keys() & {"start", "changes"}
    if shows_all_ends or (sharing >= _LEAST_TIED and stated.any()):
        return None
    reading.note(
        f"it has {longest:,} rows with no flag, so episodes are cut at the environment's time "
        f"limit of {limit:,}. If the log had another, give that as time_limit, or if none, pass "
        "done='terminated'."
    )
    return limit


def _flagged_terminations(
    rows: Rows, stated: np.ndarray, ends: np.ndarray, at_limit: np.ndarray, reading: Reading
) -> np.ndarray:
    """Returns a flag's terminations, less those that are time limits in a file with no timeouts."""
    terminated = rows.flag("terminated") & rows.flags.get("d3rlpy_end", True)
    if "truncated" in rows.flags or _flags_own_limits(rows, stated):
        return terminated
    if reading.done == "truncated":
        reading.note(
            "done does not apply to its flag, which names terminations. If the flag only says that "
            'an episode ended, pass fields={"terminated": None, "done": NAME} too.'
        )

    # If the flag is ever missing at the limit, then it is set there only by a termination.
    skips_limits = (at_limit & ~terminated).any()
    if not (reading.time_limit or reading.env_limit or reading.done or _may_show_resets(rows)):
        reading.note(
            "it flags no time limit, and nothing else shows a reset. If episodes met a limit, give "
            "it as time_limit, or they run on into the next."
        )
    if reading.time_limit is None and (skips_limits or not rows.may_flag_limits):
        return terminated
    timed_out = terminated & at_limit
    if reading.done is None:
        timed_out &= ~_only_last_pays(rows, ends | at_limit)

    longest, sharing = done.shared_greatest(steps_so_far(ends)[ends])
    if timed_out.any():
        reading.note(f"{timed_out.sum():,} terminal rows at the time limit count as truncated.")
    elif sharing > 1 and longest > 1 and terminated.any() and not at_limit.any():
        reading.note(
            f"it flags no time limit, so each terminal row is a termination. {sharing:,} episodes "
            f"share the greatest length. If that is the limit, pass time_limit={longest}."
        )
    return terminated & ~timed_out


def _may_show_resets(rows: Rows) -> bool:
    return rows.has_next or bool(rows.flags.keys() & {"start", "changes", "done", "d3rlpy_end"})


def _other_than_truncations(rows: Rows, stated: np.ndarray, reading: Reading) -> np.ndarray:
    """Returns the terminations of a file that flags its time limits, and otherwise only ends."""
    if "done" in rows.flags:
        return rows.flag("done") & ~rows.flag("truncated")
    return stated & ~rows.flag("truncated") & (reading.done != "truncated")


def _inferred_terminations(
    rows: Rows, stated: np.ndarray, ends: np.ndarray, reading: Reading
) -> np.ndarray:
    """Returns the terminations of a file that only shows where its episodes end."""
    length = steps_so_far(ends)
    pays = _only_last_pays(rows, ends)
    if "done" in rows.flags:  # An episode that stops without it was broken off.
        whole = rows.flag("done")
    elif not rows.flags.keys() & {"start", "changes"}:
        return np.zeros_like(ends)
    elif rows.reward is None and reading.done is None and reading.time_limit is None:
        return np.zeros_like(ends)  # Without rewards or flags, nothing tells of a task to end.
    else:
        # An open episode is whole too if it is as long as the longest, or ends on a sparse reward.
        is_sparse = rows.reward is not None and not rows.reward[~ends].any()
        looks_whole = (pays & is_sparse) | (length == length[stated].max(initial=0))
        whole = stated | (rows.flag("open") & looks_whole)

    is_shuffled = rows.flag("jump")[~stated].sum() > (~stated).sum() / 2
    if is_shuffled and reading.done is None:
        reading.note(
            "its rows are in no order, so lengths cannot tell a time limit, and each end counts "
            "as terminated. If all are time limits, pass done='truncated'."
        )
        return whole
    terminated = np.zeros_like(ends)
    terminated[whole] = done.terminations(length[whole], pays[whole], reading)
    return terminated


def _only_last_pays(rows: Rows, ends: np.ndarray) -> np.ndarray:
    """Returns bool[rows]: the ends whose truncation would drop their episode's only reward."""
    if rows.reward is None or rows.has_next:
        return np.zeros_like(ends)
    pays = rows.reward != 0
    starts = np.flatnonzero(np.append(True, ends[:-1]))
    only_last = np.zeros_like(ends)
    only_last[ends] = pays[ends] & (np.add.reduceat(pays, starts, dtype=np.int64) == 1)
    return only_last


def has_last_return(starts: np.ndarray, reward: np.ndarray, returns: np.ndarray) -> bool:
    """Returns whether Stable-Baselines logged the last episode's return, as it does at its end."""
    first_rows = np.flatnonzero(starts)
    if not len(first_rows) or returns.shape != first_rows.shape:
        return False
    last = reward[first_rows[-1] :].astype(np.float64)
    # The recorder may have summed in float32.
    return abs(last.sum() - returns[-1]) <= abs(last).sum() * len(last) * 2.0**-23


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
