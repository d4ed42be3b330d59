"""What checkpoints, journals and disk storage need of a file system."""

import errno
import io
import os
import weakref
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def local_path(path: PathLike) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(
            f"{path} is not a local path. For an object store, put saving.to_arrays(buffer, state) "
            "into an Orbax checkpoint of your own."
        )
    return Path(path).expanduser().absolute()


def make_folder(path: Path) -> None:
    """Makes a folder and its parents, and syncs them so that they survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, at: int, data: Any) -> int:
    """Writes all these bytes, and returns the offset after them."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, at)
        rest, at = rest[written:], at + written
    return at


def flush(descriptor: int) -> None:
    import fcntl  # Here, since Windows has none, and can use the rest of the library.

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
    """Locked until it is closed, or its process dies. A forked process gets it closed.

    NFS shares only locks on files between hosts, and an exclusive lock only if the file is open for
    writing. So the file is opened for writing, unless `shared`.
    """

    def __init__(self, path: Path, *, shared: bool = False, wait: bool = True) -> None:
        import fcntl

        def create(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_CREAT, 0o666)

        self._pid = os.getpid()
        super().__init__(path, "r" if shared else "r+", opener=create)
        _OPEN.add(self)
        try:
            self._flock((fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB * (not wait))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        import fcntl

        # A child shares the lock until it has closed its copy, and must not release it.
        if not self.closed and os.getpid() == self._pid:
            self._flock(fcntl.LOCK_UN)
        super().close()

    def _flock(self, operation: int) -> None:
        import fcntl

        try:
            fcntl.flock(self, operation)
        except OSError as error:
            # Some cluster file systems have no locks. Saving without one beats not saving.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise


_OPEN: weakref.WeakSet[LockedFile] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: list(map(LockedFile.close, list(_OPEN))))
