"""Arrays on disk, each a Zarr folder, and their transfer between the device and host memory.

TensorStore is imported on first use, since that takes a moment.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._backend.tiling import Tiling
from jaxreplay._backend.versions import in_host_memory, local_parts, tensorstore_read_context
from jaxreplay._storage.device import Layout
from jaxreplay._storage.host import aligned
from jaxreplay._storage.storage import STREAM, Storage
from jaxreplay.saving._team import Team
from jaxreplay.saving._used import zero_unused

_PIECE = 2**26  # Bytes in a file, and so about the most that a write holds twice.

At = tuple[slice, ...]  # An index into the axes of a stack.


@dataclass(frozen=True)
class Untiled:
    """The rows of a tiled array, which is what is stored. They are only ever made on the host."""

    array: Any
    tiling: Tiling
    used: Callable[[At], np.ndarray] | None = None  # Gives a part's rows that are in use.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self._spec.dtype

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def sharding(self) -> Any:
        """Only the axes of a stack are ever split, and the rows have those too."""
        return getattr(self.array, "sharding", None)

    def parts(self) -> Iterator[tuple[At, Iterator[tuple[Any, np.ndarray]]]]:
        """Yields the index and the pieces of each part that this process must write."""
        for at, part in _parts(self.array):
            rows, used = self._rows(at, part)
            yield at[: used.ndim - 1], _used_pieces(self.shape, rows, used)

    def whole(self) -> Any:
        """A NumPy array, or one in the host memory of each process if it spans several."""
        if not Team.is_shared(self.array):
            return zero_unused(*self._rows((), np.asarray(self.array)))
        sharding = in_host_memory(self.sharding)
        parts = [
            jax.device_put(
                zero_unused(*self._rows(part.index, np.asarray(part.data))),
                in_host_memory(part.data.sharding),
            )
            for part in self.array.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(self.shape, sharding, parts)

    def _rows(self, at: At, part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a part's rows, and which of them are in use."""
        assert self.used is not None
        stack_axes = self.array.ndim - len(self.tiling.array_shape)
        return self.tiling.untile(part), self.used(at[:stack_axes])

    @property
    def _spec(self) -> Any:
        spec = jax.ShapeDtypeStruct(self.array.shape, self.array.dtype)
        return jax.eval_shape(self.tiling.untile, spec)


@dataclass(frozen=True)
class Streamed:
    """The same rows, from any storage, which is read a block at a time."""

    store: Storage
    layout: Layout
    number: int  # of the array
    row: jax.ShapeDtypeStruct
    used: np.ndarray  # bool[..., capacity + 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.store.stack, self.store.capacity + 1, *self.row.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.row.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
        """Yields each block's index and rows. All but the last have one size."""
        total = self.store.capacity + 1
        size = max(STREAM * total // (self.size * self.dtype.itemsize), 1)
        for start in range(0, total, size):
            rows = slice(start, min(start + size, total))
            yield (*[slice(None)] * len(self.store.stack), rows), self._block(rows)

    def whole(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for at, block in self.pieces():
            array[at] = block
        return array

    def _block(self, rows: slice) -> np.ndarray:
        used = self.used[..., rows]
        shape = (*used.shape, *self.row.shape)
        if not used.any():
            return np.zeros(shape, self.dtype)
        group = self.layout.groups[self.number]
        fields = {
            i: np.asarray(field).reshape(used.size, *self.layout.fields[i].shape)
            for i, field in zip(group, self.store.read_block(rows, group), strict=True)
        }
        return zero_unused(np.asarray(self.layout.join(group, fields)).reshape(shape), used)


def write(folder: Path, arrays: dict[str, Any], team: Team) -> None:
    """Each process writes its own parts, and the first also writes the replicated ones."""
    arrays = {name: array for name, array in arrays.items() if array.size}
    if not team.rank:
        (folder / "_METADATA").write_text(json.dumps(_for_orbax(arrays)))
    try:
        for name, array in arrays.items():
            if isinstance(array, Streamed):
                _write_pieces(folder / name, array.shape, (), array.pieces())
            elif team.rank and not Team.is_shared(array):
                continue
            elif isinstance(array, Untiled):
                for at, pieces in array.parts():
                    _write_pieces(folder / name, array.shape, at, pieces)
            else:
                for at, part in _parts(array):
                    _write_pieces(folder / name, array.shape, at, _pieces(array.shape, part))
    except ValueError as error:  # TensorStore reports a full disk this way.
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder.parent)) from error
        raise


def opened(folder: Path, shape: list[int], dtype: str, at: Any) -> Any:
    """Part of an array, with its `shape` and `dtype`, for `load` to read."""
    if 0 in shape:
        return np.zeros(shape, dtype)[at]
    import tensorstore as ts

    spec = _spec(folder) | {"context": tensorstore_read_context()}
    return ts.open(spec, read=True, dtype=np.dtype(dtype), shape=shape).result()[at]


def load(source: Any, tiling: Tiling | None = None) -> np.ndarray:
    """Copies an opened or a NumPy array, once, into memory that JAX can take over."""
    import tensorstore as ts

    shape, dtype = source.shape, np.dtype(dtype_of(source))
    if tiling is not None:
        shape = (*shape[: len(shape) - 1 - len(tiling.shape)], *tiling.array_shape)
        dtype = tiling.array_dtype(dtype)
    array = aligned(shape, dtype, np.zeros)
    rows = array if tiling is None else tiling.untile(array)
    if isinstance(source, ts.TensorStore):
        source = source.translate_to[0] if source.rank else source
        ts.array(rows, copy=False, write=True).write(source).result()
    else:
        rows[...] = source
    return array


def dtype_of(source: Any) -> np.dtype:
    return getattr(source.dtype, "numpy_dtype", source.dtype)


def local_part(array: Any, at: Any) -> np.ndarray | None:
    """Returns an array at an index, or None if this process does not hold just that part."""
    if not Team.is_shared(array):
        return np.asarray(array)[at]
    for part in array.addressable_shards:
        if at is not ... and part.index[: len(at)] == at:
            return np.asarray(part.data)
    return None


def _parts(array: Any) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    if not isinstance(array, jax.Array):
        yield (), np.asarray(array)
        return
    yield from local_parts(array)


def _pieces(shape: tuple[int, ...], part: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Cuts a part along an axis of which it has all, so that no file spans two parts."""
    if not (whole := [axis for axis, size in enumerate(part.shape) if size == shape[axis]]):
        yield ..., part
        return
    axis = next((axis for axis in whole if part.nbytes <= _PIECE * shape[axis]), whole[0])
    size = -(-shape[axis] // -(-part.nbytes // _PIECE))
    for start in range(0, shape[axis], size):
        at = (*[slice(None)] * axis, slice(start, min(start + size, shape[axis])))
        yield at, part[at]


def _used_pieces(
    shape: tuple[int, ...], rows: np.ndarray, used: np.ndarray
) -> Iterator[tuple[Any, np.ndarray]]:
    """Yields the `_pieces` of a part, with zeros in the rows that are not in use."""
    for at, piece in _pieces(shape, rows):
        yield at, zero_unused(piece, used if at is ... else used[at[: used.ndim]])


def _write_pieces(folder: Path, shape: tuple[int, ...], at: Any, pieces: Iterable[Any]) -> None:
    """Each piece of the part `at` is a file, so processes never write the same one."""
    import tensorstore as ts

    spec, stored = _spec(folder) | {"store_data_equal_to_fill_value": True}, None
    spec["context"] = {"file_io_sync": False}  # The caller syncs all files at the end.
    for within, piece in pieces:
        if stored is None:
            layout = ts.ChunkLayout(chunk_shape=piece.shape)
            stored = ts.open(
                spec, open=True, create=True, dtype=piece.dtype, shape=shape, chunk_layout=layout
            ).result()[at]
            stored = stored.translate_to[0] if stored.rank else stored
        stored[within].write(piece, can_reference_source_data_indefinitely=True).result()


def _for_orbax(names: Iterable[str]) -> dict[str, Any]:
    """What Orbax needs to restore the folder as a dict of arrays."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {
        str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value}
        for name in names
    }
    return {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": True}


def _spec(folder: Path) -> dict[str, Any]:
    # TensorStore refuses a path that has "..".
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder.resolve())}}
