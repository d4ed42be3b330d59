"""A folder that holds one set of arrays, which is replaced atomically and checked when read.

The arrays are written to a new subfolder. Once they are on the disk, a rename of the manifest
switches to them, and only then do the old ones go.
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

from jaxreplay.saving import _about, _arrays, _disk
from jaxreplay.saving._about import About
from jaxreplay.saving._team import Team

MANIFEST = "jaxreplay-checkpoint.json"
_DRAFT = f"{MANIFEST}.tmp"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}")


def write(path: Path, about: About, arrays: dict[str, Any]) -> None:
    team = Team.holding(arrays)
    with contextlib.ExitStack() as leaving:

        def begin() -> str:
            _claim(path)
            leaving.enter_context(_locked(path, shared=False))
            _tidy(path)
            leaving.callback(_tidy, path)
            (path / (name := f"arrays-{secrets.token_hex(8)}")).mkdir()
            return name

        def commit() -> None:
            written = {file.partition("/c")[0] for file in files}
            if lost := [key for key, array in arrays.items() if array.size and key not in written]:
                raise OSError(f"{lost[0]} is not in {path / name}. Do all processes share it?")
            for folder in [path, *filter(Path.is_dir, [path / name, *(path / name).rglob("*")])]:
                _disk.sync(folder)
            manifest = about | {"arrays": name, "files": files}
            manifest["checksum"] = _checksum(manifest)
            (path / _DRAFT).write_text(json.dumps(manifest, indent=1))
            _disk.sync(path / _DRAFT)
            os.replace(path / _DRAFT, path / MANIFEST)
            _disk.sync(path)

        name = team.first(begin)
        team.each(lambda: _arrays.write(path / name, arrays, team))
        files = _survey(path / name, team, sync=True)
        team.first(commit)


@contextlib.contextmanager
def opened(path: Path) -> Iterator["Folder"]:
    """Holds back any save to the folder, which would delete what is being read."""
    if not (path / MANIFEST).is_file():
        if path.exists() and not (path.is_dir() and all(map(_is_ours, path.iterdir()))):
            raise ValueError(f"{path} is not a jaxreplay checkpoint: it has no {MANIFEST}.")
        raise FileNotFoundError(errno.ENOENT, "No checkpoint has been saved here", str(path))
    with _locked(path, shared=True):
        yield Folder(path)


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
                os.fsync(file.fileno())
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
    return entry.name in (MANIFEST, _DRAFT) or bool(_ARRAYS.fullmatch(entry.name))


def _claim(path: Path) -> None:
    if (path / MANIFEST).is_file():
        with contextlib.suppress(_DamagedError):
            _manifest(path)  # One of a newer format is not ours to replace.
    elif path.exists() and not (path.is_dir() and all(map(_is_ours, path.iterdir()))):
        raise FileExistsError(
            errno.EEXIST, "This is not a jaxreplay checkpoint, so it is not replaced", str(path)
        )
    _disk.make_folder(path)


def _tidy(path: Path) -> None:
    """Deletes the arrays that the manifest does not name: older ones, and unfinished ones."""
    try:
        current = _manifest(path)["arrays"] if (path / MANIFEST).exists() else None
    except _DamagedError:
        return
    for entry in path.iterdir():
        if _ARRAYS.fullmatch(entry.name) and entry.name != current:
            shutil.rmtree(entry, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path, *, shared: bool) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _disk.lock(descriptor, shared=shared)
        yield
    finally:
        os.close(descriptor)
