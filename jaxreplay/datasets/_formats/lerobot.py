"""LeRobot v2 and v3: rows in Parquet files, and each camera's frames there or in videos."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._files import arrow, images, metadata, video
from jaxreplay.datasets._formats import ends, lerobot_meta, named
from jaxreplay.datasets._formats.lerobot_meta import Entry, Meta
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._reading import Parts, Reading, ranges

_USUAL = {
    "obs": ("observation",),
    "action": ("action", "actions"),
    "reward": ("next.reward", "reward"),
}
_FLAGS = {"done": "next.done", "truncated": "next.truncated", "terminated": "next.success"}


def read(folder: Path, reading: Reading) -> Parts:
    meta = lerobot_meta.read(folder)
    kinds = {name: feature["dtype"] for name, feature in meta.features.items()}
    depth = [name for name, feature in meta.features.items() if _is_depth_video(feature)]
    present = [name for name in kinds if kinds[name] != "string" and name not in depth]
    roles = named.choose(present, _USUAL, reading.fields)
    if depth and "obs" not in reading.fields:
        reading.warn(f"depth videos are not read: {', '.join(depth)}.")
    entries = _downloaded(folder, meta, roles, reading)
    used = list(dict.fromkeys(name for names in roles.values() for name in names))
    cameras = [name for name in used if kinds[name] == "video"]
    flags = {role: name for role, name in _FLAGS.items() if name in kinds}
    columns = ["episode_index", *flags.values(), *["timestamp"] * bool(cameras)]
    columns += [name for name in used if name not in cameras and name not in columns]

    frame = sum(
        math.prod(meta.features[n]["shape"]) for n in used if kinds[n] in ("video", "image")
    )
    reading.expect("its frames", 2 * frame * sum(entry.length for entry in entries))
    files = {e.data for e in entries} | {e.videos[c][0] for e in entries for c in cameras}
    allowance = Allowance(folder / name for name in files)

    def episode(entry: Entry, table: Any) -> Episodes:
        place, rows = f"episode {entry.number}", len(table)

        def column(name: str) -> np.ndarray:
            if name in cameras:
                path, start = entry.videos[name]
                times = _columns.rewards(f"{place}/timestamp", column("timestamp"), rows)
                return video.frames(folder, path, start + times.astype(float), meta.fps, allowance)
            if kinds.get(name) != "image":
                return arrow.to_tree(f"{place}/{name}", table[name])
            stored = table[name].combine_chunks().field("bytes")
            return images.decode(
                f"{place}/{name}", arrow.to_tree(f"{place}/{name}", stored), allowance
            )

        logged = named.logged(place, roles, column, rows)
        last = {r: _columns.flags(f"{place}/{n}", column(n), rows)[-1] for r, n in flags.items()}
        terminated = logged.truncated & ends.terminates(last, rows, reading.time_limit)
        return split(logged._replace(terminated=terminated))

    by_file: dict[str, dict[int, Entry]] = {}
    for entry in entries:
        by_file.setdefault(entry.data, {})[entry.number] = entry
    listed = {entry.number for entry in meta.entries}
    with progress(None, "episodes", len(entries)) as bar:
        for name, awaited in by_file.items():
            unlisted = []
            for number, table in _tables(folder, name, columns, allowance):
                if number in awaited:
                    yield f"episode {number}", episode(awaited.pop(number), table)
                    bar.update()
                elif number not in listed:
                    unlisted.append(number)
            if unlisted:
                reading.warn(
                    f"{name} has episodes {ranges(unlisted)}, which are not listed or read."
                )
            if awaited:
                reading.warn(f"{name} lacks episodes {ranges(awaited)}.")


def _is_depth_video(feature: dict[str, Any]) -> bool:
    """Its pixels are quantized distances, which would pass for colours."""
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return feature["dtype"] == "video" and any(info[k] for k in info if k.endswith("is_depth_map"))


def _downloaded(folder: Path, meta: Meta, roles: named.Roles, reading: Reading) -> list[Entry]:
    """The episodes that can be read. A camera that some lack leaves `roles`, unless picked."""
    is_there = functools.cache(lambda name: metadata.is_downloaded(folder / name))
    entries = [entry for entry in meta.entries if is_there(entry.data)]
    if not entries:
        such = f", such as {meta.entries[0].data}" if meta.entries else ""
        raise ValueError(f"it has none of its episodes' files{such}.")
    known = {entry.number for entry in meta.entries}
    if len(known) < meta.total_episodes:
        known |= set(range(min(meta.total_episodes, 10**6)))
    if missing := known - {entry.number for entry in entries}:
        reading.warn(f"it lacks {len(missing):,} of {len(known):,} episodes: {ranges(missing)}.")

    for role, names in roles.items():
        for camera in [name for name in names if name in entries[0].videos]:
            lacking = {e.number: e for e in entries if not is_there(e.videos[camera][0])}
            if not lacking:
                continue
            fault = f"it lacks the videos of {camera} for episodes {ranges(lacking)}"
            if role not in reading.fields and len(names) > 1:
                names.remove(camera)
                advice = " Pick it in fields to read the other episodes." * (
                    len(lacking) < len(entries)
                )
                reading.warn(f"{fault}, so that camera is left out.{advice}")
            elif entries := [entry for entry in entries if entry.number not in lacking]:
                reading.warn(f"{fault}, so those are left out.")
            else:
                raise ValueError(f"{fault}, such as {lacking[min(lacking)].videos[camera][0]}.")
    return entries


def _tables(
    folder: Path, name: str, columns: list[str], allowance: Allowance
) -> Iterator[tuple[int, Any]]:
    """A Parquet file's rows, episode by episode."""
    import pyarrow

    def runs() -> Iterator[tuple[int, Any]]:
        for batch in arrow.read_batches(file, name, columns, allowance):
            ids = arrow.to_tree(f"episode_index in {name}", batch["episode_index"]).ravel()
            cuts = np.flatnonzero(ids[1:] != ids[:-1]) + 1
            for start, stop in itertools.pairwise([0, *cuts.tolist(), len(ids)]):
                yield int(ids[start]), batch[start:stop]

    seen = set()
    with arrow.open_parquet(folder / name, name) as file:
        for number, pieces in itertools.groupby(runs(), lambda run: run[0]):
            if number in seen:
                raise ValueError(f"in {name}, the rows of episode {number} are not together.")
            seen.add(number)
            yield number, pyarrow.Table.from_batches([batch for _, batch in pieces])
