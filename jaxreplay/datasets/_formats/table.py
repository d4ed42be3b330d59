"""Files with one row a step: D4RL, OGBench, NPZ, CSV, Parquet, and d3rlpy before version 2.

Flags and rewards are read whole, since some writers show only in all of them. The rest is read in
blocks of whole episodes.
"""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns, _episodes
from jaxreplay.datasets._formats import boundaries, d3rlpy, ends, ogbench, roles, scalars
from jaxreplay.datasets._formats.vectors import Vectors
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._reading import Parts, Reading

_BLOCK_VALUES = 2**21


def read(file: Any, names: roles.Roles, reading: Reading, *, flat: bool) -> Parts:
    """Reads an open `Hdf5`, `Npz`, `Parquet` or `Csv`."""
    vectors = Vectors(file, names, reading, flat=flat)
    rows = vectors.rows
    block_rows = max(_BLOCK_VALUES // max(vectors.row_values, 16), 1)
    reward, flags = _in_order(file, names, vectors, block_rows, reading)
    plan = _plan(file, names, reward, flags, reading)

    read_block = vectors.reader()
    start = 0
    with progress(None, "rows", rows) as bar:
        for kept in _whole_episodes(plan.truncated, block_rows):
            part = _take(plan, kept)
            stop = int(plan.obs[kept.stop]) if kept.stop < len(plan.obs) else rows
            # One row more, which may be the last step's next observation.
            logged = read_block(start, min(stop + 1, rows))
            every_row = len(part.obs) == stop - start  # A slice spares a copy.
            now = _take(logged, slice(stop - start) if every_row else part.obs - start)
            if part.next_obs is not None:
                now["next_obs"] = _take(logged["obs"], part.next_obs - start)
            now["action"] = _columns.squeeze_discrete(now["action"])
            episodes = _episodes.split(part._replace(**now))
            yield f"row {start}", dataclasses.replace(episodes, rows=stop - start)
            bar.update(stop - start)
            start = stop


def _in_order(
    file: Any, names: roles.Roles, vectors: Vectors, block_rows: int, reading: Reading
) -> tuple[np.ndarray | None, ends.Flags]:
    """Returns the rewards and flags, episode after episode, and has `vectors` follow that order."""
    columns = scalars.read(file, names, vectors.rows, reading)
    order, marks = boundaries.find(columns, "next_obs" in names)
    if (np.diff(order) < 0).any():
        labels = " and ".join(columns.env | columns.episode)
        reading.note(f"its rows are interleaved, and are sorted by {labels}.")
        vectors.sort(order, block_rows)
    reward, flags = _take((columns.reward, columns.flags), order)

    # `split` finds the jumps too. They are needed sooner only to measure the episodes.
    if "next_obs" in names and not np.any(flags.get("truncated", False)):
        marks["jump"] = _jumps(vectors, block_rows)
    autoresets = boundaries.autoresets(columns)
    if autoresets is not None:
        marks["autoreset"] = autoresets[order]
    return reward, flags | marks


def _plan(
    file: Any, names: roles.Roles, reward: np.ndarray | None, flags: ends.Flags, reading: Reading
) -> Step:
    """Returns the rewards and ends of the rows that count, and row numbers for the observations.

    Its `truncated` is set at every end.
    """
    logged = Step(np.arange(len(flags["open"])), None, reward, None, None, None)
    own = flags.keys() & ends.FLAGS
    flag_name = roles.plain(names.get("terminated", [""])[0])

    # Five writers leave rows, flags or rewards that cannot be taken as they stand.
    if "autoreset" in flags:
        reading.note("the row after each end is a reset, as in a vector of Gymnasium, and no step.")
        logged, flags = _take((logged, flags), ~flags["autoreset"])
    elif flag_name == "terminals" and ogbench.wrote(logged, flags, reading):
        logged, flags = ogbench.realign(logged, flags, "next_obs" in names, reading)
    elif reward is None:
        pass
    elif "d3rlpy_discrete" in names and "terminated" in own and "version" not in file:
        logged, flags = d3rlpy.realign(logged, flags)
    elif own == {"start"} and "episode_returns" in file:
        returns = _columns.numbers("episode_returns", file["episode_returns"])
        if ends.has_last_return(flags["start"], reward, returns):
            flags["done"] = np.append(flags["start"][1:], True)
    elif own == {"terminated", "truncated"}:
        is_maze = "infos/goal" in file and "infos/qpos" in file
        overrun = ends.overrun(flags, reward, is_maze)
        if overrun.any():
            logged, flags = _take((logged, flags), ~overrun)

    rows = ends.Rows(
        flags=flags,
        reward=logged.reward,
        has_next="next_obs" in names or logged.next_obs is not None,
        # Before Gymnasium told the two apart, a time limit counted as terminal.
        may_flag_limits=flag_name not in ("terminated", "terminations"),
    )
    if not ends.can_find(rows, reading):
        raise roles.lacks(["terminals"], list(file))
    terminated, ended = ends.find(rows, reading)
    return logged._replace(terminated=terminated, truncated=ended)


def _jumps(vectors: Vectors, block_rows: int) -> np.ndarray:
    """Returns bool[rows]: where a row's next observation is not the next row's observation."""
    read_block = vectors.reader(["obs", "next_obs"])
    jumps = np.zeros(vectors.rows, bool)
    with progress(range(0, vectors.rows, block_rows), "blocks") as starts:
        for start in starts:
            stop = min(start + block_rows + 1, vectors.rows)
            block = read_block(start, stop)
            jumps[start : stop - 1] = _episodes.jumps(block["obs"], block["next_obs"])
    return jumps


def _whole_episodes(ended: np.ndarray, size: int) -> Iterator[slice]:
    """Yields stretches that stop at the first episode's end after `size` rows."""
    stops = np.append(np.flatnonzero(ended) + 1, len(ended))
    start = 0
    while start < len(ended):
        stop = int(stops[min(int(np.searchsorted(stops, start + size)), len(stops) - 1)])
        yield slice(start, stop)
        start = stop


def _take(tree: PyTree, rows: np.ndarray | slice) -> PyTree:
    return jax.tree.map(operator.itemgetter(rows), tree)
