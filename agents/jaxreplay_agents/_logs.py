"""Reads a log with discrete actions from an HDF5 file in d3rlpy's layout."""

import dataclasses
from pathlib import Path

import h5py
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._envs import Environment, observation_spec
from jaxreplay_agents._errors import InputError

_COLUMNS = ("observations", "actions", "rewards", "terminals", "episode_terminals")


@dataclasses.dataclass(frozen=True)
class Log:
    steps: jxr.Step  # NumPy arrays with one leading axis.
    rows: int
    episodes: int
    mean_return: float

    @property
    def transitions(self) -> int:
        return len(self.steps.reward)


def read_log(path: Path) -> Log:
    """The file's steps. The last row of a truncated episode serves only as a `next_obs`."""
    try:
        return _to_log(_read_columns(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def check_log_fits(log: Log, path: Path, env: Environment, env_name: str) -> None:
    found, wanted = log.steps.obs.shape[1:], observation_spec(env).shape
    if found != wanted:
        raise InputError(
            f"{path} has observations of shape {found}, but {env_name} gives {wanted}. "
            f"Pass the --env that the log was recorded in."
        )
    if log.steps.action.max() >= env.num_actions:
        raise InputError(
            f"{path} has action {log.steps.action.max()}, but {env_name} takes 0 to "
            f"{env.num_actions - 1}. Pass the --env that the log was recorded in."
        )


def _read_columns(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise InputError("this is a folder, not a file." if path.is_dir() else "no such file.")
    try:
        with h5py.File(path, "r") as file:
            columns = {
                name: np.asarray(file[name][()])
                for name in (*_COLUMNS, "discrete_action")
                if isinstance(file.get(name), h5py.Dataset)
            }
    except PermissionError as error:
        raise InputError("permission to read it is denied.") from error
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError("this is not an HDF5 file, or it is damaged.") from error

    if missing := [name for name in _COLUMNS if name not in columns]:
        raise InputError(f"it lacks {', '.join(missing)}. A log needs {', '.join(_COLUMNS)}.")
    for name, column in columns.items():
        if column.dtype.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, but its type is {column.dtype}.")
    return columns


def _to_log(columns: dict[str, np.ndarray]) -> Log:
    obs = np.atleast_1d(columns["observations"])
    rows = len(obs)
    if rows == 0:
        raise InputError("it has no rows.")
    obs = _finite_float32("observations", obs)
    actions = _discrete_actions(columns, rows)
    rewards = _finite_float32("rewards", _one_per_row(columns, "rewards", rows))
    ends = _flags(columns, "episode_terminals", rows)
    # d3rlpy also sets `terminals` on the row before an episode's last, where it does not end.
    terminated = _flags(columns, "terminals", rows) & ends
    ends[-1] = True

    lacks_next = ends & ~terminated
    kept = np.flatnonzero(~lacks_next)
    if len(kept) == 0:
        raise InputError("it has no transition: every episode is cut short after one row.")
    # Nothing is bootstrapped from a terminal step's `next_obs`, so its own `obs` stands in.
    following = np.where(terminated[kept], kept, kept + 1)
    steps = jxr.Step(
        obs=obs[kept],
        action=actions[kept],
        reward=rewards[kept],
        next_obs=obs[following],
        terminated=terminated[kept],
        truncated=lacks_next[following],
    )
    episodes = int(ends.sum())
    return Log(steps, rows, episodes, float(rewards.sum(dtype=np.float64)) / episodes)


def _discrete_actions(columns: dict[str, np.ndarray], rows: int) -> np.ndarray:
    values = _finite_float32("actions", np.atleast_1d(columns["actions"]))
    if not np.all(columns.get("discrete_action", True)) or np.any(values != np.round(values)):
        raise InputError("its actions are continuous, but offline DQN needs discrete ones.")
    actions = _one_per_row(columns, "actions", rows)
    fits = (actions >= 0) & (actions.astype(np.float64) <= np.iinfo(np.int32).max)
    _require("actions", actions, fits, "actions are numbered from 0")
    return actions.astype(np.int32)


def _one_per_row(columns: dict[str, np.ndarray], name: str, rows: int) -> np.ndarray:
    column = columns[name]
    if column.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{name} has shape {column.shape}, but it needs one value for each of the "
            f"{rows} observations."
        )
    return column.reshape(rows)


def _flags(columns: dict[str, np.ndarray], name: str, rows: int) -> np.ndarray:
    column = _one_per_row(columns, name, rows)
    _require(name, column, (column == 0) | (column == 1), "a flag must be 0 or 1")
    return column == 1


def _finite_float32(name: str, column: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = column.astype(np.float32, copy=False)
    _require(name, column, np.isfinite(converted), "values must be finite in float32")
    return converted


def _require(name: str, column: np.ndarray, holds: np.ndarray, rule: str) -> None:
    if not holds.all():
        where = np.unravel_index(np.argmin(holds), holds.shape)
        raise InputError(f"{name}[{', '.join(map(str, where))}] is {column[where]}, but {rule}.")
