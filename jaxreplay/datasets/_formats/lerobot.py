"""LeRobot v2 and v3: rows in Parquet files, and each camera's frames there or in videos."""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import Parts, ReadContext
from jaxreplay.datasets._fields import Roles, all_columns
from jaxreplay.datasets._files import arrow, images, metadata, video
from jaxreplay.datasets._formats import (
    lerobot_meta,
    lerobot_roles,
    lerobot_rows,
    outcomes,
    separate_episodes,
)
from jaxreplay.datasets._formats.lerobot_meta import TASK, TASK_INDEX, Entry, Meta
from jaxreplay.datasets._frames import ImageSize
from jaxreplay.datasets._messages import format_ranges
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    import pyarrow as pa


def read(folder: Path, context: ReadContext) -> Parts:
    """Yields the episodes that have been downloaded, file by file."""
    meta = lerobot_meta.read(folder)
    roles = lerobot_roles.choose(meta, context)
    _require_order_of_earlier_folders(meta, all_columns(roles), context)

    # Every episode whose rows are there helps to tell a time limit, even if it has no video.
    located = lerobot_rows.locate_episodes(folder, meta, roles, context)
    outcome_by_number = {entry.number: outcome for entry, outcome in located}
    _report_missing_episodes(meta, set(outcome_by_number), context)
    terminations = outcomes.find_terminations(list(outcome_by_number.values()), context)
    terminated_by_number = dict(zip(outcome_by_number, terminations.tolist(), strict=True))

    entries = [entry for entry, _ in located]
    entries, roles = _without_missing_videos(folder, entries, roles, context)
    reader = _FeatureReader(folder, meta, all_columns(roles), entries, context)
    # Each frame is held twice, as `obs` and as `next_obs`.
    rows = sum(entry.length for entry in entries)
    context.require_memory("its frames", 2 * rows * reader.frame_bytes_per_row)

    with progress(None, "episodes", len(entries)) as bar:
        for file, wanted in _group_by_file(entries).items():
            tables = lerobot_rows.read_tables(folder, file, reader.columns, reader.size_limit)
            for number, table in tables:
                if number not in wanted:
                    continue
                place = f"episode {number}"
                read_column = functools.partial(reader.read, wanted[number], table)
                outcome = outcome_by_number[number]
                terminated = terminated_by_number[number]
                episode = separate_episodes.read_episode(
                    place, roles, read_column, outcome, terminated, context
                )
                yield place, episode
                bar.update()


class _FeatureReader:
    """Reads some features of each episode, from its rows or from its videos.

    Attributes:
        columns: The columns of the Parquet files that it needs.
        frame_bytes_per_row: The size of one row's images and video frames.
        size_limit: The limit for all the files that hold the episodes.
    """

    def __init__(
        self, folder: Path, meta: Meta, names: list[str], entries: list[Entry], context: ReadContext
    ) -> None:
        self._folder = folder
        self._meta = meta
        self._frames = context.frames
        videos = [name for name in names if meta.kind(name) == "video"]
        self.columns = [name for name in names if meta.kind(name) not in ("video", "task")]
        if videos:
            self.columns.append("timestamp")

        self._tasks: dict[int, str] = {}
        if TASK in names and meta.has_listed_tasks:
            self.columns.append(TASK_INDEX)
            self._tasks = lerobot_meta.read_tasks(folder, meta)
            context.texts.add(TASK, self._tasks.values())  # So they keep the data set's own order.

        cameras = [name for name in names if meta.is_camera(name)]
        shapes = [meta.features[name]["shape"] for name in cameras]
        self.frame_bytes_per_row = sum(_frame_values(shape, self._frames.size) for shape in shapes)

        files = {entry.file for entry in entries}
        files |= {entry.clips[name].file for entry in entries for name in videos}
        self.size_limit = SizeLimit(folder / file for file in files)

    def read(self, entry: Entry, table: "pa.Table", name: str) -> np.ndarray:
        """Returns one feature of an episode, whose rows are `table`."""
        place = f"episode {entry.number}/{name}"
        fps = self._meta.fps
        match self._meta.kind(name):
            case "video":
                times = _frame_times(entry, name, table, fps)
                file = entry.clips[name].file
                return video.read_frames(
                    self._folder, file, times, fps, self._frames, self.size_limit
                )
            case "image":
                files = arrow.to_tree(place, table[name].combine_chunks().field("bytes"))
                return images.decode(place, files, self._frames, self.size_limit)
            case "task":
                return self._read_task_texts(entry, table)
        return arrow.to_tree(place, table[name])

    def _read_task_texts(self, entry: Entry, table: "pa.Table") -> np.ndarray:
        """Returns object[rows], the text of each row's task."""
        name = f"episode {entry.number}/{TASK_INDEX}"
        indices = _columns.as_scalars(name, arrow.to_tree(name, table[TASK_INDEX]), len(table))
        texts = [self._tasks.get(index) for index in indices.tolist()]
        is_listed = np.array([text is not None for text in texts])
        _columns.require(name, indices, is_listed, "its meta folder lists no such task")
        return np.array(texts, object)


def _require_order_of_earlier_folders(
    meta: Meta, features: list[str], context: ReadContext
) -> None:
    """Raises if a vector has the elements that it has in an earlier folder, in another order."""
    for feature in features:
        names = meta.features.get(feature, {}).get("names")
        if meta.is_camera(feature) or not isinstance(names, list):
            continue
        names = list(map(str, names))
        earlier = context.vector_columns.setdefault(f"the names of {feature}", names)
        if names != earlier and sorted(names) == sorted(earlier):
            raise ValueError(
                f"its {feature} has the elements {names}, but an earlier folder has them in the "
                f"order {earlier}. Read the two apart, and reorder one."
            )


def _frame_values(declared_shape: list[int], size: ImageSize | None) -> int:
    """Returns how many values a camera's frame has once it is read. Channels may come first."""
    if size is None:
        return math.prod(declared_shape)
    channels = min(declared_shape) if len(declared_shape) == 3 else 1
    return channels * math.prod(size)


def _report_missing_episodes(meta: Meta, found: set[int], context: ReadContext) -> None:
    """Warns of the episodes that the metadata lists and that are missing. Raises if all are."""
    if not found:
        example = f", such as {meta.entries[0].file}" if meta.entries else ""
        raise ValueError(f"it has none of its episodes' files{example}.")
    expected = {entry.number for entry in meta.entries}
    if len(expected) < meta.total_episodes:
        expected |= set(range(min(meta.total_episodes, metadata.MAX_LISTED_EPISODES)))
    missing = expected - found
    if missing:
        context.warn_missing(
            f"it lacks {len(missing):,} of {len(expected):,} episodes: {format_ranges(missing)}."
        )


def _without_missing_videos(
    folder: Path, entries: list[Entry], roles: Roles, context: ReadContext
) -> tuple[list[Entry], Roles]:
    """Returns the episodes and the features to read, so that no video that they need is missing.

    A camera that some episodes lack is left out. If the user picked it, or its role has no other
    feature, those episodes are left out instead.
    """
    is_downloaded = functools.cache(lambda file: metadata.is_downloaded(folder / file))
    roles = {role: list(names) for role, names in roles.items()}
    for role, names in roles.items():
        for camera in [name for name in names if name in entries[0].clips]:
            files = {entry.number: entry.clips[camera].file for entry in entries}
            missing = {number for number, file in files.items() if not is_downloaded(file)}
            if not missing:
                continue
            problem = f"it lacks the videos of {camera} for episodes {format_ranges(missing)}"
            others = [entry for entry in entries if entry.number not in missing]
            if role not in context.fields and len(names) > 1:
                names.remove(camera)
                advice = " Pick it in fields to read the other episodes." if others else ""
                context.warn_missing(f"{problem}, so that camera is left out.{advice}")
            elif others:
                entries = others
                context.warn_missing(f"{problem}, so those are left out.")
            else:
                raise ValueError(f"{problem}, such as {files[min(missing)]}.")
    return entries, roles


def _group_by_file(entries: list[Entry]) -> dict[str, dict[int, Entry]]:
    """Returns the episodes in each Parquet file, by their numbers."""
    by_file: dict[str, dict[int, Entry]] = {}
    for entry in entries:
        by_file.setdefault(entry.file, {})[entry.number] = entry
    return by_file


def _frame_times(entry: Entry, camera: str, table: "pa.Table", fps: float) -> np.ndarray:
    """Returns float[rows], each row's time in a video, which may show other episodes too."""
    name = f"episode {entry.number}/timestamp"
    timestamps = _columns.as_floats(name, arrow.to_tree(name, table["timestamp"]), len(table))
    clip = entry.clips[camera]
    times = clip.start + timestamps.astype(float)
    half_period = 0.5 / fps
    is_outside = (times < clip.start - half_period) | (times > clip.stop - half_period)
    if is_outside.any():
        row = is_outside.argmax()
        raise ValueError(
            f"episode {entry.number} has no frame of {camera} for row {row}, at "
            f"{times[row]:.3f} s: its part of {clip.file} lasts from "
            f"{clip.start:.3f} to {clip.stop:.3f} s. Pick fields without that camera."
        )
    return times
