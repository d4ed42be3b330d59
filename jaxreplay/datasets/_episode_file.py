"""Writes Minari's HDF5 file, which has a group for each episode.

HDF5 crashes the process if one of its own writes fails. So the file is grown through a second
handle before each episode, where a full disk raises an ordinary `OSError`.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxreplay._common.disk import grow
from jaxreplay._common.pytrees import PyTree

if TYPE_CHECKING:
    import h5py

_SPARE_BYTES = 2**18
_OVERHEAD_BYTES_PER_ARRAY = 2**12
_MAX_PLAIN_ATTRIBUTE_BYTES = 2**15  # An attribute of 64 KiB needs a group that tracks their order.
_UNUSABLE_KEY = r"[/\0]|^(\.?|_index_\d+)$"  # `_index_0` would read back as a part of a tuple.


class EpisodeFile:
    """An HDF5 file that is being written, and the second handle by which it is grown."""

    def __init__(self, file: "h5py.File", raw_file: io.FileIO) -> None:
        self._file = file
        self._raw_file = raw_file

    def write(
        self,
        number: int,
        columns: dict[str, PyTree],
        infos: dict[str, np.ndarray] | None,
        attributes: dict[str, np.ndarray],
    ) -> None:
        """Writes the group of one episode."""
        self._reserve_room(jax.tree.leaves((columns, infos, attributes)))
        largest_attribute = max(map(_stored_bytes, attributes.values()), default=0)
        track_order = largest_attribute > _MAX_PLAIN_ATTRIBUTE_BYTES
        group = self._file.create_group(f"episode_{number}", track_order=track_order)
        group.attrs.update(attributes, id=number, total_steps=len(columns["rewards"]))
        if infos is not None:
            group.create_group("infos").update(infos)
        for name, tree in columns.items():
            _write_tree(group, name, tree)

    def _reserve_room(self, arrays: list[np.ndarray]) -> None:
        """Grows the file by more than the arrays will take."""
        used = self._file.id.get_filesize()
        needed = sum(_stored_bytes(array) + _OVERHEAD_BYTES_PER_ARRAY for array in arrays)
        spare = used // 100 + _SPARE_BYTES  # The list of groups grows by doubling.
        grow(self._raw_file, used + needed + spare)


@contextlib.contextmanager
def create_episode_file(path: Path) -> Iterator[EpisodeFile]:
    """Yields a new file, and afterwards cuts off the room that was reserved and not used."""
    import h5py

    with path.open("wb", buffering=0) as raw_file:
        grow(raw_file, _SPARE_BYTES)  # This is only a trial, since HDF5 empties the file.
        # On Windows a lock would shut out `raw_file`.
        with h5py.File(path, "w", locking=False) as file:
            grow(raw_file, _SPARE_BYTES)
            yield EpisodeFile(file, raw_file)
            file.flush()
            size = file.id.get_filesize()
        raw_file.truncate(size)


def _stored_bytes(array: np.ndarray) -> int:
    """Returns at least what the array's values take in the file. Text lies in a heap."""
    if array.dtype == object:
        return sum(4 * len(text) + 64 for text in array.flat)
    return array.nbytes


def _write_tree(group: "h5py.Group", name: str, tree: PyTree) -> None:
    """Writes an array as a data set, and a dict or a tuple as a group, in Minari's way."""
    if isinstance(tree, np.ndarray):
        group[name] = tree
    elif type(tree) is tuple and tree:
        for i, child in enumerate(tree):
            _write_tree(group, f"{name}/_index_{i}", child)
    elif isinstance(tree, dict) and tree:
        for key, child in tree.items():
            if not isinstance(key, str) or re.search(_UNUSABLE_KEY, key):
                raise ValueError(f"{name} has the key {key!r}, which cannot name an HDF5 entry.")
            _write_tree(group, f"{name}/{key}", child)
    else:
        raise ValueError(
            f"{name} is of type {type(tree).__name__}, but Minari keeps only arrays, and dicts and "
            "plain tuples of them that are not empty."
        )
