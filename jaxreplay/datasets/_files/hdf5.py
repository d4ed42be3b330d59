"""HDF5 files as pytrees, made only of values that the file itself holds."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files.forward import Forward, block_rows

_MOST_SOFT_LINKS, _MOST_DEPTH = 16, 32
_COPY_IN = "Copy the values into this file."


class Hdf5(Mapping[str, PyTree]):
    """An open `h5py.File`. Lists the root's names, and takes any path.

    A data set reads as an array, and a group as a dict, or as the tuple that Minari spells so.
    """

    def __init__(self, file: Any, allowance: Allowance) -> None:
        self._root, self._allowance = file["/"], allowance
        self._groups_read: dict[int, str] = {}
        self._find = functools.lru_cache(1)(self._follow)  # Readers ask for a path, then read it.

    def __iter__(self) -> Iterator[str]:
        # h5py gives bytes for a name that is not UTF-8, which no column has.
        return (name for name in self._root if isinstance(name, str))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, path: object) -> bool:
        return self._find(str(path)) is not None

    def __getitem__(self, path: str) -> PyTree:
        return self._tree(path, lambda path, node: np.asarray(self._checked(path, node)[()]))

    def forward(self, path: str) -> PyTree:
        """The same, with a `Forward` for each array."""
        return self._tree(path, lambda path, node: _forward(self._checked(path, node)))

    def leaves(self, path: str) -> list[str]:
        """The paths of the arrays at or below `path`."""
        return jax.tree.leaves(self._tree(path, lambda path, node: path))

    def children(self, path: str) -> list[str]:
        """The names in a group. Anything else has none."""
        import h5py

        node = self._find(path)
        return [n for n in node if isinstance(n, str)] if isinstance(node, h5py.Group) else []

    def count_rows(self, path: str) -> int:
        """Returns the length of the first array at or below `path`, without reading it."""
        lengths = self._tree(path, lambda path, node: (*_shape(path, node), 1)[0])
        return next(iter(jax.tree.leaves(lengths)), 0)

    def attribute(self, path: str, name: str) -> int | None:
        """Returns an attribute that is one integer or flag, or None if there is no such one."""
        attributes = self._find(path).attrs
        if name not in attributes:
            return None
        stored = attributes.get_id(name)
        is_whole_number = stored.shape == () and stored.dtype.kind in "biu"
        return int(attributes[name]) if is_whole_number else None

    def _tree(self, path: str, leaf: Callable[[str, Any], Any]) -> PyTree:
        import h5py

        if (node := self._find(path)) is None:
            raise KeyError(path)
        if not isinstance(node, h5py.Group):
            return leaf(path, node)
        address = h5py.h5o.get_info(node.id).addr  # Its id would keep every group open.
        if (first := self._groups_read.setdefault(address, path)) != path:
            raise ValueError(f"{path} is a link to the group {first}, which is read already.")
        if path.count("/") >= _MOST_DEPTH:
            raise ValueError(f"{path} is nested more than {_MOST_DEPTH} groups deep.")
        children = {name: self._tree(f"{path}/{name}", leaf) for name in node}
        places = [f"_index_{i}" for i in range(len(children))]
        return tuple(map(children.get, places)) if set(children) == set(places) else children

    def _follow(self, path: str) -> Any:
        """Follows one link at a time, since HDF5 would open another file for any on the way."""
        import h5py

        node, ahead, soft_links = self._root, path.split("/"), 0
        while ahead:
            if (name := ahead.pop(0)) in ("", "."):
                continue
            if not (isinstance(node, h5py.Group) and node.id.links.exists(name.encode())):
                if soft_links:
                    raise ValueError(f"{path} is missing, and a soft link leads to it.")
                return None
            if node.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD:
                node = node[name]
                continue
            if isinstance(link := node.get(name, getlink=True), h5py.ExternalLink):
                raise ValueError(f"{path} is a link to another file, {link.filename}. {_COPY_IN}")
            if (soft_links := soft_links + 1) > _MOST_SOFT_LINKS:
                raise ValueError(f"{path} is behind a loop or over {_MOST_SOFT_LINKS} soft links.")
            node = self._root if link.path.startswith("/") else node
            ahead[:0] = link.path.split("/")
        return node

    def _checked(self, path: str, node: Any) -> Any:
        import h5py

        shape = _shape(path, node)
        layout = node.id.get_create_plist()
        for code, *_ in map(layout.get_filter, range(layout.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise ValueError(
                    f"{path} is compressed with HDF5 filter {code}, which is not installed. "
                    "Importing hdf5plugin adds the usual ones."
                )

        # HDF5 unpacks whole chunks, and makes up a fill value for those that were never written.
        chunk = node.chunks or shape
        grid = [-(-size // max(side, 1)) for size, side in zip(shape, chunk, strict=True)]
        self._allowance.spend(f"{path} of shape {shape}", (*grid, *chunk), node.dtype.itemsize)
        written = node.id.get_num_chunks() if node.chunks else min(node.id.get_storage_size(), 1)
        if written < (needed := math.prod(grid)):
            which = f"{needed - written:,} of its {needed:,} chunks" if written else "its values"
            raise ValueError(f"{path} has shape {shape}, but {which} were never written.")
        return node


def _shape(path: str, node: Any) -> tuple[int, ...]:
    """Returns the shape of a data set whose values are in this file."""
    import h5py

    if not isinstance(node, h5py.Dataset):
        raise ValueError(f"{path} is a type's definition, and holds no values.")
    # These come first, since even asking for a virtual data set's shape may open its sources.
    layout = node.id.get_create_plist()
    if layout.get_layout() == h5py.h5d.VIRTUAL:
        raise ValueError(f"{path} is a virtual data set, which points to others. {_COPY_IN}")
    if layout.get_external_count():
        raise ValueError(f"{path} is stored in another file, {node.external[0][0]}. {_COPY_IN}")
    if node.shape is None:
        raise ValueError(f"{path} has no shape, and holds no values.")
    return node.shape


def _forward(node: Any) -> Forward:
    def blocks() -> Iterator[np.ndarray]:
        # Whole chunks, or each would be unpacked again for every block that it is part of.
        chunk = node.chunks[0] if node.chunks else 1
        step = -(-block_rows(node.shape, node.dtype) // chunk) * chunk
        for start in range(0, len(node), step):
            yield node[start : start + step]

    return Forward(node.shape, blocks())
