"""The state and the reward that a log gets unless the user brings others."""

from collections.abc import Sequence

import numpy as np

from jaxreplay_agents.robot._record import Fields, finite, flag, number, require, vector

_BINS = 20
_NO_RETURN_RANGE = 7.0  # A ray that hit nothing counts as so many metres.
_SAFE_RANGE = 1.35  # An obstacle nearer than so many metres costs reward.


def default_state(record: Fields) -> tuple[np.ndarray, bool]:
    """Returns a record's state, `float32[25]`, and whether it is terminal.

    The state is the least range in each of 20 bins of the scan, with infinity and NaN, which are
    no return, as 7; and then distance, cos, sin, v and w. A collision or the goal is terminal.
    """
    ranges = _ranges(record)
    if len(ranges) < _BINS:
        raise ValueError(f"latest_scan has {len(ranges)} ranges, but {_BINS} bins need as many.")
    bins = np.minimum.reduceat(ranges, np.arange(_BINS) * len(ranges) // _BINS)
    to_goal = [number(field, record[field]) for field in ("distance", "cos", "sin")]
    command = finite("action", vector("action", record["action"], 2))
    state = np.concatenate([bins, to_goal, command], dtype=np.float32)
    collided = flag("collision", record["collision"])
    arrived = flag("goal", record["goal"])
    return state, collided or arrived


def default_reward(next_record: Fields, action: Sequence[float] | np.ndarray) -> float:
    """Returns +100 at the goal, else -100 on collision, and else a reward for driving straight.

    That is v - abs(w)/2 - max(0, 1.35 - nearest range)/2, where `action` is [v, w] in the robot's
    units.
    """
    if flag("goal", next_record["goal"]):
        return 100.0
    if flag("collision", next_record["collision"]):
        return -100.0
    v, w = action
    too_near = max(0, _SAFE_RANGE - _ranges(next_record).min())
    return float(v - abs(w) / 2 - too_near / 2)


def _ranges(record: Fields) -> np.ndarray:
    """Returns a record's checked scan, with a finite range for every ray."""
    ranges = vector("latest_scan", record["latest_scan"])
    require("latest_scan", ranges, ~(ranges < 0), "a range must be 0 or more, .inf or .nan")
    return finite("latest_scan", np.where(ranges < np.inf, ranges, _NO_RETURN_RANGE))
