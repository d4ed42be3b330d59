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
from jaxreplay_agents.robot._runs import read_runs

AnyPath = str | os.PathLike[str]
Fields = Mapping[str, Any]

LOW, HIGH = (0.0, -1.0), (1.0, 1.0)
_ROUNDING = 1e-6  # A command that was logged in float32 may lie just beyond its bound.


def load(
    paths: AnyPath | Iterable[AnyPath],
    *,
    state: Callable[[Fields], tuple[Any, Any]] = default_state,
    reward: Callable[[Fields, np.ndarray], Any] = default_reward,
    action_from: Literal["next", "same"] = "next",
    is_reset: Callable[[Fields, Fields], Any] | None = None,
    low: Any = LOW,
    high: Any = HIGH,
    progress: bool = True,
) -> Episodes:
    """The episodes in one or more YAML logs. Their `rows` are the records.

    Records with consecutive keys make a transition. A terminal record starts none, and a gap in
    the keys, a reset or the end of a file truncates an episode.

    Args:
        state: From a record to its state, an array, and whether it is terminal.
        reward: From the record arrived at and the transition's action, in the robot's units.
        action_from: Which record has a transition's action. A logged action is the one that led
            to its record, so by default the next.
        is_reset: From a record and the next, to whether the robot was reset between them.
        low: The least [v, w] that the robot takes, which becomes the action [-1, -1].
        high: The greatest, which becomes [1, 1]. `to_command` is the way back.
        progress: Whether a file that takes over two seconds shows a bar on standard error.

    Raises:
        ValueError: If a log cannot be read. The message names the file, the record and the field.
    """
    if action_from not in ("next", "same"):
        raise ValueError(f'action_from must be "next" or "same", but is {action_from!r}.')
    reader = _Reader(state, reward, action_from, is_reset, Bounds.of(low, high))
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
    return reader.episodes()


def to_command(action: Any, *, low: Any = LOW, high: Any = HIGH) -> jax.Array:
    """An action in [-1, 1], or a batch of them, in the robot's units. This undoes `load`'s scaling.

    It needs the `low` and `high` that `load` had. A pretrained policy's `command` knows them.
    """
    return Bounds.of(low, high).from_unit(jnp.asarray(action))


@dataclasses.dataclass
class _Reader:
    """Gathers the transitions of one run after another."""

    state: Callable[[Fields], tuple[Any, Any]]
    reward: Callable[[Fields, np.ndarray], Any]
    action_from: str
    is_reset: Callable[[Fields, Fields], Any] | None
    bounds: Bounds
    transitions: list[jxr.Step] = dataclasses.field(default_factory=list)
    rows: int = 0
    shape: tuple[int, ...] | None = None  # of a state

    def add(self, records: dict[int, Record]) -> None:
        self.rows += len(records)
        states, terminal = {}, {}
        for step, record in records.items():
            with _naming(f"record {step}"):
                states[step], terminal[step] = self._state(record)

        starts = [
            step
            for step, following in itertools.pairwise(records)
            if following == step + 1 and not terminal[step] and not self._reset(records, step)
        ]
        goes_on = set(starts)
        for step in starts:
            source = step + 1 if self.action_from == "next" else step
            with _naming(f"record {source}"):
                command = self._command(records[source])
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

    def episodes(self) -> Episodes:
        steps = jax.tree.map(lambda *rows: np.array(rows), *self.transitions)
        steps = steps._replace(action=self.bounds.to_unit(steps.action))
        return dataclasses.replace(Episodes.from_arrays(**steps._asdict()), rows=self.rows)

    def _state(self, record: Record) -> tuple[np.ndarray, bool]:
        result = self.state(record)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError(f"state must return (state, terminal), not {type(result).__name__}.")
        state = finite("the state", floats("the state", result[0])).astype(np.float32)
        if self.shape not in (None, state.shape):
            raise ValueError(f"the state has shape {state.shape}, but others have {self.shape}.")
        self.shape = state.shape
        return state, flag("terminal", result[1])

    def _reset(self, records: dict[int, Record], step: int) -> bool:
        if self.is_reset is None:
            return False
        with _naming(f"records {step} and {step + 1}"):
            return bool(self.is_reset(records[step], records[step + 1]))

    def _command(self, record: Record) -> np.ndarray:
        low, high = np.array(self.bounds.low), np.array(self.bounds.high)
        command = finite("action", vector("action", record["action"], len(low)))
        within = (command >= low - _ROUNDING) & (command <= high + _ROUNDING)
        if not within.all():
            rule = f"the robot takes {self.bounds}. Pass its own limits as low= and high="
            require("action", command, within, rule)
        return command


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
