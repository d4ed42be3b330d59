"""Reads files with one row a step: D4RL, OGBench, NPZ, CSV, Parquet, and d3rlpy before version 2.

All flags and rewards are read first, since some writers show only in all of them. They give a plan:
a `Step` with an entry for each row that counts, which has the number of a row in place of each
observation. Observations and actions are then read by that plan, in blocks of complete episodes.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._context import Parts, ReadContext
from jaxreplay.datasets._episodes import episodes_from_rows
from jaxreplay.datasets._fields import Roles
from jaxreplay.datasets._files.column_file import ColumnFile
from jaxreplay.datasets._formats import (
    table_ends,
    table_order,
    table_roles,
    table_scalars,
    table_writers,
)
from jaxreplay.datasets._formats.table_flags import Flags
from jaxreplay.datasets._formats.table_vectors import Block, Vectors
from jaxreplay.datasets._progress import progress

_BLOCK_VALUES = 2**21
_MIN_VALUES_PER_ROW = 16  # A narrower row counts as so wide, which bounds the rows of a block.


def read(file: ColumnFile, roles: Roles, context: ReadContext, *, is_flat: bool) -> Parts:
    """Yields the episodes of an open file, a block at a time."""
    vectors = Vectors(file, roles, context, is_flat=is_flat)
    rows = vectors.rows
    block_rows = max(_BLOCK_VALUES // max(vectors.values_per_row, _MIN_VALUES_PER_ROW), 1)
    reward, flags = _read_scalars_in_order(file, roles, vectors, block_rows, context)
    plan = _make_plan(file, roles, reward, flags, context)
    keep_last_row = context.keep_last_row and not table_roles.has_rlds_ends(list(file), roles)

    read_block = vectors.reader()
    start = 0
    with progress(None, "rows", rows) as bar:
        for entries in _slices_of_complete_episodes(plan.truncated, block_rows):
            # A block's rows reach to the row of the plan's next entry.
            stop = int(plan.obs[entries.stop]) if entries.stop < len(plan.obs) else rows
            # One more row is read, which may be the last step's next observation.
            block = read_block(start, min(stop + 1, rows))
            logged = _follow_plan(take_rows(plan, entries), block, start, stop)
            episodes = episodes_from_rows(logged, keep_last_row)
            yield f"row {start}", dataclasses.replace(episodes, rows=stop - start)
            bar.update(stop - start)
            start = stop


def _read_scalars_in_order(
    file: ColumnFile, roles: Roles, vectors: Vectors, block_rows: int, context: ReadContext
) -> tuple[np.ndarray | None, Flags]:
    """Returns the rewards and flags, episode after episode, and has `vectors` follow that order."""
    scalars = table_scalars.read(file, roles, vectors.rows, context.fields)
    order, inferred_flags = table_order.find(scalars, has_next_obs="next_obs" in roles)
    if (np.diff(order) < 0).any():
        labels = " and ".join(scalars.env | scalars.episode)
        context.note(f"its rows are interleaved, and are sorted by {labels}.")
        vectors.sort(order, block_rows)
    reward = take_rows(scalars.reward, order)
    flags = take_rows(scalars.flags, order) | inferred_flags

    # `episodes_from_rows` finds the jumps too. They are needed sooner only to measure the episodes.
    flags_time_limits = "truncated" in flags and flags["truncated"].any()
    if "next_obs" in roles and not flags_time_limits:
        flags["jump"] = _find_jumps(vectors, block_rows)
    autoresets = table_order.find_autoresets(scalars)
    if autoresets is not None:
        flags["autoreset"] = autoresets[order]
    return reward, flags


def _find_jumps(vectors: Vectors, block_rows: int) -> np.ndarray:
    """Returns bool[rows], true where a row's next observation is not the next row's observation."""
    read_block = vectors.reader(["obs", "next_obs"])
    jumps = np.zeros(vectors.rows, bool)
    with progress(range(0, vectors.rows, block_rows), "blocks") as starts:
        for start in starts:
            stop = min(start + block_rows + 1, vectors.rows)
            block = read_block(start, stop)
            jumps[start : stop - 1] = _columns.find_jumps(block["obs"], block["next_obs"])
    return jumps


def _make_plan(
    file: ColumnFile, roles: Roles, reward: np.ndarray | None, flags: Flags, context: ReadContext
) -> Step:
    """Returns the plan. Its `truncated` is set at every end, even at a termination."""
    row_numbers = np.arange(len(flags["open"]))
    plan = Step(
        obs=row_numbers, action=None, reward=reward, next_obs=None, terminated=None, truncated=None
    )
    plan, flags = table_writers.correct(file, roles, plan, flags, context)

    # Before Gymnasium told the two apart, a time limit counted as terminal.
    has_gymnasium_name = table_roles.terminated_column(roles) in ("terminated", "terminations")
    table = table_ends.Table(
        flags=flags,
        reward=plan.reward,
        has_next_obs="next_obs" in roles or plan.next_obs is not None,
        terminated_may_be_timeout=not has_gymnasium_name,
    )
    if not table_ends.can_find(table, context):
        raise table_roles.missing_columns_error(["terminals"], list(file))
    terminated, is_end = table_ends.find(table, context)
    return plan._replace(terminated=terminated, truncated=is_end)


def _slices_of_complete_episodes(is_end: np.ndarray, min_size: int) -> Iterator[slice]:
    """Yields consecutive slices, each of which stops at the first end after `min_size` entries."""
    stops = np.append(np.flatnonzero(is_end) + 1, len(is_end))
    start = 0
    while start < len(is_end):
        earliest_stop = min(start + min_size, len(is_end))
        stop = int(stops[np.searchsorted(stops, earliest_stop)])
        yield slice(start, stop)
        start = stop


def _follow_plan(plan: Step, block: Block, start: int, stop: int) -> Step:
    """Returns a part of the plan with the values of a block in place of the numbers of its rows."""
    uses_every_row = len(plan.obs) == stop - start
    rows = slice(stop - start) if uses_every_row else plan.obs - start  # A slice spares a copy.
    values = take_rows(block, rows)
    if plan.next_obs is not None:
        values["next_obs"] = take_rows(block["obs"], plan.next_obs - start)
    values["action"] = _columns.squeeze_discrete(values["action"])
    return plan._replace(**values)
