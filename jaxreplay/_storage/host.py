"""Items in host memory, as they are or compressed."""

import functools
from dataclasses import dataclass

import numpy as np

from jaxreplay._base import checks
from jaxreplay._storage.columns import Column, ColumnStorage, MemoryColumn
from jaxreplay._storage.storage import StorageConfig, StorageFactory

_WORTH_COMPRESSING = 256  # Bytes. Keeping a compressed row costs about 60 beside its contents.


@dataclass(frozen=True)
class HostStorage(StorageConfig):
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

    def _open(self) -> StorageFactory:
        def make_column(num_rows: int, width: int) -> Column:
            if self.compress and width >= _WORTH_COMPRESSING:
                return CompressedColumn(num_rows, width)
            return MemoryColumn(num_rows, width)

        return functools.partial(ColumnStorage, make_column)


class CompressedColumn(Column):
    """A column that keeps each row as a Zstandard frame."""

    def __init__(self, num_rows: int, width: int) -> None:
        import pyarrow as pa

        super().__init__(width)
        self._codec = pa.Codec("zstd", 1)
        self._frames = [self._codec.compress(bytes(width), asbytes=True)] * num_rows

    def get(self, slot: np.ndarray) -> np.ndarray:
        # Zstandard frames that lie end to end decompress as one.
        frames = b"".join(map(self._frames.__getitem__, slot.tolist()))
        rows = self._codec.decompress(frames, len(slot) * self.width)
        return np.frombuffer(rows, np.uint8).reshape(len(slot), self.width)

    def put(self, slot: np.ndarray, rows: np.ndarray) -> None:
        for number, row in zip(slot.tolist(), rows, strict=True):
            self._frames[number] = self._codec.compress(row, asbytes=True)
