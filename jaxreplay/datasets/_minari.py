"""Minari data sets. An episode of T steps has T + 1 observations."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _arrow, _columns, _spaces
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes, gather, split
from jaxreplay.datasets._spaces import Space

MAIN_FILE, METADATA = "main_data.hdf5", "metadata.json"
_COLUMNS = ("observations", "actions", "rewards", "terminations")


def episode_names(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in order of that number."""
    found = [name for name in names if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(found, key=lambda name: int(name.removeprefix(prefix)))


def read_hdf5(file: Mapping[str, PyTree], path: Path, allowance: Allowance) -> Episodes:
    """Reads the open file at `path`. Minari before 0.5 wrote no metadata.json beside it."""
    described = path.name == MAIN_FILE and (path.parent / METADATA).is_file()
    spaces = _read_spaces(_read_metadata(path.parent) if described else {})

    def episode(name: str) -> Episodes:
        stored = {key: file[f"{name}/{key}"] for key in _COLUMNS if f"{name}/{key}" in file}
        return _episode(name, stored, spaces, allowance)

    return gather(episode, episode_names(file, "episode_"))


def read_arrow(folder: Path) -> Episodes:
    """Reads a `data` folder, which has a folder of Arrow or Parquet files for each episode."""
    metadata = _read_metadata(folder)
    if (kind := metadata.get("data_format", "arrow")) == "hdf5":
        raise ValueError(f"it lacks {MAIN_FILE}.")
    if kind not in ("arrow", "parquet"):
        raise ValueError(f"its data_format is {kind!r}, and not hdf5, arrow or parquet.")
    spaces = _read_spaces(metadata)
    names = episode_names((path.name for path in folder.iterdir() if path.is_dir()), "")
    if len(names) != (total := metadata.get("total_episodes", len(names))):
        raise ValueError(f"it holds {len(names)} episodes, but {METADATA} says {total!r}.")
    allowance = Allowance(f for name in names for f in (folder / name).iterdir() if f.is_file())

    def episode(name: str) -> Episodes:
        table = _arrow.read_table(folder / name, kind, _COLUMNS, allowance)
        # Every column has T + 1 rows. Except in the observations, the last is padding.
        stored = {
            key: _arrow.to_tree(
                f"episode {name}/{key}", (table if key == "observations" else table[:-1])[key]
            )
            for key in table.column_names
        }
        return _episode(f"episode {name}", stored, spaces, allowance)

    return gather(episode, names)


def _read_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((folder / METADATA).read_bytes())
    except ValueError as error:
        raise ValueError(f"its {METADATA} is not JSON ({error}).") from error
    if not isinstance(metadata, dict):
        raise ValueError(f"its {METADATA} is not a Minari data set's.")
    return metadata


def _read_spaces(metadata: dict[str, Any]) -> dict[str, Space]:
    entries = {"observations": "observation_space", "actions": "action_space"}
    return {key: _spaces.parse(entry, metadata.get(entry)) for key, entry in entries.items()}


def _episode(
    name: str, columns: dict[str, PyTree], spaces: dict[str, Space], allowance: Allowance
) -> Episodes:
    if missing := [key for key in _COLUMNS if key not in columns]:
        raise ValueError(f"{name} lacks {', '.join(missing)}.")
    rows = _columns.count_rows(f"{name}/rewards", columns["rewards"])
    for key, space in spaces.items():
        columns[key] = _spaces.restore(f"{name}/{key}", columns[key], space, allowance)
    obs = _columns.fields(f"{name}/observations", columns["observations"], rows + 1)
    last = np.arange(rows) == rows - 1
    return split(
        Step(
            obs=jax.tree.map(lambda column: column[:-1], obs),
            action=_columns.fields(f"{name}/actions", columns["actions"], rows),
            reward=_columns.rewards(f"{name}/rewards", columns["rewards"], rows),
            next_obs=jax.tree.map(lambda column: column[1:], obs),
            terminated=last & _columns.flags(f"{name}/terminations", columns["terminations"], rows),
            truncated=last,
        )
    )
