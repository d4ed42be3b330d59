"""A LeRobot data set's `meta` folder: its features, and the files that hold each episode."""

import glob
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import arrow, metadata

INFO = "meta/info.json"
_PLACEHOLDER = r"\{(\w+)(?::(0?\d?d))?\}"


class Clip(NamedTuple):
    """The part of a video that shows one episode, in seconds. `stop` is exclusive."""

    file: str
    start: float = 0.0
    stop: float = math.inf


class Entry(NamedTuple):
    number: int
    length: int
    data: str  # The file that is said to hold its rows.
    videos: dict[str, Clip]  # For each camera.


class Meta(NamedTuple):
    features: dict[str, dict[str, Any]]
    fps: float
    entries: list[Entry]
    total_episodes: int
    data_pattern: str  # A glob that matches every file of rows.


def read(folder: Path) -> Meta:
    info = metadata.read(folder, INFO)
    if (version := str(info.get("codebase_version")))[:3] not in ("v2.", "v3."):
        raise ValueError(f"its codebase_version is {version}, but only v2 and v3 are read.")
    try:
        features = {name: {"dtype": f["dtype"], **f} for name, f in info["features"].items()}
        cameras = [name for name, feature in features.items() if feature["dtype"] == "video"]
        entries = list((_v2 if version[1] == "2" else _v3)(folder, info, cameras))
        fps = float(info["fps"])
        total = int(info.get("total_episodes", 0))
        data_pattern = re.sub(f"(?:{_PLACEHOLDER})+", "*", glob.escape(info["data_path"]))
    except KeyError as error:
        raise ValueError(f"its {INFO} lacks {error.args[0]}.") from error
    except (AttributeError, TypeError) as error:
        raise ValueError(f"its meta folder is not as LeRobot writes it ({error}).") from error
    if not fps > 0:
        raise ValueError(f"its {INFO} has an fps of {fps:g}.")
    return Meta(features, fps, _end_clips(entries), total, metadata.inside(data_pattern))


def _v2(folder: Path, info: dict[str, Any], cameras: list[str]) -> Iterator[Entry]:
    """A file for each episode."""
    for place, row in metadata.read_lines(folder, "meta/episodes.jsonl"):
        for key in ("episode_index", "length"):
            if not isinstance(row.get(key), int):
                raise ValueError(f"{place} has no whole number as its {key}.")
        number = row["episode_index"]
        keys = {"episode_index": number, "episode_chunk": number // max(info["chunks_size"], 1)}
        videos = {c: Clip(_path(info["video_path"], video_key=c, **keys)) for c in cameras}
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

    def clip(row: dict[str, Any], camera: str) -> Clip:
        group = f"videos/{camera}"
        file = located("video_path", row, group, video_key=camera)
        start = float(row[f"{group}/from_timestamp"])
        return Clip(file, start, float(row.get(f"{group}/to_timestamp", math.inf)))

    for path in paths:
        name = path.relative_to(folder).as_posix()
        with arrow.open_parquet(path, name) as file:
            stops = [f"videos/{camera}/to_timestamp" for camera in cameras]
            columns = wanted + [stop for stop in stops if stop in file.schema.names]
            for batch in arrow.read_batches(file, name, columns, Allowance([path])):
                for row in batch.to_pylist():
                    videos = {camera: clip(row, camera) for camera in cameras}
                    data = located("data_path", row, "data")
                    yield Entry(int(row["episode_index"]), int(row["length"]), data, videos)


def _end_clips(entries: list[Entry]) -> list[Entry]:
    """Returns the entries, in which a clip with no stated end stops where the next one starts."""
    clips = sorted({clip for entry in entries for clip in entry.videos.values()})
    ended = {
        clip: clip._replace(stop=following.start)
        for clip, following in itertools.pairwise(clips)
        if clip.stop == math.inf and clip.file == following.file
    }
    return [
        entry._replace(videos={name: ended.get(clip, clip) for name, clip in entry.videos.items()})
        for entry in entries
    ]


def _path(template: str, **values: Any) -> str:
    """Not `str.format`, with which a template could reach any attribute, or ask for any width."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            raise ValueError(f"its {INFO} has the path {template}, with an unknown {match[0]}.")
        return format(values[match[1]], match[2] or "")

    return metadata.inside(re.sub(_PLACEHOLDER, value, template))
