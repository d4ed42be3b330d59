"""Reads what a Minari episode holds beyond its steps: its `infos`, seed, options and the like.

Only `save` asks for these. A part that cannot be read, or that HDF5 cannot hold, is named and left.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import arrow, metadata
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._origins import Original
from jaxreplay.datasets._save import METADATA

_MOST_DEPTH = 28  # With an episode's own groups, it stays within what is read back.


@contextlib.contextmanager
def noting_failure(original: Original, part: str) -> Iterator[None]:
    try:
        yield
    except Warning:  # The user has made it an error.
        raise
    except Exception as error:  # On damage, the libraries that parse raise almost any type.
        original.unreadable[part] = f"{' '.join(str(error).split()).rstrip('.')}."


def add_from_hdf5(original: Original, file: Hdf5, group: Any, name: str, has_extras: bool) -> None:
    """Adds the details of the episode `name`, whose `h5py.Group` is `group`."""
    for key in group.attrs:
        with noting_failure(original, f"episodes' {key}"):
            original.attributes[key] = _storable(key, group.attrs[key])
    with noting_failure(original, "infos"):
        if f"{name}/infos" not in file:
            return
        original.infos = infos = {}
        for key in file.children(f"{name}/infos"):
            if key == "extras" and has_extras:  # The steps hold those.
                continue
            with noting_failure(original, f"infos/{key}"):
                for path in file.leaves(f"{name}/infos/{key}"):
                    infos[path.removeprefix(f"{name}/infos/")] = _storable(path, file[path])


def add_from_arrow(original: Original, folder: Path, kind: str, allowance: Allowance) -> None:
    """Adds the details of the episode in `folder`."""
    with noting_failure(original, "episodes' metadata"):
        described = metadata.read(folder, METADATA) if (folder / METADATA).is_file() else {}
        for key, value in by_path(described):
            with noting_failure(original, f"episodes' {key}"):
                original.attributes[key] = _storable(key, value)
    with noting_failure(original, "infos"):
        table = arrow.read_table(folder, kind, ["infos"], allowance)
        original.infos = infos = {}
        columns = _struct_fields(table["infos"]) if table.column_names else ()
        for path, field, column in columns:
            with noting_failure(original, f"infos/{path}"):
                infos[path] = _storable(path, _info_column(path, field, column))


def read_root_attributes(path: Path) -> dict[str, Any]:
    """Returns the metadata that Minari before 0.5 keeps in the HDF5 file, as JSON's values."""
    import h5py

    described = {}
    with h5py.File(path, "r") as file:
        for key in file.attrs:
            with contextlib.suppress(OSError, TypeError, ValueError):  # Minari writes no such one.
                value = np.asarray(file.attrs[key])
                if value.dtype.kind not in "biuf":
                    value = _storable(key, value).astype(str)
                described[key] = value.tolist()
    return described


def by_path(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the values of nested dicts by their paths, as HDF5 would name them."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from by_path(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _struct_fields(struct: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the path, the field and the column of each leaf of an Arrow struct."""
    import pyarrow

    for field, column in zip(struct.type, struct.flatten(), strict=True):
        if pyarrow.types.is_struct(field.type):
            yield from _struct_fields(column, f"{prefix}{field.name}/")
        else:
            yield f"{prefix}{field.name}", field, column


def _info_column(path: str, field: Any, column: Any) -> np.ndarray:
    """Returns an Arrow column of `infos`. Minari flattens arrays, and notes the shape of a row."""
    values = arrow.to_tree(path, column)
    noted = (field.metadata or {}).get(b"shape")
    if noted is None:
        return np.asarray(values)
    shape = [int(size) for size in noted.split(b",") if size]
    return np.reshape(values, (len(values), *shape))


def _storable(path: str, value: Any) -> np.ndarray:
    """Returns numbers or text as an array that h5py writes. Raises for anything else."""
    import h5py

    names = path.split("/")
    if len(names) > _MOST_DEPTH or any(re.search(r"\0|^\.?$", name) for name in names):
        raise ValueError("it cannot name an HDF5 entry.")
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind in "biufcS":
        return array
    if array.dtype.kind in "UO" and all(map(_is_text, array.flat)):
        return np.array(array.tolist(), h5py.string_dtype())
    raise ValueError("HDF5 holds only arrays of numbers or of text.")


def _is_text(value: Any) -> bool:
    """Whether it is text that HDF5 can hold, which ends at a zero byte."""
    encoded = value.encode() if isinstance(value, str) else value
    return isinstance(encoded, bytes) and b"\0" not in encoded
