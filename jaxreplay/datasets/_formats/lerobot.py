"""LeRobot v2 and v3: rows in Parquet files, and each camera's frames there or in videos."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._fields import listed
from jaxreplay.datasets._files import arrow, images, metadata, video
from jaxreplay.datasets._formats import lerobot_meta, lerobot_rows, named, outcomes
from jaxreplay.datasets._formats.lerobot_meta import Entry, Meta
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._reading import Parts, Reading, ranges

_USUAL = {
    "obs": ("observation",),
    "action": ("action", "actions"),
    "reward": ("next.reward", "reward", "rewards"),
}
_PICTURES = ("image", "video")
# openpi's converters give the observation's features no prefix.
_OPENPI_STATE = r"state(\..+)?|(joint|gripper|cartesian)_position"
_NOT_OBSERVED = (
    r"timestamp|(.+_)?index|actions?([._].+)?|rewards?|discount|done|terminated|truncated|is_.+"
    r"|(next|complementary_info)\..+"
)


def read(folder: Path, reading: Reading) -> Parts:
    meta = lerobot_meta.read(folder)
    roles = _roles(meta, reading)
    located = lerobot_rows.locate(folder, meta, roles, reading)
    found = {entry.number: outcome for entry, outcome in located}
    _report_missing_episodes(meta, set(found), reading)
    terminations = outcomes.terminations(list(found.values()), reading)
    terminated = dict(zip(found, terminations.tolist(), strict=True))
    entries = _with_videos(folder, [entry for entry, _ in located], roles, reading)

    used = list(dict.fromkeys(name for names in roles.values() for name in names))
    kinds = {name: meta.features[name]["dtype"] for name in used}
    cameras = [name for name in used if kinds[name] == "video"]
    columns = [name for name in used if name not in cameras]
    if cameras:
        columns.append("timestamp")
    frame = sum(math.prod(meta.features[n]["shape"]) for n in used if kinds[n] in _PICTURES)
    reading.expect("its frames", 2 * frame * sum(entry.length for entry in entries))
    files = {e.data for e in entries} | {e.videos[c].file for e in entries for c in cameras}
    allowance = Allowance(folder / name for name in files)

    def episode(entry: Entry, table: Any) -> Episodes:
        place = f"episode {entry.number}"

        def column(name: str) -> np.ndarray:
            if name in cameras:
                times = _frame_times(entry, name, table, meta.fps)
                return video.frames(folder, entry.videos[name].file, times, meta.fps, allowance)
            if kinds[name] != "image":
                return arrow.to_tree(f"{place}/{name}", table[name])
            stored = arrow.to_tree(f"{place}/{name}", table[name].combine_chunks().field("bytes"))
            return images.decode(f"{place}/{name}", stored, allowance)

        return named.episode(place, roles, column, found[entry.number], terminated[entry.number])

    by_file: dict[str, dict[int, Entry]] = {}
    for entry in entries:
        by_file.setdefault(entry.data, {})[entry.number] = entry
    with progress(None, "episodes", len(entries)) as bar:
        for name, wanted in by_file.items():
            for number, table in lerobot_rows.tables(folder, name, columns, allowance):
                if number in wanted:
                    yield f"episode {number}", episode(wanted[number], table)
                    bar.update()


def _roles(meta: Meta, reading: Reading) -> named.Roles:
    """Returns each role's features."""
    depth = [name for name, feature in meta.features.items() if _is_depth_video(feature)]
    kinds = {
        name: feature["dtype"]
        for name, feature in meta.features.items()
        if feature["dtype"] not in ("string", "language") and name not in depth
    }
    present = list(kinds)
    if "obs" in reading.fields:
        return named.choose(present, _USUAL, reading.fields)

    cameras = [n for n in present if kinds[n] in _PICTURES and not re.fullmatch(_NOT_OBSERVED, n)]
    unprefixed = [name for name in present if name in cameras or re.fullmatch(_OPENPI_STATE, name)]
    has_prefix = any(re.match(r"observation($|[./])", name) for name in present)
    if has_prefix or not unprefixed:
        roles = named.choose(present, _USUAL, reading.fields)
    else:
        roles = named.choose(present, _USUAL | {"obs": unprefixed}, reading.fields)
        picked = roles["action"] + roles["reward"] + roles["extras"]
        roles["obs"] = [name for name in unprefixed if name not in picked]
        others = [name for name in present if name not in unprefixed + picked]
        unknown = [name for name in others if not re.fullmatch(_NOT_OBSERVED, name)]
        if unknown or not roles["obs"]:
            raise ValueError(
                f"it lacks observation. It has {listed(unprefixed + unknown)}. Pick those that "
                "are observed with fields."
            )

    used = {name for names in roles.values() for name in names}
    unread = [name for name in cameras if name not in used]
    if unread:
        reading.warn_missing(
            f"cameras outside its observation are not read: {listed(unread)}. Pick them in fields."
        )
    if depth:
        reading.warn_missing(f"depth videos are not read: {', '.join(depth)}.")
    return roles


def _is_depth_video(feature: dict[str, Any]) -> bool:
    """Its pixels are quantized distances, which would pass for colours."""
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return feature["dtype"] == "video" and any(info[k] for k in info if k.endswith("is_depth_map"))


def _report_missing_episodes(meta: Meta, found: set[int], reading: Reading) -> None:
    if not found:
        such = f", such as {meta.entries[0].data}" if meta.entries else ""
        raise ValueError(f"it has none of its episodes' files{such}.")
    known = {entry.number for entry in meta.entries}
    if len(known) < meta.total_episodes:
        known |= set(range(min(meta.total_episodes, 10**6)))
    missing = known - found
    if missing:
        reading.warn_missing(
            f"it lacks {len(missing):,} of {len(known):,} episodes: {ranges(missing)}."
        )


def _with_videos(
    folder: Path, entries: list[Entry], roles: named.Roles, reading: Reading
) -> list[Entry]:
    """Returns the episodes to read. A camera that some lack leaves `roles`, unless it is picked."""
    is_there = functools.cache(lambda name: metadata.is_downloaded(folder / name))
    for role, names in roles.items():
        for camera in [name for name in names if name in entries[0].videos]:
            lacking = {e.number: e for e in entries if not is_there(e.videos[camera].file)}
            if not lacking:
                continue
            fault = f"it lacks the videos of {camera} for episodes {ranges(lacking)}"
            others = [entry for entry in entries if entry.number not in lacking]
            if role not in reading.fields and len(names) > 1:
                names.remove(camera)
                advice = " Pick it in fields to read the other episodes." if others else ""
                reading.warn_missing(f"{fault}, so that camera is left out.{advice}")
            elif others:
                entries = others
                reading.warn_missing(f"{fault}, so those are left out.")
            else:
                raise ValueError(f"{fault}, such as {lacking[min(lacking)].videos[camera].file}.")
    return entries


def _frame_times(entry: Entry, camera: str, table: Any, fps: float) -> np.ndarray:
    """Returns float[rows]: each row's time in a video, which may show other episodes too."""
    name = f"episode {entry.number}/timestamp"
    timestamps = _columns.rewards(name, arrow.to_tree(name, table["timestamp"]), len(table))
    clip = entry.videos[camera]
    times = clip.start + timestamps.astype(float)
    half_period = 0.5 / fps
    outside = (times < clip.start - half_period) | (times > clip.stop - half_period)
    if outside.any():
        raise ValueError(
            f"episode {entry.number} has no frame of {camera} for row {outside.argmax()}, at "
            f"{times[outside.argmax()]:.3f} s: its part of {clip.file} lasts from "
            f"{clip.start:.3f} to {clip.stop:.3f} s. Pick fields without that camera."
        )
    return times
