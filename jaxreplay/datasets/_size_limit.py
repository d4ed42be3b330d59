"""The limit on what a file may unpack to, so that a small one cannot exhaust memory."""

import math
from collections.abc import Iterable
from pathlib import Path

_BASE_BYTES = 2**28  # A file of any size may unpack to this much.
_MAX_RATIO = 2000  # gzip packs at most 1,032 to 1, so whatever it wrote fits.


class SizeLimit:
    """Counts the bytes that one data set's arrays take, before they are allocated."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._bytes_on_disk = sum(file.stat().st_size for file in files)
        self._bytes_unpacked = 0

    def check(self, name: str, nbytes: int) -> None:
        """Raises if `nbytes` more would pass the limit. It does not count them."""
        limit = _BASE_BYTES + _MAX_RATIO * self._bytes_on_disk
        total = self._bytes_unpacked + nbytes
        if total > limit:
            raise ValueError(
                f"with {name} it would unpack to {total:,} bytes, but "
                f"{self._bytes_on_disk:,} bytes on disk may unpack to at most {limit:,}. "
                "If it is sound, save it with less compression."
            )

    def add(self, name: str, shape: Iterable[int], itemsize: int = 1) -> None:
        """Counts an array that is about to be allocated, and raises if it passes the limit."""
        # An empty axis counts as 1, or an array could declare any number of rows for free.
        nbytes = math.prod(max(size, 1) for size in (*shape, itemsize))
        self.check(name, nbytes)
        self._bytes_unpacked += nbytes
