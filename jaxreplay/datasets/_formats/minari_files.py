"""Reads the columns of a Minari episode from HDF5, Arrow or Parquet, for `load` and for `save`."""

import copy
import functools
import os
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import nest
from jaxreplay.datasets._files import arrow, images
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._formats import minari_details, minari_spaces
from jaxreplay.datasets._minari_layout import SAVE_NOTES_KEY, SPACE_KEYS
from jaxreplay.datasets._origins import Original, ReadOriginal
from jaxreplay.datasets._size_limit import SizeLimit

Columns = dict[str, PyTree]  # One episode's columns, by Minari's names for them.


class MinariFiles:
    """A data set's episodes as its files have them. It holds no file open, so `save` can come back.

    Args:
        path: The file that Minari rewrites with any episode: the HDF5 file, or else metadata.json.
        file_format: "hdf5", "arrow" or "parquet".
        metadata: The contents of metadata.json.
        context: It has the parts of the observation that the user has picked, and their size.
        size_limit: The data set's limit, before anything has counted against it.

    Attributes:
        has_resized: Whether any JPEG frames were read in another size than their own.
    """

    def __init__(
        self,
        path: Path,
        file_format: str,
        metadata: JsonObject,
        context: ReadContext,
        size_limit: SizeLimit,
    ) -> None:
        self.path = Path(os.path.abspath(path))
        self._file_format = file_format
        self._shapes = {
            column: minari_spaces.parse_shapes(key, metadata.get(key))
            for column, key in SPACE_KEYS.items()
        }
        self._has_extras = bool(metadata.get(SAVE_NOTES_KEY, {}).get("extras"))
        self._fields = context.fields
        self._frames = context.frames
        self.has_resized = False
        self._unused_size_limit = copy.copy(size_limit)
        self._size_and_mtime = _size_and_mtime(self.path)

    def read_hdf5_columns(
        self, file: Hdf5, episode: str, keys: Collection[str], size_limit: SizeLimit
    ) -> Columns:
        """Returns those of the columns `keys` that the episode has."""
        columns = {}
        for key in keys:
            path = f"{episode}/{key}"
            if path not in file:
                continue
            if key == "observations" and "obs" in self._fields:
                picked = self._pick_observations(file.row_reader(path))
                columns[key] = jax.tree.map(lambda reader: reader.read_all(), picked)
            else:
                columns[key] = file[path]
        return self._restore_spaces(episode, columns, size_limit)

    def read_arrow_columns(
        self, episode: str, keys: Collection[str], size_limit: SizeLimit
    ) -> Columns:
        """Returns those of the columns `keys` that the episode has."""
        folder = self.path.parent / episode
        table = arrow.read_table(folder, self._file_format, list(keys), size_limit)
        columns = {}
        for key in table.column_names:
            name = f"episode {episode}/{key}"
            if key != "observations":  # Every column has T + 1 rows, and here the last is padding.
                columns[key] = arrow.to_tree(name, table[key][:-1])
            elif "obs" in self._fields:
                columns[key] = self._pick_observations(arrow.to_tree(name, table[key]))
            else:
                columns[key] = arrow.to_tree(name, table[key])
        return self._restore_spaces(f"episode {episode}", columns, size_limit)

    def reopen(self) -> ReadOriginal:
        """Returns a function that reads the rest of each episode, under one limit on their size."""
        return functools.partial(self._read_original, copy.copy(self._unused_size_limit))

    def _read_original(
        self, size_limit: SizeLimit, episode: str, keys: Collection[str]
    ) -> Original:
        """Returns an episode's details, and its columns `keys` in the types that the file has."""
        import h5py

        original = Original()
        with minari_details.noting_failure(original, "infos, seeds and 64-bit values"):
            if _size_and_mtime(self.path) != self._size_and_mtime:
                raise ValueError("its files have changed or gone since they were read.")
            if self._file_format == "hdf5":
                with h5py.File(self.path, "r") as opened:
                    file = Hdf5(opened, size_limit)
                    columns = self.read_hdf5_columns(file, episode, keys, size_limit)
                    minari_details.add_from_hdf5(
                        original, file, opened[episode], episode, self._has_extras
                    )
            else:
                columns = self.read_arrow_columns(episode, keys, size_limit)
                folder = self.path.parent / episode
                minari_details.add_from_arrow(original, folder, self._file_format, size_limit)

            if "truncations" in columns:  # The steps do not depend on it, so it is not checked yet.
                rows = len(columns["terminations"])
                _columns.as_flags(f"{episode}/truncations", columns["truncations"], rows)
            else:  # One of the flags alone might leave the episode with neither.
                columns.pop("terminations", None)
            original.columns = columns
        return original

    def _pick_observations(self, observations: PyTree) -> PyTree:
        """Returns only the picked parts of a `Dict` observation."""
        by_path = dict(minari_details.leaves_by_path({"observations": observations}))
        picked = self._fields.pick("obs", list(by_path))
        return nest("obs", {path: by_path[path] for path in picked})

    def _restore_spaces(self, name: str, columns: Columns, size_limit: SizeLimit) -> Columns:
        """Returns the columns, with the observations and actions in the shapes of their spaces."""
        decode_images = functools.partial(self._decode_images, size_limit)
        return columns | {
            key: minari_spaces.restore(f"{name}/{key}", columns[key], shapes, decode_images)
            for key, shapes in self._shapes.items()
            if key in columns
        }

    def _decode_images(
        self, size_limit: SizeLimit, name: str, files: np.ndarray, declared: tuple[int, ...] | None
    ) -> np.ndarray:
        """Returns the frames in a column of JPEG files, and raises unless they fit their space."""
        frames = images.decode(name, files, self._frames, size_limit)
        stored_shape, _ = images.read_header(name, files)
        minari_spaces.require_declared_shape(name, stored_shape, declared)
        self.has_resized |= frames.shape[1:3] != stored_shape[:2]
        return frames


def _size_and_mtime(path: Path) -> tuple[int, int] | None:
    """Returns what changes when a file is written, or None if the file is gone."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
