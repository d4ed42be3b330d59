"""HDF5 files as pytrees, made only of values that the file itself holds."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._columns import rows_of_shape
from jaxreplay.datasets._files.row_reader import RowReader, rows_per_block
from jaxreplay.datasets._size_limit import SizeLimit

if TYPE_CHECKING:
    import h5py

_MAX_SOFT_LINKS = 16
_MAX_DEPTH = 32
_COPY_IN = "Copy the values into this file."


class Hdf5(Mapping[str, PyTree]):
    """A `ColumnFile` of an open `h5py.File`. It lists the root's names, and takes any path.

    A data set reads as an array. A group reads as a dict, or as a tuple if its names are those that
    Minari gives to a tuple's parts.
    """

    def __init__(self, file: "h5py.File", size_limit: SizeLimit) -> None:
        self._root = file["/"]
        self._size_limit = size_limit
        self._group_paths: dict[int, str] = {}  # By its address, the path that a group was read at.
        # Readers ask whether a path is there and then read it, so the last result is kept.
        self._find = functools.lru_cache(1)(self._follow_links)

    def __iter__(self) -> Iterator[str]:
        return _text_names(self._root)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, path: object) -> bool:
        return self._find(str(path)) is not None

    def __getitem__(self, path: str) -> PyTree:
        return self._map_arrays(self._read_array, path)

    def row_reader(self, path: str) -> PyTree:
        return self._map_arrays(self._open_array, path)

    def leaves(self, path: str) -> list[str]:
        """Returns the paths of the arrays at or below `path`."""
        return jax.tree.leaves(self._map_arrays(lambda leaf_path, node: leaf_path, path))

    def children(self, path: str) -> list[str]:
        """Returns the names in a group. Anything else has none."""
        import h5py

        node = self._find(path)
        return list(_text_names(node)) if isinstance(node, h5py.Group) else []

    def count_rows(self, path: str) -> int:
        """Returns the length of the first array at or below `path`, without reading it."""
        lengths = jax.tree.leaves(self._map_arrays(_count_rows, path))
        return lengths[0] if lengths else 0

    def integer_attribute(self, path: str, name: str) -> int | None:
        """Returns an attribute that is one integer or flag, or None if there is no such one."""
        node = self._find(path)
        if node is None or name not in node.attrs:
            return None
        stored = node.attrs.get_id(name)
        is_integer = stored.shape == () and stored.dtype.kind in "biu"
        return int(node.attrs[name]) if is_integer else None

    def _map_arrays(self, function: Callable[[str, "h5py.Dataset"], object], path: str) -> PyTree:
        """Returns a pytree of `function(path, node)`, for each data set at or below `path`."""
        import h5py

        node = self._find(path)
        if node is None:
            raise KeyError(path)
        if not isinstance(node, h5py.Group):
            return function(path, node)

        address = h5py.h5o.get_info(node.id).addr  # Its id would keep every group open.
        first_path = self._group_paths.setdefault(address, path)
        if first_path != path:
            raise ValueError(f"{path} is a link to the group {first_path}, which is read already.")
        if path.count("/") >= _MAX_DEPTH:
            raise ValueError(f"{path} is nested more than {_MAX_DEPTH} groups deep.")

        children = {name: self._map_arrays(function, f"{path}/{name}") for name in node}
        tuple_names = [f"_index_{i}" for i in range(len(children))]
        if set(children) == set(tuple_names):
            return tuple(children[name] for name in tuple_names)
        return children

    def _follow_links(self, path: str) -> "h5py.HLObject | None":
        """Returns the node at `path`, or None if there is none.

        It follows one link at a time, since HDF5 would open another file for any on the way.
        """
        import h5py

        node = self._root
        remaining = path.split("/")
        num_soft_links = 0
        while remaining:
            name = remaining.pop(0)
            if name in ("", "."):
                continue
            if not (isinstance(node, h5py.Group) and node.id.links.exists(name.encode())):
                if num_soft_links:
                    raise ValueError(f"{path} is missing, and a soft link leads to it.")
                return None
            if node.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD:
                node = node[name]
                continue

            link = node.get(name, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise ValueError(f"{path} is a link to another file, {link.filename}. {_COPY_IN}")
            num_soft_links += 1
            if num_soft_links > _MAX_SOFT_LINKS:
                raise ValueError(f"{path} is behind a loop or over {_MAX_SOFT_LINKS} soft links.")
            if link.path.startswith("/"):
                node = self._root
            remaining = link.path.split("/") + remaining
        return node

    def _read_array(self, path: str, node: "h5py.Dataset") -> np.ndarray:
        self._require_readable(path, node)
        return np.asarray(node[()])

    def _open_array(self, path: str, node: "h5py.Dataset") -> RowReader:
        self._require_readable(path, node)
        return RowReader(node.shape, _read_blocks(node))

    def _require_readable(self, path: str, node: "h5py.Dataset") -> None:
        """Raises unless all of a data set's values are in the file, and within the size limit."""
        shape = _checked_shape(path, node)
        _require_filters(path, node)

        # HDF5 unpacks whole chunks, and makes up a fill value for those that were never written.
        chunk_shape = node.chunks or shape
        chunks_per_axis = [
            ceil_div(size, max(chunk_size, 1))
            for size, chunk_size in zip(shape, chunk_shape, strict=True)
        ]
        unpacked_shape = (*chunks_per_axis, *chunk_shape)
        self._size_limit.add(f"{path} of shape {shape}", unpacked_shape, node.dtype.itemsize)

        needed = math.prod(chunks_per_axis)
        written = node.id.get_num_chunks() if node.chunks else min(node.id.get_storage_size(), 1)
        if written < needed:
            which = f"{needed - written:,} of its {needed:,} chunks" if written else "its values"
            raise ValueError(f"{path} has shape {shape}, but {which} were never written.")


def _text_names(group: "h5py.Group") -> Iterator[str]:
    """Yields a group's names. h5py gives bytes for one that is not UTF-8, which no column has."""
    return (name for name in group if isinstance(name, str))


def _count_rows(path: str, node: "h5py.Dataset") -> int:
    return rows_of_shape(_checked_shape(path, node))


def _checked_shape(path: str, node: "h5py.HLObject") -> tuple[int, ...]:
    """Returns the shape of a data set, and raises unless its values are in this file."""
    import h5py

    if not isinstance(node, h5py.Dataset):
        raise ValueError(f"{path} is a type's definition, and holds no values.")
    # These come first, since even asking for a virtual data set's shape may open its sources.
    properties = node.id.get_create_plist()
    if properties.get_layout() == h5py.h5d.VIRTUAL:
        raise ValueError(f"{path} is a virtual data set, which points to others. {_COPY_IN}")
    if properties.get_external_count():
        raise ValueError(f"{path} is stored in another file, {node.external[0][0]}. {_COPY_IN}")
    if node.shape is None:
        raise ValueError(f"{path} has no shape, and holds no values.")
    return node.shape


def _require_filters(path: str, node: "h5py.Dataset") -> None:
    """Raises if a data set is compressed in a way that HDF5 cannot unpack here."""
    import h5py

    properties = node.id.get_create_plist()
    for i in range(properties.get_nfilters()):
        code, *_ = properties.get_filter(i)
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{path} is compressed with HDF5 filter {code}, which is not installed. "
                "Importing hdf5plugin adds the usual ones."
            )


def _read_blocks(node: "h5py.Dataset") -> Iterator[np.ndarray]:
    """Yields a data set's rows in whole chunks, or a chunk would be unpacked for several blocks."""
    chunk_rows = node.chunks[0] if node.chunks else 1
    chunks_per_block = ceil_div(rows_per_block(node.shape, node.dtype), chunk_rows)
    block_rows = chunks_per_block * chunk_rows
    for start in range(0, len(node), block_rows):
        yield node[start : start + block_rows]
