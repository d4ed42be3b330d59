"""The archives of policies and models: NumPy arrays under a JSON header, with no pickle."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._common.disk import replace_atomically
from jaxreplay_agents._base.errors import InputError

# What reading raises where an archive's header and arrays do not fit together.
MISFITS = (ArithmeticError, AttributeError, KeyError, TypeError, ValueError)


def write_archive(path: Path, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    with replace_atomically(path) as file:
        np.savez(file, header=np.array(json.dumps(header)), **arrays)


def read_archive(path: Path, form: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file of this format, in any version of it."""
    unreadable = InputError(f"{path} is not a {form.replace('-', ' ')}, or it is damaged.")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as npz:
            arrays = dict(npz)
        header = json.loads(str(arrays.pop("header")))
    except (EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable from error
    if not isinstance(header, dict) or header.get("format") != form:
        raise unreadable
    return header, arrays


def is_archive(path: Path, form: str) -> bool:
    """Whether jaxreplay wrote this file, in any version of the format."""
    with contextlib.suppress(InputError, OSError):
        return path.is_file() and bool(read_archive(path, form))
    return False


@contextlib.contextmanager
def as_damaged(path: Path) -> Iterator[None]:
    """Around code that interprets an archive's header and arrays."""
    try:
        yield
    except MISFITS as error:
        raise InputError(f"{path} is damaged: its arrays do not match its header.") from error


def remove_matching(folder: Path, pattern: str) -> None:
    """Removes the files that match, and then the folders that this has emptied, up to `folder`."""
    for path in list(folder.glob(pattern)):
        path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents:
            with contextlib.suppress(OSError):  # It holds other files.
                (folder / parent).rmdir()
