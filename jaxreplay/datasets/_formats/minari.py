"""Minari data sets. An episode of T steps has T + 1 observations."""

import copy
import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._fields import Fields, nest
from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._formats import minari_details, spaces
from jaxreplay.datasets._origins import SPACES, Origin, Original, ReadOriginal, Source, checksums
from jaxreplay.datasets._reading import Parts, Reading, each, ranges
from jaxreplay.datasets._save import ABOUT_FILES, EXTRAS, MAIN_FILE, METADATA, OWN, VERSION

_NEEDED = ("observations", "actions", "rewards", "terminations")
_FLAGS = ("terminations", "truncations")


def episode_names(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in order of that number."""
    found = [name for name in names if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(found, key=lambda name: int(name.removeprefix(prefix)))


def read_hdf5(file: Hdf5, path: Path, allowance: Allowance, reading: Reading) -> Parts:
    """Reads the open file at `path`. Minari before 0.5 wrote no metadata.json beside it."""
    is_described = path.name == MAIN_FILE and (path.parent / METADATA).is_file()
    about = metadata.read(path.parent, METADATA) if is_described else {}
    own = _read_own(about)
    stored = _Stored(path, "hdf5", about, reading.fields, allowance)
    if not is_described:
        about = minari_details.read_root_attributes(path)
    names = episode_names(file, "episode_")
    _warn_of_missing([name.removeprefix("episode_") for name in names], about, reading)
    for text in own.get("missing", ()):
        reading.note(f"it was saved incomplete: {text}")
    source = _source(stored, about)
    keys = (*_NEEDED, EXTRAS) if own.get("extras") else _NEEDED

    def episode(name: str) -> Episodes:
        columns = stored.hdf5_columns(file, name, keys, allowance)
        part = _episode(name, columns, source, name)
        return dataclasses.replace(part, missing=tuple(own.get("missing", ())))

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
    names = episode_names((path.name for path in folder.iterdir() if path.is_dir()), "")
    if len(names) > (total := about.get("total_episodes", len(names))):
        raise ValueError(f"it holds {len(names)} episodes, but {METADATA} says {total!r}.")
    names = [name for name in names if _is_downloaded(folder / name)]
    allowance = Allowance(f for name in names for f in (folder / name).iterdir() if f.is_file())
    stored = _Stored(folder / METADATA, kind, about, reading.fields, allowance)
    _warn_of_missing(names, {"total_episodes": total}, reading)
    source = _source(stored, about)

    def episode(name: str) -> Episodes:
        columns = stored.arrow_columns(name, _NEEDED, allowance)
        return _episode(f"episode {name}", columns, source, name)

    return each(episode, names)


class _Stored:
    """A data set's episodes as its files have them. It holds no file open, so `save` can come back.

    Args:
        path: The file that Minari rewrites with any episode: the HDF5 file, or else metadata.json.
    """

    def __init__(
        self, path: Path, kind: str, about: dict[str, Any], fields: Fields, allowance: Allowance
    ) -> None:
        self.path = Path(os.path.abspath(path))
        self._kind = kind
        self._shapes = {key: spaces.parse(entry, about.get(entry)) for key, entry in SPACES.items()}
        self._has_extras = bool(about.get(OWN, {}).get("extras"))
        self._fields = fields
        self._unspent = copy.copy(allowance)
        self._stamp = _stamp(self.path)

    def hdf5_columns(
        self, file: Hdf5, name: str, keys: Collection[str], allowance: Allowance
    ) -> dict[str, PyTree]:
        """Returns those of the columns `keys` that the episode has."""
        columns = {}
        for key in keys:
            path = f"{name}/{key}"
            if path not in file:
                continue
            if key == "observations" and "obs" in self._fields:
                picked = _pruned(file.forward(path), self._fields)
                columns[key] = jax.tree.map(lambda column: column.whole(), picked)
            else:
                columns[key] = file[path]
        return self._restored(name, columns, allowance)

    def arrow_columns(
        self, name: str, keys: Collection[str], allowance: Allowance
    ) -> dict[str, PyTree]:
        """Returns those of the columns `keys` that the episode has."""
        table = arrow.read_table(self.path.parent / name, self._kind, list(keys), allowance)
        columns = {}
        for key in table.column_names:
            path = f"episode {name}/{key}"
            if key != "observations":  # Every column has T + 1 rows, and here the last is padding.
                columns[key] = arrow.to_tree(path, table[key][:-1])
            elif "obs" in self._fields:
                columns[key] = _pruned(arrow.to_tree(path, table[key]), self._fields)
            else:
                columns[key] = arrow.to_tree(path, table[key])
        return self._restored(f"episode {name}", columns, allowance)

    def reopen(self) -> ReadOriginal:
        """Returns a function that reads the rest of each episode, under one limit on their size."""
        return functools.partial(self._original, copy.copy(self._unspent))

    def _original(self, allowance: Allowance, name: str, keys: Collection[str]) -> Original:
        import h5py

        original = Original()
        with minari_details.noting_failure(original, "infos, seeds and 64-bit values"):
            if _stamp(self.path) != self._stamp:
                raise ValueError("its files have changed or gone since they were read.")
            if self._kind == "hdf5":
                with h5py.File(self.path, "r") as opened:
                    file = Hdf5(opened, allowance)
                    columns = self.hdf5_columns(file, name, keys, allowance)
                    minari_details.add_from_hdf5(
                        original, file, opened[name], name, self._has_extras
                    )
            else:
                columns = self.arrow_columns(name, keys, allowance)
                folder = self.path.parent / name
                minari_details.add_from_arrow(original, folder, self._kind, allowance)
            if "truncations" in columns:  # The steps do not depend on it, so it is unchecked.
                rows = len(columns["terminations"])
                _columns.flags(f"{name}/truncations", columns["truncations"], rows)
            else:  # One of the flags alone might leave the episode with neither.
                columns.pop("terminations", None)
            original.columns = columns
        return original

    def _restored(
        self, name: str, columns: dict[str, PyTree], allowance: Allowance
    ) -> dict[str, PyTree]:
        return columns | {
            key: spaces.restore(f"{name}/{key}", columns[key], shape, allowance)
            for key, shape in self._shapes.items()
            if key in columns
        }


def _stamp(path: Path) -> tuple[int, int] | None:
    """Returns what changes when a file is written."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _source(stored: _Stored, about: dict[str, Any]) -> Source:
    name = str(about.get("dataset_id", stored.path.name))
    described = {key: value for key, value in about.items() if key not in ABOUT_FILES}
    return Source(name, described, stored.reopen)


def _read_own(about: dict[str, Any]) -> dict[str, Any]:
    """Returns what `save` noted, or nothing if Minari wrote the data set."""
    own: dict[str, Any] = about.get(OWN, {})
    if own and own.get("version") != VERSION:
        raise ValueError("a later release wrote it. Upgrade jaxreplay.")
    if own and (lacking := {"steps", "rows", "returns", "has_rewards", "extras"} - own.keys()):
        raise ValueError(f"its {METADATA} lacks {OWN}/{min(lacking)}.")
    missing = own.get("missing", [])
    if not isinstance(missing, list) or not all(isinstance(text, str) for text in missing):
        raise ValueError(f"{OWN}/missing in its {METADATA} is not a list of sentences.")
    return own


def _is_downloaded(episode: Path) -> bool:
    """Whether an episode's folder has its tables, and no placeholder for one."""
    ignored = ("_", ".", METADATA)
    tables = [f for f in episode.iterdir() if f.is_file() and not f.name.startswith(ignored)]
    return bool(tables) and all(map(metadata.is_downloaded, tables))


def _warn_of_missing(numbers: list[str], about: dict[str, Any], reading: Reading) -> None:
    if len(numbers) < (total := about.get("total_episodes", 0)):
        missing = set(range(min(total, 10**6))) - set(map(int, numbers))
        counts = f"{total - len(numbers):,} of {total:,}"
        reading.warn_missing(f"it lacks {counts} episodes: {ranges(missing)}.")


def _pruned(observations: PyTree, fields: Fields) -> PyTree:
    """Returns only the picked parts of a `Dict` observation."""
    present = dict(minari_details.by_path({"observations": observations}))
    return nest("obs", {name: present[name] for name in fields.pick("obs", list(present))})


def _as_logged(parts: Parts, own: dict[str, Any], count: int) -> Parts:
    """Gives back the rows and returns that `save` noted."""
    returns, rows = np.array(own["returns"], np.float64), own["rows"] - own["steps"]
    for i, (name, part) in enumerate(parts, 1):
        # Rows and episodes that gave no step are counted with the last.
        share = returns[i - 1 : None if i == count else i]
        logged = part.rows + rows * (i == count)
        has_rewards = own["has_rewards"]
        yield name, dataclasses.replace(part, returns=share, rows=logged, has_rewards=has_rewards)


def _episode(name: str, columns: dict[str, PyTree], source: Source, stored_as: str) -> Episodes:
    if missing := [key for key in _NEEDED if key not in columns]:
        raise ValueError(f"{name} lacks {', '.join(missing)}.")
    rows = _columns.count_rows(f"{name}/rewards", columns["rewards"])
    obs = _columns.fields(f"{name}/observations", columns["observations"], rows + 1)
    if (extras := columns.get(EXTRAS)) is not None:
        extras = _columns.fields(f"{name}/{EXTRAS}", extras, rows + 1)
    last = np.arange(rows) == rows - 1
    episode = split(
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
    steps = episode.steps
    held = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    narrowed = [key for key in held if _dtypes(held[key]) != _dtypes(columns[key])]
    # A last step has exactly one flag, where Minari may have set both or neither.
    origin = Origin(source, stored_as, checksums(steps), inexact=(*narrowed, *_FLAGS))
    return dataclasses.replace(episode, _origins=(origin,))


def _dtypes(columns: PyTree) -> list[np.dtype]:
    return [column.dtype for column in jax.tree.leaves(columns)]
