"""Finds where a table's episodes end and why, from whichever flags its writer kept.

`table_flags` lists the flags. An end is "stated" if the file says that the episode is over there.
At other ends the log only breaks off, or a time limit is supposed.
"""

from typing import NamedTuple

import numpy as np

from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._formats import done_flag
from jaxreplay.datasets._formats.table_flags import (
    LOGGED_FLAGS,
    Flags,
    episode_lengths,
    flagged_ends,
    steps_so_far,
)

# Fewer episodes may share the greatest length by chance, so they do not overrule `env_limit`.
_MIN_EQUAL_LENGTHS = 3


class Table(NamedTuple):
    """What a table tells of its steps, episode after episode."""

    flags: Flags
    reward: np.ndarray | None
    has_next_obs: bool  # If so, the last row of a truncated episode still gives a step.
    terminated_may_be_timeout: bool  # Whether that flag's writer may set it at a time limit too.

    def has_any(self, *names: str) -> bool:
        """Returns whether the table has one of these flags, even if it is never set."""
        return any(name in self.flags for name in names)

    def flag(self, name: str) -> np.ndarray:
        """Returns a flag, which is never set if the table lacks it."""
        return self.flags.get(name, np.zeros_like(self.flags["open"]))


class _Ends(NamedTuple):
    """The rows that end an episode, by how that is known. Each is bool[rows]."""

    stated: np.ndarray
    seen: np.ndarray  # These are the stated ends, and those at which the log breaks off.
    at_limit: np.ndarray  # A time limit that the file does not flag falls on these rows.

    @property
    def seen_or_at_limit(self) -> np.ndarray:
        return self.seen | self.at_limit


def can_find(table: Table, context: ReadContext) -> bool:
    """Returns whether anything tells where episodes end."""
    if context.time_limit or table.has_any(*LOGGED_FLAGS, "restart", "zero_mask", "zero_discount"):
        return True
    if context.env_limit is None:
        return False
    # With no flag, a log can only be of episodes that all met the limit.
    return not (episode_lengths(table.flag("open")) % context.env_limit).any()


def find(table: Table, context: ReadContext) -> tuple[np.ndarray, np.ndarray]:
    """Returns bool[rows] twice: the rows that terminate an episode, and all those that end one."""
    table = _with_zeros_as_flag(table)
    ends = _find_ends(table, context)
    if table.has_any("terminated"):
        terminated = _terminations_from_flag(table, ends, context)
    elif table.has_any("truncated"):
        terminated = _terminations_from_truncations(table, ends, context)
    else:
        terminated = _terminations_from_lengths(table, ends, context)
    return terminated, ends.seen_or_at_limit | table.flag("gap")


def _with_zeros_as_flag(table: Table) -> Table:
    """Returns the table with a 0 in `masks` or `discount` as a `terminated` or a `done` flag."""
    is_zero = table.flags.get("zero_mask", table.flags.get("zero_discount"))
    if is_zero is None or table.has_any("terminated"):
        return table
    if not table.has_any(*LOGGED_FLAGS, "restart"):
        return table._replace(flags=table.flags | {"done": is_zero})

    stated = _stated_ends(table)
    is_within_episode = ~stated & ~table.flag("open")
    if table.has_any("zero_discount") and (is_zero & is_within_episode).any():
        return table  # The column may be the discount on a price.
    # Zeros tell why an episode ended only if some end has none.
    name = "terminated" if (stated & ~is_zero).any() else "done"
    return table._replace(flags=table.flags | {name: is_zero})


def _stated_ends(table: Table) -> np.ndarray:
    """Returns the rows that are flagged as ends, or after which an episode is seen to begin."""
    is_open = table.flag("open")
    precedes_start = np.roll(table.flag("start"), -1) | table.flag("restart")
    return flagged_ends(table.flags, len(is_open)) | (precedes_start & ~is_open)


def _find_ends(table: Table, context: ReadContext) -> _Ends:
    stated = _stated_ends(table)
    seen = stated | table.flag("open") | table.flag("jump")
    seen[-1] = True
    limit = _unflagged_time_limit(table, stated, episode_lengths(seen), context)
    at_limit = np.zeros_like(seen) if limit is None else steps_so_far(seen) % limit == 0
    return _Ends(stated, seen, at_limit)


def _shows_time_limits(table: Table, stated: np.ndarray) -> bool:
    """Returns whether the file itself shows that some episode ends on a time limit.

    Such a file knows better than the user: D4RL's antmaze has 1,001 rows for 1,000 steps.
    """
    if table.flag("truncated").any():
        return True
    return table.has_any("terminated") and bool((stated & ~table.flag("terminated")).any())


def _unflagged_time_limit(
    table: Table, stated: np.ndarray, lengths: np.ndarray, context: ReadContext
) -> int | None:
    """Returns the number of steps after which an episode ends though no flag may say so, if any."""
    if _shows_time_limits(table, stated):
        return None
    if context.time_limit is None:
        return _env_limit_if_it_fits(table, stated, lengths, context)

    has_only_restarts = table.has_any("restart") and not table.has_any(*LOGGED_FLAGS)
    shows_every_start = table.has_any("start") or has_only_restarts
    if shows_every_start and lengths.max() > context.time_limit:
        raise ValueError(
            f"it has an episode of {lengths.max()} steps, but time_limit={context.time_limit}."
        )
    return context.time_limit


def _env_limit_if_it_fits(
    table: Table, stated: np.ndarray, lengths: np.ndarray, context: ReadContext
) -> int | None:
    """Returns the environment's limit, unless the file shows that it was recorded under another."""
    limit = context.env_limit
    if limit is None or limit == 1 or table.has_any("truncated", "d3rlpy_end"):
        return None
    longest, num_longest = done_flag.longest_and_count(lengths)
    if longest <= limit:
        # With a `done` flag, `infer_terminations` applies the limit.
        return None if table.has_any("done") else limit

    # Either some episodes were longer than the limit, or the file hides the resets within them.
    has_own_limit = num_longest >= _MIN_EQUAL_LENGTHS and stated.any()
    if has_own_limit or _shows_every_reset(table, stated):
        return None
    context.note(
        f"it has {longest:,} rows with no flag, so episodes are cut at the environment's time "
        f"limit of {limit:,}. If the log had another, give that as time_limit, or if none, pass "
        "done='terminated'."
    )
    return limit


def _shows_every_reset(table: Table, stated: np.ndarray) -> bool:
    """Returns whether a reset with no flag would be seen in the table."""
    if table.has_any("start", "restart"):
        return True
    if not table.has_any("jump"):
        return False
    # Next observations show no reset if the logger took them from the next row. Then they do not
    # jump even at a stated end.
    has_inner_end = (stated & ~table.flag("open")).any()
    return bool(table.flag("jump").any() or not has_inner_end)


def _terminations_from_flag(table: Table, ends: _Ends, context: ReadContext) -> np.ndarray:
    """Returns the rows that are flagged as terminated, less any that only met a time limit."""
    terminated = table.flag("terminated") & table.flags.get("d3rlpy_end", True)
    if table.has_any("truncated") or _shows_time_limits(table, ends.stated):
        return terminated
    _note_lack_of_time_limits(table, context)

    # If the flag is ever missing at the limit, then it is set there only by a termination.
    is_ever_missing_at_limit = (ends.at_limit & ~terminated).any()
    may_include_timeouts = table.terminated_may_be_timeout and not is_ever_missing_at_limit
    if context.time_limit is None and not may_include_timeouts:
        return terminated

    timed_out = terminated & ends.at_limit
    if context.done is None:
        timed_out &= ~_only_last_rewarded(table, ends.seen_or_at_limit)
    if timed_out.any():
        context.note(f"{timed_out.sum():,} terminal rows at the time limit count as truncated.")
    elif terminated.any() and not ends.at_limit.any():
        _note_likely_time_limit(episode_lengths(ends.seen), context)
    return terminated & ~timed_out


def _note_lack_of_time_limits(table: Table, context: ReadContext) -> None:
    """Notes what may surprise the user in a file that flags terminations and no time limits."""
    if context.done == "truncated":
        context.note(
            "done does not apply to its flag, which names terminations. If the flag only says that "
            'an episode ended, pass fields={"terminated": None, "done": NAME} too.'
        )
    user_has_told = context.time_limit or context.env_limit or context.done
    may_show_resets = table.has_next_obs or table.has_any("start", "restart", "done", "d3rlpy_end")
    if not user_has_told and not may_show_resets:
        context.note(
            "it flags no time limit, and nothing else shows a reset. If episodes met a limit, give "
            "it as time_limit, or they run on into the next."
        )


def _note_likely_time_limit(lengths: np.ndarray, context: ReadContext) -> None:
    """Suggests a time limit, if several episodes share the greatest length."""
    longest, num_longest = done_flag.longest_and_count(lengths)
    if num_longest > 1 and longest > 1:
        context.note(
            f"it flags no time limit, so each terminal row is a termination. {num_longest:,} "
            f"episodes share the greatest length. If that is the limit, pass time_limit={longest}."
        )


def _terminations_from_truncations(table: Table, ends: _Ends, context: ReadContext) -> np.ndarray:
    """Returns the ends that are no time limits, in a file that flags those but no terminations."""
    is_time_limit = table.flag("truncated") | ends.at_limit
    if table.has_any("done"):
        return table.flag("done") & ~is_time_limit
    if context.done == "truncated":
        return np.zeros_like(is_time_limit)
    return ends.stated & ~is_time_limit


def _terminations_from_lengths(table: Table, ends: _Ends, context: ReadContext) -> np.ndarray:
    """Returns the terminations of a file that only shows where its episodes end."""
    terminated = np.zeros_like(ends.seen)
    if not _may_have_terminations(table, context):
        return terminated
    is_complete = _complete_episodes(table, ends)

    within_episode = ~ends.stated
    is_shuffled = table.flag("jump")[within_episode].sum() > within_episode.sum() / 2
    if is_shuffled and context.done is None:
        context.note(
            "its rows are in no order, so lengths cannot tell a time limit, and each end counts "
            "as terminated. If all are time limits, pass done='truncated'."
        )
        return is_complete

    lengths = steps_so_far(ends.seen_or_at_limit)[is_complete]
    only_last_rewarded = _only_last_rewarded(table, ends.seen_or_at_limit)[is_complete]
    terminated[is_complete] = done_flag.infer_terminations(lengths, only_last_rewarded, context)
    return terminated


def _may_have_terminations(table: Table, context: ReadContext) -> bool:
    """Returns whether anything suggests that the episodes are of a task that can end."""
    if table.has_any("done"):
        return True
    if not table.has_any("start", "restart"):
        return False
    return table.reward is not None or context.done is not None or context.time_limit is not None


def _complete_episodes(table: Table, ends: _Ends) -> np.ndarray:
    """Returns bool[rows], true on the last row of each episode that was played to its end."""
    if table.has_any("done"):  # An episode that stops without it was broken off.
        return table.flag("done")

    # An open episode is complete too if it is as long as the longest, or ends on a sparse reward.
    is_end = ends.seen_or_at_limit
    length = steps_so_far(is_end)
    looks_complete = length == length[ends.stated].max(initial=0)
    if table.reward is not None and not table.reward[~is_end].any():
        looks_complete |= _only_last_rewarded(table, is_end)
    return ends.stated | (table.flag("open") & looks_complete)


def _only_last_rewarded(table: Table, is_end: np.ndarray) -> np.ndarray:
    """Returns bool[rows], true at each end where truncation would drop the only reward."""
    result = np.zeros_like(is_end)
    if table.reward is None or table.has_next_obs:
        return result
    is_rewarded = table.reward != 0
    first_rows = np.flatnonzero(np.append(True, is_end[:-1]))
    rewards_per_episode = np.add.reduceat(is_rewarded, first_rows, dtype=np.int64)
    result[is_end] = is_rewarded[is_end] & (rewards_per_episode == 1)
    return result
