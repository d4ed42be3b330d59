"""Resets that a log does not flag: the goal jumps further than the commands can explain."""

import math

import numpy as np

from jaxreplay_agents.robot._record import Record, number

_LEAST_JUMP = 0.1  # This is in metres or radians. Less may be a sensor's noise.
# A change is a jump if it is so many times that of a step at full speed.
_JUMP_WHEN_IDLE = 1.5  # Without a command, a robot only coasts.
_JUMP_WHEN_DRIVEN = 3.0


def find_resets(
    records: dict[int, Record], commands: dict[int, np.ndarray], terminal: dict[int, bool]
) -> set[int]:
    """Returns those of the commands' steps after which the robot was reset.

    It can tell only from commands [v, w], and from records with the goal's distance and bearing.
    """
    steps = np.array(list(commands))
    command = np.array(list(commands.values()))
    if command.shape[1:] != (2,):
        return set()
    before = np.array([_goal(records[step]) for step in commands])
    after = np.array([_goal(records[step + 1]) for step in commands])
    moved = np.abs(after[:, 0] - before[:, 0])
    turned = np.abs((after[:, 1] - before[:, 1] + math.pi) % math.tau - math.pi)
    longest_move = _step_at_full_speed(moved, command[:, 0])
    widest_turn = _step_at_full_speed(turned, command[:, 1])

    is_idle = ~command.any(axis=1)
    jumps_if_idle = moved > _JUMP_WHEN_IDLE * longest_move
    jumps_if_idle |= turned > _JUMP_WHEN_IDLE * widest_turn
    # On arrival, some loggers already give the distance to the next goal.
    arrives = np.array([terminal[step + 1] for step in commands])
    jumps_if_driven = (moved > _JUMP_WHEN_DRIVEN * longest_move) & ~arrives
    return set(steps[(is_idle & jumps_if_idle) | jumps_if_driven].tolist())


def _goal(record: Record) -> tuple[float, float]:
    """Returns the goal's distance and bearing. One that is not given is NaN, and never jumps."""

    def field(name: str) -> float:
        try:
            return number(name, record[name])
        except (KeyError, ValueError):  # A user's `state` may not need it.
            return math.nan

    return field("distance"), math.atan2(field("sin"), field("cos"))


def _step_at_full_speed(changes: np.ndarray, speeds: np.ndarray) -> float:
    """Returns how much a fast step changes. It takes a quartile, since some steps are resets."""
    sizes = np.abs(speeds)
    is_fast = (sizes > sizes.max() / 2) & ~np.isnan(changes)
    if not is_fast.any():
        return _LEAST_JUMP
    return max(float(np.quantile(changes[is_fast], 0.75, method="lower")), _LEAST_JUMP)
