"""Files with one row a step: D4RL, OGBench, NPZ, CSV, Parquet, and d3rlpy before version 2.

Flags and rewards are read whole, since some writers show only in all of them. The rest is read in
blocks of whole episodes.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._base.checks import field_names
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import split
from jaxreplay.datasets._fields import nest
from jaxreplay.datasets._files.forward import Forward
from jaxreplay.datasets._formats import d3rlpy, ends
from jaxreplay.datasets._formats.roles import Roles
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._reading import Parts, Reading

_BLOCK_VALUES = 2**21


def read(file: Any, names: Roles, reading: Reading, *, flat: bool) -> Parts:
    """Reads an open `Hdf5`, `Npz`, `Parquet` or `Csv`."""
    columns: dict[str, dict[str, PyTree]] = {
        role: {name: file.forward(name) for name in names[role]}
        for role in ("obs", "action", "next_obs", "extras")
        if role in names
    }
    rows = _count_rows(columns)
    if names.keys() & {"d3rlpy_end", "d3rlpy_discrete"} and len(names["action"]) == 1:
        (name,) = names["action"]
        discrete = file[names["d3rlpy_discrete"][0]] if "d3rlpy_discrete" in names else None
        action = d3rlpy.actions(name, _columns.fields(name, file[name], rows), discrete)
        columns["action"][name] = Forward(action.shape, iter([action]))
    plan = _plan(file, names, rows, reading.time_limit)

    def block(role: str, start: int, stop: int) -> PyTree:
        if role not in columns:
            return None
        read = jax.tree.map(lambda column: column.rows(start, stop), columns[role])
        with _columns.counting_from(start):
            found = [_columns.fields(name, read[name], stop - start) for name in names[role]]
        if flat and role != "extras" and len(found) > 1 and _are_scalars(names[role], found):
            return _columns.fields(role, np.stack(found, axis=1), stop - start)
        if role == "next_obs" and len(found) == len(names["obs"]):
            role = "obs"
        return nest(role, dict(zip(names[role], found, strict=True)))

    row_values = sum(math.prod(column.shape[1:]) for column in jax.tree.leaves(columns))
    start = 0
    with progress(None, "rows", rows) as bar:
        for kept in _whole_episodes(plan.truncated, _BLOCK_VALUES // max(row_values, 16)):
            part = jax.tree.map(operator.itemgetter(kept), plan)
            stop = int(plan.obs[kept.stop]) if kept.stop < len(plan.obs) else rows
            # One row more, which may be the last step's next observation.
            logged = {role: block(role, start, min(stop + 1, rows)) for role in Step._fields}
            every_row = len(part.obs) == stop - start  # A slice spares a copy.
            now = _take(logged, slice(stop - start) if every_row else part.obs - start)
            if part.next_obs is not None:
                now["next_obs"] = _take(logged["obs"], part.next_obs - start)
            action = _columns.squeeze_discrete(now["action"])
            part = part._replace(
                obs=now["obs"], action=action, next_obs=now["next_obs"], extras=now["extras"]
            )
            yield f"row {start}", dataclasses.replace(split(part), rows=stop - start)
            bar.update(stop - start)
            start = stop


def _plan(file: Any, names: Roles, rows: int, time_limit: int | None) -> Step:
    """The rewards and ends of the rows that count. For observations, it has their rows' numbers."""

    def column(role: str, check: Any) -> Any:
        return check(names[role][0], file[names[role][0]], rows)

    flags = {role: column(role, _columns.flags) for role in ends.FLAGS if role in names}
    reward = column("reward", _columns.rewards) if "reward" in names else None
    logged = Step(np.arange(rows), None, reward, None, None, None)
    if "episode" in names:
        (name,) = names["episode"]
        flags |= _numbered(name, file[name], rows, flags, "next_obs" in names)

    # Four writers leave flags or rewards that cannot be taken as they stand.
    if reward is None:
        if names.get("terminated") == ["terminals"] and len(flags) == 1 and "next_obs" not in names:
            flags = {"truncated": flags["terminated"]}  # OGBench flags each final observation so.
    elif "d3rlpy_discrete" in names and "terminated" in names and "version" not in file:
        logged, flags = d3rlpy.realign(logged, flags)
    elif flags.keys() == {"start"} and "episode_returns" in file:
        returns = _columns.numbers("episode_returns", file["episode_returns"])
        flags["done"] = ends.recorded_last(flags["start"], reward, returns)
    elif flags.keys() == {"terminated", "truncated"}:
        is_maze = "infos/goal" in file and "infos/qpos" in file
        if (overrun := ends.overrun(flags, reward, is_maze)).any():
            logged, flags = _take((logged, flags), ~overrun)

    terminated, truncated = ends.find(flags, len(logged.obs), time_limit)
    if "step" in names:
        step, rises = column("step", _columns.scalars), np.ones(rows, bool)
        rises[logged.obs[1:]] = (step[logged.obs[1:]] >= step[logged.obs[:-1]]) | truncated[:-1]
        rule = "it must rise within an episode. Sort the rows by episode, then by time"
        _columns.require(names["step"][0], step, rises, rule)
    return logged._replace(terminated=terminated, truncated=truncated)


def _numbered(
    name: str, ids: np.ndarray, rows: int, flags: dict[str, np.ndarray], has_next: bool
) -> dict[str, np.ndarray]:
    """The flag that a column of episodes' names or numbers adds to the others."""
    if ids.dtype.kind not in "OSU":
        ids = _columns.scalars(name, ids, rows)
    _columns.require_rows(name, ids.shape, rows)
    starts = np.append(True, ids[1:] != ids[:-1])
    flagged = np.any([flags[role] for role in flags if role != "start"] or [np.zeros(rows)], axis=0)
    if not has_next:
        unfinished: set[Any] = set()
        for start, stop in itertools.pairwise([*np.flatnonzero(starts), rows]):
            if ids[start] in unfinished:
                fault = "goes back to an earlier episode. Sort the rows by episode, then by time."
                raise _columns.BadValue(name, (int(start),), fault)
            if not flagged[stop - 1]:
                unfinished.add(ids[start])
    return {"cut": np.roll(starts, -1) & ~flagged} if flags else {"start": starts}


def _count_rows(columns: dict[str, dict[str, PyTree]]) -> int:
    """The observations' rows, which every column must have."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, tree in (item for named in columns.values() for item in named.items()):
        if not (leaves := jax.tree.leaves(tree)):
            raise ValueError(f"{name} holds no array.")
        shapes |= zip(field_names(tree, name), (leaf.shape for leaf in leaves), strict=True)
    if not (rows := (*next(iter(shapes.values())), 1)[0]):
        raise ValueError(f"{next(iter(columns['obs']))} has no rows.")
    for name, shape in shapes.items():
        _columns.require_rows(name, shape, rows)
    return rows


def _whole_episodes(ended: np.ndarray, size: int) -> Iterator[slice]:
    """Stretches that stop at the first episode's end after `size` rows."""
    stops, start = np.append(np.flatnonzero(ended) + 1, len(ended)), 0
    while start < len(ended):
        stop = int(stops[min(int(np.searchsorted(stops, start + max(size, 1))), len(stops) - 1)])
        yield slice(start, stop)
        start = stop


def _are_scalars(names: list[str], columns: list[np.ndarray]) -> bool:
    return all(column.ndim == 1 for column in columns) and "/" not in "".join(names)


def _take(tree: PyTree, rows: np.ndarray | slice) -> PyTree:
    return jax.tree.map(operator.itemgetter(rows), tree)
