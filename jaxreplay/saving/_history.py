"""What a journal's frames say: the latest record of each slot, and the latest counts."""

import json
import math
import os
import warnings
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxreplay._base.stats import NAMES
from jaxreplay.saving import _about, _frames
from jaxreplay.saving._about import About
from jaxreplay.saving._frames import Frame

# An append starts with this, and goes on with its records.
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
            about = json.loads(frame.payload)
            _about.check_version(about, "journal", self._path)
            self.record = _record(about)
            self.serial, self.offset = np.zeros((2, about["buffer"]["capacity"]), np.int64)
            self.about = about
        else:
            records = np.frombuffer(frame.payload, self.record, offset=TALLY.itemsize)
            offsets = frame.start + TALLY.itemsize + np.arange(len(records)) * records.itemsize
            self.serial[records["slot"]], self.offset[records["slot"]] = records["serial"], offsets
            self.tally = np.frombuffer(frame.payload, TALLY, 1).copy().reshape(())
            self.appends, self.records = self.appends + 1, self.records + len(records)
        self.end = frame.end

    def read(self, slots: np.ndarray) -> np.ndarray:
        """The latest records of slots that have one."""
        size = self.record.itemsize
        data = np.memmap(self._file, np.uint8, "r", shape=self.end)
        rows = np.lib.stride_tricks.sliding_window_view(data, size) if len(slots) else data[:0]
        return np.asarray(rows[self.offset[slots]]).reshape(-1).view(self.record)


def _record(about: About) -> np.dtype:
    fields = [
        (f"{role}_{i}", "u1", (math.prod(field["shape"]) * jnp.dtype(field["dtype"]).itemsize,))
        for role in ("items", "keys")
        for i, field in enumerate(about[role])
    ]
    facts = [("serial", "<i8"), ("slot", "<i4"), ("priority", "<f4"), ("version", "<i4")]
    return np.dtype([*facts, *fields])
