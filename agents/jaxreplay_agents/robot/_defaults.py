"""The state and the reward that a log gets unless the user brings others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreplay_agents.robot._record import finite, flag, number, require, vector

_FAR, _BINS, _NEAR = 7.0, 20, 1.35


def default_state(record: Mapping[str, Any]) -> tuple[np.ndarray, bool]:
    """A record's state, `float32[25]`, and whether it is terminal: a collision or the goal.

    The state is the least range in each of 20 bins of the scan, with infinity and NaN, which are
    no return, as 7; and then distance, cos, sin, v and w.
    """
    ranges = _ranges(record)
    if len(ranges) < _BINS:
        raise ValueError(f"latest_scan has {len(ranges)} ranges, but {_BINS} bins need as many.")
    bins = np.minimum.reduceat(ranges, np.arange(_BINS) * len(ranges) // _BINS)
    to_goal = [number(field, record[field]) for field in ("distance", "cos", "sin")]
    command = finite("action", vector("action", record["action"], 2))
    state = np.concatenate([bins, to_goal, command], dtype=np.float32)
    return state, flag("collision", record["collision"]) | flag("goal", record["goal"])


def default_reward(next_record: Mapping[str, Any], action: Any) -> float:
    """+100 at the goal, else -100 on collision, else v - abs(w)/2 - max(0, 1.35 - nearest range)/2.

    `action` is [v, w] in the robot's units.
    """
    if flag("goal", next_record["goal"]):
        return 100.0
    if flag("collision", next_record["collision"]):
        return -100.0
    v, w = action
    return float(v - abs(w) / 2 - max(0, _NEAR - _ranges(next_record).min()) / 2)


def _ranges(record: Mapping[str, Any]) -> np.ndarray:
    ranges = vector("latest_scan", record["latest_scan"])
    require("latest_scan", ranges, ~(ranges < 0), "a range must be 0 or more, .inf or .nan")
    return finite("latest_scan", np.where(ranges < np.inf, ranges, _FAR))
