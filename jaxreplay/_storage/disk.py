"""Items in files, a column for each field.

Reads go through a memory map. Writes do not, since a full disk would then kill the process.
"""

import contextlib
import errno
import functools
import mmap
import os
import re
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxreplay._common.disk import (
    LockedFile,
    PathLike,
    local_path,
    preallocate,
    require_posix,
    require_room,
    write_at,
)
from jaxreplay._storage.host import Column, Columns, Place, aligned, gather
from jaxreplay._storage.storage import Maker

_LOCK = "jaxreplay-storage.lock"
_SEAL = b"\xff"
_ROWS = re.compile(r"jaxreplay-rows-\d+")


@dataclass(frozen=True)
class DiskStorage(Place):
    """For `Stateful(storage=)`: keeps the items in memory-mapped files in the folder `path`.

    This is working space, and `save` is what lasts. The `Stateful` reserves room for its whole
    capacity, and locks the folder. Once it is collected, or the process ends, the files go.

    Making the `Stateful` raises `BlockingIOError` if another has the folder, `FileExistsError` if
    other things are in it, and `OSError` if the disk lacks the room.
    """

    path: PathLike

    _can_be_copied = False

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ValueError(f"path must name a folder, but is {self.path!r}.")

    def _open(self) -> Maker:
        return functools.partial(Columns, _Folder(local_path(self.path)).column)


class _Folder:
    """Each of its columns keeps it alive."""

    def __init__(self, path: Path) -> None:
        require_posix("DiskStorage")
        path.mkdir(parents=True, exist_ok=True)
        if others := [n for n in os.listdir(path) if n != _LOCK and not _ROWS.fullmatch(n)]:
            message = f"DiskStorage needs a folder of its own, but {min(others)!r} is in this one"
            raise FileExistsError(errno.EEXIST, message, str(path))
        try:
            self._lock = LockedFile(path / _LOCK, wait=False)
        except BlockingIOError as error:
            message = "Another Stateful keeps its items in this folder"
            raise BlockingIOError(error.errno, message, str(path)) from None
        self.path, self._files = path, list[int]()
        self._unreserved = 0  # The bytes of all files for which the system keeps no room.
        self._leave = weakref.finalize(self, _leave, path, self._lock, self._files)
        _clear(path)

    def column(self, rows: int, width: int) -> Column:
        try:
            name = self.path / f"jaxreplay-rows-{len(self._files)}"
            self._files.append(file := os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
            os.ftruncate(file, rows * width)
            if not preallocate(file, 0, rows * width):
                self._unreserved += rows * width
                require_room(self.path, self._unreserved)
            return _File(self, file, rows, width)
        except OSError as error:
            self._leave()
            message = f"{error.strerror}, for a field that needs {rows * width:,} bytes"
            raise OSError(error.errno, message, str(self.path)) from None


class _File(Column):
    """The file ends in a seal, in the spare last row. Truncating the file breaks the seal.

    Its size would not always tell, since a file can grow again, with zeros in place of its rows.
    """

    def __init__(self, folder: _Folder, file: int, rows: int, width: int) -> None:
        super().__init__(width)
        self._folder = folder
        self._file = file
        self._seal_at = rows * width - len(_SEAL)
        write_at(file, self._seal_at, _SEAL)
        memory = mmap.mmap(file, 0, access=mmap.ACCESS_READ)
        self._rows = np.frombuffer(memory, np.uint8).reshape(rows, width)

    def check(self) -> None:
        if os.pread(self._file, len(_SEAL), self._seal_at) != _SEAL:
            raise OSError(
                errno.EIO,
                "A file of this DiskStorage was truncated, so its items are lost. Make a "
                "Stateful in another folder, and load a checkpoint",
                str(self._folder.path),
            )

    def get(self, slot: np.ndarray) -> np.ndarray:
        self.check()  # Touching a mapped page beyond the file's end would kill the process.
        rows = self._read(slot)
        self.check()  # The file may have been cut during the read.
        rows[slot == len(self._rows) - 1, -len(_SEAL) :] = 0
        return rows

    def _read(self, slot: np.ndarray) -> np.ndarray:
        if (np.diff(slot) != 1).any():
            return gather(self._rows, slot)
        # One run is read directly, so that a pass over all rows leaves none of them mapped.
        rows = aligned((len(slot), self.width), np.uint8)
        if os.preadv(self._file, [rows.data], int(slot[0]) * self.width) != rows.nbytes:
            self.check()
            return gather(self._rows, slot)
        return rows

    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        starts = np.flatnonzero(np.diff(slot, prepend=-2) != 1).tolist()
        try:
            for start, stop in zip(starts, [*starts[1:], None], strict=True):
                write_at(self._file, int(slot[start]) * self.width, rows[start:stop].reshape(-1))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._folder.path)) from None


def _clear(path: Path) -> None:
    for name in filter(_ROWS.fullmatch, os.listdir(path)):
        os.unlink(path / name)


def _leave(path: Path, lock: LockedFile, files: list[int]) -> None:
    if lock.closed:  # In a forked process.
        return
    with lock, contextlib.suppress(OSError):
        for file in files:
            os.close(file)
        # The folder may have been deleted, and made anew for another user.
        if os.path.samestat(os.fstat(lock.fileno()), os.stat(path / _LOCK)):
            _clear(path)
