"""An array that is read from its first row to its last, with only a block or two in memory."""

import math
from collections.abc import Iterator

import numpy as np

_BLOCK_BYTES = 2**21


def block_rows(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(_BLOCK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)


class Forward:
    def __init__(self, shape: tuple[int, ...], blocks: Iterator[np.ndarray]) -> None:
        self.shape, self._blocks = shape, blocks
        self._held: list[np.ndarray] = []
        self._start = self._stop = 0  # The rows that are held.

    def rows(self, start: int, stop: int) -> np.ndarray:
        """No later call may start before `start`."""
        while self._stop < stop:
            self._held.append(block := next(self._blocks))
            self._stop += len(block)
        held = self._held[0] if len(self._held) == 1 else np.concatenate(self._held)
        self._held, self._start = [held[start - self._start :]], start
        return self._held[0][: stop - start]

    def whole(self) -> np.ndarray:
        return self.rows(0, self.shape[0]) if self.shape and self.shape[0] else np.zeros(self.shape)
