"""A LeRobot data set's `meta` folder: its features, and the files that hold each episode."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import arrow, metadata

INFO = "meta/info.json"


class Entry(NamedTuple):
    number: int
    length: int
    data: str
    videos: dict[str, tuple[str, float]]  # For each camera, its file and the episode's start in it.


class Meta(NamedTuple):
    features: dict[str, dict[str, Any]]
    fps: float
    entries: list[Entry]
    total_episodes: int


def read(folder: Path) -> Meta:
    info = metadata.read(folder, INFO)
    if (version := str(info.get("codebase_version")))[:3] not in ("v2.", "v3."):
        raise ValueError(f"its codebase_version is {version}, but only v2 and v3 are read.")
    try:
        features = {name: {"dtype": f["dtype"], **f} for name, f in info["features"].items()}
        cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
        entries = list((_v2 if version[1] == "2" else _v3)(folder, info, cameras))
        fps, total = float(info["fps"]), int(info.get("total_episodes", 0))
    except KeyError as error:
        raise ValueError(f"its {INFO} lacks {error.args[0]}.") from error
    except (AttributeError, TypeError) as error:
        raise ValueError(f"its meta folder is not as LeRobot writes it ({error}).") from error
    if not fps > 0:
        raise ValueError(f"its {INFO} has an fps of {fps:g}.")
    return Meta(features, fps, entries, total)


def _v2(folder: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    """A file for each episode."""
    for place, row in metadata.read_lines(folder, "meta/episodes.jsonl"):
        for key in ("episode_index", "length"):
            if not isinstance(row.get(key), int):
                raise ValueError(f"{place} has no whole number as its {key}.")
        number = row["episode_index"]
        keys = {"episode_index": number, "episode_chunk": number // max(info["chunks_size"], 1)}
        videos = {c: (_path(info["video_path"], video_key=c, **keys), 0.0) for c in cameras}
        yield Entry(number, row["length"], _path(info["data_path"], **keys), videos)


def _v3(folder: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    """Files of many episodes."""
    if not (paths := sorted(folder.glob("meta/episodes/*/*.parquet"))):
        raise ValueError("it lacks meta/episodes.")
    keys = ("chunk_index", "file_index")
    wanted = ["episode_index", "length", *(f"data/{key}" for key in keys)]
    wanted += [f"videos/{c}/{key}" for c in cameras for key in (*keys, "from_timestamp")]

    def located(template: str, row: dict[str, Any], group: str, **more: str) -> str:
        return _path(info[template], **{key: int(row[f"{group}/{key}"]) for key in keys}, **more)

    for path in paths:
        name = path.relative_to(folder).as_posix()
        with arrow.open_parquet(path, name) as file:
            for batch in arrow.read_batches(file, name, wanted, Allowance([path])):
                for row in batch.to_pylist():
                    videos = {
                        c: (
                            located("video_path", row, f"videos/{c}", video_key=c),
                            float(row[f"videos/{c}/from_timestamp"]),
                        )
                        for c in cameras
                    }
                    data = located("data_path", row, "data")
                    yield Entry(int(row["episode_index"]), int(row["length"]), data, videos)


def _path(template: str, **values: Any) -> str:
    """Not `str.format`, with which a template could reach any attribute, or ask for any width."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise ValueError(f"its {INFO} has the path {template}, with an unknown {match[0]}.")
        return format(values[match[1]], match[2] or "")

    return metadata.inside(re.sub(r"\{(\w+)(?::(0?\d?d))?\}", value, template))
