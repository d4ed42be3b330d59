"""Files with one column a field and one row a step: D4RL, NPZ, and d3rlpy before version 2."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns, _d3rlpy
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
_END_FLAGS = ("terminated", "truncated", "done", "start", "d3rlpy_end")


def read(file: Mapping[str, PyTree], time_limit: int | None) -> Episodes:
    """Reads an open HDF5 or NPZ file."""
    names = _find_columns(list(file))
    logged = {role: file[name] for role, name in names.items()}
    rows = _columns.count_rows(names["obs"], logged["obs"])

    def column(role: str, check: Callable[[str, Any, int], Any]) -> Any:
        return check(names[role], logged[role], rows) if role in names else None

    action = column("action", _columns.fields)
    if names.keys() & {"d3rlpy_end", "d3rlpy_discrete"}:
        action = _d3rlpy.actions(names["action"], action, logged.get("d3rlpy_discrete"))
    flags = {role: column(role, _columns.flags) for role in _END_FLAGS if role in names}
    terminated, truncated = _ends(flags, rows, time_limit)
    return split(
        Step(
            obs=column("obs", _columns.fields),
            action=jax.tree.map(_squeeze_discrete, action),
            reward=column("reward", _columns.rewards),
            next_obs=column("next_obs", _columns.fields),
            terminated=terminated,
            truncated=truncated,
        )
    )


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
    if not names.keys() & _END_FLAGS or ("d3rlpy_end" in names and "terminated" not in names):
        missing.append("terminals")
    if missing:
        raise ValueError(f"it lacks {', '.join(missing)}. It has {', '.join(present)[:200]}.")
    return names


def _ends(
    flags: dict[str, np.ndarray], rows: int, time_limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are terminated, and which end an episode for any reason."""
    none = np.zeros(rows, bool)
    terminated, truncated = flags.get("terminated", none), flags.get("truncated", none)
    if "d3rlpy_end" in flags:
        # d3rlpy also sets `terminals` on the row before an episode's last, where it does not end.
        terminated = terminated & flags["d3rlpy_end"]
    other_ends = flags.get("done", none) | flags.get("d3rlpy_end", none)
    other_ends[:-1] |= flags.get("start", none)[1:]
    ends = terminated | truncated | other_ends

    if time_limit is not None:
        row = np.arange(rows)
        started = np.maximum.accumulate(np.where(np.roll(ends, 1), row, 0))
        truncated = truncated | ((row - started + 1) % time_limit == 0)
        if "truncated" not in flags:
            terminated = terminated & ~truncated
    # An end with no stated reason is a termination only if time limits can be ruled out.
    if "terminated" not in flags and ("truncated" in flags or time_limit is not None):
        terminated = ends & ~truncated
    return terminated, ends | truncated


def _squeeze_discrete(action: np.ndarray) -> np.ndarray:
    return action[:, 0] if action.dtype.kind != "f" and action.shape[1:] == (1,) else action
