"""The imitation library's NPZ files: episodes end to end, each with one more observation."""

from collections.abc import Callable

import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import Parts, ReadContext, read_each_episode
from jaxreplay.datasets._episodes import Episodes, episodes_from_rows
from jaxreplay.datasets._files.npz import Npz
from jaxreplay.datasets._formats import done_flag

REQUIRED_ARRAYS = ("obs", "acts", "indices", "terminal")

_Check = Callable[[str, np.ndarray, int], np.ndarray]  # It takes a name, the values and their rows.


def read(file: Npz, context: ReadContext) -> Parts:
    """Yields the file's episodes. Its `infos` are pickled, and so are never opened."""
    context.fields.require_only()
    columns = {name: file.row_reader(name) for name in ("obs", "acts", "rews") if name in file}
    num_steps = _columns.rows_of_shape(columns["acts"].shape)
    bounds = _episode_bounds(file, num_steps)
    num_episodes = len(bounds) - 1
    for name, column in columns.items():
        rows = num_steps + num_episodes if name == "obs" else num_steps
        _columns.require_rows(name, column.shape, rows)
    terminated = _find_terminations(file, np.diff(bounds), context)

    def read_rows(name: str, check: _Check, start: int, stop: int) -> np.ndarray:
        with _columns.row_offset(start):
            return check(name, columns[name].read(start, stop), stop - start)

    def read_episode(i: int) -> Episodes:
        start, stop = bounds[i : i + 2].tolist()
        # Each of the `i` episodes before this one has one more observation than it has steps.
        obs = read_rows("obs", _columns.as_arrays, start + i, stop + i + 1)
        action = read_rows("acts", _columns.as_arrays, start, stop)
        reward = read_rows("rews", _columns.as_floats, start, stop) if "rews" in file else None
        is_last = _columns.last_row_flag(stop - start)
        logged = Step(
            obs=obs[:-1],
            action=_columns.squeeze_discrete(action),
            reward=reward,
            next_obs=obs[1:],
            terminated=is_last & terminated[i],
            truncated=is_last,
        )
        return episodes_from_rows(logged)

    return read_each_episode(read_episode, range(num_episodes))


def _episode_bounds(file: Npz, num_steps: int) -> np.ndarray:
    """Returns int[episodes + 1]: each episode's first step, and then the number of steps."""
    stored = _columns.as_numbers("indices", file["indices"])
    indices = _columns.as_dtype("indices", stored, np.int64).ravel()
    is_valid = (np.diff(indices, prepend=0) > 0) & (indices < num_steps)
    rule = f"they must rise from 1 to at most {num_steps - 1}"
    _columns.require("indices", indices, is_valid, rule)
    if not num_steps:
        raise ValueError("acts has no rows.")
    return np.concatenate([[0], indices, [num_steps]])


def _find_terminations(file: Npz, lengths: np.ndarray, context: ReadContext) -> np.ndarray:
    """Returns bool[episodes], true for those that terminated. `terminal` marks time limits too."""
    ended = _columns.as_flags("terminal", file["terminal"], len(lengths))
    # A truncation drops no reward here, since each row has a next observation.
    only_last_rewarded = np.zeros(ended.sum(), bool)
    terminated = np.zeros(len(lengths), bool)
    terminated[ended] = done_flag.infer_terminations(lengths[ended], only_last_rewarded, context)
    return terminated
