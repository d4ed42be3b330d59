"""Which of a table's rows follow each other, by its environments, episodes and counters."""

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._formats import ends
from jaxreplay.datasets._formats.scalars import Named, Scalars

_SORT = "Sort the rows by episode, then by time"
_MOST_GAPS = 0.1  # A counter that skips on a greater share of its rows has no fixed stride.
# Among two or more environments, at least half of all rows follow a row of another.
_LEAST_ALTERNATING = 1 / 3
_LEAST_RESETS = 3  # Fewer rewards of 0 may follow the ends by chance.


def find(columns: Scalars, has_next: bool) -> tuple[np.ndarray, ends.Flags]:
    """Returns the rows' order, episode after episode, and the marks on the rows in that order.

    The marks are `open`, and if the file tells, `changes` and `gap`, as `ends.Flags` has them.
    """
    flagged = ends.flagged(columns.flags, columns.rows)
    if columns.env or columns.episode:
        order, marks = _by_labels(columns, flagged, has_next)
    else:
        order = np.arange(columns.rows)
        marks = {"open": order == columns.rows - 1}

    ended = flagged[order] | marks["open"] | marks.get("changes", False)
    if "start" in columns.flags:
        ended[:-1] |= columns.flags["start"][order[1:]]
    found = [
        _clock_marks(values[order], ended, flagged[order]) for values in columns.clock.values()
    ]
    for name, values in columns.step.items():
        try:
            found.append(_counter_marks(name, values, order, ended))
        except _columns.BadValue:
            if not has_next:  # With next observations, the rows may come in any order.
                raise
    for each in found:
        for mark, where in each.items():
            marks[mark] = marks.get(mark, False) | where
    return order, marks


def autoresets(columns: Scalars) -> np.ndarray | None:
    """Returns bool[rows]: the rows on which a vector environment only reset, if the log has them.

    By default, Gymnasium's spend the step after an episode's end on that, with a reward of 0. Such
    a row leads from one episode to the next. It shows only if no other row has that reward.
    """
    if columns.reward is None or columns.reward.all():
        return None
    flagged = ends.flagged(columns.flags, columns.rows)
    after_end = np.append(False, flagged[:-1])
    if columns.env:
        env = _numbered(columns.env, columns.rows)
        by_env = np.argsort(env, kind="stable")
        ended = flagged[by_env[:-1]] & (np.diff(env[by_env]) == 0)
        after_end[by_env] = np.append(False, ended)
    is_sparse = not columns.reward[~flagged].any()
    if is_sparse or after_end.sum() < _LEAST_RESETS or (after_end & flagged).any():
        return None
    return after_end if (after_end == (columns.reward == 0)).all() else None


def _by_labels(
    columns: Scalars, flagged: np.ndarray, has_next: bool
) -> tuple[np.ndarray, ends.Flags]:
    """Returns the order that joins each episode's rows, and the marks of its ids."""
    env = _numbered(columns.env, columns.rows)
    labels = _numbered(columns.env | columns.episode, columns.rows)
    first_rows = _first_rows(labels, flagged)
    order = np.argsort(first_rows, kind="stable")
    if columns.episode and not (has_next or columns.step):
        _refuse_reused_ids(columns.episode, env, first_rows)

    # An environment's episode is known to be over only if a later one began there.
    last = np.append(np.diff(first_rows[order]) != 0, True)
    latest_start = np.zeros(env.max() + 1, np.int64)
    np.maximum.at(latest_start, env, first_rows)
    marks = {"open": last & (order >= latest_start[env[order]])}
    if columns.episode:
        marks["changes"] = last
    return order, marks


def _numbered(columns: Named, rows: int) -> np.ndarray:
    """Returns int[rows]: a number from 0 for each combination of the columns' values."""
    numbers = np.zeros(rows, np.int64)
    for values in columns.values():
        labels, own = np.unique(values, return_inverse=True)
        numbers = np.unique(numbers * len(labels) + own, return_inverse=True)[1]
    return numbers


def _first_rows(labels: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Returns int[rows]: where each row's run began. A run is one label's rows, up to a flag."""
    by_label = np.argsort(labels, kind="stable")
    starts = np.append(True, (np.diff(labels[by_label]) != 0) | flagged[by_label[:-1]])
    first_rows = np.empty_like(by_label)
    first_rows[by_label] = by_label[starts][np.cumsum(starts) - 1]
    return first_rows


def _refuse_reused_ids(episode: Named, env: np.ndarray, first_rows: np.ndarray) -> None:
    """An id that returns after a long stretch may go on, or be that of a log that was appended."""
    by_env = np.argsort(env, kind="stable")
    starts = np.flatnonzero(np.diff(first_rows[by_env], prepend=-1))
    returns = by_env[starts][first_rows[by_env[starts]] != by_env[starts]]
    single_rows = np.diff(starts, append=len(env)) == 1
    if len(returns) and single_rows.mean() < _LEAST_ALTERNATING:
        fault = (
            f"goes back to an earlier episode. {_SORT}, and give each episode an id of its own. "
            "Or add a column step that counts each episode's rows."
        )
        raise _columns.BadValue(next(iter(episode)), (int(returns.min()),), fault)


def _counter_marks(
    name: str, values: np.ndarray, order: np.ndarray, ended: np.ndarray
) -> ends.Flags:
    """Returns where a counter of steps restarts or skips. It raises if the rows look shuffled."""
    counter = values[order].astype(np.float64)
    rise = np.diff(counter, append=np.inf)
    if not rise[:-1].any():  # A constant counts nothing.
        return {}
    within = ~ended
    rises = rise[within & (rise > 0)]
    stride = np.median(rises) if len(rises) else 1
    following = np.roll(counter, -1)
    to_start = (following >= 0) & (following < counter.min() + stride / 2)

    def refuse(where: np.ndarray, rule: str) -> None:
        holds = np.ones(len(order), bool)
        holds[order[1:]] = ~where[:-1]
        _columns.require(name, values, holds, rule)

    refuse(within & (rise < 0) & ~to_start, f"it must rise within an episode, or restart. {_SORT}")
    repeats = within & (rise == 0)
    if repeats.sum() >= _LEAST_ALTERNATING * within.sum():
        rule = (
            "the row before has the same, as if environments took turns. Name their column "
            'with fields={"env": NAME}, or if this counts no steps, pass fields={"step": None}'
        )
        refuse(repeats, rule)

    marks = {}
    restarts = (rise <= 0) & to_start
    if restarts.any():
        marks["changes"] = restarts
    if (counter == np.round(counter)).all() and (rises != stride).sum() <= _MOST_GAPS * len(rises):
        marks["gap"] = within & (rise > stride)
    return marks


def _clock_marks(clock: np.ndarray, ended: np.ndarray, flagged: np.ndarray) -> ends.Flags:
    """Returns where a column such as `t` restarts, if it gives each episode the same series."""
    starts = clock == clock[0]
    restarts = np.append(starts[1:], False)
    if not restarts.any() or (flagged & ~restarts)[:-1].any():
        return {}
    step = ends.steps_so_far(restarts | ended)
    last = int(step.argmax())
    series = clock[last + 1 - step[last] : last + 1]
    runs_one_way = (series[1:] > series[:-1]).all() or (series[1:] < series[:-1]).all()
    is_clock = len(series) > 1 and runs_one_way and (clock == series[step - 1]).all()
    return {"changes": restarts} if is_clock else {}
