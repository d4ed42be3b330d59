"""Writes episodes as a Minari data set: in a hidden folder, which is renamed once complete."""

import errno
import itertools
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.disk import PathLike, make_folder, rename_durably, sync
from jaxreplay._common.pytrees import PyTree
from jaxreplay._common.signals import SignalsHeld
from jaxreplay.datasets import _minari_root, _texts
from jaxreplay.datasets._columns import take_rows
from jaxreplay.datasets._episode_data import EpisodeData
from jaxreplay.datasets._episode_file import EpisodeFile, create_episode_file
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._minari_layout import (
    EXTRAS_COLUMN,
    MAIN_FILE,
    METADATA_FILE,
    SAVE_NOTES_KEY,
    SAVE_NOTES_VERSION,
    SPACE_KEYS,
)
from jaxreplay.datasets._origins import Copier, Origin
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._saved_spaces import Bounds

_MINARI_VERSION = "0.5.4"  # This is the first that can keep images without loss.


def partial_error(missing: Sequence[str]) -> ValueError:
    """Returns the error for a data set that lacks something, and may not be saved without it."""
    return ValueError(
        f"{' '.join(missing)} To write what is there, pass allow_partial=True, or --allow-partial "
        "to convert."
    )


def save(
    path: PathLike, parts: Iterable[EpisodeData], missing: Sequence[str], *, allow_partial: bool
) -> None:
    """Writes the parts. Without `allow_partial`, it raises if a source cannot be copied in full.

    `missing` adds to what the parts say they lack, and may grow until they have all been read.
    """
    folder = _require_new_folder(path)
    location = _minari_root.locate(Path(path).expanduser())

    # New parents are made last, so that a failure leaves none.
    nearest_parent = next(parent for parent in folder.parents if parent.exists())
    draft = nearest_parent / f".{folder.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    data = draft / "data"
    try:
        data.mkdir(parents=True)
        metadata = _write_main_file(data / MAIN_FILE, parts, missing, allow_partial)
        metadata["dataset_id"] = location.dataset_id
        (data / METADATA_FILE).write_text(json.dumps(metadata))
        for written in (data / MAIN_FILE, data / METADATA_FILE, data):
            sync(written)
        make_folder(folder.parent)
        _minari_root.mark_namespaces(location)
        rename_durably(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _require_new_folder(path: PathLike) -> Path:
    """Returns the resolved path, and raises unless it is local and new or an empty folder."""
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is not a local path.")
    folder = Path(path).expanduser().resolve()
    is_empty_folder = folder.is_dir() and not any(folder.iterdir())
    if folder.exists() and not is_empty_folder:
        raise FileExistsError(errno.EEXIST, "A data set needs a new or empty folder", str(path))
    return folder


def _write_main_file(
    path: Path, parts: Iterable[EpisodeData], missing: Sequence[str], allow_partial: bool
) -> JsonObject:
    """Writes the HDF5 file, and returns the data set's metadata."""
    writer = _Writer(allow_partial)
    with create_episode_file(path) as file, progress(None, "episodes written") as bar:
        for part in parts:
            writer.start_part(part)
            for steps, origin in _each_episode(part):
                writer.write_episode(file, steps, origin)
                bar.update()
    if not writer.num_episodes:
        raise ValueError("there is no step to save.")
    return writer.metadata(path.stat().st_size, missing)


class _Writer:
    """Writes episodes one at a time, and gathers what the metadata will say of them."""

    def __init__(self, allow_partial: bool) -> None:
        self._allow_partial = allow_partial
        self._copier = Copier(self._on_loss)
        self._bounds = {
            "observations": Bounds(from_values=False),
            "actions": Bounds(from_values=True),
        }
        self.num_episodes = 0
        self._num_steps = 0
        self._num_rows = 0
        self._returns: list[float] = []
        self._has_rewards = True
        self._has_extras = False
        self._texts: _texts.Texts = {}
        self._missing: dict[str, None] = {}  # A dict serves as a set that keeps its order.

    def start_part(self, part: EpisodeData) -> None:
        """Notes what a part says of its log, before its episodes are written."""
        self._num_rows += part.rows
        self._returns += part.returns.tolist()
        self._has_rewards &= part.has_rewards
        self._missing |= dict.fromkeys(part.missing)
        _texts.decode(part.steps.extras, part.texts)  # This only checks that it will read back.
        self._texts = part.texts  # A stream's parts share theirs.
        if part.transitions:
            self._copier.add_sources(part._origins)

    def write_episode(self, file: EpisodeFile, steps: Step, origin: Origin | None) -> None:
        """Writes one episode's steps, and whatever of its source is still true of them."""
        with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
            columns = _minari_columns(steps, self.num_episodes)
            original = self._copier.read_original(origin, steps)
            columns |= original.columns
            file.write(self.num_episodes, columns, original.infos, original.attributes)
        for name, bounds in self._bounds.items():
            bounds.add(columns[name])
        self.num_episodes += 1
        self._num_steps += len(steps.reward)
        self._has_extras = steps.extras is not None

    def metadata(self, file_bytes: int, also_missing: Sequence[str]) -> JsonObject:
        """Returns the contents of metadata.json, but for the data set's id."""
        notes: JsonObject = {
            "version": SAVE_NOTES_VERSION,
            "steps": self._num_steps,
            "rows": self._num_rows,
            "returns": self._returns,
            "has_rewards": self._has_rewards,
            "extras": self._has_extras,
        }
        missing = self._missing | dict.fromkeys(also_missing)
        if missing:
            notes["missing"] = list(missing)
        if self._texts:
            notes["texts"] = self._texts
        spaces = {
            SPACE_KEYS[name]: bounds.space(self._copier.declared_spaces(name))
            for name, bounds in self._bounds.items()
        }
        return {
            **self._copier.metadata(),
            **spaces,
            "total_episodes": self.num_episodes,
            "total_steps": self._num_steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "minari_version": _MINARI_VERSION,
            "dataset_size": round(file_bytes / 1e6, 1),
            SAVE_NOTES_KEY: notes,
        }

    def _on_loss(self, text: str) -> None:
        if not self._allow_partial:
            raise partial_error([text])
        warnings.warn(text, RuntimeWarning, stacklevel=1)
        self._missing[text] = None


def _each_episode(part: EpisodeData) -> Iterator[tuple[Step, Origin | None]]:
    """Yields each episode's steps and origin. Origins hold only if no episode has come or gone."""
    steps = part.steps
    if part.transitions and not (steps.terminated[-1] or steps.truncated[-1]):
        steps = steps._replace(truncated=np.append(steps.truncated[:-1], True))
    stops = np.flatnonzero(steps.terminated | steps.truncated) + 1
    origins = part._origins if len(part._origins) == len(stops) else [None] * len(stops)
    spans = itertools.pairwise([0, *stops.tolist()])
    for (start, stop), origin in zip(spans, origins, strict=True):
        yield take_rows(steps, slice(start, stop)), origin


def _minari_columns(steps: Step, episode: int) -> dict[str, PyTree]:
    """Returns one episode's steps as Minari's columns."""

    def join_observations(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        if not np.array_equal(obs[1:], next_obs[:-1]):
            raise ValueError(f"in episode {episode}, a step's next_obs is not the next step's obs.")
        return np.concatenate([obs, next_obs[-1:]])

    def prepend_zeros(column: np.ndarray) -> np.ndarray:
        return np.insert(column, 0, values=0, axis=0)

    columns = {
        "observations": jax.tree.map(join_observations, steps.obs, steps.next_obs),
        "actions": steps.action,
        "rewards": steps.reward,
        "terminations": steps.terminated,
        "truncations": steps.truncated,
    }
    if steps.extras is not None:  # Minari's infos start with a row for the reset.
        columns[EXTRAS_COLUMN] = jax.tree.map(prepend_zeros, steps.extras)
    return columns
