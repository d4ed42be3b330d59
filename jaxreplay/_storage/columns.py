"""Items on the host, as a column of bytes for each field. Memory and disks differ in the column."""

import abc
import contextlib
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxreplay._base.checks import Shape, Values
from jaxreplay._common.pytrees import PyTree
from jaxreplay._storage.storage import FieldNumbers, Fields, Storage

_ALIGNMENT = 64  # JAX takes such host memory over on a CPU, and copies any other.


class Column(abc.ABC):
    """Rows of `width` bytes each, which start as zeros.

    A write cannot fail, since the index has changed by then. Rows that find no room wait in memory,
    where reads find them, for the next `retry_writes`.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        self._unwritten: dict[int, np.ndarray] = {}  # By slot.

    @abc.abstractmethod
    def get(self, slot: np.ndarray) -> np.ndarray:
        """Returns the stored rows as uint8[len(slot), width], in new memory."""

    @abc.abstractmethod
    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        """Stores rows. It may raise `OSError` or `MemoryError`."""

    def check(self) -> None:
        """Raises if rows have been lost."""
        return

    def read(self, slot: np.ndarray) -> np.ndarray:
        """Returns the rows that were last written, whether or not they could be stored."""
        rows = self.get(slot)
        if self._unwritten:
            for i in np.flatnonzero(np.isin(slot, list(self._unwritten))):
                rows[i] = self._unwritten[slot[i]]
        return rows

    def write(self, slot: np.ndarray, rows: np.ndarray) -> None:
        """Stores rows, or keeps them in memory if that fails or earlier ones are still there."""
        if not self._unwritten:
            with contextlib.suppress(OSError, MemoryError):
                self.put(slot, rows)
                return
        self._unwritten.update(zip(slot.tolist(), rows.copy(), strict=True))

    @property
    def has_unwritten_rows(self) -> bool:
        return bool(self._unwritten)

    def retry_writes(self) -> None:
        for slot in list(self._unwritten):
            self.put(np.array([slot]), self._unwritten[slot][None])
            del self._unwritten[slot]


class MemoryColumn(Column):
    def __init__(self, num_rows: int, width: int) -> None:
        super().__init__(width)
        self._rows = np.zeros((num_rows, width), np.uint8)

    def get(self, slot: np.ndarray) -> np.ndarray:
        return gather_aligned(self._rows, slot)

    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        self._rows[slot] = rows


ColumnFactory = Callable[[int, int], Column]  # It maps a number of rows and a width to a column.


class ColumnStorage(Storage):
    """A column for each field. Its spare last row stays zero, for `no_slot` to read."""

    def __init__(self, make_column: ColumnFactory, item_spec: PyTree, capacity: int) -> None:
        self._item_spec = item_spec
        self._capacity = capacity
        self._field_specs = jax.tree.leaves(item_spec)
        self._columns: list[Column] = []
        for spec in self._field_specs:
            width = spec.size * spec.dtype.itemsize
            factory = make_column if width else MemoryColumn  # An empty file cannot be mapped.
            self._columns.append(factory(capacity + 1, width))

    @property
    def item_spec(self) -> PyTree:
        return self._item_spec

    @property
    def capacity(self) -> int:
        return self._capacity

    def read_fields(self, slot: Values, numbers: FieldNumbers) -> list[np.ndarray]:
        # As an unsigned number, a negative slot is past the end too.
        flat_slot = np.minimum(np.asarray(slot).ravel().astype(np.uint32), self.no_slot)

        def read_field(number: int) -> np.ndarray:
            spec = self._field_specs[number]
            rows = self._columns[number].read(flat_slot) if slot.size else np.zeros(0, np.uint8)
            return rows.reshape(-1).view(spec.dtype).reshape((*slot.shape, *spec.shape))

        return [read_field(number) for number in numbers]

    def write_fields(self, slot: Values, fields: Fields) -> "ColumnStorage":
        slot = np.asarray(slot)
        has_slot = slot < self.no_slot
        if not has_slot.any():
            return self
        kept = slice(None) if has_slot.all() else has_slot  # A slice makes no copy.
        for number, rows in fields.items():
            rows = np.ascontiguousarray(np.asarray(rows)[kept])
            self._columns[number].write(slot[kept], rows.reshape(len(rows), -1).view(np.uint8))
        return self

    def check(self) -> None:
        for column in self._columns:
            column.check()

    @property
    def has_unwritten_rows(self) -> bool:
        return any(column.has_unwritten_rows for column in self._columns)

    def retry_writes(self) -> None:
        for column in self._columns:
            column.retry_writes()


def gather_aligned(rows: np.ndarray, slot: np.ndarray) -> np.ndarray:
    """Returns `rows[slot]`, in memory that JAX can take over."""
    result = aligned_array((len(slot), rows.shape[1]), np.uint8)
    # In its default mode, `take` would fill a buffer of its own first.
    return rows.take(slot, axis=0, mode="clip", out=result)


def aligned_array(
    shape: Shape, dtype: DTypeLike, allocate: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    """Returns a new array whose memory JAX can take over."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = allocate(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes].view(dtype).reshape(shape)
