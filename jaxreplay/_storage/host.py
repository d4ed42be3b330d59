"""Items in host memory, as a column of bytes for each field; and what all such storages share."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from jaxreplay._base import checks
from jaxreplay._common.pytrees import PyTree
from jaxreplay._storage.storage import Fields, Maker, Storage

_ALIGNMENT = 64  # JAX takes such host memory over on a CPU, and copies any other.
_WORTH_COMPRESSING = 256  # Bytes. Keeping a compressed row costs about 60 beside its contents.


class Place(abc.ABC):
    """Says where a `Stateful` keeps its items. Its index stays on the device."""

    _can_be_copied: ClassVar[bool] = True

    @abc.abstractmethod
    def _open(self) -> Maker: ...


def maker(place: Place) -> Maker:
    return place._open()


def can_be_copied(place: Place | None) -> bool:
    return place is None or place._can_be_copied


@dataclass(frozen=True)
class HostStorage(Place):
    """For `Stateful(storage=)`: keeps the items in host memory, which is taken as they come.

    Args:
        compress: Whether each field of 256 bytes or more is compressed, item by item and without
            loss, by Zstandard.

    >>> replay = jxr.Stateful(jxr.fifo(100), np.zeros(500), storage=jxr.HostStorage(compress=True))
    >>> replay.add(np.arange(500.0))
    >>> replay.pop(1).data[0, -2:].tolist()
    [498.0, 499.0]
    """

    compress: bool = False

    def __post_init__(self) -> None:
        checks.choice("compress", self.compress, False, True)

    def _open(self) -> Maker:
        def column(rows: int, width: int) -> Column:
            worth = self.compress and width >= _WORTH_COMPRESSING
            return (Compressed if worth else Plain)(rows, width)

        return functools.partial(Columns, column)


class Column(abc.ABC):
    """Rows of equally many bytes, which start as zeros.

    A write cannot fail, since the index has changed by then. Rows that find no room wait in memory,
    where reads find them, for the next `flush`.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._waiting: dict[int, np.ndarray] = {}

    @abc.abstractmethod
    def get(self, slot: np.ndarray) -> np.ndarray:
        """uint8[len(slot), width], in new memory."""

    @abc.abstractmethod
    def put(self, slot: np.ndarray, rows: np.ndarray) -> None: ...

    def check(self) -> None:
        """Raises if rows have been lost."""
        return

    def read(self, slot: np.ndarray) -> np.ndarray:
        rows = self.get(slot)
        for i in np.flatnonzero(np.isin(slot, list(self._waiting))) if self._waiting else ():
            rows[i] = self._waiting[slot[i]]
        return rows

    def write(self, slot: np.ndarray, rows: np.ndarray) -> None:
        with contextlib.suppress(OSError, MemoryError):
            if not self._waiting:
                return self.put(slot, rows)
        return self._waiting.update(zip(slot.tolist(), rows.copy(), strict=True))

    @property
    def has_unwritten_rows(self) -> bool:
        return bool(self._waiting)

    def flush(self) -> None:
        for slot in list(self._waiting):
            self.put(np.array([slot]), self._waiting[slot][None])
            del self._waiting[slot]


class Plain(Column):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(width)
        self._rows = np.zeros((rows, width), np.uint8)

    def get(self, slot: np.ndarray) -> np.ndarray:
        return gather(self._rows, slot)

    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        self._rows[slot] = rows


class Compressed(Column):
    def __init__(self, rows: int, width: int) -> None:
        import pyarrow as pa

        super().__init__(width)
        self._codec = pa.Codec("zstd", 1)
        self._frames = [self._codec.compress(bytes(width), asbytes=True)] * rows

    def get(self, slot: np.ndarray) -> np.ndarray:
        # Zstandard frames that lie end to end decompress as one.
        frames = b"".join(map(self._frames.__getitem__, slot.tolist()))
        rows = self._codec.decompress(frames, len(slot) * self.width)
        return np.frombuffer(rows, np.uint8).reshape(len(slot), self.width)

    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        for number, row in zip(slot.tolist(), rows, strict=True):
            self._frames[number] = self._codec.compress(row, asbytes=True)


class Columns(Storage):
    """A spare last row of each column stays zero, for slot number `capacity` to read."""

    def __init__(self, column: Callable[[int, int], Column], like: PyTree, capacity: int) -> None:
        self._like, self._capacity, self._fields = like, capacity, jax.tree.leaves(like)
        widths = [field.size * field.dtype.itemsize for field in self._fields]
        self._columns = [(column if width else Plain)(capacity + 1, width) for width in widths]

    @property
    def like(self) -> PyTree:
        return self._like

    @property
    def capacity(self) -> int:
        return self._capacity

    def read_fields(self, slot: Any, numbers: tuple[int, ...]) -> list[np.ndarray]:
        flat = np.minimum(np.asarray(slot).ravel().astype(np.uint32), self._capacity)

        def read(column: Column, field: Any) -> np.ndarray:
            rows = column.read(flat) if len(flat) else np.zeros(0, np.uint8)
            return rows.reshape(-1).view(field.dtype).reshape((*slot.shape, *field.shape))

        return [read(self._columns[number], self._fields[number]) for number in numbers]

    def write_fields(self, slot: Any, fields: Fields) -> "Columns":
        real = (slot := np.asarray(slot)) < self._capacity
        kept = slice(None) if real.all() else real
        for number, rows in fields.items() if real.any() else ():
            rows = np.ascontiguousarray(np.asarray(rows)[kept])
            self._columns[number].write(slot[kept], rows.reshape(len(rows), -1).view(np.uint8))
        return self

    def check(self) -> None:
        for column in self._columns:
            column.check()

    @property
    def has_unwritten_rows(self) -> bool:
        return any(column.has_unwritten_rows for column in self._columns)

    def flush(self) -> None:
        for column in self._columns:
            column.flush()


def gather(rows: np.ndarray, slot: np.ndarray) -> np.ndarray:
    # In its default mode, `take` would fill a buffer of its own first.
    return rows.take(slot, axis=0, mode="clip", out=aligned((len(slot), rows.shape[1]), np.uint8))


def aligned(shape: tuple[int, ...], dtype: Any, allocate: Any = np.empty) -> np.ndarray:
    """An array whose memory JAX can take over."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = allocate(nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes].view(dtype).reshape(shape)
