"""Minari data sets. An episode of T steps has T + 1 observations."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._fields import nest
from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._formats import spaces
from jaxreplay.datasets._reading import Parts, Reading, each, ranges
from jaxreplay.datasets._save import EXTRAS, MAIN_FILE, METADATA, OWN, VERSION

_COLUMNS = ("observations", "actions", "rewards", "terminations")


def episode_names(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in order of that number."""
    found = [name for name in names if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(found, key=lambda name: int(name.removeprefix(prefix)))


def read_hdf5(file: Hdf5, path: Path, allowance: Allowance, reading: Reading) -> Parts:
    """Reads the open file at `path`. Minari before 0.5 wrote no metadata.json beside it."""
    described = path.name == MAIN_FILE and (path.parent / METADATA).is_file()
    about = metadata.read(path.parent, METADATA) if described else {}
    shapes, own, names = _read_spaces(about), about.get(OWN, {}), episode_names(file, "episode_")
    if own and own.get("version") != VERSION:
        raise ValueError("a later release wrote it. Upgrade jaxreplay.")
    if own and (lacking := {"steps", "rows", "returns", "has_rewards", "extras"} - own.keys()):
        raise ValueError(f"its {METADATA} lacks {OWN}/{min(lacking)}.")
    _warn_of_missing([name.removeprefix("episode_") for name in names], about, reading)

    def episode(name: str) -> Episodes:
        keys = [key for key in _COLUMNS if f"{name}/{key}" in file]
        keys += [EXTRAS] * bool(own.get("extras") and f"{name}/{EXTRAS}" in file)
        stored = {key: file.forward(f"{name}/{key}") for key in keys[:1] if "obs" in reading.fields}
        stored = jax.tree.map(lambda column: column.whole(), _pruned(stored, reading))
        stored |= {key: file[f"{name}/{key}"] for key in keys if key not in stored}
        return _episode(name, stored, shapes, allowance)

    parts = each(episode, names)
    # What `save` noted of the log holds only while no episode has been added or removed.
    unchanged = (own.get("steps"), len(names)) == (
        about.get("total_steps"),
        about.get("total_episodes"),
    )
    return _as_logged(parts, own, len(names)) if own and unchanged else parts


def read_arrow(folder: Path, reading: Reading) -> Parts:
    """Reads a `data` folder, which has a folder of Arrow or Parquet files for each episode."""
    about = metadata.read(folder, METADATA)
    if (kind := about.get("data_format", "arrow")) == "hdf5":
        raise ValueError(f"it lacks {MAIN_FILE}.")
    if kind not in ("arrow", "parquet"):
        raise ValueError(f"its data_format is {kind!r}, and not hdf5, arrow or parquet.")
    shapes = _read_spaces(about)
    names = episode_names((path.name for path in folder.iterdir() if path.is_dir()), "")
    if len(names) > (total := about.get("total_episodes", len(names))):
        raise ValueError(f"it holds {len(names)} episodes, but {METADATA} says {total!r}.")
    _warn_of_missing(names, about, reading)
    allowance = Allowance(f for name in names for f in (folder / name).iterdir() if f.is_file())

    def episode(name: str) -> Episodes:
        table = arrow.read_table(folder / name, kind, _COLUMNS, allowance)
        # Every column has T + 1 rows. Except in the observations, the last is padding.
        stored = {
            key: arrow.to_tree(
                f"episode {name}/{key}", (table if key == "observations" else table[:-1])[key]
            )
            for key in table.column_names
        }
        return _episode(f"episode {name}", _pruned(stored, reading), shapes, allowance)

    return each(episode, names)


def _warn_of_missing(numbers: list[str], about: dict[str, Any], reading: Reading) -> None:
    if len(numbers) < (total := about.get("total_episodes", 0)):
        missing = set(range(min(total, 10**6))) - set(map(int, numbers))
        reading.warn(f"it lacks {total - len(numbers):,} of {total:,} episodes: {ranges(missing)}.")


def _pruned(stored: dict[str, PyTree], reading: Reading) -> dict[str, PyTree]:
    """With only the picked parts of a `Dict` observation."""
    if "obs" not in reading.fields or "observations" not in stored:
        return stored

    def flat(name: str, tree: PyTree) -> dict[str, PyTree]:
        if not isinstance(tree, dict):
            return {name: tree}
        return {k: v for key in tree for k, v in flat(f"{name}/{key}", tree[key]).items()}

    present = flat("observations", stored["observations"])
    picked = {name: present[name] for name in reading.fields.pick("obs", list(present))}
    return stored | {"observations": nest("obs", picked)}


def _as_logged(parts: Parts, own: dict[str, Any], count: int) -> Parts:
    """Gives back the rows and returns that `save` noted."""
    returns, rows = np.array(own["returns"], np.float64), own["rows"] - own["steps"]
    for i, (name, part) in enumerate(parts, 1):
        # Rows and episodes that gave no step are counted with the last.
        share = returns[i - 1 : None if i == count else i]
        yield name, Episodes(part.steps, share, part.rows + rows * (i == count), own["has_rewards"])


def _read_spaces(about: dict[str, Any]) -> dict[str, spaces.Space]:
    entries = {"observations": "observation_space", "actions": "action_space"}
    return {key: spaces.parse(entry, about.get(entry)) for key, entry in entries.items()}


def _episode(
    name: str, columns: dict[str, PyTree], shapes: dict[str, spaces.Space], allowance: Allowance
) -> Episodes:
    if missing := [key for key in _COLUMNS if key not in columns]:
        raise ValueError(f"{name} lacks {', '.join(missing)}.")
    rows = _columns.count_rows(f"{name}/rewards", columns["rewards"])
    for key, space in shapes.items():
        columns[key] = spaces.restore(f"{name}/{key}", columns[key], space, allowance)
    obs = _columns.fields(f"{name}/observations", columns["observations"], rows + 1)
    if (extras := columns.get(EXTRAS)) is not None:
        extras = _columns.fields(f"{name}/{EXTRAS}", extras, rows + 1)
    last = np.arange(rows) == rows - 1
    return split(
        Step(
            obs=jax.tree.map(lambda column: column[:-1], obs),
            action=_columns.fields(f"{name}/actions", columns["actions"], rows),
            reward=_columns.rewards(f"{name}/rewards", columns["rewards"], rows),
            next_obs=jax.tree.map(lambda column: column[1:], obs),
            terminated=last & _columns.flags(f"{name}/terminations", columns["terminations"], rows),
            truncated=last,
            extras=jax.tree.map(lambda column: column[1:], extras),
        )
    )
