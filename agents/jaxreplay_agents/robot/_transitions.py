"""Which records of a log make a transition, and what that transition holds."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents.robot._record import (
    Fields,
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

# A user's functions may return anything that reads as numbers and flags. Their results are checked.
StateFunction = Callable[[Fields], tuple[object, object]]
RewardFunction = Callable[[Fields, np.ndarray], object]
ResetFunction = Callable[[Fields, Fields], object]

_ROUNDING = 1e-6  # A command that was logged in float32 may lie just beyond its bound.


@dataclasses.dataclass
class TransitionReader:
    """Gathers the transitions of one run after another. `load` documents the first six fields.

    Attributes:
        transitions: Those found so far. Their actions are commands, in the robot's units.
        rows: How many records it has read.
        resets: How many resets it has found.
        state_shape: The shape of the first state, which all must have.
        command_length: The length of the first command, which all must have.
    """

    state: StateFunction
    reward: RewardFunction
    action_from: str
    is_reset: ResetFunction | None = None
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    transitions: list[jxr.Step] = dataclasses.field(default_factory=list)
    rows: int = 0
    resets: int = 0
    state_shape: tuple[int, ...] | None = None
    command_length: int | None = None

    def add(self, records: dict[int, Record]) -> None:
        """Adds the transitions of one run, whose records are in the order of their step numbers."""
        self.rows += len(records)
        states = {}
        terminal = {}
        for step, record in records.items():
            with errors_at(f"record {step}"):
                states[step], terminal[step] = self._state(record)

        candidates = [
            step
            for step, following in itertools.pairwise(records)
            if following == step + 1 and not terminal[step]
        ]
        commands = self._commands_without_resets(records, candidates, terminal)
        self.resets += len(candidates) - len(commands)

        for step, command in commands.items():
            with errors_at(f"record {self._action_step(step)}"):
                self._require_within_limits(command)
            with errors_at(f"record {step + 1}"):
                reward = number("the reward", self.reward(records[step + 1], command.copy()))
            self.transitions.append(
                jxr.Step(
                    obs=states[step],
                    action=command,
                    reward=reward,
                    next_obs=states[step + 1],
                    terminated=terminal[step + 1],
                    truncated=step + 1 not in commands,
                )
            )

    def steps(self) -> jxr.Step:
        """Returns all transitions as one batch."""
        return jax.tree.map(lambda *rows: np.array(rows), *self.transitions)

    def limits(self, commands: np.ndarray) -> Bounds:
        """Returns the robot's limits. One that the user did not give is that of the commands."""
        low = commands.min(axis=0) if self.low is None else self.low
        high = commands.max(axis=0) if self.high is None else self.high
        return Bounds.of(low, high)

    def _state(self, record: Record) -> tuple[np.ndarray, bool]:
        """Returns a record's checked state, and whether it is terminal."""
        result = self.state(record)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError(f"state must return (state, terminal), not {type(result).__name__}.")
        state = finite("the state", floats("the state", result[0])).astype(np.float32)
        if self.state_shape not in (None, state.shape):
            raise ValueError(
                f"the state has shape {state.shape}, but others have {self.state_shape}."
            )
        self.state_shape = state.shape
        return state, flag("terminal", result[1])

    def _commands_without_resets(
        self, records: dict[int, Record], steps: list[int], terminal: dict[int, bool]
    ) -> dict[int, np.ndarray]:
        """Returns the command of each of these steps after which the robot was not reset."""
        if self.is_reset is None:
            commands = {step: self._command(records, step) for step in steps}
            resets = find_resets(records, commands, terminal)
            return {step: command for step, command in commands.items() if step not in resets}

        kept = []
        for step in steps:
            with errors_at(f"records {step} and {step + 1}"):
                if not self.is_reset(records[step], records[step + 1]):
                    kept.append(step)
        return {step: self._command(records, step) for step in kept}

    def _action_step(self, step: int) -> int:
        """Returns the number of the record that has the action of the transition from `step`."""
        return step + 1 if self.action_from == "next" else step

    def _command(self, records: dict[int, Record], step: int) -> np.ndarray:
        """Returns the checked command of the transition from `step`."""
        source = self._action_step(step)
        with errors_at(f"record {source}"):
            logged = records[source]["action"]
            command = finite("action", vector("action", logged, self.command_length))
        self.command_length = len(command)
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
def errors_at(place: object) -> Iterator[None]:
    """Puts the place in front of a fault in the input, and in a note on any other error."""
    try:
        yield
    except (ValueError, MissingField) as error:
        raise InputError(f"{place}: {error}") from error
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or error}.") from error
    except Exception as error:
        # Python 3.10 has no `add_note`.
        vars(error).setdefault("__notes__", []).append(f"while reading {place}")
        raise
