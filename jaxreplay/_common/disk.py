"""Writes files so that they survive a crash, reserves room for them, and locks them."""

import contextlib
import errno
import io
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

PathLike = str | os.PathLike[str]
Bytes = Any  # Anything with the buffer protocol, which has no type before Python 3.12.

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_ZEROS_AT_ONCE = 2**20


def local_path(path: PathLike) -> Path:
    """Returns the absolute path, with `~` expanded. Raises for a URL."""
    if "://" in os.fspath(path):
        raise ValueError(
            f"{path} is not a local path. For an object store, put saving.to_arrays(buffer, state) "
            "into an Orbax checkpoint of your own."
        )
    return Path(path).expanduser().absolute()


def require_posix(feature: str) -> None:
    """Raises where files cannot be read by offset, or replaced while they are open."""
    if not hasattr(os, "pread"):
        raise OSError(errno.ENOTSUP, f"{feature} needs a POSIX system, such as Linux or macOS")


def make_folder(path: Path) -> None:
    """Makes a folder and its parents, and syncs them so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    is_windows = _fcntl() is None  # It syncs only files, and only those that are open for writing.
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def rename_durably(draft: Path, path: Path) -> None:
    """Gives a finished file or folder its name. After a power cut, that is the old or the new."""
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` if the block succeeds, and is removed otherwise."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
        rename_durably(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_at(descriptor: int, offset: int, data: Bytes) -> int:
    """Writes all these bytes, and returns the offset after them."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest = rest[written:]
        offset += written
    return offset


def preallocate(descriptor: int, start: int, size: int) -> bool:
    """Reserves the disk's room for part of a file. Returns False if this system cannot."""
    if not hasattr(os, "posix_fallocate"):  # macOS and Windows have none.
        return False
    try:
        os.posix_fallocate(descriptor, start, size)
    except OSError as error:
        if error.errno in _UNSUPPORTED:  # As on ZFS, and some network file systems.
            return False
        raise
    return True


def require_room(path: Path, size: int) -> None:
    """Raises unless the disk that holds `path` now has so many bytes free."""
    if shutil.disk_usage(path).free < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def grow(file: io.FileIO, size: int) -> None:
    """Makes a file at least this long, on room that is really there. Raises if there is none."""
    start = file.seek(0, os.SEEK_END)
    missing = size - start
    if missing <= 0 or preallocate(file.fileno(), start, missing):
        return
    require_room(Path(file.name).parent, missing)  # A disk that compresses keeps no room for zeros.
    while missing:
        missing -= file.write(bytes(min(missing, _ZEROS_AT_ONCE)))


def sync_descriptor(descriptor: int) -> None:
    """Waits until the bytes of an open file are on the disk."""
    fcntl = _fcntl()
    # On macOS, `fsync` stops at the drive's cache. Some network file systems have nothing more.
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


class LockedFile(io.FileIO):
    """A file that is locked until it is closed, or its process dies. A fork gets it closed.

    NFS shares only locks on files between hosts, and an exclusive lock only if the file is open for
    writing. So the file is opened for writing, unless `shared`. Where there are no locks, as on
    Windows, it is only opened. So nothing may rely on the lock alone.
    """

    def __init__(self, path: Path, *, shared: bool = False, wait: bool = True) -> None:
        def create(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_CREAT, 0o666)

        self._pid = os.getpid()
        super().__init__(path, "r" if shared else "r+", opener=create)
        _OPEN.add(self)
        try:
            self._flock("LOCK_SH" if shared else "LOCK_EX", wait=wait)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        # A child shares the lock until it has closed its copy, and must not release it.
        if not self.closed and os.getpid() == self._pid:
            self._flock("LOCK_UN")
        super().close()

    def _flock(self, operation: str, *, wait: bool = True) -> None:
        fcntl = _fcntl()
        if fcntl is None:
            return
        try:
            fcntl.flock(self, getattr(fcntl, operation) | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            # Some cluster file systems have no locks. Saving without one beats not saving.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise


def _fcntl() -> Any:
    """Returns the `fcntl` module, or None on Windows, which lacks it."""
    try:
        import fcntl
    except ImportError:
        return None
    return fcntl


def _close_all() -> None:
    for file in list(_OPEN):
        file.close()


_OPEN: weakref.WeakSet[LockedFile] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
