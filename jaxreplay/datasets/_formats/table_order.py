"""Finds which of a table's rows follow each other, by its environments, episodes and counters."""

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._formats.table_flags import Flags, flagged_ends, steps_so_far
from jaxreplay.datasets._formats.table_scalars import NamedColumns, Scalars

_SORT = "Sort the rows by episode, then by time"
_MAX_GAP_SHARE = 0.1  # A counter that skips on a greater share of its rows has no fixed stride.
# Among two or more environments, at least half of all rows follow a row of another.
_MIN_ALTERNATING_SHARE = 1 / 3
_MIN_AUTORESETS = 3  # Fewer rewards of 0 may follow the ends by chance.


def find(scalars: Scalars, has_next_obs: bool) -> tuple[np.ndarray, Flags]:
    """Returns the rows' order, episode after episode, and flags for the rows in that order.

    The flags are `open`, and `restart` and `gap` if the file tells them.
    """
    flagged = flagged_ends(scalars.flags, scalars.rows)
    if scalars.env or scalars.episode:
        order, flags = _order_by_labels(scalars, flagged, has_next_obs)
    else:
        order = np.arange(scalars.rows)
        flags = {"open": _columns.last_row_flag(scalars.rows)}

    is_end = flagged[order] | flags["open"] | flags.get("restart", False)
    if "start" in scalars.flags:
        is_end[:-1] |= scalars.flags["start"][order[1:]]

    for clock in scalars.clock.values():
        _merge_into(flags, _clock_flags(clock[order], is_end, flagged[order]))
    for name, counter in scalars.step.items():
        try:
            _merge_into(flags, _counter_flags(name, counter, order, is_end))
        except _columns.BadValue:
            if not has_next_obs:  # With next observations, the rows may come in any order.
                raise
    return order, flags


def find_autoresets(scalars: Scalars) -> np.ndarray | None:
    """Returns bool[rows], true where a vector environment only reset, if the log has such rows.

    By default, Gymnasium's spend the step after an episode's end on that, with a reward of 0. Such
    a row leads from one episode to the next. It shows only if no other row has that reward.
    """
    if scalars.reward is None or scalars.reward.all():
        return None
    flagged = flagged_ends(scalars.flags, scalars.rows)
    follows_end = np.append(False, flagged[:-1])
    if scalars.env:
        env = _number_combinations(scalars.env, scalars.rows)
        by_env = np.argsort(env, kind="stable")
        next_is_same_env = np.diff(env[by_env]) == 0
        follows_end[by_env] = np.append(False, flagged[by_env[:-1]] & next_is_same_env)

    rewards_are_sparse = not scalars.reward[~flagged].any()
    if rewards_are_sparse or follows_end.sum() < _MIN_AUTORESETS or (follows_end & flagged).any():
        return None
    return follows_end if (follows_end == (scalars.reward == 0)).all() else None


def _merge_into(flags: Flags, more_flags: Flags) -> None:
    for name, flag in more_flags.items():
        flags[name] = flags.get(name, False) | flag


def _order_by_labels(
    scalars: Scalars, flagged: np.ndarray, has_next_obs: bool
) -> tuple[np.ndarray, Flags]:
    """Returns the order that joins each episode's rows, and the flags that its ids give."""
    env = _number_combinations(scalars.env, scalars.rows)
    labels = _number_combinations(scalars.env | scalars.episode, scalars.rows)
    first_rows = _first_rows_of_episodes(labels, flagged)
    order = np.argsort(first_rows, kind="stable")
    if scalars.episode and not (has_next_obs or scalars.step):
        _require_no_reused_id(scalars.episode, env, first_rows)

    # An environment's episode is known to be over only if a later one began there.
    is_last = np.append(np.diff(first_rows[order]) != 0, True)
    latest_start_by_env = np.zeros(env.max() + 1, np.int64)
    np.maximum.at(latest_start_by_env, env, first_rows)
    flags = {"open": is_last & (order >= latest_start_by_env[env[order]])}
    if scalars.episode:
        flags["restart"] = is_last
    return order, flags


def _number_combinations(columns: NamedColumns, rows: int) -> np.ndarray:
    """Returns int[rows], a number from 0 for each combination of the columns' values."""
    numbers = np.zeros(rows, np.int64)
    for values in columns.values():
        distinct, value_numbers = np.unique(values, return_inverse=True)
        _, numbers = np.unique(numbers * len(distinct) + value_numbers, return_inverse=True)
    return numbers


def _first_rows_of_episodes(labels: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Returns int[rows], where each row's episode began. That is one label's rows, up to a flag."""
    by_label = np.argsort(labels, kind="stable")
    label_changes = np.diff(labels[by_label]) != 0
    is_first = np.append(True, label_changes | flagged[by_label[:-1]])
    episode = np.cumsum(is_first) - 1
    first_rows = np.empty_like(by_label)
    first_rows[by_label] = by_label[is_first][episode]
    return first_rows


def _require_no_reused_id(ids: NamedColumns, env: np.ndarray, first_rows: np.ndarray) -> None:
    """Raises if an episode's id comes back, unless the episodes take turns row by row.

    An id that comes back after a long stretch may go on, or be that of a log that was appended.
    """
    # A run is consecutive rows of one environment that are of one episode.
    by_env = np.argsort(env, kind="stable")
    run_starts = np.flatnonzero(np.diff(first_rows[by_env], prepend=-1))
    run_lengths = np.diff(run_starts, append=len(env))
    run_first_rows = by_env[run_starts]
    resuming_rows = run_first_rows[first_rows[run_first_rows] != run_first_rows]

    take_turns = (run_lengths == 1).mean() >= _MIN_ALTERNATING_SHARE
    if len(resuming_rows) and not take_turns:
        problem = (
            f"goes back to an earlier episode. {_SORT}, and give each episode an id of its own. "
            "Or add a column step that counts each episode's rows."
        )
        raise _columns.BadValue(next(iter(ids)), (int(resuming_rows.min()),), problem)


def _counter_flags(name: str, values: np.ndarray, order: np.ndarray, is_end: np.ndarray) -> Flags:
    """Returns where a counter of steps restarts or skips. It raises if the rows look shuffled."""

    def raise_at_row_after(is_bad: np.ndarray, rule: str) -> None:
        holds = np.ones(len(order), bool)
        holds[order[1:]] = ~is_bad[:-1]
        _columns.require(name, values, holds, rule)

    counter = values[order].astype(np.float64)
    rise = np.diff(counter, append=np.inf)  # This is from each row to the next.
    if not rise[:-1].any():  # A constant counts nothing.
        return {}
    within_episode = ~is_end
    rises = rise[within_episode & (rise > 0)]
    stride = np.median(rises) if len(rises) else 1
    next_value = np.roll(counter, -1)
    next_is_initial = (next_value >= 0) & (next_value < counter.min() + stride / 2)

    falls = within_episode & (rise < 0) & ~next_is_initial
    raise_at_row_after(falls, f"it must rise within an episode, or restart. {_SORT}")
    repeats = within_episode & (rise == 0)
    if repeats.sum() >= _MIN_ALTERNATING_SHARE * within_episode.sum():
        rule = (
            "the row before has the same, as if environments took turns. Name their column "
            'with fields={"env": NAME}, or if this counts no steps, pass fields={"step": None}'
        )
        raise_at_row_after(repeats, rule)

    flags = {}
    restarts = (rise <= 0) & next_is_initial
    if restarts.any():
        flags["restart"] = restarts
    is_integral = (counter == np.round(counter)).all()
    has_fixed_stride = (rises != stride).sum() <= _MAX_GAP_SHARE * len(rises)
    if is_integral and has_fixed_stride:
        flags["gap"] = within_episode & (rise > stride)
    return flags


def _clock_flags(clock: np.ndarray, is_end: np.ndarray, flagged: np.ndarray) -> Flags:
    """Returns where a column such as `t` restarts, if it gives each episode the same series."""
    restarts = np.append(clock[1:] == clock[0], False)
    if not restarts.any() or (flagged & ~restarts)[:-1].any():
        return {}

    # The longest episode has the series, and each of the others must have its beginning.
    step = steps_so_far(restarts | is_end)
    stop = int(step.argmax()) + 1
    series = clock[stop - step.max() : stop]
    is_monotonic = (series[1:] > series[:-1]).all() or (series[1:] < series[:-1]).all()
    if len(series) > 1 and is_monotonic and (clock == series[step - 1]).all():
        return {"restart": restarts}
    return {}
