"""Loading log files as `Episodes`, and scaling actions back to commands."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay._common.disk import PathLike
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.aliases import Limits, Numbers
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import as_paths
from jaxreplay_agents.robot._defaults import default_reward, default_state
from jaxreplay_agents.robot._record import finite, floats
from jaxreplay_agents.robot._runs import read_runs
from jaxreplay_agents.robot._transitions import (
    ResetFunction,
    RewardFunction,
    StateFunction,
    TransitionReader,
    errors_at,
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobotEpisodes(Episodes):
    """The `Episodes` of a robot's logs.

    Attributes:
        limits: The `(low, high)` of its commands, for which the actions -1 and 1 stand.
        resets: How many resets lay between two records of the logs that were read.
    """

    limits: Limits
    resets: int


def load(
    paths: PathLike | Iterable[PathLike],
    *,
    state: StateFunction = default_state,
    reward: RewardFunction = default_reward,
    action_from: Literal["next", "same"] = "next",
    is_reset: ResetFunction | None = None,
    low: Numbers | None = None,
    high: Numbers | None = None,
    progress: bool = True,
) -> RobotEpisodes:
    """Returns the episodes in one or more YAML logs. Their `rows` are the records.

    Records with consecutive keys make a transition. A terminal record starts none, and a gap in
    the keys, a reset or the end of a file truncates an episode.

    Args:
        state: Maps a record to its state, an array, and whether it is terminal.
        reward: Maps the record arrived at and the action, in the robot's units, to the reward.
        action_from: Which record has a transition's action. A logged action is the one that led
            to its record, so by default the next.
        is_reset: Maps a record and the next to whether the robot was reset between them. By
            default it was if the goal jumps further than the commands can explain.
        low: The least [v, w] that the robot takes, which becomes the action [-1, -1]. By default
            it is the least that the logs command.
        high: The greatest, which becomes [1, 1]. `to_command` is the way back.
        progress: Whether a file that takes over two seconds shows a bar on standard error.

    Raises:
        ValueError: If a log cannot be read. The message names the file, the record and the field.
    """
    if action_from not in ("next", "same"):
        raise ValueError(f'action_from must be "next" or "same", but is {action_from!r}.')
    reader = TransitionReader(
        state, reward, action_from, is_reset, _limit("low", low), _limit("high", high)
    )
    if low is not None and high is not None:
        Bounds.of(low, high)  # This raises before a long read.
    _read_files(reader, paths, progress)
    steps = reader.steps()
    limits = reader.limits(steps.action)
    return _episodes(reader, steps._replace(action=limits.to_unit(steps.action)), limits)


def read_commands(paths: list[Path]) -> RobotEpisodes:
    """Returns what `load` does by default, but with the actions in the robot's own units."""
    reader = TransitionReader(default_state, default_reward, action_from="next")
    _read_files(reader, paths, progress=True)
    steps = reader.steps()
    return _episodes(reader, steps, reader.limits(steps.action))


def to_command(action: Numbers, *, low: Numbers, high: Numbers) -> jax.Array:
    """Returns an action in [-1, 1], or a batch of them, in the robot's units.

    This undoes the scaling of `load`. `low` and `high` are the episodes' `limits`. A pretrained
    policy's `command` knows them.
    """
    return Bounds.of(low, high).from_unit(jnp.asarray(action))


def _limit(name: str, given: Numbers | None) -> np.ndarray | None:
    return None if given is None else finite(name, np.atleast_1d(floats(name, given)))


def _read_files(
    reader: TransitionReader, paths: PathLike | Iterable[PathLike], progress: bool
) -> None:
    files = as_paths(paths)
    if not files:
        raise ValueError("paths is empty. Give at least one file.")
    for path in files:
        if files.count(path) > 1:
            raise InputError(f"{path} is given twice.")
        with errors_at(path):
            _read_file(reader, path, progress)


def _read_file(reader: TransitionReader, path: Path, progress: bool) -> None:
    """Adds a file's transitions to the reader. Raises if it has none."""
    rows_before = reader.rows
    transitions_before = len(reader.transitions)
    for records in read_runs(path.expanduser(), progress):
        reader.add(records)
    if reader.rows == rows_before:
        raise ValueError("it holds no record.")
    if len(reader.transitions) == transitions_before:
        raise ValueError(
            "there is no transition. One takes two records with consecutive keys, of "
            "which the first is not terminal."
        )


def _episodes(reader: TransitionReader, steps: jxr.Step, limits: Bounds) -> RobotEpisodes:
    episodes = Episodes.from_arrays(**steps._asdict())
    return RobotEpisodes(
        episodes.steps,
        episodes.returns,
        reader.rows,
        limits=(limits.low, limits.high),
        resets=reader.resets,
    )
