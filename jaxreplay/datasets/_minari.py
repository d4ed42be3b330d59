"""Minari data sets. An episode of T steps has T + 1 observations."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, gather, split
from jaxreplay.datasets._hdf5 import read_tree

_COLUMNS = ("observations", "actions", "rewards", "terminations")


def episode_names(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in order of that number."""
    found = [name for name in names if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(found, key=lambda name: int(name.removeprefix(prefix)))


def read_hdf5(file: Mapping[str, Any]) -> Episodes:
    """Reads an open `main_data.hdf5`."""

    def episode(name: str) -> Episodes:
        group = file[name]
        return _episode(name, {key: read_tree(group[key]) for key in _COLUMNS if key in group})

    return gather(episode, episode_names(file, "episode_"))


def read_arrow(folder: Path) -> Episodes:
    """Reads a `data` folder, which has a folder of Arrow or Parquet files for each episode."""
    import pyarrow.dataset

    metadata = json.loads((folder / "metadata.json").read_bytes())
    if not isinstance(metadata, dict):
        raise ValueError("its metadata.json is not a Minari data set's.")
    kind = "parquet" if metadata.get("data_format") == "parquet" else "arrow"
    spaces = {key: json.loads(metadata.get(f"{key[:-1]}_space") or "{}") for key in _COLUMNS}

    def episode(name: str) -> Episodes:
        table = pyarrow.dataset.dataset(
            folder / name, format=kind, ignore_prefixes=["_", ".", "metadata.json"]
        ).to_table()
        # Every column has T + 1 rows. Except in the observations, the last is padding.
        columns = {
            key: _decode((table if key == "observations" else table[:-1])[key], spaces[key])
            for key in _COLUMNS
            if key in table.column_names
        }
        return _episode(name, columns)

    names = episode_names((path.name for path in folder.iterdir()), "")
    if len(names) != metadata.get("total_episodes", len(names)):
        raise ValueError(
            f"it holds {len(names)} episodes, but metadata.json says {metadata['total_episodes']}."
        )
    return gather(episode, names)


def _decode(column: Any, space: dict[str, Any]) -> PyTree:
    """An Arrow column as arrays. Only the space knows a box's shape, and a tuple from a dict."""
    import pyarrow.compute

    if pyarrow.types.is_struct(column.type):
        parts = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        subspaces = space.get("subspaces", {})
        if isinstance(subspaces, list):
            return tuple(_decode(parts[str(i)], subspace) for i, subspace in enumerate(subspaces))
        return {name: _decode(part, subspaces.get(name, {})) for name, part in parts.items()}
    rows = len(column)
    while hasattr(column.type, "value_type"):
        column = pyarrow.compute.list_flatten(column)
        space = {"shape": [-1]} | space
    values = column.to_numpy()
    return values.reshape(rows, *space.get("shape", ())) if values.dtype != object else values


def _decompress(column: np.ndarray) -> np.ndarray:
    """Minari saves each frame of an image space as the bytes of a JPEG file."""
    from PIL import Image

    def is_jpeg(row: Any) -> bool:
        data = bytes(row) if isinstance(row, bytes | np.ndarray) else b""
        return data.startswith(b"\xff\xd8\xff\xe0\x00\x10JFIF")

    if not column.ndim or not any(map(is_jpeg, column[:1])):
        return column
    return np.array([Image.open(io.BytesIO(row), formats=["JPEG"]) for row in column])


def _episode(name: str, columns: dict[str, PyTree]) -> Episodes:
    if missing := [key for key in _COLUMNS if key not in columns]:
        raise ValueError(f"{name} lacks {', '.join(missing)}.")
    rows = _columns.count_rows(f"{name}/rewards", columns["rewards"])
    columns = jax.tree.map(_decompress, columns)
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
