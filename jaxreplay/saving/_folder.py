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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._common import disk
from jaxreplay._common.signals import SignalsHeld
from jaxreplay.saving import _about, _arrays
from jaxreplay.saving._about import About
from jaxreplay.saving._team import Team

MANIFEST = "jaxreplay-checkpoint.json"
_LOCK = "jaxreplay-checkpoint.lock"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")
_DRAFT = re.compile(rf"{re.escape(MANIFEST)}(\.{_ARRAYS.pattern})?\.tmp")


def write(path: Path, about: About, arrays: dict[str, Any]) -> None:
    team = Team.holding(arrays)
    with contextlib.ExitStack() as leaving:

        def begin() -> str:
            _claim(path)
            leaving.enter_context(_locked(path, shared=False))
            _tidy(path)
            leaving.callback(_tidy, path)
            _draft(path, name := f"arrays-{secrets.token_hex(8)}").touch()
            (path / name).mkdir()
            return name

        def commit() -> None:
            written = {file.partition("/c")[0] for file in files}
            if lost := [key for key, array in arrays.items() if array.size and key not in written]:
                raise OSError(f"{lost[0]} is not in {path / name}. Do all processes share it?")
            for folder in [path, *filter(Path.is_dir, [path / name, *(path / name).rglob("*")])]:
                disk.sync(folder)
            manifest = about | {"arrays": name, "files": files}
            manifest["checksum"] = _checksum(manifest)
            with open(_draft(path, name), "r+", encoding="utf-8") as draft:
                json.dump(manifest, draft, indent=1)
            disk.rename_durably(_draft(path, name), path / MANIFEST)

        name = team.first(begin)
        try:
            team.each(lambda: _arrays.write(path / name, arrays, team))
            files = _survey(path / name, team, sync=True)
            team.first(commit)
        except OSError as error:
            if _draft(path, name).exists() or _named(path) == name:
                raise
            message = "Another save to this folder ran at the same time, and undid this one"
            raise OSError(errno.EBUSY, message, str(path)) from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator["Folder"]:
    """Blocks any save to the folder, which would delete what is being read."""
    if not (path / MANIFEST).is_file():
        if path.exists() and not (path.is_dir() and all(map(_is_ours, path.iterdir()))):
            raise ValueError(f"{path} is not a jaxreplay checkpoint: it has no {MANIFEST}.")
        raise FileNotFoundError(errno.ENOENT, "No checkpoint has been saved here", str(path))
    with contextlib.ExitStack() as leaving:
        if (path / _LOCK).exists() or os.access(path, os.W_OK):  # Else it is a read-only copy.
            leaving.enter_context(_locked(path, shared=True))
        yield Folder(path)


@contextlib.contextmanager
def _locked(path: Path, *, shared: bool) -> Iterator[None]:
    """Locks the folder. A signal handler that saved to it would wait for ever, so those wait."""
    with SignalsHeld(), disk.LockedFile(path / _LOCK, shared=shared):
        yield


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.about = path, _manifest(path)
        self._arrays = path / self.about["arrays"]

    def verify(self, team: Team, prefix: str = "") -> None:
        """Checks the bytes of the arrays whose names start with `prefix`."""
        found = _survey(self._arrays, team, prefix=prefix)
        saved = {name: f for name, f in self.about["files"].items() if name.startswith(prefix)}
        for name, (size, digest) in saved.items():
            if name not in found:
                problem = "is missing"
            elif found[name][0] < size:
                problem = f"is truncated to {found[name][0]:,} of {size:,} bytes"
            elif found[name] != [size, digest]:
                problem = "was altered"
            else:
                continue
            raise ValueError(f"{self.path} is damaged: {self.about['arrays']}/{name} {problem}.")

    def open(self, name: str, at: Any = ...) -> Any:
        """An array, or the part of it at an index of integers and slices, for `_arrays.load`."""
        shape, dtype = self.about["shapes"][name]
        return _arrays.opened(self._arrays / name, shape, dtype, at)

    def read(self, name: str) -> np.ndarray:
        return _arrays.load(self.open(name))


def _survey(folder: Path, team: Team, *, prefix: str = "", sync: bool = False) -> dict[str, Any]:
    """The size and checksum of each file. Each process reads a share of them."""
    import xxhash

    def one(name: str) -> list[Any]:
        digest, block = xxhash.xxh3_64(), memoryview(bytearray(1 << 18))
        with open(folder / name, "rb", buffering=0) as file:
            while length := file.readinto(block):
                digest.update(block[:length])
            if sync:
                disk.sync(folder / name)
            return [file.tell(), digest.hexdigest()]

    def share() -> dict[str, Any]:
        files = [
            file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()
        ]
        names = sorted(name for name in files if name.startswith(prefix))[team.rank :: team.size]
        with ThreadPoolExecutor() as threads:
            return dict(zip(names, threads.map(one, names), strict=True))

    return {name: facts for part in team.each(share) for name, facts in part.items()}


class _DamagedError(ValueError):
    pass


def _manifest(path: Path) -> About:
    damaged = _DamagedError(f"{path} is damaged: {MANIFEST} was truncated or altered.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (ValueError, RecursionError):
        raise damaged from None
    _about.check_version(manifest, "checkpoint", path)
    checksum = manifest.pop("checksum", None)
    if checksum != _checksum(manifest) or not _ARRAYS.fullmatch(manifest["arrays"]):
        raise damaged
    return manifest


def _checksum(manifest: About) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(_about.encode(manifest))


def _is_ours(entry: Path) -> bool:
    return entry.name in (MANIFEST, _LOCK) or any(
        kind.fullmatch(entry.name) for kind in (_ARRAYS, _DRAFT)
    )


def _claim(path: Path) -> None:
    if (path / MANIFEST).is_file():
        with contextlib.suppress(_DamagedError):
            _manifest(path)  # One of a newer format is not ours to replace.
    elif path.exists() and not (path.is_dir() and all(map(_is_ours, path.iterdir()))):
        raise FileExistsError(
            errno.EEXIST, "This is not a jaxreplay checkpoint, so it is not replaced", str(path)
        )
    disk.make_folder(path)


def _draft(path: Path, name: str) -> Path:
    return path / f"{MANIFEST}.{name}.tmp"


def _named(path: Path) -> str | None:
    return _manifest(path)["arrays"] if (path / MANIFEST).exists() else None


def _tidy(path: Path) -> None:
    """Deletes the arrays that the manifest does not name: older ones, and unfinished ones."""
    folders = list(filter(_ARRAYS.fullmatch, os.listdir(path)))
    for draft in filter(_DRAFT.fullmatch, os.listdir(path)):
        (path / draft).unlink(missing_ok=True)
    with contextlib.suppress(_DamagedError):
        for name in set(folders) - {_named(path)}:
            shutil.rmtree(path / name, ignore_errors=True)
