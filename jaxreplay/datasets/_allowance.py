"""The limit on what a file may unpack to, so that a small one cannot exhaust memory."""

import math
from collections.abc import Iterable
from pathlib import Path

# gzip packs at most 1,032 to 1, so whatever it wrote fits.
_FREE_BYTES, _RATIO = 2**28, 2000


class Allowance:
    """Counts the bytes that one data set's arrays take, before they are allocated."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._stored = sum(file.stat().st_size for file in files)
        self._spent = 0

    def check(self, name: str, nbytes: int) -> None:
        if self._spent + nbytes > (limit := _FREE_BYTES + _RATIO * self._stored):
            raise ValueError(
                f"with {name} it would unpack to {self._spent + nbytes:,} bytes, but "
                f"{self._stored:,} bytes on disk may unpack to at most {limit:,}. "
                "If it is sound, save it with less compression."
            )

    def spend(self, name: str, shape: Iterable[int], itemsize: int = 1) -> None:
        # An empty axis counts as 1, or an array could declare any number of rows for free.
        nbytes = math.prod(max(size, 1) for size in (*shape, itemsize))
        self.check(name, nbytes)
        self._spent += nbytes
