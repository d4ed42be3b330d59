"""Reads the JSON files that describe a data set's folder, and tells which other files are there."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

JsonObject = dict[str, Any]  # A file may hold any type under any key.

LFS_POINTER = b"version https://git-lfs"
# A list of missing episodes stops here, since the metadata may claim any number of them.
MAX_LISTED_EPISODES = 10**6


def read_json(folder: Path, name: str) -> JsonObject:
    """Returns the object in a JSON file."""
    return _parse_object(f"its {name}", _read_bytes(folder, name))


def read_json_lines(folder: Path, name: str) -> Iterator[tuple[str, JsonObject]]:
    """Yields each object in a JSON Lines file, after its place as errors name it."""
    for number, line in enumerate(_read_bytes(folder, name).splitlines(), 1):
        if line.strip():
            place = f"line {number} of its {name}"
            yield place, _parse_object(place, line)


def require_inside_folder(name: str) -> str:
    """Returns a path that the metadata gave, and raises if it leaves the data set's folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in name:
        raise ValueError(f"its metadata points to {name}, which is outside its folder.")
    return str(path)


def is_downloaded(path: Path) -> bool:
    """Returns whether a file is there with its contents.

    A clone leaves a pointer for a file that it did not fetch, and a failed copy an empty file.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(LFS_POINTER)) not in (b"", LFS_POINTER)


def _read_bytes(folder: Path, name: str) -> bytes:
    if not (folder / name).is_file():
        raise ValueError(f"it lacks {name}.")
    return (folder / name).read_bytes()


def _parse_object(place: str, text: bytes) -> JsonObject:
    try:
        value = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{place} is not JSON ({error}).") from error
    if not isinstance(value, dict):
        raise ValueError(f"{place} is not a JSON object.")
    return value
