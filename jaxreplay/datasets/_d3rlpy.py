"""d3rlpy's actions, and its files from version 2 on, which keep each episode's columns apart."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, gather, split


def actions(name: str, values: Any, discrete: Any) -> np.ndarray:
    """d3rlpy may save discrete actions as floats. Without its flag, whole numbers are discrete."""
    column = _columns.numbers(name, values)
    if not (_is_whole(column) if discrete is None else discrete):
        return _columns.convert(name, column, np.float32)
    column = _columns.scalars(name, column, len(column))
    _columns.require(name, column, column >= 0, "discrete actions are numbered from 0")
    return _columns.convert(name, column, np.int32)


def read(file: Mapping[str, PyTree]) -> Episodes:
    """Reads an open HDF5 file."""

    def column(name: str) -> PyTree:
        if name in file:
            return file[name]
        parts = (f"{name}_{i}" for i in itertools.count())
        if found := tuple(map(column, itertools.takewhile(file.__contains__, parts))):
            return found
        raise ValueError(f"it lacks {name}.")

    def episode(i: int) -> Episodes:
        obs = column(f"observations_{i}")
        rows = _columns.count_rows(f"observations_{i}", obs)
        _columns.fields(f"actions_{i}", logged_actions[i], rows)
        ended = _columns.flags(f"terminated_{i}", np.ravel(column(f"terminated_{i}")), 1)
        last = np.arange(rows) == rows - 1
        return split(
            Step(
                obs=_columns.fields(f"observations_{i}", obs, rows),
                action=actions(f"actions_{i}", logged_actions[i], discrete),
                reward=_columns.rewards(f"rewards_{i}", column(f"rewards_{i}"), rows),
                next_obs=None,
                terminated=last & ended,
                truncated=last,
            )
        )

    count = _columns.scalars("num_episodes", np.ravel(column("num_episodes")), 1)
    numbers = range(_columns.convert("num_episodes", count, np.int32)[0])
    if f"actions_{len(numbers)}" in file:
        raise ValueError(f"num_episodes is {count[0]}, but it also has actions_{len(numbers)}.")
    logged_actions = [_columns.numbers(f"actions_{i}", column(f"actions_{i}")) for i in numbers]
    discrete = all(map(_is_whole, logged_actions))
    return gather(episode, numbers)


def _is_whole(column: np.ndarray) -> bool:
    return column.shape[1:] in ((), (1,)) and bool(np.all(column == np.round(column)))
