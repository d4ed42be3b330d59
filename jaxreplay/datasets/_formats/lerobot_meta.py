"""Reads a LeRobot data set's `meta` folder: its features, and the files that hold each episode."""

import glob
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._size_limit import SizeLimit

INFO_FILE = "meta/info.json"
TASK = "task"  # This is usually no column, and each row has only the index of its text.
TASK_INDEX = "task_index"
_PLACEHOLDER = r"\{(\w+)(?::(0?\d?d))?\}"  # It matches `{video_key}` and `{file_index:03d}`.
_V3_FILE_KEYS = ("chunk_index", "file_index")


class Clip(NamedTuple):
    """The part of a video that shows one episode, in seconds. `stop` is exclusive."""

    file: str
    start: float = 0.0
    stop: float = math.inf


class Entry(NamedTuple):
    """What the metadata says of one episode."""

    number: int
    length: int
    file: str  # The Parquet file that is said to hold its rows.
    clips: dict[str, Clip]  # One for each feature that is a video.


class Meta(NamedTuple):
    """What the metadata says of the data set."""

    features: dict[str, JsonObject]
    fps: float
    entries: list[Entry]
    total_episodes: int
    data_glob: str  # It matches every Parquet file of rows.
    is_v2: bool

    @property
    def has_listed_tasks(self) -> bool:
        """Whether `task` is the text that the meta folder lists for each row's `task_index`."""
        return TASK_INDEX in self.features and TASK not in self.features

    def kind(self, feature: str) -> str:
        """Returns a feature's dtype, or a word such as "image", "video", "string" or "task"."""
        if feature == TASK and self.has_listed_tasks:
            return "task"
        return self.features[feature]["dtype"]

    def is_camera(self, feature: str) -> bool:
        """Returns whether a feature has a picture in each row."""
        return self.kind(feature) in ("image", "video")


def read(folder: Path) -> Meta:
    """Returns the metadata of the data set in `folder`."""
    info = metadata.read_json(folder, INFO_FILE)
    version = str(info.get("codebase_version"))
    if not version.startswith(("v2.", "v3.")):
        raise ValueError(f"its codebase_version is {version}, but only v2 and v3 are read.")
    is_v2 = version.startswith("v2.")
    read_entries = _read_v2_entries if is_v2 else _read_v3_entries
    try:
        features = info["features"]
        videos = [name for name, feature in features.items() if feature["dtype"] == "video"]
        entries = list(read_entries(folder, info, videos))
        fps = float(info["fps"])
        total_episodes = int(info.get("total_episodes", 0))
        data_glob = re.sub(f"(?:{_PLACEHOLDER})+", "*", glob.escape(info["data_path"]))
    except KeyError as error:
        raise ValueError(f"its {INFO_FILE} lacks {error.args[0]}.") from error
    except (AttributeError, TypeError) as error:
        raise ValueError(f"its meta folder is not as LeRobot writes it ({error}).") from error
    if not fps > 0:
        raise ValueError(f"its {INFO_FILE} has an fps of {fps:g}.")
    entries = _with_clip_ends(entries)
    data_glob = metadata.require_inside_folder(data_glob)
    return Meta(features, fps, entries, total_episodes, data_glob, is_v2)


def read_tasks(folder: Path, meta: Meta) -> dict[int, str]:
    """Returns the text of each task by its index, in order of that."""
    if meta.is_v2:
        rows = metadata.read_json_lines(folder, "meta/tasks.jsonl")
    else:
        rows = _read_v3_task_rows(folder)
    tasks: dict[int, str] = {}
    for place, row in rows:
        index = row.get(TASK_INDEX)
        text = row.get(TASK)
        if not isinstance(index, int) or not isinstance(text, str):
            raise ValueError(
                f"{place} needs a whole number as its task_index, and text as its task."
            )
        if tasks.setdefault(index, text) != text:
            raise ValueError(f"{place} gives task_index {index} a second text.")
    return dict(sorted(tasks.items()))


def _read_v3_task_rows(folder: Path) -> Iterator[tuple[str, JsonObject]]:
    """Yields each row of version 3's table of tasks as version 2 has it, after its place."""
    name = "meta/tasks.parquet"
    if not metadata.is_downloaded(folder / name):
        raise ValueError(f"it lacks {name}.")
    with arrow.open_parquet(folder / name, name) as file:
        # The texts are the index of a pandas table, which only later releases give a name.
        text_column = TASK if TASK in file.schema.names else "__index_level_0__"
        columns = [TASK_INDEX, text_column]
        batches = arrow.read_batches(file, name, columns, SizeLimit([folder / name]))
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows):
            yield f"row {number} of its {name}", row | {TASK: row[text_column]}


def _read_v2_entries(folder: Path, info: JsonObject, videos: list[str]) -> Iterator[Entry]:
    """Yields the entries of version 2, in which each episode has files of its own."""
    for place, row in metadata.read_json_lines(folder, "meta/episodes.jsonl"):
        for key in ("episode_index", "length"):
            if not isinstance(row.get(key), int):
                raise ValueError(f"{place} has no whole number as its {key}.")
        number = row["episode_index"]
        keys = {"episode_index": number, "episode_chunk": number // max(info["chunks_size"], 1)}
        clips = {
            name: Clip(_format_path(info["video_path"], video_key=name, **keys)) for name in videos
        }
        yield Entry(number, row["length"], _format_path(info["data_path"], **keys), clips)


def _read_v3_entries(folder: Path, info: JsonObject, videos: list[str]) -> Iterator[Entry]:
    """Yields the entries of version 3, in which a file holds many episodes."""
    paths = sorted(folder.glob("meta/episodes/*/*.parquet"))
    if not paths:
        raise ValueError("it lacks meta/episodes.")
    required = ["episode_index", "length", *(f"data/{key}" for key in _V3_FILE_KEYS)]
    for name in videos:
        required += [f"videos/{name}/{key}" for key in (*_V3_FILE_KEYS, "from_timestamp")]
    optional = [f"videos/{name}/to_timestamp" for name in videos]

    for path in paths:
        file_name = path.relative_to(folder).as_posix()
        with arrow.open_parquet(path, file_name) as file:
            columns = required + [column for column in optional if column in file.schema.names]
            for batch in arrow.read_batches(file, file_name, columns, SizeLimit([path])):
                for row in batch.to_pylist():
                    yield _v3_entry(row, info, videos)


def _v3_entry(row: JsonObject, info: JsonObject, videos: list[str]) -> Entry:
    """Returns the entry for one row of a table in `meta/episodes`."""

    def file_keys(prefix: str) -> dict[str, int]:
        return {key: int(row[f"{prefix}/{key}"]) for key in _V3_FILE_KEYS}

    clips = {}
    for name in videos:
        prefix = f"videos/{name}"
        clips[name] = Clip(
            file=_format_path(info["video_path"], video_key=name, **file_keys(prefix)),
            start=float(row[f"{prefix}/from_timestamp"]),
            stop=float(row.get(f"{prefix}/to_timestamp", math.inf)),
        )
    file = _format_path(info["data_path"], **file_keys("data"))
    return Entry(int(row["episode_index"]), int(row["length"]), file, clips)


def _with_clip_ends(entries: list[Entry]) -> list[Entry]:
    """Returns the entries, in which a clip with no stated end stops where the next one starts."""
    all_clips = sorted({clip for entry in entries for clip in entry.clips.values()})
    with_end = {
        clip: clip._replace(stop=following.start)
        for clip, following in itertools.pairwise(all_clips)
        if clip.stop == math.inf and clip.file == following.file
    }
    return [
        entry._replace(clips={name: with_end.get(clip, clip) for name, clip in entry.clips.items()})
        for entry in entries
    ]


def _format_path(template: str, **values: int | str) -> str:
    """Returns the template with its placeholders filled in.

    `str.format` would let a template reach any attribute, or ask for any width.
    """

    def fill_in(match: re.Match[str]) -> str:
        name, format_spec = match.groups(default="")
        if name not in values:
            raise ValueError(
                f"its {INFO_FILE} has the path {template}, with an unknown {match[0]}."
            )
        return format(values[name], format_spec)

    return metadata.require_inside_folder(re.sub(_PLACEHOLDER, fill_in, template))
