"""d3rlpy's actions, its late rewards up to 1.0, and its files from 2.0 on, episode by episode."""

import numpy as np
from numpy.typing import ArrayLike

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._context import Parts, ReadContext, read_each_episode
from jaxreplay.datasets._episodes import Episodes, episodes_from_rows
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._formats.table_flags import Flags


def convert_actions(name: str, values: ArrayLike, discrete_flag: ArrayLike | None) -> np.ndarray:
    """Returns int32[rows] for discrete actions, which d3rlpy may save as floats, or else float32.

    Without d3rlpy's flag, whole numbers count as discrete.
    """
    column = _columns.as_numbers(name, values)
    if discrete_flag is None:
        is_discrete = _columns.could_be_discrete(column)
    else:
        is_discrete = _as_single_flag("discrete_action", discrete_flag)
    if not is_discrete:
        return _columns.as_dtype(name, column, np.float32)
    column = _columns.as_scalars(name, column, len(column))
    _columns.require(name, column, column >= 0, "discrete actions are numbered from 0")
    return _columns.as_dtype(name, column, np.int32)


def correct_late_rewards(plan: Step, flags: Flags) -> tuple[Step, Flags]:
    """Returns the plan and flags of a table with no version entry, from d3rlpy 1.0 or earlier.

    There a row has the reward and flags that came with its observation. So an episode's first
    reward is 0, and its last row is the final observation, with an unused action.
    """
    is_last = flags.get("d3rlpy_end", flags["terminated"])
    first_rows = np.flatnonzero(np.append(True, is_last[:-1]))
    rewarded_first_rows = first_rows[plan.reward[first_rows] != 0]
    if len(rewarded_first_rows) == len(first_rows):
        return plan, flags  # No reset is rewarded, so these rewards were not logged late.
    if len(rewarded_first_rows):
        row = rewarded_first_rows[0]
        raise ValueError(
            "it has no version entry, so each reward should be one row late, but the episode at "
            f"row {row} starts with a reward of {plan.reward[row]}. If they are "
            'late, set such rewards to 0. If not, add a version entry of "1.0".'
        )

    step_rows = np.flatnonzero(~is_last[:-1])
    if not len(step_rows):
        raise ValueError(
            "there is no transition: every episode has one row, and with no version entry, "
            "d3rlpy takes the last for the final observation."
        )
    next_rows = step_rows + 1
    plan = plan._replace(
        obs=plan.obs[step_rows], reward=plan.reward[next_rows], next_obs=plan.obs[next_rows]
    )
    return plan, take_rows(flags, next_rows)


def read(file: Hdf5, context: ReadContext) -> Parts:
    """Yields the episodes of a file from d3rlpy 2, whose arrays are named as in `rewards_0`."""
    context.fields.require_only()
    numbers = range(_count_episodes(file))
    is_discrete = all(_columns.could_be_discrete(_read_actions(file, i)) for i in numbers)
    return read_each_episode(lambda i: _read_episode(file, i, is_discrete, context), numbers)


def _count_episodes(file: Hdf5) -> int:
    stored = _columns.as_scalars("num_episodes", np.ravel(_read_entry(file, "num_episodes")), 1)
    count = max(int(_columns.as_dtype("num_episodes", stored, np.int32)[0]), 0)
    if f"actions_{count}" in file:
        raise ValueError(f"num_episodes is {stored[0]}, but it also has actions_{count}.")
    return count


def _read_episode(file: Hdf5, i: int, is_discrete: bool, context: ReadContext) -> Episodes:
    obs = _read_entry(file, f"observations_{i}")
    rows = _columns.count_rows(f"observations_{i}", obs)
    action = _read_actions(file, i)
    _columns.as_arrays(f"actions_{i}", action, rows)  # This only checks the rows and the values.
    terminated = _as_single_flag(f"terminated_{i}", _read_entry(file, f"terminated_{i}"))
    is_last = _columns.last_row_flag(rows)
    logged = Step(
        obs=_columns.as_arrays(f"observations_{i}", obs, rows),
        action=convert_actions(f"actions_{i}", action, is_discrete),
        reward=_columns.as_floats(f"rewards_{i}", _read_entry(file, f"rewards_{i}"), rows),
        next_obs=None,
        terminated=is_last & terminated,
        truncated=is_last,
    )
    return episodes_from_rows(logged, context.keep_last_row)


def _read_actions(file: Hdf5, i: int) -> np.ndarray:
    return _columns.as_numbers(f"actions_{i}", _read_entry(file, f"actions_{i}"))


def _read_entry(file: Hdf5, name: str) -> PyTree:
    """Returns an array, or else the tuple that is stored as `name_0`, `name_1` and so on."""
    if name in file:
        return file[name]
    parts: list[PyTree] = []
    while f"{name}_{len(parts)}" in file:
        parts.append(file[f"{name}_{len(parts)}"])
    if not parts:
        raise ValueError(f"it lacks {name}.")
    return tuple(parts)


def _as_single_flag(name: str, value: ArrayLike) -> bool:
    return bool(_columns.as_flags(name, np.ravel(value), 1)[0])
