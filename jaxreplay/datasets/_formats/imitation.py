"""The imitation library's NPZ files: episodes end to end, each with one more observation."""

from collections.abc import Callable

import numpy as np

from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._files.npz import Npz
from jaxreplay.datasets._formats import done
from jaxreplay.datasets._reading import Parts, Reading, each

NAMES = ("obs", "acts", "indices", "terminal")


def read(file: Npz, reading: Reading) -> Parts:
    """Its `infos` are pickled, and so are never opened."""
    reading.fields.allow()
    columns = {name: file.forward(name) for name in ("obs", "acts", "rews") if name in file}
    rows = (*columns["acts"].shape, 1)[0]
    cuts = _columns.convert(
        "indices", _columns.numbers("indices", file["indices"]), np.int64
    ).ravel()
    bounds = np.concatenate([[0], cuts, [rows]])
    rising = (np.diff(bounds)[:-1] > 0) & (cuts < rows)
    _columns.require("indices", cuts, rising, f"they must rise from 1 to at most {rows - 1}")
    if not rows:
        raise ValueError("acts has no rows.")
    for name, column in columns.items():
        _columns.require_rows(name, column.shape, rows + (len(cuts) + 1) * (name == "obs"))

    # `terminal` is true at a time limit too. No row is dropped, since each has a next observation.
    ended = _columns.flags("terminal", file["terminal"], len(cuts) + 1)
    lengths = np.diff(bounds)[ended]
    terminated = np.zeros(len(ended), bool)
    terminated[ended] = done.terminations(lengths, np.zeros(len(lengths), bool), reading)

    def block(name: str, check: Callable[..., np.ndarray], start: int, stop: int) -> np.ndarray:
        with _columns.counting_from(start):
            return check(name, columns[name].rows(start, stop), stop - start)

    def episode(i: int) -> Episodes:
        start, stop = bounds[i : i + 2].tolist()
        obs = block("obs", _columns.fields, start + i, stop + i + 1)
        last = np.arange(start, stop) == stop - 1
        return split(
            Step(
                obs=obs[:-1],
                action=_columns.squeeze_discrete(block("acts", _columns.fields, start, stop)),
                reward=block("rews", _columns.rewards, start, stop) if "rews" in file else None,
                next_obs=obs[1:],
                terminated=last & terminated[i],
                truncated=last,
            )
        )

    return each(episode, range(len(ended)))
