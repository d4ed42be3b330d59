"""Items in files, a column for each field.

Reads go through a memory map. Writes do not, since a full disk would then kill the process.
"""

import contextlib
import errno
import functools
import itertools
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
from jaxreplay._storage.columns import Column, ColumnStorage, aligned_array, gather_aligned
from jaxreplay._storage.storage import StorageConfig, StorageFactory

_LOCK = "jaxreplay-storage.lock"
_END_MARK = b"\xff"
_COLUMN_NAME = re.compile(r"jaxreplay-rows-\d+")


@dataclass(frozen=True)
class DiskStorage(StorageConfig):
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

    def _open(self) -> StorageFactory:
        folder = _Folder(local_path(self.path))
        return functools.partial(ColumnStorage, folder.make_column)


class _Folder:
    """A locked folder of column files. Each column keeps it alive, and then the files go."""

    def __init__(self, path: Path) -> None:
        require_posix("DiskStorage")
        path.mkdir(parents=True, exist_ok=True)
        others = [name for name in os.listdir(path) if not _is_ours(name)]
        if others:
            message = f"DiskStorage needs a folder of its own, but {min(others)!r} is in this one"
            raise FileExistsError(errno.EEXIST, message, str(path))
        try:
            self._lock = LockedFile(path / _LOCK, wait=False)
        except BlockingIOError as error:
            message = (
                "Another Stateful keeps its items in this folder. Choose another folder, or let go "
                "of that Stateful with del"
            )
            raise BlockingIOError(error.errno, message, str(path)) from None
        self.path = path
        self._descriptors: list[int] = []
        self._unreserved = 0  # The bytes of all files for which the system keeps no room.
        self._release = weakref.finalize(self, _release, path, self._lock, self._descriptors)
        # At exit the files are deleted but stay open, since a later handler may still save them.
        self._release.atexit = False
        weakref.finalize(self, _delete_own_columns, path, self._lock)
        _delete_columns(path)  # A process that was killed may have left some.

    def make_column(self, num_rows: int, width: int) -> Column:
        """Returns a column in a new file. If there is no room for it, the folder is released."""
        size = num_rows * width
        try:
            name = self.path / f"jaxreplay-rows-{len(self._descriptors)}"
            descriptor = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            self._descriptors.append(descriptor)
            os.ftruncate(descriptor, size)
            if not preallocate(descriptor, 0, size):
                self._unreserved += size
                require_room(self.path, self._unreserved)
            return _FileColumn(self, descriptor, num_rows, width)
        except OSError as error:
            self._release()
            message = f"{error.strerror}, for a field that needs {size:,} bytes"
            raise OSError(error.errno, message, str(self.path)) from None


class _FileColumn(Column):
    """A column in a file. Its spare last row ends in a mark, which truncating the file destroys.

    Its size would not always tell, since a file can grow again, with zeros in place of its rows.
    """

    def __init__(self, folder: _Folder, descriptor: int, num_rows: int, width: int) -> None:
        super().__init__(width)
        self._folder = folder
        self._descriptor = descriptor
        self._mark_offset = num_rows * width - len(_END_MARK)
        write_at(descriptor, self._mark_offset, _END_MARK)
        memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self._rows = np.frombuffer(memory, np.uint8).reshape(num_rows, width)

    def check(self) -> None:
        if os.pread(self._descriptor, len(_END_MARK), self._mark_offset) != _END_MARK:
            raise OSError(
                errno.EIO,
                "A file of this DiskStorage was truncated, so its items are lost. Make a "
                "Stateful in another folder, and load a checkpoint",
                str(self._folder.path),
            )

    def get(self, slot: np.ndarray) -> np.ndarray:
        self.check()  # Touching a mapped page beyond the file's end would kill the process.
        rows = self._read(slot)
        self.check()  # The file may have been truncated during the read.
        is_spare_row = slot == len(self._rows) - 1
        rows[is_spare_row, -len(_END_MARK) :] = 0
        return rows

    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        # Each range of consecutive slots takes one write. No slot follows -2, so row 0 starts one.
        starts = np.flatnonzero(np.diff(slot, prepend=-2) != 1).tolist()
        try:
            for start, stop in itertools.pairwise([*starts, len(slot)]):
                offset = int(slot[start]) * self.width
                write_at(self._descriptor, offset, rows[start:stop].reshape(-1))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._folder.path)) from None

    def _read(self, slot: np.ndarray) -> np.ndarray:
        if (np.diff(slot) != 1).any():
            return gather_aligned(self._rows, slot)
        # Consecutive slots are read directly, so that a pass over all rows leaves none mapped.
        rows = aligned_array((len(slot), self.width), np.uint8)
        bytes_read = os.preadv(self._descriptor, [rows.data], int(slot[0]) * self.width)
        if bytes_read != rows.nbytes:
            self.check()
            return gather_aligned(self._rows, slot)
        return rows


def _is_ours(name: str) -> bool:
    return name == _LOCK or _COLUMN_NAME.fullmatch(name) is not None


def _delete_columns(path: Path) -> None:
    for name in filter(_COLUMN_NAME.fullmatch, os.listdir(path)):
        os.unlink(path / name)


def _delete_own_columns(path: Path, lock: LockedFile) -> None:
    if lock.closed:  # The folder was released, or this is a fork and the files are its parent's.
        return
    with contextlib.suppress(OSError):
        # The folder may have been deleted, and made anew for another user.
        if os.path.samestat(os.fstat(lock.fileno()), os.stat(path / _LOCK)):
            _delete_columns(path)


def _release(path: Path, lock: LockedFile, descriptors: list[int]) -> None:
    """Closes and deletes a folder's columns, and unlocks it."""
    if lock.closed:  # This is a forked process, and the files are its parent's.
        return
    with lock, contextlib.suppress(OSError):
        for descriptor in descriptors:
            os.close(descriptor)
        _delete_own_columns(path, lock)
