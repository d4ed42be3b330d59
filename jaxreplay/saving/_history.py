"""What a journal's frames say: the latest record of each slot, and the latest counts."""

import itertools
import json
import math
import os
import warnings
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxreplay._base.stats import NAMES
from jaxreplay._storage.storage import STREAM
from jaxreplay.saving import _about, _frames
from jaxreplay.saving._about import About
from jaxreplay.saving._frames import Frame

# An append starts with this, followed by its records.
TALLY = np.dtype(
    [("counts", "<i8", len(NAMES)), ("current_version", "<i4"), ("default_priority", "<f4")]
)


class History:
    """It holds no items, only where they are in the file."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.about: About | None = None
        self.tally = np.zeros((), TALLY)
        self.end = self.appends = self.records = 0
        self._file, self._path = file, path
        for frame in _frames.read(file, path):
            self.take(frame)
        if torn := os.fstat(file.fileno()).st_size - self.end:
            message = f"The last write to {path} was torn, so its {torn:,} bytes are dropped."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    @property
    def added(self) -> int:
        return int(self.tally["counts"][NAMES.index("added")])

    def take(self, frame: Frame) -> None:
        if self.about is None:
            about = json.loads(b"".join(frame.pieces(self._file)))
            _about.check_version(about, "journal", self._path)
            self.record = _record(about)
            self.serial, self.offset = np.zeros((2, about["buffer"]["capacity"]), np.int64)
            self.about = about
        else:
            start, size = frame.start + TALLY.itemsize, self.record.itemsize
            for piece in Frame(start, frame.end).pieces(self._file, self.block * size):
                records = np.frombuffer(piece, self.record)
                self.serial[records["slot"]] = records["serial"]
                self.offset[records["slot"]] = start + np.arange(len(records)) * size
                start, self.records = start + len(piece), self.records + len(records)
            tally = os.pread(self._file.fileno(), TALLY.itemsize, frame.start)
            self.tally = np.frombuffer(tally, TALLY).copy().reshape(())
            self.appends += 1
        self.end = frame.end

    @property
    def block(self) -> int:
        """How many records to hold at a time: a power of two."""
        return 1 << max(STREAM // self.record.itemsize, 1).bit_length() - 1

    def read(self, slots: np.ndarray) -> np.ndarray:
        """The latest records of slots that have one. Adjacent records take one read."""
        records, offset = np.empty(len(slots), self.record), self.offset[slots]
        starts = np.flatnonzero(np.diff(offset, prepend=offset[:1]) != records.itemsize).tolist()
        for start, stop in itertools.pairwise([*starts, len(slots)]):
            os.preadv(self._file.fileno(), [records[start:stop].view(np.uint8).data], offset[start])
        return records


def _record(about: About) -> np.dtype:
    fields = [
        (f"{role}_{i}", "u1", (math.prod(field["shape"]) * jnp.dtype(field["dtype"]).itemsize,))
        for role in ("items", "keys")
        for i, field in enumerate(about[role])
    ]
    facts = [("serial", "<i8"), ("slot", "<i4"), ("priority", "<f4"), ("version", "<i4")]
    return np.dtype([*facts, *fields])
