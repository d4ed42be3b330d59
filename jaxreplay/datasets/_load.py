"""Finds each file's format, and names the file in every error."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from jaxreplay._base import checks
from jaxreplay.datasets import _d3rlpy, _minari, _table
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes, join, with_steps
from jaxreplay.datasets._hdf5 import Hdf5
from jaxreplay.datasets._npz import Npz

AnyPath = str | os.PathLike[str]


def load(paths: AnyPath | Iterable[AnyPath], *, time_limit: int | None = None) -> Episodes:
    """The episodes in one or more Minari folders, or D4RL, d3rlpy or NPZ files, in that order.

    The format is told from the contents. No episode spans two files, and nothing is unpickled.

    Args:
        time_limit: The environment's limit on an episode's steps, for files with one row a step
            that do not flag it. An episode is truncated there. An earlier end that the file gives
            no reason for is then a termination; without this it counts as truncated. It has no
            effect on a file that flags a time limit itself.

    Raises:
        ValueError: If a file cannot be read, holds a bad value, points to other files, or would
            unpack to more than 256 MiB plus 2,000 times its size. The message names the cause.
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
        except MemoryError as error:
            raise ValueError(f"{path}: it is damaged, or does not fit in memory.") from error
        except Exception as error:  # On damage, the libraries that parse raise almost any type.
            raise ValueError(f"{path}: it is damaged ({' '.join(str(error).split())}).") from error
    if not parts:
        raise ValueError("paths is empty. Give at least one file.")
    return join(parts)


def _read(path: Path, time_limit: int | None) -> Episodes:
    import h5py

    if path.is_dir():
        folder = path / "data" if (path / "data").is_dir() else path
        if (folder / _minari.MAIN_FILE).is_file():
            return _read(folder / _minari.MAIN_FILE, time_limit)
        if (folder / _minari.METADATA).is_file():
            return _minari.read_arrow(folder)
        raise ValueError("this is a folder, and not a Minari data set: it has no metadata.json.")

    allowance = Allowance([path])
    if not path.is_file():
        raise ValueError("this is a pipe or a device, and not a file.")
    with path.open("rb") as stream:
        if stream.read(2) == b"PK":
            with zipfile.ZipFile(stream) as archive:
                return _table.read(Npz(archive, allowance), time_limit)
    if not h5py.is_hdf5(path):
        raise ValueError("this is not an HDF5 or NPZ file, nor a Minari folder.")
    with h5py.File(path, "r") as opened:
        file = Hdf5(opened, allowance)
        if _minari.episode_names(file, "episode_"):
            return _minari.read_hdf5(file, path, allowance)
        if "num_episodes" in file and "columns" in file:
            return _d3rlpy.read(file)
        return _table.read(file, time_limit)
