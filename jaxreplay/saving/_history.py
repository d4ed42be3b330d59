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

from jaxreplay._base.stats import NAMES
from jaxreplay._storage.storage import STREAM
from jaxreplay.saving import _about, _frames
from jaxreplay.saving._about import About
from jaxreplay.saving._frames import File, Frame, Payload

# An append holds a tally, then records of items, and then changes to the slots.
_OLDER_TALLY = np.dtype(
    [("counts", "<i8", len(NAMES)), ("current_version", "<i4"), ("default_priority", "<f4")]
)
TALLY = np.dtype([*_OLDER_TALLY.descr, ("rewrites", "<i8"), ("changes", "<i8")])
# What a slot holds now. If the serial is 0, its item was removed.
CHANGE = np.dtype([("serial", "<i8"), ("slot", "<i4"), ("priority", "<f4"), ("uses", "<i4")])


class History:
    """It holds no items, only where they are in the file.

    Attributes:
        slots: A `CHANGE` for each slot, which says what it holds.
        offset: Where each slot's latest record is.
    """

    def __init__(self, file: File, path: Path) -> None:
        self.about: About | None = None
        self.tally = np.zeros((), TALLY)
        self.end = 0
        self.appends = 0
        self.records = 0
        self._file = file
        self._path = path
        for frame in _frames.read(file, path):
            self.take(frame)
        if torn := os.fstat(file.fileno()).st_size - self.end:
            message = f"The last write to {path} was torn, so its {torn:,} bytes are dropped."
            warnings.warn(message, RuntimeWarning, stacklevel=4)

    @property
    def added(self) -> int:
        return int(self.tally["counts"][NAMES.index("added")])

    @property
    def is_of_older_format(self) -> bool:
        return self.about is not None and self.about["version"] < _about.VERSIONS["journal"]

    @property
    def block(self) -> int:
        """How many records to hold at a time: a power of two."""
        return 1 << max(STREAM // self.record.itemsize, 1).bit_length() - 1

    def take(self, frame: Frame) -> None:
        if self.about is None:
            self._take_about(frame)
        else:
            self._take_append(frame)
        self.end = frame.end

    def read(self, slots: np.ndarray) -> np.ndarray:
        """The latest records of slots that have one. Adjacent records take one read."""
        records, offset = np.empty(len(slots), self.record), self.offset[slots]
        starts = np.flatnonzero(np.diff(offset, prepend=offset[:1]) != records.itemsize).tolist()
        for start, stop in itertools.pairwise([*starts, len(slots)]):
            os.preadv(self._file.fileno(), [records[start:stop].view(np.uint8).data], offset[start])
        return records

    def payloads(self) -> Iterator[Payload]:
        """Yields the payload of each frame that was taken, in the present format."""
        if self.about is None:
            return
        about = self.about | _about.header("journal")
        yield lambda: [_about.encode(about)]
        for frame in itertools.islice(_frames.read(self._file, self._path), 1, 1 + self.appends):
            yield functools.partial(self._payload, frame)

    def _take_about(self, frame: Frame) -> None:
        about = json.loads(b"".join(frame.pieces(self._file)))
        _about.check_version(about, "journal", self._path)
        capacity = about["buffer"]["capacity"]
        self.record = _record(about)
        self.slots = np.zeros(capacity, CHANGE)
        self.slots["slot"] = np.arange(capacity)
        self.offset = np.zeros(capacity, np.int64)
        self.about = about

    def _take_append(self, frame: Frame) -> None:
        tally, rest = self._split(frame)
        changes_start = rest.end - int(tally["changes"]) * CHANGE.itemsize
        size = self.record.itemsize
        start = rest.start
        for piece in Frame(start, changes_start).pieces(self._file, self.block * size):
            records = np.frombuffer(piece, self.record)
            slot = records["slot"]
            self.slots["serial"][slot] = records["serial"]
            self.slots["priority"][slot] = records["priority"]
            self.slots["uses"][slot] = 0
            self.offset[slot] = start + np.arange(len(records)) * size
            start += len(piece)
            self.records += len(records)
        changes = np.frombuffer(b"".join(Frame(changes_start, rest.end).pieces(self._file)), CHANGE)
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


def _record(about: About) -> np.dtype:
    fields = [
        (f"{role}_{i}", "u1", (math.prod(field["shape"]) * jnp.dtype(field["dtype"]).itemsize,))
        for role in ("items", "keys")
        for i, field in enumerate(about[role])
    ]
    facts = [("serial", "<i8"), ("slot", "<i4"), ("priority", "<f4"), ("version", "<i4")]
    return np.dtype([*facts, *fields])
