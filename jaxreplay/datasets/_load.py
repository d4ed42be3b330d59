"""Finds each file's format, and names the file in every error."""

import os
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxreplay._base import checks
from jaxreplay.datasets import _d3rlpy, _minari, _table
from jaxreplay.datasets._episodes import Episodes, join, with_steps

AnyPath = str | os.PathLike[str]

# What h5py, PyArrow and NumPy raise on a damaged file, besides `ValueError`.
_DAMAGE = (OSError, EOFError, KeyError, RuntimeError, TypeError, zipfile.BadZipFile, zlib.error)


def load(paths: AnyPath | Iterable[AnyPath], *, time_limit: int | None = None) -> Episodes:
    """The episodes in one or more Minari folders, or D4RL, d3rlpy or NPZ files, in that order.

    The format is told from the contents. No episode spans two files, and nothing is unpickled.

    Args:
        time_limit: The environment's limit on an episode's steps, for D4RL and NPZ files that do
            not flag it. An episode is truncated there. An earlier end that the file gives no
            reason for is then a termination; without this it counts as truncated.

    Raises:
        ValueError: If a file cannot be read or holds a bad value. The message names both.
    """
    if time_limit is not None:
        time_limit = checks.whole_number("time_limit", time_limit)
    parts = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if str(path) in parts:
            raise ValueError(f"{path} is given twice.")
        try:
            parts[str(path)] = with_steps(_read(path.expanduser(), time_limit))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        except FileNotFoundError as error:
            raise ValueError(f"{path}: no such file.") from error
        except PermissionError as error:
            raise ValueError(f"{path}: permission to read it is denied.") from error
        except _DAMAGE as error:
            raise ValueError(f"{path}: it is damaged ({' '.join(str(error).split())}).") from error
    if not parts:
        raise ValueError("paths is empty. Give at least one file.")
    return join(parts)


def _read(path: Path, time_limit: int | None) -> Episodes:
    import h5py

    if path.is_dir():
        folder = path / "data" if (path / "data").is_dir() else path
        if (folder / "main_data.hdf5").exists():
            return _read(folder / "main_data.hdf5", time_limit)
        if (folder / "metadata.json").exists():
            return _minari.read_arrow(folder)
        raise ValueError("this is a folder, and not a Minari data set: it has no metadata.json.")

    with path.open("rb") as stream:
        if stream.read(2) == b"PK":
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                return _table.read(archive, time_limit)
    if not h5py.is_hdf5(path):
        raise ValueError("this is not an HDF5 or NPZ file, nor a Minari folder.")
    with h5py.File(path, "r") as file:
        if _minari.episode_names(file, "episode_"):
            return _minari.read_hdf5(file)
        if "num_episodes" in file and "columns" in file:
            return _d3rlpy.read(file)
        return _table.read(file, time_limit)
