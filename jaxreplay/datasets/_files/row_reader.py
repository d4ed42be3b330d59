"""Reads an array from its first row to its last, with only a block or two in memory."""

import math
from collections.abc import Iterator

import numpy as np

_BLOCK_BYTES = 2**21


def rows_per_block(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Returns how many rows of such an array to read at a time."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    return max(_BLOCK_BYTES // max(row_bytes, 1), 1)


class RowReader:
    """An array in a file, which can only be read forwards.

    Args:
        shape: The shape of the array.
        blocks: Its rows in order, any number at a time.
    """

    def __init__(self, shape: tuple[int, ...], blocks: Iterator[np.ndarray]) -> None:
        self.shape = shape
        self._blocks = blocks
        # The blocks that are in memory, which together are the rows from `_start` to `_stop`.
        self._held: list[np.ndarray] = []
        self._start = 0
        self._stop = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the rows from `start` to `stop`. No later call may start before `start`."""
        while self._stop < stop:
            block = next(self._blocks)
            self._held.append(block)
            self._stop += len(block)
        held = self._held[0] if len(self._held) == 1 else np.concatenate(self._held)
        held = held[start - self._start :]
        self._held = [held]
        self._start = start
        return held[: stop - start]

    def read_all(self) -> np.ndarray:
        """Returns every row, or zeros of the array's shape if it has no rows."""
        if not self.shape or not self.shape[0]:
            return np.zeros(self.shape)
        return self.read(0, self.shape[0])
