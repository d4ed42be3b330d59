"""A folder that holds one set of arrays, which is replaced atomically and checked when read.

The arrays are written to a new subfolder. Once they are on the disk, a rename of the manifest
switches to them, and only then are the old ones deleted.

A lock serializes saves, but not every file system has locks. So a save creates its draft manifest
before its subfolder, and a subfolder's draft is always deleted before the subfolder is. By then the
rename has either happened, which the manifest shows, or can no longer happen.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._common import disk
from jaxreplay._common.signals import SignalsHeld
from jaxreplay._common.threads import map_in_threads
from jaxreplay.saving import _arrays, _metadata
from jaxreplay.saving._metadata import Metadata
from jaxreplay.saving._processes import ProcessGroup

MANIFEST = "jaxreplay-checkpoint.json"
_LOCK = "jaxreplay-checkpoint.lock"
_SERVER_LOCK = "jaxreplay-server.lock"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")
_DRAFT = re.compile(rf"{re.escape(MANIFEST)}(\.{_ARRAYS.pattern})?\.tmp")

Checksums = dict[str, list[Any]]  # The size and the digest of each file, by its path.


def write(path: Path, metadata: Metadata, arrays: dict[str, Any]) -> None:
    """Replaces the folder's arrays and metadata. Each process that holds them must call it."""
    processes = ProcessGroup.holding(arrays)
    with contextlib.ExitStack() as on_exit:
        subfolder = processes.run_on_first(lambda: _begin(path, on_exit))
        try:
            processes.run_on_each(lambda: _arrays.write(path / subfolder, arrays, processes))
            files = _checksums(path / subfolder, processes, sync=True)
            manifest = metadata | {"arrays": subfolder, "files": files}
            processes.run_on_first(lambda: _commit(path, manifest, arrays))
        except OSError as error:
            is_undone = (
                not _draft(path, subfolder).exists() and _current_subfolder(path) != subfolder
            )
            if not is_undone:
                raise
            message = "Another save to this folder ran at the same time, and undid this one"
            raise OSError(errno.EBUSY, message, str(path)) from error


def _begin(path: Path, on_exit: contextlib.ExitStack) -> str:
    """Locks the folder until `on_exit` closes, and returns the name of a new, empty subfolder."""
    _check_is_replaceable(path)
    disk.make_folder(path)
    on_exit.enter_context(_locked(path, shared=False))
    _delete_unused(path)
    on_exit.callback(_delete_unused, path)
    subfolder = f"arrays-{secrets.token_hex(8)}"
    _draft(path, subfolder).touch()
    (path / subfolder).mkdir()
    return subfolder


def _commit(path: Path, manifest: Metadata, arrays: dict[str, Any]) -> None:
    """Switches to the subfolder that the manifest names, once all of it is on the disk."""
    subfolder = path / manifest["arrays"]
    written = {file.partition("/c")[0] for file in manifest["files"]}  # Zarr's chunks are in "c".
    for name, array in arrays.items():
        if array.size and name not in written:
            raise OSError(f"{name} is not in {subfolder}. Do all processes share it?")
    for folder in [path, *filter(Path.is_dir, [subfolder, *subfolder.rglob("*")])]:
        disk.sync(folder)
    draft = _draft(path, manifest["arrays"])
    with open(draft, "r+", encoding="utf-8") as file:  # This fails if a rival has deleted it.
        json.dump(manifest | {"checksum": _manifest_checksum(manifest)}, file, indent=1)
    disk.rename_durably(draft, path / MANIFEST)


@contextlib.contextmanager
def opened(path: Path) -> Iterator["Folder"]:
    """Opens a folder to read. Any save to it waits, since that would delete what is being read."""
    if not (path / MANIFEST).is_file():
        if _holds_other_things(path):
            raise ValueError(f"{path} is not a jaxreplay checkpoint: it has no {MANIFEST}.")
        raise FileNotFoundError(errno.ENOENT, "No checkpoint has been saved here", str(path))
    with contextlib.ExitStack() as on_exit:
        is_read_only_copy = not (path / _LOCK).exists() and not os.access(path, os.W_OK)
        if not is_read_only_copy:
            on_exit.enter_context(_locked(path, shared=True))
        yield Folder(path)


def reserve_for_server(path: Path) -> disk.LockedFile:
    """Makes the folder, and keeps other servers out of it until the result is closed."""
    _check_is_replaceable(path)
    disk.make_folder(path)
    try:
        return disk.LockedFile(path / _SERVER_LOCK, wait=False)
    except BlockingIOError as error:
        message = "Another server keeps its checkpoint here, and each would save over the other's"
        raise BlockingIOError(error.errno, message, str(path)) from None


@contextlib.contextmanager
def _locked(path: Path, *, shared: bool) -> Iterator[None]:
    """Locks the folder. A signal handler that saved to it would wait for ever, so those wait."""
    with SignalsHeld(), disk.LockedFile(path / _LOCK, shared=shared):
        yield


class Folder:
    """A checkpoint's folder that is open for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = _read_manifest(path)
        self._arrays = path / self.metadata["arrays"]

    def verify(self, processes: ProcessGroup, prefix: str = "") -> None:
        """Checks the bytes of the arrays whose names start with `prefix`."""
        found = _checksums(self._arrays, processes, prefix=prefix)
        saved = {name: f for name, f in self.metadata["files"].items() if name.startswith(prefix)}
        for name, (size, digest) in saved.items():
            if name not in found:
                problem = "is missing"
            elif found[name][0] < size:
                problem = f"is truncated to {found[name][0]:,} of {size:,} bytes"
            elif found[name] != [size, digest]:
                problem = "was altered"
            else:
                continue
            raise ValueError(f"{self.path} is damaged: {self.metadata['arrays']}/{name} {problem}.")

    def open(self, name: str, index: Any = ...) -> Any:
        """Returns an array, or its part at an index of integers and slices, for `_arrays.load`."""
        shape, dtype = self.metadata["shapes"][name]
        return _arrays.opened(self._arrays / name, shape, dtype, index)

    def read(self, name: str) -> np.ndarray:
        return _arrays.load(self.open(name))


def _checksums(
    folder: Path, processes: ProcessGroup, *, prefix: str = "", sync: bool = False
) -> Checksums:
    """Returns the size and digest of each file with a prefix. Each process reads a share."""
    import xxhash

    def checksum_file(name: str) -> list[Any]:
        digest = xxhash.xxh3_64()
        block = memoryview(bytearray(2**18))
        with open(folder / name, "rb", buffering=0) as file:
            while length := file.readinto(block):
                digest.update(block[:length])
            if sync:
                disk.sync(folder / name)
            return [file.tell(), digest.hexdigest()]

    def checksum_own_share() -> Checksums:
        files = filter(Path.is_file, folder.rglob("*"))
        all_names = sorted(file.relative_to(folder).as_posix() for file in files)
        names = [name for name in all_names if name.startswith(prefix)]
        own_names = names[processes.rank :: processes.size]
        return dict(zip(own_names, map_in_threads(checksum_file, own_names), strict=True))

    checksums: Checksums = {}
    for share in processes.run_on_each(checksum_own_share):
        checksums |= share
    return checksums


class _DamagedError(ValueError):
    pass


def _read_manifest(path: Path) -> Metadata:
    damaged = _DamagedError(f"{path} is damaged: {MANIFEST} was truncated or altered.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (ValueError, RecursionError):
        raise damaged from None
    _metadata.check_version(manifest, "checkpoint", path)
    checksum = manifest.pop("checksum", None)
    if checksum != _manifest_checksum(manifest) or not _ARRAYS.fullmatch(manifest["arrays"]):
        raise damaged
    return manifest


def _manifest_checksum(manifest: Metadata) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(_metadata.encode(manifest))


def _is_ours(name: str) -> bool:
    if name in (MANIFEST, _LOCK, _SERVER_LOCK):
        return True
    return bool(_ARRAYS.fullmatch(name) or _DRAFT.fullmatch(name))


def _holds_other_things(path: Path) -> bool:
    """Returns whether a path is a file, or a folder with anything that no save has put there."""
    if not path.is_dir():
        return path.exists()
    return not all(map(_is_ours, os.listdir(path)))


def _check_is_replaceable(path: Path) -> None:
    """Raises if a path holds anything but a checkpoint, or one of a newer format."""
    if (path / MANIFEST).is_file():
        with contextlib.suppress(_DamagedError):
            _read_manifest(path)
    elif _holds_other_things(path):
        raise FileExistsError(
            errno.EEXIST, "This is not a jaxreplay checkpoint, so it is not replaced", str(path)
        )


def _draft(path: Path, subfolder: str) -> Path:
    return path / f"{MANIFEST}.{subfolder}.tmp"


def _current_subfolder(path: Path) -> str | None:
    return _read_manifest(path)["arrays"] if (path / MANIFEST).exists() else None


def _delete_unused(path: Path) -> None:
    """Deletes the arrays that the manifest does not name: older ones, and unfinished ones."""
    subfolders = set(filter(_ARRAYS.fullmatch, os.listdir(path)))
    for draft in filter(_DRAFT.fullmatch, os.listdir(path)):
        (path / draft).unlink(missing_ok=True)
    with contextlib.suppress(_DamagedError):
        for name in subfolders - {_current_subfolder(path)}:
            shutil.rmtree(path / name, ignore_errors=True)
