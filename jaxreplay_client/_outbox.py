"""The rows that a client holds. It knows nothing of threads or of the network.

Rows *wait* as they were added, and may be dropped while they do. Once they are gathered into a
chunk they are *kept*, since the server may ask for that chunk again until it has settled.
"""

import collections
from typing import NamedTuple

import numpy as np

from jaxreplay_client import _protocol
from jaxreplay_client._fields import Rows
from jaxreplay_client._messages import Arrays

WAITING_CHUNKS = 2  # The rows that wait fill at most so many chunks, and one add.
MAX_KEPT_BYTES = 2**28
_BYTES_PER_COLUMN = 128  # What Python spends beside the data, which counts when chunks are tiny.


class Chunk(NamedTuple):
    """Rows with consecutive numbers."""

    end: int  # The number after its last row's.
    rows: Rows

    @property
    def first(self) -> int:
        return self.end - self.rows.length

    @property
    def nbytes(self) -> int:
        return sum(len(column) + _BYTES_PER_COLUMN for column in self.rows.columns)

    def arrays(self) -> Arrays:
        layout, length, columns = self.rows
        return {
            field.path: np.frombuffer(column, field.dtype).reshape(length, *field.shape)
            for field, column in zip(layout.fields, columns, strict=True)
        }


class Outbox:
    """Holds rows of up to `row_bytes`. An add enters in one step, so Ctrl-C cannot split it."""

    def __init__(self, row_bytes: int) -> None:
        self.dropped = 0
        self.chunk_rows = _protocol.rows_per_chunk(row_bytes)
        self._waiting: collections.deque[Chunk] = collections.deque()
        self._first_waiting = 0  # Every row with a lower number was dropped, or put in a chunk.
        # Those that the server has applied, and may lose in a restart, and then the others.
        self._applied: collections.deque[Chunk] = collections.deque()
        self._unapplied: collections.deque[Chunk] = collections.deque()
        self._kept_bytes = 0

    # Adding.

    @property
    def end(self) -> int:
        """The number that the next row will get."""
        return self._waiting[-1].end if self._waiting else self._first_waiting

    @property
    def num_waiting(self) -> int:
        return self.end - self._first_waiting

    @property
    def is_full(self) -> bool:
        return self.num_waiting >= WAITING_CHUNKS * self.chunk_rows

    def add(self, rows: Rows) -> None:
        if rows.length > self.chunk_rows:
            self._waiting.extend(self._split(rows))
        elif rows.length:
            self._waiting.append(Chunk(self.end + rows.length, rows))

    def drop_until_there_is_room(self) -> None:
        while self.is_full:
            self._first_waiting = self._waiting[0].end
            self.dropped += self._waiting.popleft().rows.length

    # Sending.

    @property
    def can_keep_more(self) -> bool:
        return self._kept_bytes < MAX_KEPT_BYTES

    @property
    def has_chunk_under_way(self) -> bool:
        return bool(self._unapplied)

    def next_chunk(self) -> Chunk | None:
        """Returns the first chunk that is not applied, which it gathers now if need be."""
        if not self._unapplied and self._waiting and self.can_keep_more:
            chunk = self._gather()
            self._unapplied.append(chunk)
            self._kept_bytes += chunk.nbytes
        return self._unapplied[0] if self._unapplied else None

    def note_progress(self, applied: int, settled: int) -> None:
        """Takes note of the server's numbers. After a restart, `applied` may have gone back."""
        while self._applied and self._applied[-1].end > applied:
            self._unapplied.appendleft(self._applied.pop())
        while self._unapplied and self._unapplied[0].end <= applied:
            self._applied.append(self._unapplied.popleft())
        while self._applied and self._applied[0].end <= settled:
            self._kept_bytes -= self._applied.popleft().nbytes

    # Asking after rows.

    @property
    def first_unapplied(self) -> int:
        """Every row with a lower number was applied or dropped."""
        return self._unapplied[0].first if self._unapplied else self._first_waiting

    @property
    def num_held(self) -> int:
        """How many rows might be lost if this process ended now."""
        kept = [*self._applied, *self._unapplied]
        return self.num_waiting + sum(chunk.rows.length for chunk in kept)

    def _gather(self) -> Chunk:
        """Joins the first adds that wait, for as long as they are alike and fit in a chunk."""
        first = self._waiting[0].first
        layout = self._waiting[0].rows.layout
        adds = []
        for end, rows in self._waiting:
            if rows.layout != layout or end - first > self.chunk_rows:
                break
            adds.append(rows.columns)
            self._first_waiting = end
        for _ in adds:
            self._waiting.popleft()
        columns = [b"".join(parts) for parts in zip(*adds, strict=True)]
        return Chunk(self._first_waiting, Rows(layout, self._first_waiting - first, columns))

    def _split(self, rows: Rows) -> list[Chunk]:
        chunks = []
        for start in range(0, rows.length, self.chunk_rows):
            stop = min(start + self.chunk_rows, rows.length)
            columns = [
                column[start * field.nbytes : stop * field.nbytes]
                for field, column in zip(rows.layout.fields, rows.columns, strict=True)
            ]
            chunks.append(Chunk(self.end + stop, Rows(rows.layout, stop - start, columns)))
        return chunks
