"""What a journal's frames say: the item in each slot, and the latest counts."""

import functools
import itertools
import json
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay._base.stats import STAT_NAMES
from jaxreplay._storage.storage import HOST_BLOCK_BYTES
from jaxreplay.saving import _frames, _metadata
from jaxreplay.saving._frames import File, Frame, Payload
from jaxreplay.saving._metadata import Metadata

# An append holds a tally, then records of items, and then changes to the slots.
_OLDER_TALLY = np.dtype(
    [("counts", "<i8", len(STAT_NAMES)), ("current_version", "<i4"), ("default_priority", "<f4")]
)
TALLY = np.dtype([*_OLDER_TALLY.descr, ("rewrites", "<i8"), ("changes", "<i8")])
# What a slot holds now. If the serial is 0, its item was removed.
CHANGE = np.dtype([("serial", "<i8"), ("slot", "<i4"), ("priority", "<f4"), ("uses", "<i4")])


class History:
    """The sum of a journal's frames. It holds no items, but knows where they are in the file.

    Attributes:
        slots: A `CHANGE` for each slot, which says what it holds.
        offset: Where each slot's latest record is.
    """

    def __init__(self, file: File, path: Path) -> None:
        self.metadata: Metadata | None = None
        self.tally = np.zeros((), TALLY)
        self.end = 0
        self.appends = 0
        self.records = 0
        self._file = file
        self._path = path
        for frame in _frames.read(file, path):
            self.add_frame(frame)
        if torn := os.fstat(file.fileno()).st_size - self.end:
            message = f"The last write to {path} was torn, so its {torn:,} bytes are dropped."
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    @property
    def added(self) -> int:
        return int(self.tally["counts"][STAT_NAMES.index("added")])

    @property
    def is_of_older_format(self) -> bool:
        return (
            self.metadata is not None and self.metadata["version"] < _metadata.VERSIONS["journal"]
        )

    @property
    def block_size(self) -> int:
        """How many records to hold at a time, which is a power of two."""
        num_fitting = max(HOST_BLOCK_BYTES // self.record.itemsize, 1)
        return 1 << (num_fitting.bit_length() - 1)

    def add_frame(self, frame: Frame) -> None:
        """Takes in the next frame. The first has the metadata, and each later one is an append."""
        if self.metadata is None:
            self._read_metadata(frame)
        else:
            self._read_append(frame)
        self.end = frame.end

    def read(self, slots: np.ndarray) -> np.ndarray:
        """Returns the latest records of slots that have one. Adjacent records take one read."""
        records = np.empty(len(slots), self.record)
        offset = self.offset[slots]
        starts = np.flatnonzero(np.diff(offset, prepend=offset[:1]) != records.itemsize).tolist()
        for start, stop in itertools.pairwise([*starts, len(slots)]):
            os.preadv(self._file.fileno(), [records[start:stop].view(np.uint8).data], offset[start])
        return records

    def payloads(self) -> Iterator[Payload]:
        """Yields the payload of each frame so far, in the present format."""
        if self.metadata is None:
            return
        metadata = self.metadata | _metadata.header("journal")
        yield lambda: [_metadata.encode(metadata)]
        for frame in itertools.islice(_frames.read(self._file, self._path), 1, 1 + self.appends):
            yield functools.partial(self._payload, frame)

    def _read_metadata(self, frame: Frame) -> None:
        metadata = json.loads(b"".join(frame.pieces(self._file)))
        _metadata.check_version(metadata, "journal", self._path)
        capacity = metadata["buffer"]["capacity"]
        self.record = _record_dtype(metadata)
        self.slots = np.zeros(capacity, CHANGE)
        self.slots["slot"] = np.arange(capacity)
        self.offset = np.zeros(capacity, np.int64)
        self.metadata = metadata

    def _read_append(self, frame: Frame) -> None:
        tally, rest = self._split(frame)
        changes_start = rest.end - int(tally["changes"]) * CHANGE.itemsize
        size = self.record.itemsize
        start = rest.start
        for piece in Frame(start, changes_start).pieces(self._file, self.block_size * size):
            records = np.frombuffer(piece, self.record)
            slot = records["slot"]
            self.slots["serial"][slot] = records["serial"]
            self.slots["priority"][slot] = records["priority"]
            self.slots["uses"][slot] = 0
            self.offset[slot] = start + np.arange(len(records)) * size
            start += len(piece)
            self.records += len(records)
        change_bytes = b"".join(Frame(changes_start, rest.end).pieces(self._file))
        changes = np.frombuffer(change_bytes, CHANGE)
        self.slots[changes["slot"]] = changes
        self.tally = tally
        self.appends += 1

    def _payload(self, frame: Frame) -> Iterator[Any]:
        tally, rest = self._split(frame)
        yield tally.tobytes()
        yield from rest.pieces(self._file)

    def _split(self, frame: Frame) -> tuple[np.ndarray, Frame]:
        """Returns an append's tally, and where the rest is. An older one's new fields are 0."""
        size = (_OLDER_TALLY if self.is_of_older_format else TALLY).itemsize
        stored = os.pread(self._file.fileno(), size, frame.start)
        tally = np.frombuffer(stored.ljust(TALLY.itemsize, b"\0"), TALLY).reshape(())
        return tally, Frame(frame.start + size, frame.end)


def _record_dtype(metadata: Metadata) -> np.dtype:
    """Returns the layout of a record: an entry, and then the bytes of each field."""
    fields = [
        (f"{role}_{i}", "u1", (math.prod(field["shape"]) * jnp.dtype(field["dtype"]).itemsize,))
        for role in ("items", "keys")
        for i, field in enumerate(metadata[role])
    ]
    facts = [("serial", "<i8"), ("slot", "<i4"), ("priority", "<f4"), ("version", "<i4")]
    return np.dtype([*facts, *fields])
