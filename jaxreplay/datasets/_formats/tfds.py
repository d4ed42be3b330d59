"""A TensorFlow Datasets folder: its shards, and the description of each step's features."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.datasets._files import metadata
from jaxreplay.datasets._formats.tfds_features import FEATURES, Feature

INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def step_features(folder: Path) -> dict[str, Feature]:
    """Returns the features of a step by name, less text and arrays that have no elements."""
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
        lengths = split.get("shardLengths", [])  # An empty split has none.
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


def _flattened(name: str, entry: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, Feature]]:
    """Yields the features at or below `entry`, which lies inside `depth` sequences of a step."""
    tensor = entry.get("tensor") or entry.get("boundingBox")
    if "featuresDict" in entry:
        for key, part in sorted(entry["featuresDict"].get("features", {}).items()):
            yield from _flattened(f"{name}/{key}" if name else key, part, depth)
    elif "sequence" in entry:
        yield from _flattened(name, entry["sequence"]["feature"], depth + 1)
    elif "classLabel" in entry:
        yield name, Feature((), np.dtype(np.int64), "none", depth)
    elif "image" in entry:
        yield name, Feature((), np.dtype(entry["image"].get("dtype", "uint8")), "image", depth)
    elif tensor and re.fullmatch(r"bool|(u?int|float)\d+", tensor["dtype"]):
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        encoding = tensor.get("encoding") or "none"
        if 0 not in shape:
            yield name, Feature(shape, np.dtype(tensor["dtype"]), encoding, depth)
    elif not ("text" in entry or (tensor and tensor["dtype"] == "string")):
        yield name, Feature((), np.dtype(object), "unknown", depth)
