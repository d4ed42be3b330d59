"""d3rlpy's actions, its late rewards up to 1.0, and its files from 2.0 on, episode by episode."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._reading import Parts, each


def actions(name: str, values: Any, discrete: Any) -> np.ndarray:
    """d3rlpy may save discrete actions as floats. Without its flag, whole numbers are discrete."""
    column = _columns.numbers(name, values)
    if discrete is not None:
        discrete = _columns.flags("discrete_action", np.ravel(discrete), 1)[0]
    if not (_columns.could_be_discrete(column) if discrete is None else discrete):
        return _columns.convert(name, column, np.float32)
    column = _columns.scalars(name, column, len(column))
    _columns.require(name, column, column >= 0, "discrete actions are numbered from 0")
    return _columns.convert(name, column, np.int32)


def realign(logged: Step, flags: dict[str, np.ndarray]) -> tuple[Step, dict[str, np.ndarray]]:
    """The steps in a file with no version entry, as d3rlpy 1.0 and earlier wrote them.

    There a row has the reward and flags that came with its observation. So an episode's first
    reward is 0, and its last row is the final observation, with an unused action.
    """
    last = flags.get("d3rlpy_end", flags["terminated"])
    firsts = np.flatnonzero(np.append(True, last[:-1]))
    rewarded = firsts[logged.reward[firsts] != 0]
    if len(rewarded) == len(firsts):  # No reset is rewarded, so these arrays were not logged late.
        return logged, flags
    if len(rewarded):
        raise ValueError(
            "it has no version entry, so each reward should be one row late, but the episode at "
            f"row {rewarded[0]} starts with a reward of {logged.reward[rewarded[0]]}. If they are "
            'late, set such rewards to 0. If not, add a version entry of "1.0".'
        )
    if not len(now := np.flatnonzero(~last[:-1])):
        raise ValueError(
            "there is no transition: every episode has one row, and with no version entry, "
            "d3rlpy takes the last for the final observation."
        )
    obs, action = jax.tree.map(lambda column: column[now], (logged.obs, logged.action))
    next_obs, reward, flags = jax.tree.map(
        lambda column: column[now + 1], (logged.obs, logged.reward, flags)
    )
    return logged._replace(obs=obs, action=action, reward=reward, next_obs=next_obs), flags


def read(file: Mapping[str, PyTree]) -> Parts:
    """Reads an open HDF5 file."""

    def column(name: str) -> PyTree:
        if name in file:
            return file[name]
        parts = (f"{name}_{i}" for i in itertools.count())
        if found := tuple(map(column, itertools.takewhile(file.__contains__, parts))):
            return found
        raise ValueError(f"it lacks {name}.")

    def logged_actions(i: int) -> np.ndarray:
        return _columns.numbers(f"actions_{i}", column(f"actions_{i}"))

    def episode(i: int) -> Episodes:
        obs = column(f"observations_{i}")
        rows = _columns.count_rows(f"observations_{i}", obs)
        _columns.fields(f"actions_{i}", action := logged_actions(i), rows)
        ended = _columns.flags(f"terminated_{i}", np.ravel(column(f"terminated_{i}")), 1)
        last = np.arange(rows) == rows - 1
        return split(
            Step(
                obs=_columns.fields(f"observations_{i}", obs, rows),
                action=actions(f"actions_{i}", action, discrete),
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
    discrete = all(_columns.could_be_discrete(logged_actions(i)) for i in numbers)
    return each(episode, numbers)
