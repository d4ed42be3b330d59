"""Writes episodes as a Minari data set: in a hidden folder, which is renamed once it is whole."""

import contextlib
import errno
import itertools
import json
import operator
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreplay._base.records import Step
from jaxreplay._common.disk import PathLike, grow, make_folder, rename_durably, sync
from jaxreplay._common.pytrees import PyTree
from jaxreplay._common.signals import SignalsHeld
from jaxreplay.datasets import _minari_root
from jaxreplay.datasets._origins import SPACES, Copier, Origin, Original
from jaxreplay.datasets._progress import progress
from jaxreplay.datasets._saved_spaces import Bounds

if TYPE_CHECKING:
    from jaxreplay.datasets._episodes import Episodes

MAIN_FILE, METADATA = "main_data.hdf5", "metadata.json"
OWN, VERSION = "jaxreplay", 1  # The metadata's entry for what Minari has no place for.
EXTRAS = "infos/extras"
_MINARI_VERSION = "0.5.4"  # The first that can keep images without loss.
_SPARE_BYTES = 2**18
_MOST_COMPACT_BYTES = 2**15  # An attribute of 64 KiB needs a group that tracks their order.

# The entries of a source's metadata that are about its files, and so are untrue of a copy.
ABOUT_FILES = {
    "total_episodes",
    "total_steps",
    "data_format",
    "jpeg_encoding",
    "minari_version",
    "dataset_size",
    "dataset_id",
    OWN,
}


def partial_error(missing: Sequence[str]) -> ValueError:
    return ValueError(
        f"{' '.join(missing)} To write what is there, pass allow_partial=True, or --allow-partial "
        "to convert."
    )


def save(
    path: PathLike, parts: Iterable["Episodes"], missing: Sequence[str], *, allow_partial: bool
) -> None:
    """Writes the parts. Without `allow_partial`, it raises if a source cannot be copied whole.

    `missing` adds to what the parts say they lack, and may grow until they have all been read.
    """
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is not a local path.")
    folder = Path(path).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(errno.EEXIST, "A data set needs a new or empty folder", str(path))
    location = _minari_root.locate(Path(path).expanduser())

    # New parents are made last, so that a failure leaves none.
    nearest = next(parent for parent in folder.parents if parent.exists())
    draft = nearest / f".{folder.name[:100]}.{uuid.uuid4().hex[:8]}.partial"
    data = draft / "data"
    try:
        data.mkdir(parents=True)
        metadata = _write(data / MAIN_FILE, parts, missing, allow_partial)
        metadata["dataset_id"] = location.dataset_id
        (data / METADATA).write_text(json.dumps(metadata))
        for written in (data / MAIN_FILE, data / METADATA, data):
            sync(written)
        make_folder(folder.parent)
        _minari_root.mark_namespaces(location)
        rename_durably(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write(
    path: Path, parts: Iterable["Episodes"], missing: Sequence[str], allow_partial: bool
) -> dict[str, Any]:
    """Writes the HDF5 file, and gives its metadata."""
    own: dict[str, Any] = {
        "version": VERSION,
        "steps": 0,
        "rows": 0,
        "returns": [],
        "has_rewards": True,
    }
    lacking: dict[str, None] = {}  # A set that keeps its order.

    def on_loss(text: str) -> None:
        if not allow_partial:
            raise partial_error([text])
        warnings.warn(text, RuntimeWarning, stacklevel=1)
        lacking[text] = None

    copier = Copier(on_loss)
    bounds = {"observations": Bounds(logged=False), "actions": Bounds(logged=True)}
    count = 0
    with _creating(path) as (file, reserve), progress(None, "episodes written") as bar:
        for part in parts:
            own["rows"] += part.rows
            own["returns"] += part.returns.tolist()
            own["has_rewards"] &= part.has_rewards
            lacking |= dict.fromkeys(part.missing)
            if part.transitions:
                copier.add_sources(part._origins)
            for steps, origin in _each_episode(part):
                with SignalsHeld():  # Ctrl-C is lost if it comes while h5py frees an object.
                    columns = _columns_of(steps, count)
                    original = copier.original(origin, steps)
                    columns |= original.columns
                    reserve((columns, original.infos, original.attributes))
                    _write_episode(file, count, columns, original)
                for column, so_far in bounds.items():
                    so_far.add(columns[column])
                own["steps"] += len(steps.reward)
                own["extras"] = steps.extras is not None
                count += 1
                bar.update()
    if not count:
        raise ValueError("there is no step to save.")
    lacking |= dict.fromkeys(missing)
    if lacking:
        own["missing"] = list(lacking)
    spaces = {SPACES[name]: bounds[name].space(copier.declared_spaces(name)) for name in bounds}
    return {
        **copier.metadata(),
        **spaces,
        "total_episodes": count,
        "total_steps": own["steps"],
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": _MINARI_VERSION,
        "dataset_size": round(path.stat().st_size / 1e6, 1),
        OWN: own,
    }


def _each_episode(part: "Episodes") -> Iterator[tuple[Step, Origin | None]]:
    """Yields each episode's steps, and where it was read if it is still in that place."""
    steps = part.steps
    if part.transitions and not (steps.terminated[-1] or steps.truncated[-1]):
        steps = steps._replace(truncated=np.append(steps.truncated[:-1], True))
    stops = np.flatnonzero(steps.terminated | steps.truncated) + 1
    origins = part._origins if len(part._origins) == len(stops) else [None] * len(stops)
    spans = itertools.pairwise([0, *stops.tolist()])
    for span, origin in zip(spans, origins, strict=True):
        yield jax.tree.map(operator.itemgetter(slice(*span)), steps), origin


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[tuple[Any, Callable[[PyTree], None]]]:
    """A new HDF5 file, and a function that reserves the disk's room for one more episode.

    If one of its own writes fails, HDF5 crashes the process.
    """
    import h5py

    def reserve(episode: PyTree) -> None:
        used = file.id.get_filesize()
        values = sum(_stored_bytes(column) + 2**12 for column in jax.tree.leaves(episode))
        spare = used // 100 + _SPARE_BYTES  # The list of groups grows by doubling.
        grow(raw, used + values + spare)

    with path.open("wb", buffering=0) as raw:
        grow(raw, _SPARE_BYTES)  # Only a trial, since HDF5 empties the file.
        with h5py.File(path, "w", locking=False) as file:  # On Windows a lock would shut out `raw`.
            grow(raw, _SPARE_BYTES)
            yield file, reserve
            file.flush()
            size = file.id.get_filesize()
        raw.truncate(size)


def _stored_bytes(column: np.ndarray) -> int:
    """Returns at least what the column's values take in the file. Text lies in a heap."""
    if column.dtype == object:
        return sum(4 * len(text) + 64 for text in column.flat)
    return column.nbytes


def _columns_of(steps: Step, number: int) -> dict[str, PyTree]:
    """Returns one episode's steps as Minari's columns."""

    def observations(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
        if not np.array_equal(obs[1:], next_obs[:-1]):
            raise ValueError(f"in episode {number}, a step's next_obs is not the next step's obs.")
        return np.concatenate([obs, next_obs[-1:]])

    columns = {
        "observations": jax.tree.map(observations, steps.obs, steps.next_obs),
        "actions": steps.action,
        "rewards": steps.reward,
        "terminations": steps.terminated,
        "truncations": steps.truncated,
    }
    if steps.extras is not None:  # Minari's infos start with the reset's.
        columns[EXTRAS] = jax.tree.map(lambda column: np.insert(column, 0, 0, 0), steps.extras)
    return columns


def _write_episode(file: Any, number: int, columns: dict[str, PyTree], original: Original) -> None:
    largest = max(map(_stored_bytes, original.attributes.values()), default=0)
    group = file.create_group(f"episode_{number}", track_order=largest > _MOST_COMPACT_BYTES)
    group.attrs.update(original.attributes, id=number, total_steps=len(columns["rewards"]))
    if original.infos is not None:
        group.create_group("infos").update(original.infos)
    for name, tree in columns.items():
        _write_tree(group, name, tree)


def _write_tree(group: Any, name: str, tree: PyTree) -> None:
    if isinstance(tree, np.ndarray):
        group[name] = tree
    elif type(tree) is tuple and tree:
        for i, part in enumerate(tree):
            _write_tree(group, f"{name}/_index_{i}", part)
    elif isinstance(tree, dict) and tree:
        for key, part in tree.items():
            if not isinstance(key, str) or re.search(r"[/\0]|^(\.?|_index_\d+)$", key):
                raise ValueError(f"{name} has the key {key!r}, which cannot name an HDF5 entry.")
            _write_tree(group, f"{name}/{key}", part)
    else:
        raise ValueError(
            f"{name} is of type {type(tree).__name__}, but Minari keeps only arrays, and dicts and "
            "plain tuples of them that are not empty."
        )
