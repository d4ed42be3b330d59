"""From log files to `Episodes`: which records make a transition, and what it holds."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.robot._defaults import default_reward, default_state
from jaxreplay_agents.robot._record import (
    MissingField,
    Record,
    finite,
    flag,
    floats,
    number,
    require,
    vector,
)
from jaxreplay_agents.robot._resets import find_resets
from jaxreplay_agents.robot._runs import read_runs

AnyPath = str | os.PathLike[str]
Fields = Mapping[str, Any]

_ROUNDING = 1e-6  # A command that was logged in float32 may lie just beyond its bound.


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RobotEpisodes(Episodes):
    """The `Episodes` of a robot's logs.

    Attributes:
        limits: The `(low, high)` of its commands, for which the actions -1 and 1 stand.
        resets: How many resets lay between two records of the logs that were read.
    """

    limits: tuple[tuple[float, ...], tuple[float, ...]]
    resets: int


def load(
    paths: AnyPath | Iterable[AnyPath],
    *,
    state: Callable[[Fields], tuple[Any, Any]] = default_state,
    reward: Callable[[Fields, np.ndarray], Any] = default_reward,
    action_from: Literal["next", "same"] = "next",
    is_reset: Callable[[Fields, Fields], Any] | None = None,
    low: Any = None,
    high: Any = None,
    progress: bool = True,
) -> RobotEpisodes:
    """The episodes in one or more YAML logs. Their `rows` are the records.

    Records with consecutive keys make a transition. A terminal record starts none, and a gap in
    the keys, a reset or the end of a file truncates an episode.

    Args:
        state: From a record to its state, an array, and whether it is terminal.
        reward: From the record arrived at and the transition's action, in the robot's units.
        action_from: Which record has a transition's action. A logged action is the one that led
            to its record, so by default the next.
        is_reset: From a record and the next, to whether the robot was reset between them. By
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
    reader = _Reader(state, reward, action_from, is_reset, _limit("low", low), _limit("high", high))
    if low is not None and high is not None:
        Bounds.of(low, high)  # Raises before a long read.
    _read_files(reader, paths, progress)
    steps, limits = reader.steps(), reader.limits()
    return reader.episodes(steps._replace(action=limits.to_unit(steps.action)), limits)


def read_commands(paths: list[Path]) -> RobotEpisodes:
    """Returns what `load` does by default, but with the actions in the robot's own units."""
    reader = _Reader(default_state, default_reward, "next", None, None, None)
    _read_files(reader, paths, progress=True)
    return reader.episodes(reader.steps(), reader.limits())


def to_command(action: Any, *, low: Any, high: Any) -> jax.Array:
    """An action in [-1, 1], or a batch of them, in the robot's units. This undoes `load`'s scaling.

    `low` and `high` are the episodes' `limits`. A pretrained policy's `command` knows them.
    """
    return Bounds.of(low, high).from_unit(jnp.asarray(action))


def _limit(name: str, given: Any) -> np.ndarray | None:
    return None if given is None else finite(name, np.atleast_1d(floats(name, given)))


def _read_files(reader: "_Reader", paths: AnyPath | Iterable[AnyPath], progress: bool) -> None:
    files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not files:
        raise ValueError("paths is empty. Give at least one file.")
    for path in files:
        if files.count(path) > 1:
            raise InputError(f"{path} is given twice.")
        with _naming(path):
            rows, transitions = reader.rows, len(reader.transitions)
            for records in read_runs(path.expanduser(), progress):
                reader.add(records)
            if reader.rows == rows:
                raise ValueError("it holds no record.")
            if len(reader.transitions) == transitions:
                raise ValueError(
                    "there is no transition. One takes two records with consecutive keys, of "
                    "which the first is not terminal."
                )


@dataclasses.dataclass
class _Reader:
    """Gathers the transitions of one run after another."""

    state: Callable[[Fields], tuple[Any, Any]]
    reward: Callable[[Fields, np.ndarray], Any]
    action_from: str
    is_reset: Callable[[Fields, Fields], Any] | None
    low: np.ndarray | None
    high: np.ndarray | None
    transitions: list[jxr.Step] = dataclasses.field(default_factory=list)
    rows: int = 0
    resets: int = 0
    shape: tuple[int, ...] | None = None  # of a state
    parts: int | None = None  # of a command

    def add(self, records: dict[int, Record]) -> None:
        self.rows += len(records)
        states, terminal = {}, {}
        for step, record in records.items():
            with _naming(f"record {step}"):
                states[step], terminal[step] = self._state(record)

        candidates = [
            step
            for step, following in itertools.pairwise(records)
            if following == step + 1 and not terminal[step]
        ]
        resets = self._resets(records, candidates, terminal)
        self.resets += len(resets)

        starts = [step for step in candidates if step not in resets]
        goes_on = set(starts)
        for step in starts:
            command = self._command(records, step)
            with _naming(f"record {self._source(step)}"):
                self._require_within_limits(command)
            with _naming(f"record {step + 1}"):
                reward = number("the reward", self.reward(records[step + 1], command.copy()))
            self.transitions.append(
                jxr.Step(
                    obs=states[step],
                    action=command,
                    reward=reward,
                    next_obs=states[step + 1],
                    terminated=terminal[step + 1],
                    truncated=step + 1 not in goes_on,
                )
            )

    def steps(self) -> jxr.Step:
        return jax.tree.map(lambda *rows: np.array(rows), *self.transitions)

    def limits(self) -> Bounds:
        commands = np.array([step.action for step in self.transitions])
        low = commands.min(axis=0) if self.low is None else self.low
        high = commands.max(axis=0) if self.high is None else self.high
        return Bounds.of(low, high)

    def episodes(self, steps: jxr.Step, limits: Bounds) -> RobotEpisodes:
        plain = Episodes.from_arrays(**steps._asdict())
        return RobotEpisodes(
            plain.steps,
            plain.returns,
            self.rows,
            limits=(limits.low, limits.high),
            resets=self.resets,
        )

    def _state(self, record: Record) -> tuple[np.ndarray, bool]:
        result = self.state(record)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError(f"state must return (state, terminal), not {type(result).__name__}.")
        state = finite("the state", floats("the state", result[0])).astype(np.float32)
        if self.shape not in (None, state.shape):
            raise ValueError(f"the state has shape {state.shape}, but others have {self.shape}.")
        self.shape = state.shape
        return state, flag("terminal", result[1])

    def _source(self, step: int) -> int:
        """Returns the record that has the action of the transition from `step`."""
        return step + 1 if self.action_from == "next" else step

    def _resets(
        self, records: dict[int, Record], steps: list[int], terminal: dict[int, bool]
    ) -> set[int]:
        """Returns those of the steps after which the robot was reset."""
        if self.is_reset is None:
            commands = {step: self._command(records, step) for step in steps}
            return find_resets(records, commands, terminal)
        resets = set()
        for step in steps:
            with _naming(f"records {step} and {step + 1}"):
                if self.is_reset(records[step], records[step + 1]):
                    resets.add(step)
        return resets

    def _command(self, records: dict[int, Record], step: int) -> np.ndarray:
        source = self._source(step)
        with _naming(f"record {source}"):
            command = finite("action", vector("action", records[source]["action"], self.parts))
        self.parts = len(command)
        return command

    def _require_within_limits(self, command: np.ndarray) -> None:
        for name, limit in [("low", self.low), ("high", self.high)]:
            if limit is not None and limit.shape != command.shape:
                raise ValueError(
                    f"{name} is {limit.tolist()}, but needs a number for each of the action's "
                    f"{len(command)} parts."
                )
        if self.low is not None:
            rule = f"the robot takes at least {self.low.tolist()}"
            require("action", command, command >= self.low - _ROUNDING, rule)
        if self.high is not None:
            rule = f"the robot takes at most {self.high.tolist()}"
            require("action", command, command <= self.high + _ROUNDING, rule)


@contextlib.contextmanager
def _naming(place: object) -> Iterator[None]:
    """Puts the place in front of a fault in the input, and in a note on any other error."""
    try:
        yield
    except (ValueError, MissingField) as error:
        raise InputError(f"{place}: {error}") from error
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or error}.") from error
    except Exception as error:
        vars(error).setdefault("__notes__", []).append(f"while reading {place}")
        raise
