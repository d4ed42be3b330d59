"""Minari data sets. An episode of T steps has T + 1 observations."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns, _texts
from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._context import Parts, ReadContext, read_each_episode
from jaxreplay.datasets._episodes import Episodes, episodes_from_rows
from jaxreplay.datasets._files import arrow
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._files.metadata import (
    MAX_LISTED_EPISODES,
    JsonObject,
    is_downloaded,
    read_json,
)
from jaxreplay.datasets._formats import minari_details
from jaxreplay.datasets._formats.minari_files import Columns, MinariFiles
from jaxreplay.datasets._messages import format_ranges
from jaxreplay.datasets._minari_layout import (
    EXTRAS_COLUMN,
    KEYS_ABOUT_FILES,
    MAIN_FILE,
    METADATA_FILE,
    SAVE_NOTES_KEY,
    SAVE_NOTES_VERSION,
)
from jaxreplay.datasets._origins import Origin, Source, checksums
from jaxreplay.datasets._size_limit import SizeLimit

_REQUIRED_COLUMNS = ("observations", "actions", "rewards", "terminations")
_REQUIRED_SAVE_NOTES = {"steps", "rows", "returns", "has_rewards", "extras"}


def numbered_names(names: Iterable[str], prefix: str) -> list[str]:
    """Returns the names that are `prefix` and a number, in order of that number."""
    found = [name for name in names if re.fullmatch(rf"{prefix}\d+", name)]
    return sorted(found, key=lambda name: int(name.removeprefix(prefix)))


def read_hdf5(file: Hdf5, path: Path, size_limit: SizeLimit, context: ReadContext) -> Parts:
    """Yields the episodes of the open file at `path`."""
    context.fields.require_only("obs")
    has_metadata_file = path.name == MAIN_FILE and (path.parent / METADATA_FILE).is_file()
    metadata = read_json(path.parent, METADATA_FILE) if has_metadata_file else {}
    save_notes = _checked_save_notes(metadata)
    files = MinariFiles(path, "hdf5", metadata, context, size_limit)
    if not has_metadata_file:  # Minari before 0.5 wrote none.
        metadata = minari_details.read_root_attributes(path)
    source = _make_source(files, metadata)

    names = numbered_names(file, "episode_")
    numbers = [int(name.removeprefix("episode_")) for name in names]
    _warn_of_missing_episodes(numbers, metadata.get("total_episodes", 0), context)
    missing_when_saved = tuple(save_notes.get("missing", ()))
    for text in missing_when_saved:
        context.note(f"it was saved incomplete: {text}")
    keys = (*_REQUIRED_COLUMNS, EXTRAS_COLUMN) if save_notes.get("extras") else _REQUIRED_COLUMNS
    saved_texts = save_notes.get("texts", {})
    for column, texts in saved_texts.items():
        context.texts.add(column, texts)  # So they keep their order.

    def read_episode(name: str) -> Episodes:
        columns = files.read_hdf5_columns(file, name, keys, size_limit)
        if EXTRAS_COLUMN in columns:  # An earlier file may have given its texts other indices.
            extras = _texts.decode(columns[EXTRAS_COLUMN], saved_texts)
            columns[EXTRAS_COLUMN] = context.texts.encode(extras)
        episode = _episode_from_columns(name, columns)
        origin = _make_origin(source, name, columns, episode.steps, files.has_resized)
        return dataclasses.replace(episode, missing=missing_when_saved, _origins=(origin,))

    parts = read_each_episode(read_episode, names)
    # What `save` noted of the log holds only while no episode has been added or removed.
    has_same_steps = save_notes.get("steps") == metadata.get("total_steps")
    has_all_episodes = len(names) == metadata.get("total_episodes")
    if save_notes and has_same_steps and has_all_episodes:
        return _with_logged_totals(parts, save_notes, len(names))
    return parts


def read_arrow(folder: Path, context: ReadContext) -> Parts:
    """Yields the episodes of a `data` folder, which has a folder of Arrow or Parquet for each."""
    context.fields.require_only("obs")
    metadata = read_json(folder, METADATA_FILE)
    file_format = metadata.get("data_format", "arrow")
    if file_format == "hdf5":
        raise ValueError(f"it lacks {MAIN_FILE}.")
    if file_format not in ("arrow", "parquet"):
        raise ValueError(f"its data_format is {file_format!r}, and not hdf5, arrow or parquet.")

    names = numbered_names((path.name for path in folder.iterdir() if path.is_dir()), prefix="")
    total = metadata.get("total_episodes", len(names))
    if len(names) > total:
        raise ValueError(f"it holds {len(names)} episodes, but {METADATA_FILE} says {total!r}.")
    names = [name for name in names if _has_its_tables(folder / name)]

    paths = [path for name in names for path in (folder / name).iterdir() if path.is_file()]
    size_limit = SizeLimit(paths)
    files = MinariFiles(folder / METADATA_FILE, file_format, metadata, context, size_limit)
    source = _make_source(files, metadata)
    _warn_of_missing_episodes([int(name) for name in names], total, context)

    def read_episode(name: str) -> Episodes:
        columns = files.read_arrow_columns(name, _REQUIRED_COLUMNS, size_limit)
        episode = _episode_from_columns(f"episode {name}", columns)
        origin = _make_origin(source, name, columns, episode.steps, files.has_resized)
        return dataclasses.replace(episode, _origins=(origin,))

    return read_each_episode(read_episode, names)


def _checked_save_notes(metadata: JsonObject) -> JsonObject:
    """Returns what `save` noted in the metadata, or nothing if Minari wrote the data set."""
    notes: JsonObject = metadata.get(SAVE_NOTES_KEY, {})
    if notes:
        if notes.get("version") != SAVE_NOTES_VERSION:
            raise ValueError("a later release wrote it. Upgrade jaxreplay.")
        absent = _REQUIRED_SAVE_NOTES - notes.keys()
        if absent:
            raise ValueError(f"its {METADATA_FILE} lacks {SAVE_NOTES_KEY}/{min(absent)}.")
    if not _is_list_of_texts(notes.get("missing", [])):
        raise ValueError(
            f"{SAVE_NOTES_KEY}/missing in its {METADATA_FILE} is not a list of sentences."
        )
    texts = notes.get("texts", {})
    if not isinstance(texts, dict) or not all(map(_is_list_of_texts, texts.values())):
        raise ValueError(f"{SAVE_NOTES_KEY}/texts in its {METADATA_FILE} is not lists of texts.")
    return notes


def _is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _has_its_tables(episode_folder: Path) -> bool:
    """Returns whether an episode's folder has its tables, and no placeholder for one."""
    tables = arrow.table_files(episode_folder)
    return bool(tables) and all(map(is_downloaded, tables))


def _warn_of_missing_episodes(numbers: list[int], total: int, context: ReadContext) -> None:
    if len(numbers) < total:
        missing = set(range(min(total, MAX_LISTED_EPISODES))) - set(numbers)
        counts = f"{total - len(numbers):,} of {total:,}"
        context.warn_missing(f"it lacks {counts} episodes: {format_ranges(missing)}.")


def _episode_from_columns(name: str, columns: Columns) -> Episodes:
    """Checks one episode's columns, and returns its steps."""
    absent = [key for key in _REQUIRED_COLUMNS if key not in columns]
    if absent:
        raise ValueError(f"{name} lacks {', '.join(absent)}.")
    rows = _columns.count_rows(f"{name}/rewards", columns["rewards"])
    obs = _columns.as_arrays(f"{name}/observations", columns["observations"], rows + 1)
    extras = None
    if EXTRAS_COLUMN in columns:
        extras = _columns.as_arrays(f"{name}/{EXTRAS_COLUMN}", columns[EXTRAS_COLUMN], rows + 1)
    action = _columns.as_arrays(f"{name}/actions", columns["actions"], rows)
    reward = _columns.as_floats(f"{name}/rewards", columns["rewards"], rows)
    terminations = _columns.as_flags(f"{name}/terminations", columns["terminations"], rows)

    is_last = _columns.last_row_flag(rows)
    logged = Step(
        obs=take_rows(obs, np.s_[:-1]),
        action=action,
        reward=reward,
        next_obs=take_rows(obs, np.s_[1:]),
        terminated=is_last & terminations,
        truncated=is_last,
        extras=take_rows(extras, np.s_[1:]),
    )
    return episodes_from_rows(logged)


def _make_source(files: MinariFiles, metadata: JsonObject) -> Source:
    """Returns what `save` needs in order to copy from this data set."""
    name = str(metadata.get("dataset_id", files.path.name))
    true_of_a_copy = {key: value for key, value in metadata.items() if key not in KEYS_ABOUT_FILES}
    return Source(name, true_of_a_copy, files.reopen)


def _make_origin(
    source: Source, episode: str, columns: Columns, steps: Step, is_resized: bool
) -> Origin:
    """Returns where an episode's steps were read, and which columns they do not hold exactly."""

    def dtypes(tree: PyTree) -> list[np.dtype]:
        return [column.dtype for column in jax.tree.leaves(tree)]

    held = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    converted = [key for key in held if dtypes(held[key]) != dtypes(columns[key])]
    # A last step has exactly one flag, where Minari may have set both or neither.
    inexact = (*converted, "terminations", "truncations")
    as_stored = steps
    if is_resized:  # No observations will match this checksum, so they count as changed.
        as_stored = steps._replace(obs=None, next_obs=None)
    return Origin(source, episode, checksums(as_stored), inexact)


def _with_logged_totals(parts: Parts, save_notes: JsonObject, num_episodes: int) -> Parts:
    """Yields the episodes with the rows and returns that their log had, as `save` noted them."""
    returns = np.array(save_notes["returns"], np.float64)
    stepless_rows = save_notes["rows"] - save_notes["steps"]
    for i, (name, part) in enumerate(parts):
        part = dataclasses.replace(
            part, returns=returns[i : i + 1], has_rewards=save_notes["has_rewards"]
        )
        if i == num_episodes - 1:  # Rows and episodes that gave no step are counted with the last.
            part = dataclasses.replace(part, returns=returns[i:], rows=part.rows + stepless_rows)
        yield name, part
