"""Files with one column a field and one row a step: D4RL, NPZ, and d3rlpy before version 2."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns, _d3rlpy, _ends
from jaxreplay.datasets._episodes import Episodes, split

_SPELLINGS = {
    "obs": ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "terminated": ("terminals", "terminal", "terminations", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated"),
    "done": ("dones", "done"),
    "start": ("episode_starts",),
    "d3rlpy_end": ("episode_terminals",),
    "d3rlpy_discrete": ("discrete_action",),
}


def read(file: Mapping[str, PyTree], time_limit: int | None) -> Episodes:
    """Reads an open HDF5 or NPZ file."""
    names = _find_columns(list(file))
    obs = file[names["obs"]]
    rows = _columns.count_rows(names["obs"], obs)

    def column(role: str, check: Callable[[str, Any, int], Any]) -> Any:
        return check(names[role], file[names[role]], rows) if role in names else None

    action = column("action", _columns.fields)
    if names.keys() & {"d3rlpy_end", "d3rlpy_discrete"}:
        discrete = file[names["d3rlpy_discrete"]] if "d3rlpy_discrete" in names else None
        action = _d3rlpy.actions(names["action"], action, discrete)
    flags = {role: column(role, _columns.flags) for role in _ends.FLAGS if role in names}
    logged = Step(
        obs=_columns.fields(names["obs"], obs, rows),
        action=jax.tree.map(_squeeze_discrete, action),
        reward=column("reward", _columns.rewards),
        next_obs=column("next_obs", _columns.fields),
        terminated=None,
        truncated=None,
    )

    # Three writers leave flags or rewards that cannot be taken as they stand.
    if "d3rlpy_discrete" in names and "terminated" in names and "version" not in file:
        logged, flags = _d3rlpy.realign(logged, flags)
    elif flags.keys() == {"start"} and "episode_returns" in file:
        returns = _columns.numbers("episode_returns", file["episode_returns"])
        flags["done"] = _ends.recorded_last(flags["start"], logged.reward, returns)
    elif flags.keys() == {"terminated", "truncated"}:
        is_maze = "infos/goal" in file and "infos/qpos" in file
        if (overrun := _ends.overrun(flags, logged.reward, is_maze)).any():
            logged, flags = jax.tree.map(lambda values: values[~overrun], (logged, flags))

    terminated, truncated = _ends.find(flags, len(logged.reward), time_limit)
    logged = logged._replace(terminated=terminated, truncated=truncated)
    return dataclasses.replace(split(logged), rows=rows)


def _find_columns(present: list[str]) -> dict[str, str]:
    """The file's name for each role that it has a column for."""
    names = {}
    for role, spellings in _SPELLINGS.items():
        for spelling in spellings:
            found = [name for name in present if name.strip().lower() == spelling]
            if len(found) > 1:
                raise ValueError(f"it has both {found[0]} and {found[1]}. Keep one.")
            if found:
                names[role] = found[0]
                break
    missing = [_SPELLINGS[role][0] for role in ("obs", "action", "reward") if role not in names]
    if not names.keys() & _ends.FLAGS or ("d3rlpy_end" in names and "terminated" not in names):
        missing.append("terminals")
    if missing:
        raise ValueError(f"it lacks {', '.join(missing)}. It has {', '.join(present)[:200]}.")
    return names


def _squeeze_discrete(action: np.ndarray) -> np.ndarray:
    return action[:, 0] if action.dtype.kind != "f" and action.shape[1:] == (1,) else action
