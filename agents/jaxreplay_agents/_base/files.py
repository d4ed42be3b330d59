"""Reads and writes the archives of policies and models: NumPy arrays under a JSON header."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._common.disk import PathLike, replace_atomically
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError

# Reading raises one of these where an archive's header and arrays do not fit together.
MISMATCH_ERRORS = (ArithmeticError, AttributeError, KeyError, TypeError, ValueError)


def write_archive(path: Path, header: JsonObject, arrays: dict[str, np.ndarray]) -> None:
    """Writes an archive, which has no pickle. It replaces any file at `path` atomically."""
    with replace_atomically(path) as file:
        entries: dict[str, Any] = {"header": np.array(json.dumps(header)), **arrays}
        np.savez(file, **entries)


def read_archive(path: Path, format_name: str) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """Returns the header and the arrays of a file of this format, in any version of it."""
    unreadable = InputError(f"{path} is not a {format_name.replace('-', ' ')}, or it is damaged.")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as npz:
            arrays = dict(npz)
        header = json.loads(str(arrays.pop("header")))
    except (EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable from error
    if not isinstance(header, dict) or header.get("format") != format_name:
        raise unreadable
    return header, arrays


def is_archive(path: Path, format_name: str) -> bool:
    """Returns whether jaxreplay wrote this file, in any version of the format."""
    try:
        if not path.is_file():
            return False
        read_archive(path, format_name)
    except (InputError, OSError):
        return False
    return True


@contextlib.contextmanager
def as_damaged(path: Path) -> Iterator[None]:
    """Calls the archive damaged if the block fails to interpret its header and arrays."""
    try:
        yield
    except MISMATCH_ERRORS as error:
        raise InputError(f"{path} is damaged: its arrays do not match its header.") from error


def remove_matching(folder: Path, pattern: str) -> None:
    """Removes the files that match, and then the folders that this has emptied, up to `folder`."""
    for path in list(folder.glob(pattern)):
        path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents:
            with contextlib.suppress(OSError):  # It holds other files.
                (folder / parent).rmdir()


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Returns one path, or several, as a list."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return [Path(path) for path in paths]
