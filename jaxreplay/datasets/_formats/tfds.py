"""A TensorFlow Datasets folder: its shards, and how each step's features are stored."""

import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets._allowance import Allowance
from jaxreplay.datasets._files import images, metadata, tfrecord

FEATURES, INFO = "features.json", "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Feature(NamedTuple):
    """Numbers of a fixed shape, or an image."""

    shape: tuple[int, ...]
    dtype: np.dtype
    encoding: str  # none, bytes, zlib or image

    def decode(self, name: str, stored: Any, allowance: Allowance) -> np.ndarray:
        """An episode's values, with a leading axis of steps."""
        values, size = tfrecord.values(stored), math.prod(self.shape)
        if not len(values):
            raise ValueError(f"{name} has no rows.")
        if isinstance(values, np.ndarray):
            if self.encoding != "none" or len(values) % size:
                raise ValueError(f"{name} has {len(values)} numbers, unlike {FEATURES}.")
            return values.astype(self.dtype).reshape(-1, *self.shape)
        if self.encoding == "image":
            frames = images.decode(name, values, allowance)
            if self.dtype == np.float32:  # Its four bytes are stored as a PNG's four channels.
                return frames.view("<f4")
            return frames if frames.ndim == 4 else frames[..., None]
        allowance.spend(name, (len(values), size), self.dtype.itemsize)
        nbytes, rows = size * self.dtype.itemsize, bytearray()
        for row, value in enumerate(values):
            raw = _inflate(value, nbytes + 1) if self.encoding == "zlib" else value
            if len(raw) != nbytes:
                raise ValueError(f"{name}[{row}] does not hold {self.dtype}{list(self.shape)}.")
            rows += raw
        return np.frombuffer(rows, self.dtype).reshape(-1, *self.shape)


def step_features(folder: Path) -> dict[str, Feature]:
    """Those that can be read. Text, and arrays whose shape varies, are left out."""
    described = metadata.read(folder, FEATURES)
    if "featuresDict" not in described:
        raise ValueError(f"its {FEATURES} has no featuresDict. Save it again with a newer TFDS.")
    try:
        steps = described["featuresDict"]["features"]["steps"]["sequence"]["feature"]
        return dict(_flattened("", steps))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its {FEATURES} does not describe RLDS steps ({error!r}).") from error


def shards(folder: Path) -> dict[str, dict[str, int]]:
    """For each split, its files' names, and how many episodes each should hold."""
    info = metadata.read(folder, INFO)
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ValueError(f"its files are in the format {kind}, but only tfrecord is read.")

    def files(split: dict[str, Any]) -> Iterator[tuple[str, int]]:
        lengths = split["shardLengths"]
        for i, length in enumerate(lengths):
            values = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": kind}
            values |= {"SHARD_INDEX": f"{i:05}", "NUM_SHARDS": f"{len(lengths):05}"}
            name = split.get("filepathTemplate", _TEMPLATE)
            name = name.replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
            for key, value in values.items():
                name = name.replace(f"{{{key}}}", value)
            yield metadata.inside(name), int(length)

    try:
        return {split["name"]: dict(files(split)) for split in info["splits"]}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its {INFO} does not list its shards ({error!r}).") from error


def _inflate(packed: bytes, most: int) -> bytes:
    """Empty if it is damaged."""
    try:
        return zlib.decompressobj().decompress(packed, most)
    except zlib.error:
        return b""


def _flattened(name: str, entry: dict[str, Any]) -> Iterator[tuple[str, Feature]]:
    if "featuresDict" in entry:
        for key, part in sorted(entry["featuresDict"].get("features", {}).items()):
            yield from _flattened(f"{name}/{key}" if name else key, part)
    elif "classLabel" in entry:
        yield name, Feature((), np.dtype(np.int64), "none")
    elif "image" in entry:
        yield name, Feature((), np.dtype(entry["image"].get("dtype", "uint8")), "image")
    elif (tensor := entry.get("tensor")) and re.fullmatch(
        r"bool|(u?int|float)\d+", tensor["dtype"]
    ):
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        if min(shape, default=1) > 0:
            yield name, Feature(shape, np.dtype(tensor["dtype"]), tensor.get("encoding") or "none")
