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
from jaxreplay._common.integers import ceil_div
from jaxreplay._storage.columns import aligned_array
from jaxreplay._storage.device import Layout
from jaxreplay._storage.storage import HOST_BLOCK_BYTES, Storage
from jaxreplay.saving._processes import ProcessGroup
from jaxreplay.saving._used import zero_unused

_PIECE_BYTES = 2**26  # The size of a file, and so about the most that a write holds twice.

# A *part* of an array is what one device holds. A *piece* of a part is what one file holds.
Part = tuple[slice, ...]  # The index of a part, along the axes of a stack.
Pieces = Iterator[tuple[Any, np.ndarray]]  # Each piece's index within its part, and its values.


@dataclass(frozen=True)
class Untiled:
    """The rows of a tiled array, which is what is stored. They are only ever made on the host."""

    array: Any
    tiling: Tiling
    used: Callable[[Part], np.ndarray] | None = None  # Gives a part's rows that are in use.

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
        """The tiled array's sharding. It splits only a stack's axes, which the rows have too."""
        return getattr(self.array, "sharding", None)

    def parts(self) -> Iterator[tuple[Part, Pieces]]:
        """Yields the index and the pieces of each part that this process must write."""
        for index, part in _parts(self.array):
            rows, used = self._rows(index, part)
            yield index[: used.ndim - 1], _used_pieces(self.shape, rows, used)

    def in_memory(self) -> Any:
        """Returns the rows as a NumPy array, or in each host's memory if they span processes."""
        if not ProcessGroup.spans_processes(self.array):
            return zero_unused(*self._rows((), np.asarray(self.array)))
        sharding = in_host_memory(self.sharding)
        parts = []
        for part in self.array.addressable_shards:
            rows, used = self._rows(part.index, np.asarray(part.data))
            parts.append(
                jax.device_put(zero_unused(rows, used), in_host_memory(part.data.sharding))
            )
        return jax.make_array_from_single_device_arrays(self.shape, sharding, parts)

    def _rows(self, index: Part, part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns a part's rows, and which of them are in use."""
        assert self.used is not None
        stack_axes = self.array.ndim - len(self.tiling.array_shape)
        return self.tiling.untile(part), self.used(index[:stack_axes])

    @property
    def _spec(self) -> Any:
        spec = jax.ShapeDtypeStruct(self.array.shape, self.array.dtype)
        return jax.eval_shape(self.tiling.untile, spec)


@dataclass(frozen=True)
class Streamed:
    """The rows that `Untiled` would have, from any storage, which is read a block at a time."""

    store: Storage
    layout: Layout
    number: int  # Which of the layout's arrays this is.
    row: jax.ShapeDtypeStruct
    used: np.ndarray  # bool[..., capacity + 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.store.stack_shape, self.store.capacity + 1, *self.row.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.row.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Pieces:
        """Yields each block's index and rows. All but the last have one size."""
        num_rows = self.store.capacity + 1
        nbytes = self.size * self.dtype.itemsize
        block_size = max(HOST_BLOCK_BYTES * num_rows // nbytes, 1)
        whole_stack = [slice(None)] * len(self.store.stack_shape)
        for start in range(0, num_rows, block_size):
            rows = slice(start, min(start + block_size, num_rows))
            yield (*whole_stack, rows), self._block(rows)

    def in_memory(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for index, block in self.pieces():
            array[index] = block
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
        joined = np.asarray(self.layout.join(group, fields))
        return zero_unused(joined.reshape(shape), used)


def write(folder: Path, arrays: dict[str, Any], processes: ProcessGroup) -> None:
    """Writes arrays to a folder: each process its own parts, and the first the replicated ones."""
    arrays = {name: array for name, array in arrays.items() if array.size}
    if processes.rank == 0:
        (folder / "_METADATA").write_text(json.dumps(_orbax_metadata(arrays)))
    try:
        for name, array in arrays.items():
            if isinstance(array, Streamed):
                _write_pieces(folder / name, array.shape, (), array.pieces())
            elif processes.rank > 0 and not ProcessGroup.spans_processes(array):
                continue
            elif isinstance(array, Untiled):
                for index, pieces in array.parts():
                    _write_pieces(folder / name, array.shape, index, pieces)
            else:
                for index, part in _parts(array):
                    _write_pieces(folder / name, array.shape, index, _pieces(array.shape, part))
    except ValueError as error:  # TensorStore reports a full disk this way.
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder.parent)) from error
        raise


def opened(folder: Path, shape: list[int], dtype: str, index: Any) -> Any:
    """Returns the part at an index of a stored array, for `load` to read."""
    if 0 in shape:
        return np.zeros(shape, dtype)[index]
    import tensorstore as ts

    spec = _spec(folder) | {"context": tensorstore_read_context()}
    return ts.open(spec, read=True, dtype=np.dtype(dtype), shape=shape).result()[index]


def load(source: Any, tiling: Tiling | None = None) -> np.ndarray:
    """Copies an opened or a NumPy array, once, into memory that JAX can take over."""
    import tensorstore as ts

    shape = source.shape
    dtype = np.dtype(dtype_of(source))
    if tiling is not None:
        num_stack_axes = len(shape) - 1 - len(tiling.shape)
        shape = (*shape[:num_stack_axes], *tiling.array_shape)
        dtype = tiling.array_dtype(dtype)
    array = aligned_array(shape, dtype, np.zeros)
    rows = array if tiling is None else tiling.untile(array)
    if isinstance(source, ts.TensorStore):
        source = source.translate_to[0] if source.rank else source
        ts.array(rows, copy=False, write=True).write(source).result()
    else:
        rows[...] = source
    return array


def dtype_of(source: Any) -> np.dtype:
    """Returns the NumPy dtype of an opened or a NumPy array."""
    return getattr(source.dtype, "numpy_dtype", source.dtype)


def local_part(array: Any, index: Any) -> np.ndarray | None:
    """Returns an array at an index, or None if this process does not hold just that part."""
    if not ProcessGroup.spans_processes(array):
        return np.asarray(array)[index]
    for part in array.addressable_shards:
        if index is not ... and part.index[: len(index)] == index:
            return np.asarray(part.data)
    return None


def _parts(array: Any) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    if not isinstance(array, jax.Array):
        yield (), np.asarray(array)
        return
    yield from local_parts(array)


def _pieces(shape: tuple[int, ...], part: np.ndarray) -> Pieces:
    """Cuts a part along an axis of which it has all, so that no file spans two parts."""
    full_axes = [axis for axis, size in enumerate(part.shape) if size == shape[axis]]
    if not full_axes:
        yield ..., part
        return
    long_enough = [axis for axis in full_axes if part.nbytes <= _PIECE_BYTES * shape[axis]]
    axis = (long_enough or full_axes)[0]
    num_pieces = ceil_div(part.nbytes, _PIECE_BYTES)
    piece_length = ceil_div(shape[axis], num_pieces)
    for start in range(0, shape[axis], piece_length):
        index = (*[slice(None)] * axis, slice(start, min(start + piece_length, shape[axis])))
        yield index, part[index]


def _used_pieces(shape: tuple[int, ...], rows: np.ndarray, used: np.ndarray) -> Pieces:
    """Yields the `_pieces` of a part, with zeros in the rows that are not in use."""
    for index, piece in _pieces(shape, rows):
        yield index, zero_unused(piece, used if index is ... else used[index[: used.ndim]])


def _write_pieces(folder: Path, shape: tuple[int, ...], index: Any, pieces: Pieces) -> None:
    """Writes each piece of the part at `index` as a file, so no two processes share a file."""
    import tensorstore as ts

    spec = _spec(folder) | {"store_data_equal_to_fill_value": True}
    spec["context"] = {"file_io_sync": False}  # The caller syncs all files at the end.
    stored = None
    for within, piece in pieces:
        if stored is None:  # The first piece sets the size of all files.
            layout = ts.ChunkLayout(chunk_shape=piece.shape)
            stored = ts.open(
                spec, open=True, create=True, dtype=piece.dtype, shape=shape, chunk_layout=layout
            ).result()[index]
            stored = stored.translate_to[0] if stored.rank else stored
        stored[within].write(piece, can_reference_source_data_indefinitely=True).result()


def _orbax_metadata(names: Iterable[str]) -> dict[str, Any]:
    """Returns what Orbax needs to restore the folder as a dict of arrays."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {
        str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": value}
        for name in names
    }
    return {"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": True}


def _spec(folder: Path) -> dict[str, Any]:
    # TensorStore refuses a path that has "..".
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder.resolve())}}
