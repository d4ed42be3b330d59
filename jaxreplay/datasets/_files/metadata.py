"""A data set's folder: the JSON files that describe it, and which others are there."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

LFS_POINTER = b"version https://git-lfs"


def read(folder: Path, name: str) -> dict[str, Any]:
    return _object(f"its {name}", _bytes(folder, name))


def read_lines(folder: Path, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, each with its place."""
    for number, line in enumerate(_bytes(folder, name).splitlines(), 1):
        if line.strip():
            yield (place := f"line {number} of its {name}"), _object(place, line)


def inside(name: str) -> str:
    """A file's name that the metadata gave. It may not lead out of the data set's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise ValueError(f"its metadata points to {name}, which is outside its folder.")
    return str(path)


def is_downloaded(path: Path) -> bool:
    """A clone leaves a pointer for a file that it did not fetch, and a failed copy an empty one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER)) not in (b"", LFS_POINTER)


def _bytes(folder: Path, name: str) -> bytes:
    if not (folder / name).is_file():
        raise ValueError(f"it lacks {name}.")
    return (folder / name).read_bytes()


def _object(place: str, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{place} is not JSON ({error}).") from error
    if not isinstance(value, dict):
        raise ValueError(f"{place} is not a JSON object.")
    return value
