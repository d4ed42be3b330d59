"""Reads what a Minari episode holds beyond its steps: its `infos`, seed, options and the like.

Only `save` asks for these. A part that cannot be read, or that HDF5 cannot hold, is named and left.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._columns import NUMBER_KINDS
from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._messages import one_line
from jaxreplay.datasets._minari_layout import METADATA_FILE
from jaxreplay.datasets._origins import Original
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    import h5py
    import pyarrow as pa

_MAX_DEPTH = 28  # With an episode's own groups, a path then stays within what `Hdf5` reads back.


@contextlib.contextmanager
def noting_failure(original: Original, part: str) -> Iterator[None]:
    """Catches an error, and notes it in `original` as the reason why `part` cannot be copied."""
    try:
        yield
    except Warning:  # The user has made it an error.
        raise
    except Exception as error:  # On damage, the libraries that parse raise almost any type.
        original.unreadable[part] = f"{one_line(error).rstrip('.')}."


def add_from_hdf5(
    original: Original, file: Hdf5, group: "h5py.Group", episode: str, has_extras: bool
) -> None:
    """Adds to `original` the attributes and infos of an episode, which is `group` in `file`."""
    for key in group.attrs:
        with noting_failure(original, f"episodes' {key}"):
            original.attributes[key] = _as_storable(key, group.attrs[key])

    infos_path = f"{episode}/infos"
    with noting_failure(original, "infos"):
        if infos_path not in file:
            return
        original.infos = {}
        for key in file.children(infos_path):
            if key == "extras" and has_extras:  # The steps hold those.
                continue
            with noting_failure(original, f"infos/{key}"):
                for path in file.leaves(f"{infos_path}/{key}"):
                    path_in_infos = path.removeprefix(f"{infos_path}/")
                    original.infos[path_in_infos] = _as_storable(path, file[path])


def add_from_arrow(
    original: Original, folder: Path, file_format: str, size_limit: SizeLimit
) -> None:
    """Adds to `original` the attributes and infos of the episode in `folder`."""
    with noting_failure(original, "episodes' metadata"):
        if (folder / METADATA_FILE).is_file():
            for key, value in leaves_by_path(metadata.read_json(folder, METADATA_FILE)):
                with noting_failure(original, f"episodes' {key}"):
                    original.attributes[key] = _as_storable(key, value)

    with noting_failure(original, "infos"):
        table = arrow.read_table(folder, file_format, ["infos"], size_limit)
        original.infos = {}
        if table.column_names:
            for path, field, column in _struct_leaves(table["infos"]):
                with noting_failure(original, f"infos/{path}"):
                    original.infos[path] = _as_storable(path, _info_array(path, field, column))


def read_root_attributes(path: Path) -> JsonObject:
    """Returns the metadata that Minari before 0.5 keeps in the HDF5 file, as JSON's values."""
    import h5py

    attributes = {}
    with h5py.File(path, "r") as file:
        for key in file.attrs:
            with contextlib.suppress(OSError, TypeError, ValueError):  # Minari writes no such one.
                value = np.asarray(file.attrs[key])
                if value.dtype.kind not in NUMBER_KINDS:
                    value = _as_storable(key, value).astype(str)
                attributes[key] = value.tolist()
    return attributes


def leaves_by_path(tree: Mapping[str, PyTree], prefix: str = "") -> Iterator[tuple[str, PyTree]]:
    """Yields the values of nested dicts by their paths, as HDF5 would name them."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves_by_path(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _struct_leaves(
    struct: "pa.ChunkedArray", prefix: str = ""
) -> Iterator[tuple[str, "pa.Field", "pa.ChunkedArray"]]:
    """Yields the path, the field and the column of each leaf of an Arrow struct."""
    import pyarrow

    for field, column in zip(struct.type, struct.flatten(), strict=True):
        if pyarrow.types.is_struct(field.type):
            yield from _struct_leaves(column, f"{prefix}{field.name}/")
        else:
            yield f"{prefix}{field.name}", field, column


def _info_array(path: str, field: "pa.Field", column: "pa.ChunkedArray") -> np.ndarray:
    """Returns an Arrow column of `infos`. Minari flattens arrays, and notes the shape of a row."""
    values = arrow.to_tree(path, column)
    noted_shape = (field.metadata or {}).get(b"shape")
    if noted_shape is None:
        return np.asarray(values)
    row_shape = [int(size) for size in noted_shape.split(b",") if size]
    return np.reshape(values, (len(values), *row_shape))


def _as_storable(path: str, value: object) -> np.ndarray:
    """Returns numbers or text as an array that h5py writes. Raises for anything else."""
    import h5py

    names = path.split("/")
    if len(names) > _MAX_DEPTH or any(re.search(r"\0|^\.?$", name) for name in names):
        raise ValueError("it cannot name an HDF5 entry.")
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind in "biufcS":  # These are numbers, and bytes of a fixed length.
        return array
    if array.dtype.kind in "UO" and all(map(_is_storable_text, array.flat)):
        return np.array(array.tolist(), h5py.string_dtype())
    raise ValueError("HDF5 holds only arrays of numbers or of text.")


def _is_storable_text(value: object) -> bool:
    """Returns whether a value is text that HDF5 can hold, which ends at a zero byte."""
    encoded = value.encode() if isinstance(value, str) else value
    return isinstance(encoded, bytes) and b"\0" not in encoded
